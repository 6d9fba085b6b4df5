"""The pool for attention layers: full, window or chunk. They differ only in what they give up.

A row never changes while anyone but its writer holds its cell.
"""

import numpy as np

from kvcache._util.arrays import Array, Ints
from kvcache.cells.array import CellArray, label, ledger_of
from kvcache.cells.index import PositionIndex, extend, runs_of, share
from kvcache.cells.runs import Runs
from kvcache.cells.span import Span
from kvcache.errors import audit
from kvcache.pools.base import Holding, Pool
from kvcache.pools.layout import PoolLayout
from kvcache.pools.reach import Reach
from kvcache.pools.rows import Rows
from kvcache.tensors.kernels.attention import Sight


class AttentionPool(Pool):
    def __init__(self, layout: PoolLayout, rewind: int, tensors: bool) -> None:
        self.layout, self.rewind = layout, rewind
        self.array = CellArray(layout.size)
        self.ledger = ledger_of(self.array)
        self.rows = {n: Rows(row, layout.size) for n, row in layout.rows.items() if tensors}

    def first_needed(self, runs: Runs, lengths: Ints, next_positions: Ints) -> Ints:
        return np.minimum(self.layout.reach.firsts(runs, lengths, next_positions), lengths)

    def demand(self, tokens: int) -> int:
        return tokens

    def resume(self, span: Span) -> "AttentionHolding":
        return AttentionHolding(self, share(self.array, span.cells, span.start))

    def tables(self) -> dict[str, Array]:
        kind = "recent_" if self.layout.reach.recent else ""
        return {
            f"{number}.{kind}{half}": table.swapaxes(0, 1)
            for number, rows in self.rows.items()
            for half, table in (("keys", rows.packed.keys), ("values", rows.packed.values))
            if half == "keys" or rows.layout.v
        }

    def label(self, cells: Ints, tokens: Ints, positions: Ints) -> None:
        label(self.array, cells, tokens, positions)

    def close(self) -> None:
        self.rows.clear()


class AttentionHolding(Holding):
    def __init__(self, pool: AttentionPool, index: PositionIndex) -> None:
        self._pool, self._index, self._runs = pool, index, runs_of(index)

    @property
    def span(self) -> Span:
        return Span(self._runs.start, self._index.cells)

    def reserve(self, tokens: Ints, positions: Ints) -> None:
        extend(self._index, tokens, positions)

    def commit(self) -> None:
        """Keep what the token `rewind` places before the last one sees, and all after it."""
        reach, runs = self._pool.layout.reach, self._runs
        anchor = runs.stop - 1 - self._pool.rewind
        if reach.limit and anchor > runs.start:
            first = reach.first(runs, anchor, runs.position(anchor))
            if first > runs.start:
                self._index.evict(first)

    def cut(self, length: int) -> None:
        self._index.truncate(length)

    def release(self) -> None:
        self._index.release()

    def sight(self, reach: Reach, queries: slice, positions: Ints) -> Sight:
        """What each token of the open step sees, given their positions."""
        indices = np.arange(self._runs.stop - len(positions), self._runs.stop)
        ranges = np.array([reach.firsts(self._runs, indices, positions), indices + 1])
        return Sight(queries, self._index.cells, ranges - self._runs.start)

    def check(self, tokens: Ints, runs: Runs) -> Ints:
        self._index.check()
        span, array = self.span, self._pool.array
        positions = runs.positions(span.start, span.stop)
        audit(np.array_equal(array.positions[span.cells], positions), "cells have their positions")
        own = tokens[span.start : span.stop]
        audit(np.array_equal(array.tokens[span.cells], own), "cells have their tokens")
        return span.cells
