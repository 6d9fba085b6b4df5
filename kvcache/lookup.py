"""Find the storage behind a layer number that a caller gave, or say why there is none."""

from typing import cast

from kvcache._util import inputs
from kvcache.core.manager import Manager
from kvcache.core.track import Track
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Recurrent, Shared
from kvcache.pools.attention import AttentionHolding, AttentionPool
from kvcache.pools.recurrent import RecurrentHolding


def attention_layer(manager: Manager, layer: int) -> tuple[int, list[AttentionPool]]:
    """The layer that stores the rows which `layer` attends on, and the pools that they are in.

    A second pool has the recent ones again, exactly.
    """
    number, kind = _layer(manager, layer)
    if isinstance(kind, Shared):
        number = kind.source
    elif not isinstance(kind, Attention):
        what = "is recurrent: use state()" if kind else "caches nothing"
        raise InvalidInputError(f"layer {number} has no keys or values; it {what}")
    return number, cast("list[AttentionPool]", manager.pools_of[number])


def attention_holding(track: Track, pool: AttentionPool) -> AttentionHolding:
    return cast("AttentionHolding", track.holdings[pool])


def recurrent_layer(manager: Manager, track: Track, layer: int) -> tuple[int, RecurrentHolding]:
    number, kind = _layer(manager, layer)
    if not isinstance(kind, Recurrent):
        raise InvalidInputError(f"layer {number} is not recurrent, so it has no state")
    return number, cast("RecurrentHolding", track.holdings[manager.pools_of[number][0]])


def _layer(manager: Manager, layer: int) -> tuple[int, Layer]:
    number = inputs.integer("layer", layer, 0, len(manager.layers) - 1)
    if not manager.settings.tensors:
        raise UnsupportedError("this cache has tensors=False, so it has no rows and no state")
    return number, manager.layers[number]
