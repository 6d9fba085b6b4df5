collect_ignore = ["sglang_sizes.py", "vllm_sizes.py"]  # each runs in a process of its own
