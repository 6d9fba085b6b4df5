"""The ordered (position, cell) index: one sequence's tokens, their positions and their cells.

A token's *index* is its place in the order of writing: 0, 1, 2, … Its *position* is what RoPE
sees. Positions may repeat or skip but never decrease, so the order of writing is also the order
by position, and a search by position is a binary search. Cell numbers play no part in the order.
"""

from bisect import bisect_right
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sortedcontainers import SortedList

from kvcache._util import inputs
from kvcache._util.arrays import NOTHING, IntList, Ints, read_only
from kvcache._util.buffer import Buffer
from kvcache.cells.array import CellArray
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable
from kvcache.errors import CacheFullError, InvalidInputError, audit


class PositionIndex:
    """Owns a sequence's `tokens`, their `positions`, and in `tables` their cells in each pool.

    It has the tokens with indices from `start` to `stop - 1`: `evict` raises `start`, and
    `truncate` lowers `stop`. An index that is made for an `array` takes its cells from there. The
    cache makes its indexes without one, and gives them a table for each of its pools.
    """

    __slots__ = ("_array", "positions", "tables", "tokens")

    def __init__(self, array: CellArray | None = None) -> None:
        if not isinstance(array, CellArray | None):
            raise InvalidInputError(f"a PositionIndex needs a CellArray, not {array!r}")
        self._array = array
        self.tokens = Buffer()
        self.positions = PositionRuns()
        self.tables: dict[CellRefs, CellTable] = {}
        if array:
            self.tables[array.counts] = CellTable(array.counts)

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"<PositionIndex of {len(self):,} tokens, from index {self.start:,}>"

    @property
    def start(self) -> int:
        return self.positions.start

    @property
    def stop(self) -> int:
        return self.positions.stop

    @property
    def cells(self) -> Ints:
        """The array's cells in order: a read-only view, good until the next change. O(1)."""
        return read_only(self.tables[self._array.counts].pages if self._array else NOTHING)

    @property
    def min_position(self) -> int:
        """The least position, or -1 if the index is empty. O(log n)."""
        return self.positions.at(self.start) if len(self) else -1

    @property
    def max_position(self) -> int:
        """The greatest position, or -1 if the index is empty. O(1)."""
        return self.positions.last

    def token_at(self, position: int, *, stop: int | None = None) -> int:
        """The last token written at or below `position`, or -1 if there is none. O(log n).

        With `stop`, only the tokens before that index count.
        """
        end = self.positions.search(inputs.integer("position", position, None) + 1)
        count = (end if stop is None or end < stop else stop) - self.positions.start
        return self.tokens.at(count - 1) if count > 0 else -1

    def tokens_at(self, positions: Ints) -> Ints:
        """`token_at` for each of an array of positions."""
        counts = self.positions.search_all(positions + 1) - self.start
        tokens = np.full(positions.shape, -1)
        tokens[counts > 0] = self.tokens.values[counts[counts > 0] - 1]
        return tokens

    def prev_tokens(self, position: int, n: int) -> Ints:
        """`token_at` for the `n` positions before `position`, oldest first. O(n + log size)."""
        position = inputs.integer("position", position, 0, inputs.MAX_ID)
        count = inputs.integer("n", n, 0, inputs.MAX_ID)
        return self.tokens_at(np.arange(position - count, position))

    def append(self, tokens: ArrayLike, positions: ArrayLike | None = None) -> None:
        """Take a cell for each token. Positions go on from the greatest unless they are given."""
        new, array = inputs.ids("tokens", tokens), self._array
        if positions is None:
            placed = np.arange(len(new)) + (self.max_position + 1)
        else:
            placed = inputs.ordered_positions(positions, len(new), self.max_position)
        if array and len(new) > array.free:
            raise CacheFullError(
                f"{len(new):,} tokens do not fit in {array.free:,} free cells; "
                "release a sequence, or make the array larger",
                needed=len(new),
                available=array.free,
            )
        if array:
            array.label(self.tables[array.counts].grow(len(new)), new, placed)
        self.record(new, placed)

    def record(self, tokens: IntList, positions: Ints | None = None) -> None:
        """`append`, for tokens that are checked already and that get their cells later."""
        self.tokens.extend(tokens)
        if positions is None:
            self.positions.advance(len(tokens))
        else:
            self.positions.extend(positions)

    def fork(self) -> "PositionIndex":
        """A second index that shares every cell with this one. O(n)."""
        twin = PositionIndex(self._array)
        twin.tokens, twin.positions = Buffer(self.tokens.values), self.positions.copy()
        twin.tables = {refs: table.fork() for refs, table in self.tables.items()}
        return twin

    def truncate(self, stop: int) -> None:
        """Give up the tokens from number `stop` on. O(tokens given up)."""
        stop = inputs.integer("stop", stop, self.start, self.stop)
        for table in self.tables.values():
            table.truncate(stop)
        self.tokens.keep(0, stop - self.start)
        self.positions.keep(self.start, stop)

    def evict(self, start: int) -> None:
        """Give up the tokens before number `start`, as a window does. O(tokens given up)."""
        start = inputs.integer("start", start, self.start, self.stop)
        for table in self.tables.values():
            table.drop_before(start)
        self.tokens.keep(start - self.start, len(self))
        self.positions.keep(start, self.stop)

    def release(self) -> None:
        """Give up every cell."""
        self.truncate(self.start)

    def edit(self, start: int, stop: int, positions: "PositionRuns") -> None:
        """Forget the tokens `start .. stop - 1`, and give those that are left new `positions`."""
        for table in self.tables.values():
            table.remove(start, stop)
        self.tokens.delete(start - self.start, stop - self.start)
        self.positions = positions

    def set_table(self, table: CellTable) -> None:
        """Use `table` for its pool from now on, and release the one before it."""
        if table.refs in self.tables:
            self.tables[table.refs].release()
        self.tables[table.refs] = table

    def release_tables(self) -> None:
        """Give up every cell, and keep the tokens and positions."""
        while self.tables:
            self.tables.popitem()[1].release()

    def check(self) -> None:
        """Audit the index, and raise `CorruptDataError` on a breach."""
        self.positions.check()
        audit(len(self.tokens) == self.stop - self.start, "each token has a position")
        for refs, table in self.tables.items():
            cells = table.span().cells
            audit(refs.in_use(cells).all(), "an index holds its cells")
            audit(len(np.unique(cells)) == len(cells), "no cell stands for two tokens")
        if self._array:
            own = self.positions.between(self.start, self.stop)
            audit(np.array_equal(self._array.positions[self.cells], own), "cells match their index")


