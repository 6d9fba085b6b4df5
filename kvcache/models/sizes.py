"""What a cache would take, in this library or in llama.cpp."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from kvcache._util.inputs import MAX_ID
from kvcache.core.pools import PoolLayout
from kvcache.core.settings import Settings
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Recurrent, checked_layers
from kvcache.models.fields import Architecture
from kvcache.stats import PoolKind, PoolStats
from kvcache.tensors.formats.table import named
from kvcache.tensors.layout import CacheLayout

_LLAMA_CPP_WINDOWS = (
    "gemma",
    "gpt_oss",
    "gpt-oss",
    "gptoss",
    "llama4",
)  # it keeps any other model whole
_LLAMA_CPP_PADDING = 256


@dataclass(frozen=True)
class Plan:
    """`nbytes` and `pools` are what `stats()` would say of the new cache."""

    nbytes: int
    pools: tuple[PoolStats, ...]
    checkpoint_bytes: int
    """The part of `nbytes` that `checkpoints=0` would save."""


def plan(layers: Iterable[Layer], capacity: int, **cache_arguments: Any) -> Plan:
    """The sizes of `Cache(layers, capacity, **cache_arguments)`, with nothing allocated."""
    if unknown := set(cache_arguments) - {field.name for field in dataclasses.fields(Settings)}:
        raise InvalidInputError(f"a cache has no setting {min(unknown)!r}")
    layers, settings = checked_layers(layers), Settings(capacity, **cache_arguments)
    whole, bare = (
        _plan(map(layout.stats, layout.pools))
        for layout in (CacheLayout(layers, s) for s in (settings, replace(settings, checkpoints=0)))
    )
    return replace(whole, checkpoint_bytes=whole.nbytes - bare.nbytes)


def plan_llama_cpp(model: Architecture, capacity: int, **cache_arguments: Any) -> Plan:
    """What llama.cpp allocates, with a unified cache and no `swa_full`."""
    settings = Settings(capacity, **cache_arguments)
    if settings.exact_recent or "checkpoints" in cache_arguments:
        raise UnsupportedError("llama.cpp's cache has no exact_recent and reserves no checkpoints")
    for name in (settings.k, settings.v):
        if named(name).rotated:
            raise UnsupportedError(f"llama.cpp has no {name}")

    def theirs(layer: Layer) -> Layer:
        if isinstance(layer, Recurrent):  # it leaves out the column that the next token pushes out
            channels, width = layer.shapes["conv"]
            return Recurrent({**layer.shapes, "conv": (channels, max(width - 1, 1))})
        if isinstance(layer, Attention) and not model.family.startswith(_LLAMA_CPP_WINDOWS):
            return replace(layer, window=None, chunk=None)
        return layer

    def size(pool: PoolLayout) -> int:
        if pool.kind is PoolKind.RECURRENT:
            return settings.sequences
        cells = min(
            capacity, (pool.visibility.limit or capacity) * settings.sequences + settings.max_batch
        )
        return -(-cells // _LLAMA_CPP_PADDING) * _LLAMA_CPP_PADDING

    apart = CacheLayout(tuple(map(theirs, model.layers)), replace(settings, capacity=2**63))
    return _plan(apart.stats(replace(pool, size=size(pool))) for pool in apart.pools)


def longest_context(nbytes_at: Callable[[int], int], room: int) -> int | None:
    """The greatest capacity that fits in `room` bytes: 0 if none does, None if any does."""
    if nbytes_at(MAX_ID) <= room:
        return None
    fits, spills = 0, MAX_ID
    while spills - fits > 1:
        middle = (fits + spills) // 2
        fits, spills = (middle, spills) if nbytes_at(middle) <= room else (fits, middle)
    return fits


def _plan(pools: Iterable[PoolStats]) -> Plan:
    stats = tuple(pools)
    return Plan(sum(pool.nbytes for pool in stats), stats, checkpoint_bytes=0)
