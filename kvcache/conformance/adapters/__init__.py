"""Adapters for real caches. Each is imported only when it is the target."""
