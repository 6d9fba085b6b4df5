"""Run a trace of requests through the prefix index and its eviction, with no tensors."""
