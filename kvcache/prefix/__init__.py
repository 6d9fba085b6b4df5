"""Prefix reuse: what identifies a prefix, where its cells are, and what to evict. No tensors."""
