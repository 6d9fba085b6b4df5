"""Speed and memory, measured in turns with a peer in one run. See docs/benchmarks.md."""
