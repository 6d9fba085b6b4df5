"""Models that run some of their layers several times for each token.

Each pass computes other keys and values, so it needs layers of its own in the cache. Those come
after the model's own, pass by pass, as in transformers, vLLM and llama.cpp.
"""

from collections.abc import Callable
from dataclasses import replace

from kvcache._util import inputs
from kvcache.errors import UnsupportedError
from kvcache.layers import Attention, Layer
from kvcache.models.fields import MAX_LAYERS, Fields

Loop = Callable[[Fields, list[Layer]], list[Layer]]
"""From a config and the model's own layers, the layers of the cache."""


def whole(name: str) -> Loop:
    """All the layers run as many times as the field `name` says."""
    return lambda fields, layers: repeated(layers, layers, fields.size(name))


def repeated(layers: list[Layer], again: list[Layer], passes: int) -> list[Layer]:
    count = len(layers) + len(again) * (passes - 1)
    inputs.integer("the number of layers in all passes", count, 0, MAX_LAYERS)
    return layers + again * (passes - 1)


def loop_coder(fields: Fields, layers: list[Layer]) -> list[Layer]:
    """Later passes read the first one's rows, and keep only a window of their own."""
    window = fields.size("loop_window_size", default=64)
    later = [replace(x, window=window) if isinstance(x, Attention) else x for x in layers]
    return repeated(layers, later, fields.size("loop_num", default=2))


def dory(fields: Fields, layers: list[Layer]) -> list[Layer]:
    """The middle layers loop. Its config lists each MLP as a layer, and those are left out."""
    first, last = (fields.size(f"n_{x}_layers", default=8, least=0) for x in ("input", "output"))
    count = fields.size("n_recurrent_layers", default=max(len(layers) - first - last, 0), least=0)
    passes = fields.size("n_recurrent_loops", default=2)
    mode = fields.get("recurrent_kv_cache_mode", default="per_loop")
    if mode not in ("per_loop", "last_loop"):
        raise UnsupportedError(f"recurrent_kv_cache_mode={mode!r} is not understood")
    again = layers[first : first + count] if mode == "per_loop" else []
    return [layer for layer in repeated(layers, again, passes) if layer]


def inkling(fields: Fields, layers: list[Layer]) -> list[Layer]:
    """A range of layers loops. Its settings are in `loop_config`, or flat under other names."""
    nested = Fields(fields.mapping("loop_config"))
    start, end, passes = (
        nested.size(inner, default=fields.size(flat, default=default))
        for inner, flat, default in (
            ("core_start", "loop_layer_index_start", 6),
            ("core_end", "loop_layer_index_end", 18),
            ("num_passes", "loop_num_passes", 3),
        )
    )
    return repeated(layers, layers[start:end], passes)
