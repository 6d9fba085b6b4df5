"""mlx-lm's cache layers, driven as its models drive them, under its server's prompt cache.

A sequence is a list of layers. It comes from the prompt cache, and goes there when it ends.
"""

import copy
import importlib.metadata
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.layers import Attention, Layer, Recurrent

mx, base, caches = (
    require(name, "mlx-lm") for name in ("mlx.core", "mlx_lm.models.base", "mlx_lm.models.cache")
)

_DIM, _ENTRIES = 32, 4
_FULL, _WINDOW, _CHUNK = (
    Attention(1, _DIM),
    Attention(1, _DIM, window=8),
    Attention(1, _DIM, chunk=8),
)
_STATE = Recurrent({"state": (4,)})


class MlxLm(Adapter):
    setups = (
        Setup([_FULL]),
        Setup([_FULL], tolerance=0.02, options={"kv_bits": 8}),
        Setup([_WINDOW, _FULL]),
        Setup([_CHUNK, _FULL]),
        Setup([_STATE, _FULL]),
        Setup([_WINDOW], sinks=4),  # what `max_kv_size=12` makes of a full layer
    )
    examples = 120
    empty_sequences = False
    engine = f"mlx-lm {importlib.metadata.version('mlx-lm')}"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.prompt_cache = self._new_prompt_cache(_ENTRIES)
        self.live: dict[int, list[Any]] = {}
        self.keys: dict[int, tuple[str | None, list[int]]] = {}  # the model, and the tokens

    def _new_prompt_cache(self, entries: int) -> Any:
        return caches.LRUPromptCache(entries)

    def _layer(self, layer: Layer) -> Any:
        if not isinstance(layer, Attention):
            return caches.ArraysCache(1)
        if layer.window:
            return caches.RotatingKVCache(layer.window + self.setup.sinks, self.setup.sinks)
        if bits := self.setup.options.get("kv_bits"):
            return caches.QuantizedKVCache(_DIM, bits)
        return caches.ChunkedKVCache(layer.chunk) if layer.chunk else caches.KVCache()

    def begin(self, seq: int, prompt: list[int], adapter: str | None = None) -> int:
        layers, rest = self.prompt_cache.fetch_nearest_cache(adapter, prompt)
        hit = len(prompt) - len(rest)
        self.live[seq] = layers or [self._layer(layer) for layer in self.setup.layers]
        self.keys[seq] = adapter, prompt[:hit]
        return hit

    def step(self, feed: Feed) -> dict[int, Any]:
        if feed.start + len(feed.tokens) > self.setup.capacity:
            raise Refused("beyond the context")
        (out,) = self._forward(self.live[feed.seq], [feed])
        self.keys[feed.seq][1].extend(feed.tokens)
        return out

    def batch(self, feeds: list[Feed]) -> list[dict[int, Any]]:
        """As its batch generator does: merge the sequences, pad their tokens, and part them."""
        columns = list(zip(*(self.live[feed.seq] for feed in feeds), strict=True))
        merges = [self._merge_function(column[0]) for column in columns]
        if self.setup.sinks or not all(merges):
            raise Refused("the server would not batch these layers")
        merged = [merge(column) for merge, column in zip(merges, columns, strict=True)]
        lengths = [len(feed.tokens) for feed in feeds]
        padding = [max(lengths) - length for length in lengths]
        padded = merged if any(padding) else []
        for layer in padded:
            layer.prepare(lengths=lengths, right_padding=padding)
        out = self._forward(merged, feeds)
        for layer in padded:
            layer.finalize()
        for row, feed in enumerate(feeds):
            self.live[feed.seq] = [layer.extract(row) for layer in merged]
            self.keys[feed.seq][1].extend(feed.tokens)
        return out

    def _merge_function(self, layer: Any) -> Any:
        return getattr(layer, "merge", None)

    def _forward(self, layers: list[Any], feeds: list[Feed]) -> list[dict[int, Any]]:
        results: list[dict[int, Any]] = [{} for _ in feeds]
        for number, (layer, theirs) in enumerate(zip(self.setup.layers, layers, strict=True)):
            if isinstance(layer, Attention):
                q, k, v = (_stacked([getattr(f, name)[number] for f in feeds]) for name in "qkv")
                mask = self._mask(layer, theirs, q.shape[2])
                out = base.scaled_dot_product_attention(
                    q, *theirs.update_and_fetch(k, v), theirs, _DIM**-0.5, mask
                )
                for result, feed, own in zip(results, feeds, np.array(out), strict=True):
                    result[number] = own.swapaxes(0, 1)[: len(feed.tokens)]
            else:
                new = [f.advance(number, _state(theirs, row)) for row, f in enumerate(feeds)]
                theirs[0] = mx.array(np.stack([state["state"] for state in new]))
                theirs.advance(max(len(feed.tokens) for feed in feeds))
        return results

    def _mask(self, layer: Attention, theirs: Any, count: int) -> Any:
        if not layer.chunk:
            return theirs.make_mask(
                count, return_array=False, window_size=None if self.setup.sinks else layer.window
            )
        theirs.maybe_trim_front()  # the rest is how its Llama 4 builds the mask
        rows = mx.arange(theirs.start_position, theirs.offset + count)
        queries = rows[-count:, None]
        return (rows <= queries) & (rows // layer.chunk == queries // layer.chunk)

    def fork(self, seq: int, new: int) -> None:
        self.live[new], self.keys[new] = copy.deepcopy((self.live[seq], self.keys[seq]))

    def truncate(self, seq: int, length: int) -> None:
        if not caches.can_trim_prompt_cache(self.live[seq]):
            raise Refused("can_trim_prompt_cache is false")
        _, tokens = self.keys[seq]
        caches.trim_prompt_cache(self.live[seq], len(tokens) - length)
        del tokens[length:]

    def release(self, seq: int) -> None:
        layers, (model, tokens) = self.live.pop(seq), self.keys.pop(seq)
        if tokens:
            self.prompt_cache.insert_cache(model, tokens, layers)

    def save(self, seq: int) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "cache.safetensors")
            caches.save_prompt_cache(str(path), self.live[seq])
            return path.read_bytes(), copy.deepcopy(self.keys[seq])

    def restore(self, new: int, saved: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "cache.safetensors")
            path.write_bytes(saved[0])
            self.live[new] = caches.load_prompt_cache(str(path))
            mx.eval([layer.state for layer in self.live[new]])  # it reads the file lazily
        self.keys[new] = copy.deepcopy(saved[1])

    def state(self, seq: int, layer: int) -> Mapping[str, Array] | None:
        return _state(self.live[seq][layer], 0)


def _stacked(parts: list[Array]) -> Any:
    """[sequences, heads, tokens, dim], with zeros after the shorter ones."""
    longest = max(map(len, parts))
    padded = [np.pad(part, [(0, longest - len(part)), (0, 0), (0, 0)]) for part in parts]
    return mx.array(np.stack(padded).swapaxes(1, 2))


def _state(layer: Any, row: int) -> Mapping[str, Array] | None:
    return None if layer[0] is None else {"state": np.array(layer[0][row])}
