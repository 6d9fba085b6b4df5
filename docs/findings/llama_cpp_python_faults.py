"""Show each fault that is listed for llama-cpp-python, with it and gguf alone."""

import os
import tempfile

import gguf
import numpy as np
from llama_cpp import Llama, LlamaRAMCache

WINDOW, WIDTH = 8, 32


def write_gemma(path):
    """A random Gemma 3 whose tokens are bytes. The first of its two layers has a window."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "gemma3")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256])
    sizes = {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "context_length": 512}
    sizes |= {"block_count": 2, "attention.head_count": 1, "attention.sliding_window": WINDOW}
    for key, size in (sizes | {"attention.sliding_window_pattern": 2}).items():
        writer.add_uint32(f"gemma3.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    norms = ["attn", "ffn", "attn_q", "attn_k", "post_attention", "post_ffw"]
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {"token_embd": (len(tokens), WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{n}.{name}_norm": (WIDTH,) for n in range(2) for name in norms}
    shapes |= {f"blk.{n}.{name}": (WIDTH, WIDTH) for n in range(2) for name in matrices}
    for name, shape in shapes.items():
        weight = rng.normal(0, 0.2, shape) if shape[1:] else np.ones(shape)
        writer.add_tensor(f"{name}.weight", weight.astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def last_logits(prompts, cache=None):
    """Send the prompts in turn, and return the logits that follow the last."""
    model, seen = Llama(MODEL, n_threads=1, n_threads_batch=1, verbose=False), []
    model.set_cache(cache)

    def record(tokens, logits):
        seen.append(logits.copy())
        return logits

    for prompt in prompts:
        model.create_completion(prompt, max_tokens=1, logits_processor=[record])
    return seen[-1]


def a_restored_state_is_cut_back_behind_its_window():
    """Chat A, chat B, A again with more, and then a prompt that shares only A's start."""
    a, b = list(range(100, 140)), list(range(200, 240))
    prompts = [a, b, [*a, *range(50, 70)], [*a[:20], 60]]
    cold = last_logits(prompts[-1:])
    assert np.abs(last_logits(prompts) - cold).max() < 0.05  # without the cache it is right
    return np.abs(last_logits(prompts, LlamaRAMCache()) - cold).max() > 0.5


with tempfile.TemporaryDirectory() as folder:
    write_gemma(MODEL := os.path.join(folder, "gemma.gguf"))
    for fault in (a_restored_state_is_cut_back_behind_its_window,):
        print("present" if fault() else "absent ", fault.__name__)
