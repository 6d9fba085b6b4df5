"""The cache that the guide builds, finished. `kvcache.exercises.sources` cuts starters from it."""