class Run(NamedTuple):
    """Tokens from index `start` on: the first at `position`, each `stride` above the last."""

    position: int
    start: int
    stride: int


class PositionRuns:
    """The positions of the tokens `start .. stop - 1`, as a sorted list of runs.

    Text is one run of stride 1 however long it is. An image that repeats one position is a run of
    stride 0, and a gap is one long stride. Costs are in the number of runs, r.
    """

    __slots__ = ("_last_run", "_runs", "last", "start", "stop")
    _NO_RUN = Run(0, 0, -1)

    def __init__(self, positions: Ints = NOTHING) -> None:
        self._runs: SortedList[Run] = SortedList()
        self._last_run = self._NO_RUN
        self.start = self.stop = 0
        self.last = -1  # the greatest position
        self.extend(positions)

    def advance(self, count: int) -> None:
        """Add tokens that are each one position on. O(1)."""
        if count and self._last_run.stride != 1:
            self._last_run = Run(self.last + 1, self.stop, 1)
            self._runs.add(self._last_run)
        self.stop += count
        self.last += count

    def extend(self, positions: Ints) -> None:
        """Add tokens whose positions are in order and at least `last`."""
        if not len(positions):
            return
        strides = np.diff(positions, prepend=self.last)
        starts = np.flatnonzero(np.diff(strides, prepend=self._last_run.stride))
        if len(starts):
            fields = positions[starts], starts + self.stop, strides[starts]
            self._runs.update(map(Run, *(field.tolist() for field in fields)))
            self._last_run = self._runs[-1]
        self.stop += len(positions)
        self.last = positions.item(-1)

    def extend_from(self, other: "PositionRuns", start: int, stop: int, delta: int = 0) -> None:
        """`extend` by the positions of another's tokens `start .. stop - 1`, plus `delta`. O(r)."""
        if start >= stop:
            return
        runs = other._runs[other._run_of(start) : other._run_of(stop - 1) + 1]
        edges = [start, *(run.start for run in runs[1:]), stop]
        for run, low, high in zip(runs, edges, edges[1:], strict=False):
            position = run.position + (low - run.start) * run.stride + delta
            stride = run.stride if high - low > 1 else position - self.last
            if not stride == self._last_run.stride == position - self.last:
                self._last_run = Run(position, self.stop, stride)
                self._runs.add(self._last_run)
            self.stop += high - low
            self.last = position + (high - low - 1) * run.stride

    def before(self, stop: int) -> "PositionRuns":
        """A copy, without the tokens from index `stop` on."""
        twin = self.copy()
        twin.keep(self.start, stop)
        return twin

    def keep(self, start: int, stop: int) -> None:
        """Keep the tokens `start .. stop - 1`, which must be present."""
        if start == stop:
            self._runs.clear()
            self.last, self._last_run = -1, self._NO_RUN
        else:
            if stop < self.stop:
                self.last = self.at(stop - 1)
                del self._runs[self._run_of(stop - 1) + 1 :]
                self._last_run = self._runs[-1]
            if start > self.start:
                del self._runs[: self._run_of(start)]
        self.start, self.stop = start, stop

    def copy(self) -> "PositionRuns":
        twin = PositionRuns()
        twin._runs, twin._last_run = self._runs.copy(), self._last_run
        twin.start, twin.stop, twin.last = self.start, self.stop, self.last
        return twin

    def at(self, index: int) -> int:
        """The position of a token that is present. O(log r)."""
        position, first, stride = self._last_run
        if index < first:
            position, first, stride = self._runs[self._run_of(index)]
        return position + (index - first) * stride

    def between(self, start: int, stop: int) -> Ints:
        """The positions of the tokens `start .. stop - 1`, as a new array."""
        indices = np.arange(start, stop)
        if start >= stop:
            return indices
        low, high = self._run_of(start), self._run_of(stop - 1)
        if low == high:
            position, first, stride = self._runs[low]
            return indices * stride + (position - first * stride)
        runs = np.array(self._runs[low : high + 1])
        each = runs[runs[:, 1].searchsorted(indices, "right") - 1]
        result: Ints = each[:, 0] + (indices - each[:, 1]) * each[:, 2]
        return result

    def search(self, position: int) -> int:
        """The index of the first token at `position` or above; `stop` if none is. O(log r)."""
        if position > self.last or self.start == self.stop:
            return self.stop
        (base, first, stride), end = self._last_run, self.stop
        if position <= base:
            after = self._runs.bisect_left(Run(position, 0, 0))  # the runs before it begin lower
            if after == 0:
                return self.start
            (base, first, stride), end = self._runs[after - 1], self._runs[after].start
        index = first - (base - position) // stride if stride else end
        if index > end:  # `min` and `max` would add a fifth to the time of `token_at`
            index = end
        return index if index > self.start else self.start

    def search_all(self, positions: Ints) -> Ints:
        """`search` for each of an array of positions, at a cost that follows their spread."""
        if positions.size < 2:
            found = [self.search(position) for position in positions.ravel().tolist()]
            return np.array(found, np.int64).reshape(positions.shape)
        low, high = self.search(int(positions.min())), self.search(int(positions.max()))
        return self.between(low, high).searchsorted(positions) + low

    def check(self) -> None:
        positions = self.between(self.start, self.stop)
        audit((np.diff(positions, prepend=0) >= 0).all(), "positions never decrease")
        audit(self.last == (positions[-1] if len(positions) else -1), "the last position is known")
        firsts = [run.start for run in self._runs]
        audit(firsts == sorted(set(firsts)), "runs are in the order of writing")

    def _run_of(self, index: int) -> int:
        if index >= self._last_run.start:
            return len(self._runs) - 1
        return bisect_right(self._runs, index, key=itemgetter(1)) - 1
