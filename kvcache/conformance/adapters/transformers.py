"""transformers' own cache layers, driven as its models drive them. One `Cache` is one sequence."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.layers import Attention, Layer, Recurrent

torch = require("torch", "transformers")
transformers = require("transformers", "transformers")
caches = require("transformers.cache_utils", "transformers")

_FULL, _WINDOW = Attention(1, 8), Attention(1, 8, window=4)
_LINEAR = Recurrent({"state": (1, 4, 4)})
_MIXES: list[list[Layer]] = [[_FULL], [_WINDOW], [_FULL, _WINDOW], [_FULL, _LINEAR]]


class Transformers(Adapter):
    setups = tuple(
        Setup(layers, 64, options={"kind": kind})
        for layers in _MIXES
        for kind in ("dynamic", "static", "recording")
    )
    engine = f"transformers {transformers.__version__}"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.kind = setup.options["kind"]
        self.live: dict[int, Any] = {}

    def _layer(self, layer: Layer) -> Any:
        if not isinstance(layer, Attention):
            return caches.LinearAttentionLayer()
        growth = "Static" if self.kind == "static" else "Dynamic"
        name = f"{growth}SlidingWindow" if layer.window else growth
        sizes = {"max_cache_len": self.setup.capacity, "sliding_window": layer.window}
        return getattr(caches, f"{name}Layer")(**sizes)

    def begin(self, seq: int) -> None:
        self.live[seq] = caches.Cache(layers=[self._layer(layer) for layer in self.setup.layers])
        if self.kind == "recording":  # as assisted decoding does, to be able to crop
            self.live[seq].activate_past_recording()

    def step(self, feed: Feed) -> dict[int, Array]:
        if feed.start + len(feed.tokens) > self.setup.capacity:
            raise Refused("beyond max_cache_len")
        out, count = {}, len(feed.tokens)
        for number, layer in enumerate(self.setup.layers):
            theirs = self.live[feed.seq].layers[number]
            if isinstance(layer, Attention):
                offset = int(theirs.get_mask_sizes(count)[1])
                new = (
                    torch.tensor(half[number]).transpose(0, 1)[None] for half in (feed.k, feed.v)
                )
                k, v = theirs.update(*new)
                out[number] = _attend(feed.q[number], k, v, feed.start - offset, layer)
            else:
                state = feed.advance(number, self.state(feed.seq, number))["state"]
                theirs.update_conv_state(torch.zeros(1, 1, count), conv_kernel_size=4)
                theirs.update_recurrent_state(torch.tensor(state)[None])
        return out

    def fork(self, seq: int, new: int) -> None:
        self.live[new] = copy.deepcopy(self.live[seq])

    def truncate(self, seq: int, length: int) -> None:
        if not self.live[seq].is_croppable:
            raise Refused("is_croppable is false")
        if length < self.length(seq):
            try:
                self.live[seq].crop(length - self.length(seq))
            except RuntimeError as error:
                raise Refused(str(error)) from error

    def release(self, seq: int) -> None:
        del self.live[seq]

    def length(self, seq: int) -> int:
        return int(self.live[seq].get_seq_length())

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        theirs = self.live[seq].layers[layer]
        if not (count := int(theirs.get_seq_length())):
            return np.empty(0), np.empty(0)
        k, v = (half[0, :, :count].transpose(0, 1).numpy() for half in (theirs.keys, theirs.values))
        return k, v

    def state(self, seq: int, layer: int) -> Mapping[str, Array] | None:
        state = self.live[seq].layers[layer].recurrent_states[0]
        return None if state is None else {"state": state[0].numpy()}


def _attend(q: Array, k: Any, v: Any, first: int, layer: Attention) -> Array:
    """Attention on what `update` returned, in which the first query is row `first`."""
    distance = torch.arange(first, first + len(q))[:, None] - torch.arange(k.shape[2])
    mask = (distance >= 0) & (distance < (layer.window or 2**31))
    queries = torch.tensor(q).transpose(0, 1)[None]
    out = torch.nn.functional.scaled_dot_product_attention(queries, k, v, mask, enable_gqa=True)
    return np.array(out[0].transpose(0, 1).tolist())
