"""All the tensors of a cache, by pool and by layer.

A row never changes while anyone but its writer holds its cell. The books see to that.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from kvcache._util import machine
from kvcache._util.arrays import Floats
from kvcache.cells.positions import Positions
from kvcache.cells.table import Span
from kvcache.core.layout import AttentionBinding, Bindings
from kvcache.core.pools import Pool, Visibility
from kvcache.core.settings import MOST_THREADS, TensorMode
from kvcache.errors import UnsupportedError
from kvcache.tensors.layout import CacheLayout
from kvcache.tensors.rows import Rows
from kvcache.tensors.sources import calibrated_positions
from kvcache.tensors.states import StateSlots
from kvcache.tensors.transfer import Mover, OwnTransfer, require_methods

if TYPE_CHECKING:
    from kvcache.tensors.calibrated import Calibrated


class Tensors:
    """Owns every layer's `rows` and `states`. It has none unless the tensors are the cache's."""

    def __init__(self, layout: CacheLayout, pools: list[Pool]) -> None:
        self.layout, self.pools, self.mode = layout, pools, layout.settings.mode
        self.is_own = self.mode is TensorMode.OWN
        self.bindings = Bindings(layout.layers, pools)
        self.threads = layout.settings.threads or min(machine.processors(), MOST_THREADS)
        self.formats = {pool: layout.rows(pool.layout) for pool in pools}
        self.rows: dict[Pool, dict[int, Rows]] = {pool: {} for pool in pools}
        self.states: dict[Pool, dict[int, StateSlots]] = {pool: {} for pool in pools}
        self.calibrated = _calibrated(layout)
        for pool in pools if self.is_own else ():
            for number, format in self.formats[pool].items():
                calibrated = None if pool.visibility.recent else self.calibrated.get(number)
                self.rows[pool][number] = Rows(format, pool.layout.size, calibrated)
            for number, layer in layout.states(pool.layout).items():
                self.states[pool][number] = StateSlots(layer, pool.layout.size)
        if layout.settings.transfer is not None:
            require_methods(layout.settings.transfer, layout)

    @cached_property
    def movers(self) -> dict[Pool, Mover]:
        """For files and stores, once `require_transfer` has passed."""
        engine = self.layout.settings.transfer
        own = {pool: OwnTransfer(self.rows[pool], self.states[pool]) for pool in self.pools}
        return {p: Mover(self.layout, p.layout, own[p] if self.is_own else engine) for p in own}

    def require_transfer(self, call: str) -> None:
        if not self.is_own and self.layout.settings.transfer is None:
            way_out = "; give the cache a transfer" if self.mode is TensorMode.EXTERNAL else ""
            raise UnsupportedError(f"{self.absent(call)}{way_out}")

    def require_own(self, call: str) -> None:
        if not self.is_own:
            raise self.absent(call)

    def require_elsewhere(self, call: str) -> None:
        if self.is_own:
            raise self.present(call)

    def present(self, call: str) -> UnsupportedError:
        """The error for a call that only an engine with its own tensors can use."""
        return UnsupportedError(
            f"{call} is for an engine with its own tensors, and this cache has "
            f'tensors={self.mode.value}; make it with tensors="external"'
        )

    def absent(self, call: str) -> UnsupportedError:
        """The error for a call that needs the bytes, when they are elsewhere or nowhere."""
        if self.mode is TensorMode.NONE:
            return UnsupportedError(f"{call} needs rows or states, and tensors=False keeps none")
        return UnsupportedError(
            f'{call} needs rows or states, and with tensors="external" only your engine has them'
        )

    def require_uncalibrated(self, call: str) -> None:
        if self.calibrated:
            raise UnsupportedError(
                f"{call} would move keys that a calibration has stored for their positions; "
                "truncate and step the rest again, or leave the calibration out"
            )

    def read(
        self, layer: int, held: Callable[[Pool, Visibility], Span], runs: Positions
    ) -> tuple[Floats, Floats]:
        """A layer's keys and values. `held` gives the cells that a mask sees in a pool."""
        binding = self.bindings.attention(layer)
        start, cells = held(binding.pool, binding.visibility)
        k, v = self.read_cells(binding, Span(start, cells), runs)
        if exact := binding.exact:
            newer = held(exact, exact.visibility).between(start, start + len(cells)).cells
            last = slice(len(cells) - len(newer), None)
            k[last], v[last] = self.rows[exact][binding.source].read(newer)
        return k, v

    def read_cells(
        self, binding: AttentionBinding, span: Span, runs: Positions
    ) -> tuple[Floats, Floats]:
        """The keys and values of some of a sequence's tokens, in the layer's own pool."""
        k, v = self.rows[binding.pool][binding.source].read(span.cells)
        if calibrated := self.calibrated.get(binding.source):
            return calibrated.restored(k, v, calibrated_positions(runs, span.start, span.stop))
        return k, v

    def close(self) -> None:
        """Give the memory back."""
        for pool in self.pools:
            self.rows[pool].clear()
            self.states[pool].clear()


def _calibrated(layout: CacheLayout) -> "dict[int, Calibrated]":
    """By number, the layers that a calibration applies to."""
    if not layout.learnt:
        return {}
    from kvcache.tensors.calibrated import Calibrated

    return {n: Calibrated(layout.formats[n], learnt) for n, learnt in layout.learnt.items()}
