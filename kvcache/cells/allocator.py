"""Which cells are vacant, and which to hand out next.

Any vacant cell can be handed out, so fragmentation never refuses a request. It only slows the
kernels, which read neighbouring cells fastest. So cells are grouped in pages, and a sequence fills
a page of its own before it starts another, as long as empty pages last.
"""

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.errors import audit

PAGE = 256


class Allocator:
    """Hands out the cells `0 .. size - 1`. Its costs do not depend on `size`."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._pages = -(-size // PAGE)
        self.taken = np.zeros(self._pages * PAGE, np.bool_)
        self._by_page = self.taken.reshape(-1, PAGE)
        self._untouched = 0  # pages from here on were never used, and cost no memory yet
        self._empty: set[int] = set()
        self._partial: set[int] = set()  # every other page with room, and some that have filled

    def take(self, count: int, after: int = -1) -> Ints:
        """Take `count <= free` cells, going on from cell `after` if its neighbour is vacant."""
        self.free -= count
        cell = after + 1
        goes_on = cell % PAGE != 0 and cell < self.size and not self.taken[cell]
        if goes_on and count == 1:
            self.taken[cell] = True
            return np.array([cell])
        cells = np.empty(count, np.int64)
        done = 0
        while done < count:
            if not goes_on:
                cell = self._start_in(self._next_page(), count - done)
            goes_on = False
            page = cell // PAGE
            stop = min((page + 1) * PAGE, self.size)
            vacant = (~self.taken[cell:stop]).nonzero()[0]
            found = vacant[: count - done] + cell
            self.taken[found] = True
            cells[done : done + len(found)] = found
            done += len(found)
            if len(found) < len(vacant):
                self._partial.add(page)
        return cells

    def give_back(self, cells: Ints) -> None:
        """Make cells vacant. They must be taken, and distinct."""
        if not len(cells):
            return
        self.free += len(cells)
        self.taken[cells] = False
        pages = cells // PAGE
        if len(pages) > 1:
            pages = pages[np.append(True, pages[1:] != pages[:-1])]
        emptied = pages[~self._by_page[pages].any(axis=1)].tolist()
        self._partial.update(pages.tolist())
        self._partial.difference_update(emptied)
        self._empty.update(emptied)

    def _start_in(self, page: int, count: int) -> int:
        """Where to begin a stretch. In a shared page, whoever is there keeps half its way clear."""
        start = page * PAGE
        taken = self.taken[start : min(start + PAGE, self.size)]
        if count <= PAGE // 8 and taken.any():
            edges = np.concatenate(([-1], taken.nonzero()[0], [len(taken)]))
            widest = int((edges[1:] - edges[:-1]).argmax())
            first, stop = edges.item(widest) + 1, edges.item(widest + 1)
            if stop - first >= max(2 * count, 16):
                self._partial.add(page)
                return start + int(first + stop) // 2
        return start

    def _next_page(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self._pages:
            self._untouched += 1
            return self._untouched - 1
        return self._partial.pop()

    def check(self) -> None:
        audit(self.free == self.size - np.count_nonzero(self.taken), "the free count is right")
        loads = self._by_page.sum(axis=1)
        empty = set(np.flatnonzero(loads[: self._untouched] == 0).tolist())
        audit(empty == self._empty, "the empty pages are known")
        audit(not loads[self._untouched :].any(), "untouched pages are vacant")
        roomy = set((np.flatnonzero(~self.taken[: self.size]) // PAGE).tolist())
        known = self._empty | self._partial | set(range(self._untouched, self._pages))
        audit(roomy <= known, "every vacant cell can be found")
