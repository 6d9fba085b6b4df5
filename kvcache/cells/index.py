"""The ordered (position, cell) index: one sequence's tokens, their positions and their cells.

The order of writing is also the order by position. Cell numbers play no part in it.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from kvcache._util import inputs
from kvcache._util.arrays import Ints, read_only
from kvcache._util.buffer import Buffer
from kvcache.cells.array import CellArray
from kvcache.cells.positions import Positions
from kvcache.cells.table import BlockTable
from kvcache.errors import CacheFullError, InvalidInputError, audit


class PositionIndex:
    """Owns a sequence's `tokens`, their `positions`, and in `tables` their cells in each array.

    It has the tokens with indices from `start` to `stop - 1`: `evict` raises `start`, and
    `truncate` lowers `stop`. `append` takes cells and names their tokens at once. A cache does
    those two apart, since it knows a prompt before it has cells, and an answer only afterwards.
    """

    __slots__ = ("_start", "positions", "tables", "tokens")

    def __init__(self, array: CellArray | list[CellArray]) -> None:
        arrays = array if isinstance(array, list) else [array]
        if not all(isinstance(each, CellArray) for each in arrays):
            raise InvalidInputError(f"a PositionIndex needs a CellArray, not {array!r}")
        self._start, self.tokens, self.positions = 0, Buffer(), Positions()
        self.tables = {each: BlockTable(each) for each in arrays}

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"<PositionIndex of {len(self):,} tokens, from index {self._start:,}>"

    @property
    def start(self) -> int:
        return self._start

    @property
    def stop(self) -> int:
        return self._start + len(self.tokens)

    @property
    def cells(self) -> Ints:
        """The first array's cells in order: a read-only view, good until the next change. O(1)."""
        return read_only(next(iter(self.tables.values())).between(self._start, self.stop).cells)

    @property
    def min_position(self) -> int:
        """The least position, or -1 if the index is empty. O(log n)."""
        return self.positions.at(self._start) if len(self) else -1

    @property
    def max_position(self) -> int:
        """The greatest position, or -1 if the index is empty. O(log n)."""
        return self.positions.at(self.stop - 1) if len(self) else -1

    def token_at(self, position: int, *, stop: int | None = None) -> int:
        """The last token written at or below `position`, or -1 if there is none. O(log n).

        With `stop`, only the tokens before that index count.
        """
        end = self.positions.search(inputs.integer("position", position, None) + 1)
        stop = self.stop if stop is None else stop
        count = (end if end < stop else stop) - self._start
        return self.tokens.at(count - 1) if count > 0 else -1

    def prev_tokens(self, position: int, n: int) -> Ints:
        """`token_at` for the `n` positions before `position`, oldest first. O(n + log size)."""
        position = inputs.integer("position", position, 0, inputs.MAX_ID)
        wanted = np.arange(position - inputs.integer("n", n, 0, inputs.MAX_ID), position)
        counts = self.positions.search_all(wanted + 1, self.stop) - self._start
        tokens = np.full(len(wanted), -1)
        tokens[counts > 0] = self.tokens.values[counts[counts > 0] - 1]
        return tokens

    def append(self, tokens: ArrayLike, positions: ArrayLike | None = None) -> None:
        """Take a cell for each token. Positions go on from the greatest unless they are given."""
        new, start = inputs.ids("tokens", tokens), self.stop
        if positions is not None:
            positions = inputs.ordered_positions(positions, len(new), self.max_position)
        if len(new) > (free := min(array.free for array in self.tables)):
            raise CacheFullError(
                f"{len(new):,} tokens do not fit in {free:,} free cells; "
                "release a sequence, or make the array larger",
                needed=len(new),
                available=free,
            )
        self.record(new, positions)
        for array, table in self.tables.items():
            table.grow(self.stop)
            array.label(
                table.cells(start, self.stop), new, self.positions.between(start, self.stop)
            )

    def record(self, tokens: Ints, positions: Ints | None = None) -> None:
        """Add tokens that are checked already, and take no cells for them."""
        if positions is not None:
            self.positions.set_from(self.stop, positions)
        self.tokens.extend(tokens)

    def fork(self, *, stop: int | None = None) -> "PositionIndex":
        """A second index that shares every cell, or those of the tokens before `stop`. O(n)."""
        twin, stop = PositionIndex([]), self.stop if stop is None else stop
        twin._start, twin.tokens = self._start, Buffer(self.tokens.values)
        twin.positions = self.positions.copy()
        twin.tables = {array: table.fork(stop) for array, table in self.tables.items()}
        return twin

    def truncate(self, stop: int) -> None:
        """Give up the tokens from number `stop` on. O(tokens given up)."""
        stop = inputs.integer("stop", stop, self._start, self.stop)
        for table in self.tables.values():
            table.truncate(stop)
        self.keep_tokens(self._start, stop)

    def evict(self, start: int) -> None:
        """Give up the tokens before number `start`, as a window does. O(tokens given up)."""
        start = inputs.integer("start", start, self._start, self.stop)
        for table in self.tables.values():
            table.drop_before(start)
        self.keep_tokens(start, self.stop)

    def release(self) -> None:
        """Give up every cell."""
        self.truncate(self._start)

    def keep_tokens(self, start: int, stop: int) -> None:
        """Forget the tokens outside `start .. stop - 1`, and leave the tables alone."""
        self.tokens.keep(start - self._start, stop - self._start)
        self._start = start
        if start == stop:
            self.positions = Positions(start)
        else:
            self.positions = self.positions.truncated(stop)
            self.positions.drop_before(start)

    def edit(self, start: int, stop: int, positions: Positions) -> None:
        """Remove the tokens `start .. stop - 1`, and give those that are left new `positions`."""
        for table in self.tables.values():
            table.remove(start, stop)
        self.tokens.delete(start - self._start, stop - self._start)
        self.positions = positions

    def set_tables(self, tables: Iterable[BlockTable]) -> None:
        """Use each table for its array from now on, and release the one before it."""
        for table in tables:
            self.tables[table.array].release()
            self.tables[table.array] = table

    def check(self) -> None:
        """Audit the index, and raise `CorruptDataError` on a breach."""
        self.positions.check()
        for array, table in self.tables.items():
            size, pages = array.page_size, table.pages
            audit(array.refs[pages].all(), "an index holds its cells")
            audit(len(np.unique(pages)) == len(pages), "no cell stands for two tokens")
            audit(table.stop == (table.start // size + len(pages)) * size, "a table has its pages")
