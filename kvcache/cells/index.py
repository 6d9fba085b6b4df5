"""One sequence's cells in one array, in order.

The index holds one reference to each of its cells. Its order is the order of writing, which is
also the order of positions; cell numbers play no part in it.
"""

import numpy as np
from numpy.typing import ArrayLike

from kvcache._util import inputs
from kvcache._util.arrays import Ints, read_only
from kvcache._util.buffer import Buffer
from kvcache.cells.array import CellArray, label, ledger_of
from kvcache.cells.runs import Runs
from kvcache.errors import CacheFullError, InvalidInputError, audit


class PositionIndex:
    """An ordered (position, cell) index. Positions may repeat and may skip.

    Tokens are numbered 0, 1, 2, … as they are appended. The index has those from `start` to
    `stop - 1`: `evict` raises `start`, and `truncate` lowers `stop`.
    """

    __slots__ = ("_array", "_cells", "_runs")

    def __init__(self, array: CellArray) -> None:
        if not isinstance(array, CellArray):
            raise InvalidInputError(f"a PositionIndex needs a CellArray, not {array!r}")
        self._array = array
        self._cells = Buffer()
        self._runs = Runs()

    def __len__(self) -> int:
        return len(self._cells)

    def __repr__(self) -> str:
        return f"<PositionIndex of {len(self):,} tokens, from index {self.start:,}>"

    @property
    def start(self) -> int:
        return self._runs.start

    @property
    def stop(self) -> int:
        return self._runs.stop

    @property
    def cells(self) -> Ints:
        """The cells in order: a read-only view, good until the next change. O(1)."""
        return read_only(self._cells.values)

    @property
    def min_position(self) -> int:
        """The least position, or -1 if the index is empty. O(log n)."""
        return self._runs.position(self.start) if len(self) else -1

    @property
    def max_position(self) -> int:
        """The greatest position, or -1 if the index is empty. O(1)."""
        return self._runs.last

    def token_at(self, position: int) -> int:
        """The last token written at or below `position`, or -1 if there is none. O(log n)."""
        found = self._runs.search(inputs.integer("position", position, None) + 1) - self.start
        return self._array.tokens.item(self._cells.values.item(found - 1)) if found else -1

    def prev_tokens(self, position: int, n: int) -> Ints:
        """`token_at` for the `n` positions before `position`, oldest first. O(n + log size)."""
        position = inputs.integer("position", position, 0, inputs.MAX_ID)
        wanted = np.arange(position - inputs.integer("n", n, 0, inputs.MAX_ID), position)
        found = self._runs.search_all(wanted + 1) - self.start
        tokens = np.full(len(wanted), -1)
        tokens[found > 0] = self._array.tokens[self._cells.values[found[found > 0] - 1]]
        return tokens

    def append(self, tokens: ArrayLike, positions: ArrayLike | None = None) -> None:
        """Take a cell for each token. Positions go on from the greatest unless they are given."""
        new = inputs.ids("tokens", tokens)
        if positions is None:
            placed = np.arange(len(new)) + (self.max_position + 1)
        else:
            placed = inputs.ordered_positions(positions, len(new), self.max_position)
        if len(new) > self._array.free:
            raise CacheFullError(
                f"{len(new):,} tokens do not fit in {self._array.free:,} free cells; "
                "release a sequence, or make the array larger"
            )
        extend(self, new, placed)

    def fork(self) -> "PositionIndex":
        """A second index that shares every cell with this one. O(n)."""
        return share(self._array, self._cells.values, self.start)

    def truncate(self, stop: int) -> None:
        """Give up the tokens from number `stop` on. O(tokens given up)."""
        kept = inputs.integer("stop", stop, self.start, self.stop) - self.start
        ledger_of(self._array).release(self._cells.values[kept:])
        self._cells.keep(0, kept)
        self._runs.keep(self.start, self.start + kept)

    def evict(self, start: int) -> None:
        """Give up the tokens before number `start`, as a window does. O(tokens given up)."""
        gone = inputs.integer("start", start, self.start, self.stop) - self.start
        ledger_of(self._array).release(self._cells.values[:gone])
        self._cells.keep(gone, len(self))
        self._runs.keep(self.start + gone, self.stop)

    def release(self) -> None:
        """Give up every cell."""
        self.truncate(self.start)

    def check(self) -> None:
        """Audit the index against its array, and raise `CorruptDataError` on a breach."""
        self._runs.check()
        cells, positions = self._cells.values, self._runs.positions(self.start, self.stop)
        audit(np.array_equal(self._array.positions[cells], positions), "cells match their index")
        audit(self._array.refs[cells].all(), "an index holds its cells")
        audit(len(np.unique(cells)) == len(cells), "no cell stands for two tokens")


# For the rest of the package, which has checked its arguments already.


def extend(index: PositionIndex, tokens: Ints, positions: Ints) -> None:
    """`append`, for tokens that are known to fit."""
    cells = index._cells
    new = ledger_of(index._array).allocate(len(tokens), cells.values.item(-1) if cells else -1)
    label(index._array, new, tokens, positions)
    cells.extend(new)
    index._runs.extend(positions)


def share(array: CellArray, cells: Ints, start: int) -> PositionIndex:
    """An index over cells that are in order and not free, the first being token `start`."""
    index = PositionIndex(array)
    ledger_of(array).retain(cells)
    index._cells = Buffer(cells)
    index._runs = Runs(array.positions[cells], start)
    return index


def runs_of(index: PositionIndex) -> Runs:
    return index._runs
