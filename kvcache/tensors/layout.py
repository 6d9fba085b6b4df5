"""The format of each layer's rows, and so the bytes of each pool. Nothing is allocated here.

The planner and the cache both size themselves with this, so they cannot disagree.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from kvcache.cells.array import BYTES_PER_PAGE
from kvcache.core.layout import lay_out
from kvcache.core.pools import PoolLayout
from kvcache.core.settings import Settings, TensorMode
from kvcache.layers import (
    Attention,
    Layer,
    Recurrent,
    attention_layers,
    recurrent_layers,
    value_dim,
)
from kvcache.stats import PoolKind, PoolStats
from kvcache.tensors.formats.base import Format
from kvcache.tensors.formats.table import fitting, named


@dataclass(frozen=True)
class RowFormat:
    """An attention layer with its formats settled. A latent layer has no `v`."""

    layer: Attention
    k: Format
    v: Format | None
    unit: int = 1
    """A latent value is read from a multiple of this many values into its key."""

    def exact(self) -> "RowFormat":
        """The same rows with f16 in place of each quantised format."""
        k, v = (each if not each or each.exact else named("f16") for each in (self.k, self.v))
        return replace(self, k=k or self.k, v=v)

    @property
    def cell_bytes(self) -> int:
        value_bytes = self.v.row_bytes(value_dim(self.layer)) if self.v else 0
        return self.layer.kv_heads * (self.k.row_bytes(self.layer.head_dim) + value_bytes)


class CacheLayout:
    """The `pools` of a model under some settings, and what a cell of each one holds."""

    def __init__(self, layers: tuple[Layer, ...], settings: Settings) -> None:
        self.layers, self.settings = layers, settings
        k, v = named(settings.k).name, named(settings.v).name
        self.formats = {
            number: _row_format(number, layer, k, v)
            for number, layer in attention_layers(layers).items()
        }
        self.recurrent = recurrent_layers(layers)
        quantised = [number for number, each in self.formats.items() if each.exact() != each]
        self.pools = lay_out(layers, settings, quantised)
        self.learnt: dict[int, Any] = {}
        """For each quantised layer, what the calibration knows of it, if there is one."""
        if settings.calibration is not None:
            learnt = settings.calibration.for_layers(layers, settings.model_id)
            self.learnt = {number: learnt[number] for number in quantised}

    def rows(self, pool: PoolLayout) -> dict[int, RowFormat]:
        """By layer, the rows that a pool has."""
        if pool.kind is PoolKind.RECURRENT:
            return {}
        exact = pool.visibility.recent
        return {n: self.formats[n].exact() if exact else self.formats[n] for n in pool.layers}

    def states(self, pool: PoolLayout) -> dict[int, Recurrent]:
        """By layer, the states that a pool has."""
        return self.recurrent if pool.kind is PoolKind.RECURRENT else {}

    def cell_bytes(self, pool: PoolLayout) -> int:
        shapes = (shape for layer in self.states(pool).values() for shape in layer.shapes.values())
        row_bytes = sum(row.cell_bytes for row in self.rows(pool).values())
        return row_bytes + 4 * sum(map(math.prod, shapes))

    def stats(self, pool: PoolLayout) -> PoolStats:
        """What `Cache.stats` says of the pool while it is empty."""
        names = [each.name for row in self.rows(pool).values() for each in (row.k, row.v) if each]
        return PoolStats(
            kind=pool.kind,
            layers=pool.layers,
            formats=tuple(dict.fromkeys(names or ["f32"])),
            size=pool.size,
            used=0,
            cached=0,
            free=pool.size,
            nbytes=pool.size * self.cell_bytes(pool),
        )

    @property
    def allocated_bytes(self) -> int:
        """What the cache itself will take: its books, and its tensors if they are its own."""
        books = sum(pool.size // pool.page_size * BYTES_PER_PAGE for pool in self.pools)
        if self.settings.mode is not TensorMode.OWN:
            return books
        return books + sum(pool.size * self.cell_bytes(pool) for pool in self.pools)


def _row_format(number: int, layer: Attention, k: str, v: str) -> RowFormat:
    keys = fitting(k if layer.k is None else layer.k, layer.head_dim, f"the keys of layer {number}")
    if layer.latent:
        return RowFormat(layer, keys, None, unit=keys.blocking(layer.head_dim)[0])
    v = v if layer.v is None else layer.v
    return RowFormat(layer, keys, fitting(v, value_dim(layer), f"the values of layer {number}"))
