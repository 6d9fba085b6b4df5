"""Give rows of an attention pool new positions, without anyone else seeing a change."""

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.cells.array import label
from kvcache.cells.span import Span
from kvcache.pools.attention import AttentionPool


class Move:
    """Constructing a move plans it, and changes nothing. `apply` cannot fail."""

    def __init__(self, pool: AttentionPool, spans: list[Span], positions: Ints) -> None:
        """Move the rows of one sequence's `spans`, which may overlap, to `positions[index]`."""
        self.pool = pool
        held = np.concatenate([span.cells for span in spans])
        wanted = np.concatenate([positions[span.start : span.stop] for span in spans])
        moving = pool.array.positions[held] != wanted
        self.cells, first, own = np.unique(held[moving], return_index=True, return_counts=True)
        self._positions = wanted[moving][first]
        self.shared = pool.ledger.refs[self.cells] > own
        deltas = self._positions - pool.array.positions[self.cells]
        self._keys = {rows: rows.moved_keys(self.cells, deltas) for rows in pool.rows.values()}
        self._destinations = self.cells.copy()

    @property
    def copies(self) -> Ints:
        """Which of `cells` another sequence or the prefix cache holds, and must be copied."""
        return np.flatnonzero(self.shared | (self.pool.ledger.holds[self.cells] > 0))

    def apply(self) -> Ints:
        """Write the moved rows. Return the copies, whose one reference the caller must release."""
        array, copies = self.pool.array, self.copies
        fresh = self._destinations[copies] = self.pool.ledger.allocate(len(copies))
        for rows, keys in self._keys.items():
            rows.copy(self.cells[copies], fresh)
            rows.replace_keys(self._destinations, keys)
        label(array, self._destinations, array.tokens[self.cells], self._positions)
        return fresh

    def follow(self, span: Span) -> Span:
        """Where the rows of a span are, after `apply`."""
        cells = span.cells.copy()
        moved = np.isin(cells, self.cells)
        cells[moved] = self._destinations[self.cells.searchsorted(cells[moved])]
        return Span(span.start, cells)
