"""Move rows between a pool's cells and plain arrays, which are named by layer and not by pool."""

from collections.abc import Iterable, Mapping

import numpy as np

from kvcache._util.arrays import Array
from kvcache.cells.ledger import Ledger
from kvcache.cells.span import Span
from kvcache.core.resume import Offer, Search
from kvcache.core.retention import Retention
from kvcache.core.track import Track
from kvcache.pools.base import Pool


def copy_out(pools: Iterable[Pool], spans: Mapping[Ledger, Span]) -> dict[str, Array]:
    """The rows of those pools that have a span, one for each token."""
    return {
        name: np.ascontiguousarray(table[spans[pool.ledger].cells])
        for pool in pools
        if pool.ledger in spans
        for name, table in pool.tables().items()
    }


class Cargo:
    """Saved rows for one pool, of the tokens `start .. stop - 1`. Its arrays may begin earlier."""

    def __init__(self, pool: Pool, arrays: Mapping[str, Array], stop: int) -> None:
        """Each array ends at `stop`. One that is missing, or of another shape, counts as empty."""
        self.pool, self.stop, self._end = pool, stop, stop
        self._arrays = {
            name: arrays[name] if _fits(arrays.get(name), table, stop) else table[:0]
            for name, table in pool.tables().items()
        }
        self.start = stop - min(map(len, self._arrays.values()))

    def __len__(self) -> int:
        return max(self.stop - self.start, 0)

    def narrow(self, track: Track, length: int, rewind: int) -> "Cargo":
        """Keep no more than a live sequence of `length` tokens would hold."""
        anchor = np.array([max(length - 1 - rewind, 0)])
        if length:
            positions = track.runs.positions(anchor.item(), anchor.item() + 1)
            self.start = max(
                self.start, self.pool.first_needed(track.runs, anchor, positions).item()
            )
        self.stop = length
        self.start = min(self.start, length)
        return self

    def unload(self, retention: Retention, track: Track) -> Span:
        """Put the rows in new cells, which must fit and which the caller must release."""
        ledger = self.pool.ledger
        retention.make_room(ledger, len(self))
        cells = ledger.allocate(len(self))
        for name, table in self.pool.tables().items():
            array = self._arrays[name]
            first = self.start - (self._end - len(array))
            table[cells] = array[first : first + len(self)]
        tokens = track.tokens.values[self.start : self.stop]
        self.pool.label(cells, tokens, track.runs.positions(self.start, self.stop))
        return Span(self.start, cells)


def search(track: Track, cargoes: Iterable[Cargo], shared: int) -> Search:
    """Which lengths these rows can serve, asked before they have any cells."""
    spans = {each.pool.ledger: Span(each.start, np.empty(len(each), np.int64)) for each in cargoes}
    return Search(track.runs, [Offer(shared, spans)], follows_prompt=True)


def fit(cargoes: Iterable[Cargo]) -> bool:
    return all(len(each) <= each.pool.ledger.room for each in cargoes)


def unload(cargoes: Iterable[Cargo], retention: Retention, track: Track) -> dict[Ledger, Span]:
    return {each.pool.ledger: each.unload(retention, track) for each in cargoes}


def _fits(array: Array | None, table: Array, most: int) -> bool:
    if array is None or array.ndim != table.ndim:
        return False
    return (array.dtype, array.shape[1:]) == (table.dtype, table.shape[1:]) and len(array) <= most
