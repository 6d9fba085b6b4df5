"""mlx-lm's cache layers and prompt cache, from 0.28 to 0.32."""

from mlx_lm import server

from kvcache.conformance import Refused
from kvcache.conformance.adapters import mlx_lm as current
from kvcache.conformance.adapters.mlx_lm import caches

if not hasattr(caches.ArraysCache, "advance"):  # it came with batches of recurrent layers
    caches.ArraysCache.advance = lambda layer, count: None


class MlxLm(current.MlxLm):
    def _new_prompt_cache(self, entries):
        return server.LRUPromptCache(entries)

    def _merge_function(self, layer):
        """0.29 has `merge` on the batched classes, and not on the layers."""
        names = {"KVCache": "BatchKVCache", "RotatingKVCache": "BatchRotatingKVCache"}
        batched = getattr(caches, names.get(type(layer).__name__, ""), None)
        return getattr(layer, "merge", None) or getattr(batched, "merge", None)

    def batch(self, feeds):
        if not hasattr(caches.KVCache, "merge") and not any(feed.start for feed in feeds):
            raise Refused("0.29 merges layers only if some sequence has a past")
        return super().batch(feeds)


class LayersAlone(current.MlxLm):
    """0.28 has no prompt cache for several prompts, and cannot merge layers into a batch."""

    batch = None

    def _new_prompt_cache(self, entries):
        return None

    def begin(self, seq):
        self.live[seq] = [self._layer(layer) for layer in self.setup.layers]
        self.keys[seq] = None, []

    def release(self, seq):
        del self.live[seq], self.keys[seq]
