"""Who holds the cells of one pool.

A *cell* is the place for one token. Cells are handed out and freed in *pages* of `page_size`
neighbours. That size is 1, so that a page is just a cell, unless an engine asks for larger ones.

A page is *used* while a live sequence holds it, *evictable* while only the prefix cache does, and
*free* otherwise. So the room for a step is known before anything has been evicted.
"""

from collections.abc import Iterable
from typing import NoReturn

import numpy as np

from kvcache._util.arrays import IntList, Ints, Mask
from kvcache.cells.allocator import Allocator, FreeList, ZoneAllocator
from kvcache.errors import UnsupportedError, audit

BYTES_PER_PAGE = 9


class CellRefs:
    """Owns a pool's free pages, and two reference counts for each page.

    `live` counts the cell tables that list the page, and the open step if that has just taken it.
    `cached` counts the prefix cache's references to the cells in it. `size`, `used`, `free`,
    `evictable` and `available` are numbers of cells. The pages or cells of one call are distinct.
    """

    def __init__(self, size: int, page_size: int = 1, *, neighbours: bool = True) -> None:
        """`neighbours` says whether it pays to give a sequence pages that lie side by side."""
        self.size, self.page_size = size, page_size
        self.used = 0
        pages = size // page_size
        self.live = np.zeros(pages, np.int32)
        self.cached = np.zeros(pages, np.int32)
        self._live, self._cached = self.live.data, self.cached.data  # quicker for one page
        self._allocator: Allocator = ZoneAllocator(pages) if neighbours else FreeList(pages)

    @property
    def free(self) -> int:
        return self._allocator.free * self.page_size

    @property
    def evictable(self) -> int:
        return self.size - self.used - self.free

    @property
    def available(self) -> int:
        """What a live sequence could get, if everything cached were evicted."""
        return self.size - self.used

    def in_use(self, cells: Ints) -> Mask:
        """For each cell, whether a live sequence holds its page."""
        held: Mask = self.live[cells if self.page_size == 1 else cells // self.page_size] > 0
        return held

    def idle_at_end(self, cells: IntList) -> int:
        """How many of the last cells are in pages that no live sequence holds."""
        if len(cells) == 1:
            return 0 if self._live[cells[0] // self.page_size] else 1
        busy = self.in_use(np.asarray(cells, np.int64)).nonzero()[0]
        return len(cells) - 1 - busy.item(-1) if len(busy) else len(cells)

    # For live sequences, which hold pages

    def allocate(self, count: int, after: int = -1) -> IntList:
        """Take `count` free pages, each with one live reference, if possible next to `after`.

        Any free page would be correct. The allocator's choice affects only speed.
        """
        pages = self._allocator.take(count, after)
        if count == 1:
            self._live[pages[0]] = 1
        else:
            self.live[pages] = 1
        self.used += count * self.page_size
        return pages

    def retain(self, pages: Ints) -> None:
        """Add a live reference to pages that are not free."""
        counts = self.live[pages]
        self.used += (len(pages) - int(np.count_nonzero(counts))) * self.page_size
        self.live[pages] = counts + 1

    def release(self, pages: IntList) -> None:
        """Undo `allocate` or `retain`."""
        if len(pages) == 1:
            page = pages[0]
            self._live[page] = count = self._live[page] - 1
            if not count:
                self.used -= self.page_size
                if not self._cached[page]:
                    self._allocator.give_back(pages)
        elif len(pages):
            self.live[pages] = counts = self.live[pages] - 1
            idle = np.asarray(pages)[counts == 0]
            self.used -= len(idle) * self.page_size
            self._allocator.give_back(idle[self.cached[idle] == 0])

    # For the prefix cache, which holds single cells, so that reuse is to the token

    def cache(self, cells: IntList) -> None:
        """Add a cached reference to cells that are not free."""
        if len(cells) == 1:
            self._cached[cells[0] // self.page_size] += 1
        else:
            pages, counts = self._by_page(np.asarray(cells, np.int64))
            self.cached[pages] += counts

    def uncache(self, cells: IntList) -> None:
        """Undo `cache`."""
        if len(cells) == 1:
            page = int(cells[0]) // self.page_size
            self._cached[page] = count = self._cached[page] - 1
            if not count and not self._live[page]:
                self._allocator.give_back([page])
        else:
            pages, counts = self._by_page(np.asarray(cells, np.int64))
            self.cached[pages] = left = self.cached[pages] - counts
            self._allocator.give_back(pages[(left | self.live[pages]) == 0])

    def rebuild(self, live_pages: Iterable[IntList]) -> None:
        """Make the counts again from the list that each live holder has. Nothing stays cached."""
        self.live[:] = self.cached[:] = 0
        for pages in live_pages:
            self.live[np.asarray(pages, np.int64)] += 1
        self.used = int(np.count_nonzero(self.live)) * self.page_size
        self._allocator.rebuild(self.live > 0)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("cells cannot be copied or pickled; fork() an index to share them")

    def check(self, live_pages: Iterable[IntList], cached_cells: Iterable[Ints]) -> None:
        """Audit the counts against the list that each holder has."""
        cached_pages = (cells // self.page_size for cells in cached_cells)
        for counts, lists, name in (
            (self.live, live_pages, "live"),
            (self.cached, cached_pages, "cached"),
        ):
            expected = np.zeros_like(counts)
            for pages in lists:
                np.add.at(expected, np.asarray(pages, np.int64), np.int32(1))
            audit(np.array_equal(counts, expected), f"each page's count of {name} owners is right")
        used = np.count_nonzero(self.live) * self.page_size
        audit(self.used == used, "the count of used cells is right")
        self._allocator.check((self.live | self.cached) != 0)

    def _by_page(self, cells: Ints) -> tuple[Ints, Ints | int]:
        """The distinct pages, and how many of the cells lie in each."""
        if self.page_size == 1:
            return cells, 1
        pages, counts = np.unique(cells // self.page_size, return_counts=True)
        return pages, counts
