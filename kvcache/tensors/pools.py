"""All the tensors of a cache, by pool and by layer.

A row never changes while anyone but its writer holds its cell. The books see to that.
"""

from collections.abc import Callable, Mapping

from kvcache._util import machine
from kvcache._util.arrays import Array, Floats
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable
from kvcache.core.layout import Bindings
from kvcache.core.offsets import KeyOffsets
from kvcache.core.pools import Pool, Visibility
from kvcache.core.settings import MOST_THREADS, TensorMode
from kvcache.errors import UnsupportedError
from kvcache.tensors.kernels.rope import rotated
from kvcache.tensors.layout import CacheLayout
from kvcache.tensors.rows import Rows
from kvcache.tensors.states import StateSlots


class Tensors:
    """Owns every layer's `rows` and `states`. It has none unless the tensors are the cache's."""

    def __init__(self, layout: CacheLayout, pools: list[Pool]) -> None:
        self.layout, self.pools, self.mode = layout, pools, layout.settings.mode
        self.bindings = Bindings(layout.layers, pools)
        self.threads = layout.settings.threads or min(machine.processors(), MOST_THREADS)
        self.formats = {pool: layout.rows(pool.layout) for pool in pools}
        self.rows: dict[Pool, dict[int, Rows]] = {pool: {} for pool in pools}
        self.states: dict[Pool, dict[int, StateSlots]] = {pool: {} for pool in pools}
        for pool in pools if self.mode is TensorMode.OWN else ():
            for number, format in self.formats[pool].items():
                self.rows[pool][number] = Rows(format, pool.layout.size)
            for number, layer in layout.states(pool.layout).items():
                self.states[pool][number] = StateSlots(layer, pool.layout.size)

    def require_own(self, call: str) -> None:
        if self.mode is not TensorMode.OWN:
            raise self.absent(call)

    def absent(self, call: str) -> UnsupportedError:
        """The error for a call that needs the bytes, when they are elsewhere or nowhere."""
        if self.mode is TensorMode.NONE:
            return UnsupportedError(f"{call} needs rows or states, and tensors=False keeps none")
        return UnsupportedError(
            f'{call} needs rows or states, and with tensors="external" only your engine has them'
        )

    def read(
        self,
        layer: int,
        tables: Mapping[CellRefs, CellTable],
        first: Callable[[Visibility], int],
        offsets: KeyOffsets,
    ) -> tuple[Floats, Floats]:
        """A layer's keys and values in some tables, from the `first` index that its mask sees."""
        binding = self.bindings.attention(layer)

        def decoded(pool: Pool, start: int) -> tuple[Floats, Floats]:
            table = tables[pool.refs]
            return self.rows[pool][binding.source].read(table.between(start, table.stop).cells)

        k, v = decoded(binding.pool, start := first(binding.visibility))
        if binding.exact:
            newer = decoded(binding.exact, max(start, first(binding.exact.visibility)))
            for rows, exact in zip((k, v), newer, strict=True):
                rows[len(rows) - len(exact) :] = exact
        if offsets:
            k = rotated(k, binding.layer, offsets.between(start, start + len(k)))
        return k, v

    def state(self, layer: int, tables: Mapping[CellRefs, CellTable]) -> dict[str, Floats]:
        """Views of a layer's state in some tables."""
        pool = self.bindings.state(layer)
        return self.states[pool][layer].read(tables[pool.refs].last_page())

    def by_name(self, pool: Pool) -> dict[str, Array]:
        """Writable views of a pool's tensors, with the cell as the first axis.

        The names are those of the saved format.
        """
        kind = "recent_" if pool.visibility.recent else ""
        named: dict[str, Array] = {
            f"{number}.{kind}{half}": array
            for number, rows in self.rows[pool].items()
            for half, array in rows.by_cell().items()
        }
        for number, slots in self.states[pool].items():
            for at, name in enumerate(sorted(slots.arrays)):
                named[f"{number}.state.{at}"] = slots.arrays[name]
        return named

    def close(self) -> None:
        """Give the memory back."""
        for pool in self.pools:
            self.rows[pool].clear()
            self.states[pool].clear()
