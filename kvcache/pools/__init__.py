"""Pools: cells and tensors for the layers that share a rule for what a query sees."""
