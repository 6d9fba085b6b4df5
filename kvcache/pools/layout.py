"""Which pools a model needs, and how large each is. Nothing is allocated here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from kvcache.cells import array, ledger
from kvcache.layers import Attention, Layer, Recurrent, value_dim
from kvcache.pools.reach import EVERYTHING, Reach
from kvcache.settings import Settings
from kvcache.stats import PoolKind, PoolStats
from kvcache.tensors.formats.base import Format
from kvcache.tensors.formats.table import fitting, named


@dataclass(frozen=True)
class RowLayout:
    """An attention layer with its formats settled. A latent layer has no `v`."""

    layer: Attention
    k: Format
    v: Format | None
    unit: int = 1
    """A latent value is read from a multiple of this many values into its key."""

    def exact(self) -> "RowLayout":
        """The same rows with f16 in place of each quantised format."""
        k, v = (each if not each or each.exact else named("f16") for each in (self.k, self.v))
        return replace(self, k=k or self.k, v=v)

    @cached_property
    def reach(self) -> Reach:
        return Reach(self.layer.window, self.layer.chunk)

    @property
    def cell_bytes(self) -> int:
        value_bytes = self.v.row_bytes(value_dim(self.layer)) if self.v else 0
        return self.layer.kv_heads * (self.k.row_bytes(self.layer.head_dim) + value_bytes)


@dataclass(frozen=True)
class PoolLayout:
    """A pool of `size` cells for `rows`, or of `size` slots for `states`, by layer number."""

    kind: PoolKind
    size: int
    reach: Reach
    rows: Mapping[int, RowLayout]
    states: Mapping[int, Recurrent]

    @property
    def nbytes(self) -> int:
        shapes = (shape for layer in self.states.values() for shape in layer.shapes.values())
        row_bytes = sum(row.cell_bytes for row in self.rows.values())
        return self.size * (row_bytes + 4 * sum(map(math.prod, shapes)))

    @property
    def bookkeeping_bytes(self) -> int:
        return self.size * (array.BYTES_PER_CELL if self.rows else ledger.BYTES_PER_CELL)

    def stats(self, used: int = 0, cached: int = 0) -> PoolStats:
        names = [format.name for row in self.rows.values() for format in (row.k, row.v) if format]
        return PoolStats(
            kind=self.kind,
            layers=(*self.rows, *self.states),
            formats=tuple(dict.fromkeys(names or ["f32"])),
            size=self.size,
            used=used,
            cached=cached,
            free=self.size - used - cached,
            nbytes=self.nbytes,
        )


def lay_out(layers: tuple[Layer, ...], settings: Settings) -> tuple[PoolLayout, ...]:
    """The full pool, each window's or chunk's, the exact rows', the states'."""
    rows = {
        number: _row_layout(number, layer, settings)
        for number, layer in enumerate(layers)
        if isinstance(layer, Attention)
    }
    has_full = any(row.reach == EVERYTHING for row in rows.values())
    groups: dict[Reach, dict[int, RowLayout]] = {EVERYTHING: {}} if has_full else {}
    for number, row in rows.items():
        saves_nothing = has_full and _cells(row.reach, settings) >= settings.capacity
        groups.setdefault(EVERYTHING if saves_nothing else row.reach, {})[number] = row
    if settings.exact_recent and (
        exact := {n: r.exact() for n, r in rows.items() if r.exact() != r}
    ):
        groups[Reach(recent=settings.exact_recent)] = exact
    pools = [
        PoolLayout(_kind(reach), _cells(reach, settings), reach, group, {})
        for reach, group in groups.items()
    ]
    if states := {n: layer for n, layer in enumerate(layers) if isinstance(layer, Recurrent)}:
        slots = 2 * settings.sequences + settings.checkpoints  # a step keeps the old state too
        pools.append(PoolLayout(PoolKind.RECURRENT, slots, EVERYTHING, {}, states))
    return tuple(pools)


def _kind(reach: Reach) -> PoolKind:
    return PoolKind.CHUNK if reach.chunk else PoolKind.WINDOW if reach.limit else PoolKind.FULL


def _cells(reach: Reach, settings: Settings) -> int:
    if reach.limit is None:
        return settings.capacity
    holders = settings.sequences + settings.checkpoints
    return holders * (reach.limit + settings.rewind) + settings.max_batch


def _row_layout(number: int, layer: Attention, settings: Settings) -> RowLayout:
    k_name = settings.k if layer.k is None else layer.k
    v_name = settings.v if layer.v is None else layer.v
    k = fitting(k_name, layer.head_dim, f"the keys of layer {number}")
    if layer.latent:
        return RowLayout(layer, k, None, unit=k.blocking(layer.head_dim)[0])
    return RowLayout(layer, k, fitting(v_name, value_dim(layer), f"the values of layer {number}"))
