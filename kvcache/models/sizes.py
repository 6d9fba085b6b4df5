"""What a cache would take."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from kvcache._util.inputs import MAX_ID
from kvcache.core.settings import Settings
from kvcache.errors import InvalidInputError
from kvcache.layers import Layer, checked_layers
from kvcache.models.fields import Compressed
from kvcache.stats import PoolKind, PoolStats
from kvcache.tensors.formats.table import fitting
from kvcache.tensors.layout import CacheLayout


@dataclass(frozen=True)
class Plan:
    """`nbytes` and `pools` are what `stats()` would say of the new cache."""

    nbytes: int
    pools: tuple[PoolStats, ...]
    checkpoint_bytes: int
    """The part of `nbytes` that `checkpoints=0` would save."""


@dataclass(frozen=True)
class CompressedPool(PoolStats):
    """A full pool in which a cell is one row for several tokens."""

    tokens_per_row: int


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


def plan_compressed(rows: Iterable[Compressed], capacity: int, format: str) -> Plan:
    """A pool for each number of tokens that a row stands for."""
    by_tokens: dict[int, list[Compressed]] = {}
    for each in rows:
        by_tokens.setdefault(each.tokens, []).append(each)
    pools = []
    for tokens, kept in sorted(by_tokens.items()):
        size, layers = -(-capacity // tokens), tuple(dict.fromkeys(each.layer for each in kept))
        each_row = sum(fitting(format, x.dim, "compressed rows").row_bytes(x.dim) for x in kept)
        counts = size, 0, 0, size, size * each_row
        pools.append(CompressedPool(PoolKind.FULL, layers, (format,), *counts, tokens))
    return plan_of(pools)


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
