"""What a cache would take."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from kvcache._util.inputs import MAX_ID
from kvcache.core.settings import Settings
from kvcache.errors import InvalidInputError
from kvcache.layers import Layer, checked_layers
from kvcache.stats import PoolStats
from kvcache.tensors.layout import CacheLayout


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
        plan_of(map(layout.stats, layout.pools))
        for layout in (CacheLayout(layers, s) for s in (settings, replace(settings, checkpoints=0)))
    )
    return replace(whole, checkpoint_bytes=whole.nbytes - bare.nbytes)


def longest_context(nbytes_at: Callable[[int], int], room: int) -> int | None:
    """The greatest capacity that fits in `room` bytes: 0 if none does, None if any does."""
    if nbytes_at(MAX_ID) <= room:
        return None
    fits, spills = 0, MAX_ID
    while spills - fits > 1:
        middle = (fits + spills) // 2
        fits, spills = (middle, spills) if nbytes_at(middle) <= room else (fits, middle)
    return fits


def plan_of(pools: Iterable[PoolStats]) -> Plan:
    stats = tuple(pools)
    return Plan(sum(pool.nbytes for pool in stats), stats, checkpoint_bytes=0)
