"""Move rows between a pool's cells and plain arrays, which are named by layer and not by pool."""

from collections.abc import Iterable, Mapping

import numpy as np

from kvcache._util.arrays import NOTHING, Array
from kvcache.cells.index import PositionRuns
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, Span
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import ResumeSearch, ResumeSource
from kvcache.tensors.pools import Tensors


def copy_out(tensors: Tensors, held: Mapping[CellRefs, Span | CellTable]) -> dict[str, Array]:
    """The rows of the cells that are `held` in some of the pools, one for each token."""
    arrays = {}
    for pool in tensors.pools:
        if (own := held.get(pool.refs)) is not None:
            cells = own.between(own.start, own.stop).cells
            for name, array in tensors.by_name(pool).items():
                arrays[name] = np.ascontiguousarray(array[cells])
    return arrays


class SavedRows:
    """One pool's saved rows of the tokens `start .. stop - 1`. Its arrays may begin earlier."""

    def __init__(self, tensors: Tensors, pool: Pool, arrays: Mapping[str, Array], end: int) -> None:
        """Each array ends at `end`. One that is missing, or of another shape, counts as empty."""
        self.pool, self.stop, self._end = pool, end, end
        self._targets = tensors.by_name(pool)
        self._arrays = {
            name: arrays[name] if _fits(arrays.get(name), target, end) else target[:0]
            for name, target in self._targets.items()
        }
        self.start = end - min(map(len, self._arrays.values()))

    def __len__(self) -> int:
        return max(self.stop - self.start, 0)

    def narrow(self, start: int, stop: int) -> "SavedRows":
        """Keep only the tokens `start .. stop - 1`."""
        self.start, self.stop = min(max(self.start, start), stop), stop
        return self

    def as_held_at(self, runs: PositionRuns, length: int) -> "SavedRows":
        """Keep no more than a live sequence of `length` tokens would hold."""
        return self.narrow(self.pool.first_kept(runs, length), length)

    def load(self, prefixes: PrefixCache) -> CellTable:
        """A new table with these rows, which must fit."""
        table = CellTable(self.pool.refs, Span(self.start, NOTHING))
        self.append_to(table, prefixes)
        return table

    def append_to(self, table: CellTable, prefixes: PrefixCache) -> None:
        prefixes.make_room(table.refs, len(self))
        cells = table.grow(len(self))
        for name, array in self._arrays.items():
            first = self.start - (self._end - len(array))
            self._targets[name][cells] = array[first : first + len(self)]


def search(runs: PositionRuns, saved: Iterable[SavedRows], shared: int) -> ResumeSearch:
    """Which lengths these rows can serve, asked before they have any cells."""
    spans = {each.pool.refs: Span(each.start, np.empty(len(each), np.int64)) for each in saved}
    return ResumeSearch(runs, [ResumeSource(shared, spans)], follows_prompt=True)


def load_if_room(saved: list[SavedRows], prefixes: PrefixCache) -> dict[CellRefs, CellTable]:
    """A table for each pool, or none at all if live sequences hold the room in any."""
    if any(len(each) > each.pool.refs.available for each in saved):
        return {}
    return {each.pool.refs: each.load(prefixes) for each in saved}


def _fits(array: Array | None, target: Array, most: int) -> bool:
    if array is None or array.ndim != target.ndim:
        return False
    return (array.dtype, array.shape[1:]) == (target.dtype, target.shape[1:]) and len(array) <= most
