"""One pool of cells, and who holds them: llama.cpp's `llama_kv_cells`, or vLLM's `BlockPool`.

A *cell* is the place for one token. Cells are handed out and freed in *pages* of `page_size`
neighbours. That size is 1, so that a page is just a cell, unless an engine asks for larger ones.

A page is *used* while a live sequence holds it, *evictable* while only the prefix cache does, and
*free* otherwise. So the room for a step is known before anything has been evicted.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NoReturn

import numpy as np

from kvcache._util import inputs, memory
from kvcache._util.arrays import Array, IntList, Ints, Mask, read_only
from kvcache.cells.allocator import FreeList, ZoneAllocator
from kvcache.errors import UnsupportedError, audit

BYTES_PER_PAGE = 9


class CellArray:
    """Owns the free pages of `size` cells, and two reference counts for each page.

    `refs` counts the block tables that list the page. `cached` counts the prefix cache's references
    to the cells in it. `used`, `free`, `evictable` and `available` are numbers of cells. The pages
    or cells of one call are distinct.
    """

    def __init__(self, size: int, page_size: int = 1, *, neighbours: bool = True) -> None:
        """`neighbours` says whether it pays to give a sequence pages that lie side by side."""
        self.size, self.page_size = inputs.integer("size", size, 1), page_size
        self._used, pages = 0, self.size // page_size
        with memory.claim(pages * BYTES_PER_PAGE, f"an array of {self.size:,} cells"):
            self._live_counts, self._cached_counts = np.zeros((2, pages), np.int32)
            self._allocator = ZoneAllocator(pages) if neighbours else FreeList(pages)
        self.refs, self.cached = read_only(self._live_counts), read_only(self._cached_counts)
        self._live, self._cached = self._live_counts.data, self._cached_counts.data  # for one page

    def __repr__(self) -> str:
        return f"<CellArray: {self.used:,} of {self.size:,} cells used>"

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("cells cannot be copied or pickled; fork() an index to share them")

    @property
    def used(self) -> int:
        return self._used

    @property
    def free(self) -> int:
        return self._allocator.free * self.page_size

    @property
    def evictable(self) -> int:
        return self.size - self._used - self.free

    @property
    def available(self) -> int:
        """What a live sequence could get, if everything cached were evicted."""
        return self.size - self._used

    @property
    def tokens(self) -> Ints:
        """The token that each cell was last labelled with. That of a free cell means nothing."""
        return read_only(self._labels[0])

    @property
    def positions(self) -> Ints:
        return read_only(self._labels[1])

    def label(self, cells: IntList, tokens: Ints, positions: Ints) -> None:
        self._labels[:, cells] = tokens, positions

    def in_use(self, cells: Ints) -> Mask:
        """For each cell, whether a live sequence holds its page."""
        held: Mask = self.refs[cells if self.page_size == 1 else cells // self.page_size] > 0
        return held

    def idle_at_end(self, cells: IntList) -> int:
        """How many of the last cells are in pages that no live sequence holds."""
        if len(cells) == 1:
            return 0 if self._live[cells[0] // self.page_size] else 1
        busy = self.in_use(np.asarray(cells, np.int64)).nonzero()[0]
        return len(cells) - 1 - busy.item(-1) if len(busy) else len(cells)

    # For live sequences, which hold pages

    def allocate(self, count: int, after: int = -1) -> IntList:
        """Take `count` free pages, each with one live reference, if possible next to `after`."""
        pages = self._allocator.take(count, after)
        if count == 1:
            self._live[pages[0]] = 1
        else:
            self._live_counts[pages] = 1
        self._used += count * self.page_size
        return pages

    def retain(self, pages: Ints) -> None:
        """Add a live reference to pages that are not free."""
        if len(pages):
            counts = self._live_counts[pages]
            self._used += (len(pages) - int(np.count_nonzero(counts))) * self.page_size
            self._live_counts[pages] = counts + 1

    def release(self, pages: IntList) -> None:
        """Undo `allocate` or `retain`."""
        if len(pages) == 1:
            page = int(pages[0])
            self._live[page] = count = self._live[page] - 1
            if not count:
                self._used -= self.page_size
                if not self._cached[page]:
                    self._allocator.give_back([page])
        elif len(pages):
            self._live_counts[pages] = counts = self._live_counts[pages] - 1
            idle = np.asarray(pages)[counts == 0]
            self._used -= len(idle) * self.page_size
            self._allocator.give_back(idle[self.cached[idle] == 0])

    # For the prefix cache, which holds single cells, so that reuse is to the token

    def cache(self, cells: IntList) -> None:
        """Add a cached reference to cells that are not free."""
        self._count_cached(cells, 1)

    def cache_in_page(self, page: int, count: int) -> None:
        """`cache` that many cells of one page."""
        self._cached[page] += count

    def uncache(self, cells: IntList) -> None:
        """Undo `cache`."""
        self._count_cached(cells, -1)

    def rebuild(self, live_pages: Iterable[IntList]) -> None:
        """Make the counts again from the list that each live holder has. Nothing stays cached."""
        self._live_counts[:] = self._cached_counts[:] = 0
        for pages in live_pages:
            self._live_counts[np.asarray(pages, np.int64)] += 1
        self._used = int(np.count_nonzero(self.refs)) * self.page_size
        self._allocator.rebuild(self.refs > 0)

    def check(self, live_pages: Iterable[IntList], cached_cells: Iterable[Ints]) -> None:
        """Audit the counts against the list that each holder has."""
        cached_pages = (cells // self.page_size for cells in cached_cells)
        for counts, lists, name in (
            (self.refs, live_pages, "live"),
            (self.cached, cached_pages, "cached"),
        ):
            expected = np.zeros_like(counts)
            for pages in lists:
                np.add.at(expected, np.asarray(pages, np.int64), np.int32(1))
            audit(np.array_equal(counts, expected), f"each page's count of {name} owners is right")
        used = np.count_nonzero(self.refs) * self.page_size
        audit(self._used == used, "the count of used cells is right")
        self._allocator.check((self.refs | self.cached) != 0)

    @cached_property
    def _labels(self) -> Array:
        """Made on first use. A `Cache` labels nothing, since each index has the same facts."""
        return np.zeros((2, self.size), np.int64)

    def _count_cached(self, cells: IntList, sign: int) -> None:
        size = self.page_size
        if len(cells) <= min(4 * size, 64):  # so few pages are quicker without NumPy
            one = len(cells) == 1
            listed = [int(cells[0]) // size] if one else (np.asarray(cells) // size).tolist()
            for page in dict.fromkeys(listed):
                self._cached[page] = count = self._cached[page] + sign * listed.count(page)
                if not count and not self._live[page]:
                    self._allocator.give_back([page])
            return
        pages = np.asarray(cells)
        change: Ints | int = sign
        if size > 1:
            pages, counts = np.unique(pages // size, return_counts=True)
            change = sign * counts
        self._cached_counts[pages] = left = self.cached[pages] + change
        if sign < 0:
            self._allocator.give_back(pages[(left | self.refs[pages]) == 0])
