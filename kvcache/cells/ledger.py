"""Who holds each cell.

A cell is *used* while a live sequence refers to it, *cached* while only the prefix cache holds
it, and *free* otherwise. The cells of one call must be distinct.
"""

from collections.abc import Iterable

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.cells.allocator import Allocator
from kvcache.errors import audit

BYTES_PER_CELL = 9


class Ledger:
    """Two reference counts a cell: `refs` for live sequences, `holds` for the prefix cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.refs = np.zeros(size, np.int32)
        self.holds = np.zeros(size, np.int32)
        self._allocator = Allocator(size)

    @property
    def free(self) -> int:
        return self._allocator.free

    @property
    def cached(self) -> int:
        return self.size - self.used - self.free

    @property
    def room(self) -> int:
        """The cells that a live sequence could get, if everything cached were evicted."""
        return self.size - self.used

    def allocate(self, count: int, after: int = -1) -> Ints:
        """Take `count <= free` cells, with one reference each."""
        cells = self._allocator.take(count, after)
        self.refs[cells] = 1
        self.used += count
        return cells

    def retain(self, cells: Ints) -> None:
        """Add a live reference to cells that are not free."""
        refs = self.refs[cells]
        self.used += len(cells) - int(np.count_nonzero(refs))
        self.refs[cells] = refs + 1

    def release(self, cells: Ints) -> None:
        """Undo `allocate` or `retain`."""
        refs = self.refs[cells] - 1
        self.refs[cells] = refs
        idle = cells[refs == 0]
        self.used -= len(idle)
        self._allocator.give_back(idle[self.holds[idle] == 0])

    def hold(self, cells: Ints) -> None:
        """Keep cells that are not free for the prefix cache."""
        self.holds[cells] += 1

    def drop(self, cells: Ints) -> None:
        """Undo `hold`."""
        holds = self.holds[cells] - 1
        self.holds[cells] = holds
        self._allocator.give_back(cells[(holds | self.refs[cells]) == 0])

    def check(self, retained: Iterable[Ints], held: Iterable[Ints]) -> None:
        """Audit the counts against every list of cells that their owners have."""
        for counts, lists, name in ((self.refs, retained, "live"), (self.holds, held, "cached")):
            expected = np.zeros(self.size, np.int32)
            for cells in lists:
                np.add.at(expected, cells, np.int32(1))
            audit(np.array_equal(counts, expected), f"each cell's count of {name} owners is right")
        audit(self.used == np.count_nonzero(self.refs), "the count of used cells is right")
        owned = (self.refs | self.holds) != 0
        audit(np.array_equal(owned, self._allocator.taken[: self.size]), "no cell has leaked")
        self._allocator.check()
