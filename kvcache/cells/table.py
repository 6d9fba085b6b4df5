"""Which cell each token of a sequence has in one pool: vLLM's block table.

The token with index `i` always lies at offset `i % page_size` of its page. So a table lists only
pages, and two sequences with the same beginning can share them.
"""

from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import NOTHING, IntList, Ints
from kvcache._util.buffer import Buffer
from kvcache.cells.refs import CellRefs


class Span(NamedTuple):
    """`cells[i]` belongs to the token with index `start + i`. A span holds no references."""

    start: int
    cells: Ints

    @property
    def stop(self) -> int:
        return self.start + len(self.cells)

    def between(self, start: int, stop: int) -> "Span":
        """The part that lies within the indices `start .. stop - 1`, as a view."""
        start = max(start, self.start)
        return Span(start, self.cells[start - self.start : max(stop, start) - self.start])

    def copy(self) -> "Span":
        return Span(self.start, self.cells.copy())


class CellTable:
    """Owns one live reference to each page that has one of the tokens `start .. stop - 1`.

    Of the tables that share a last page which is partly filled, at most one `owns_last_page` and
    may go on writing in it. That is the table which wrote the page's last token.
    """

    __slots__ = ("_pages", "owns_last_page", "refs", "start", "stop")

    def __init__(self, refs: CellRefs, span: Span = Span(0, NOTHING)) -> None:  # noqa: B008
        """Share the cells of `span`, which must not be free."""
        self.refs, self.start, self.stop = refs, span.start, span.stop
        self.owns_last_page = False
        pages, size = span.cells, refs.page_size
        if size > 1 and len(pages):
            # A cached prefix may change pages in the middle of one, where a sequence once copied
            # that page. The copy has all the earlier rows too, so go by each page's last token.
            lasts = np.arange(self.start // size * size + size - 1, self.stop + size - 1, size)
            pages = span.cells[np.minimum(lasts, self.stop - 1) - self.start] // size
        self._pages = Buffer(pages)
        refs.retain(pages)

    @property
    def pages(self) -> Ints:
        """A view, good until the next change. With pages of one cell, these are the cells."""
        return self._pages.values

    def pages_with(self, new: IntList) -> Ints:
        """`pages` and then a step's `new` ones, without copying the old. Good until it ends."""
        return self._pages.followed_by(new)

    def last_page(self) -> int:
        """-1 if the table is empty."""
        return self._pages.last()

    def cells(self, start: int, stop: int) -> IntList:
        """The cells of the tokens `start .. stop - 1`, which must be in the table."""
        size = self.refs.page_size
        if size == 1:
            return self._pages.between(start - self.start, stop - self.start)
        if start == stop - 1 == self.stop - 1:
            return [self._pages.last() * size + start % size]
        indices = np.arange(start, stop)
        cells: Ints = self.pages[indices // size - self.start // size] * size + indices % size
        return cells

    def between(self, start: int, stop: int) -> Span:
        """As `Span.between`."""
        start = max(start, self.start)
        stop = max(min(stop, self.stop), start)
        return Span(start, np.asarray(self.cells(start, stop), np.int64))

    def span(self) -> Span:
        return self.between(self.start, self.stop)

    def fork(self) -> "CellTable":
        """A second table with the same pages."""
        return CellTable(self.refs, self.span())

    def pages_needed(self, count: int) -> int:
        """The pages that `count` more tokens take, beyond the room in the last page."""
        size = self.refs.page_size
        return -(-(self.stop + count) // size) - self.start // size - len(self._pages)

    def extend(self, count: int, pages: IntList) -> None:
        """Add `count` tokens, whose newly allocated `pages` now belong to the table.

        If there is one page more than is needed, the first is a copy of the last page so far.
        """
        if self.refs.page_size > 1 and len(pages) > self.pages_needed(count):
            self.refs.release([self._pages.last()])
            self._pages.keep(0, len(self._pages) - 1)
        if len(pages):
            self._pages.extend(pages)
        self.stop += count
        self.owns_last_page = True

    def grow(self, count: int) -> Ints:
        """Allocate cells for `count` more tokens, and return them. For pages of one cell."""
        cells = self.refs.allocate(count, self.last_page())
        self.extend(count, cells)
        return np.asarray(cells, np.int64)

    def replace(self, stop: int, cell: IntList) -> None:
        """Hold only a newly allocated cell, for the token `stop - 1`, as a recurrent state does."""
        self.drop_before(self.stop)
        self._pages.extend(cell)
        self.start, self.stop = stop - 1, stop

    def drop_before(self, start: int) -> None:
        """Give up the tokens before index `start`, as a window does. O(tokens given up)."""
        size, count = self.refs.page_size, len(self._pages)
        gone = start // size - self.start // size if start < self.stop else count
        if gone:
            self.refs.release(self._pages.between(0, gone))
            self._pages.keep(gone, count)
        self.start = start

    def truncate(self, stop: int) -> None:
        """Give up the tokens from index `stop` on. O(tokens given up)."""
        if stop < self.stop:
            size = self.refs.page_size
            kept = -(-stop // size) - self.start // size if stop > self.start else 0
            self.refs.release(self.pages[kept:])
            self._pages.keep(0, kept)
            self.start, self.stop, self.owns_last_page = min(self.start, stop), stop, False

    def remove(self, start: int, stop: int) -> None:
        """Give up the tokens `start .. stop - 1`, and renumber the rest. For pages of one cell."""
        low, high = (min(max(at, self.start), self.stop) - self.start for at in (start, stop))
        self.refs.release(self.pages[low:high])
        self._pages.delete(low, high)
        self.start, self.stop = (after_removal(at, start, stop) for at in (self.start, self.stop))

    def release(self) -> None:
        """Give up every page."""
        self.truncate(self.start)


def after_removal(index: int, start: int, stop: int) -> int:
    """What an index or a length becomes when the tokens `start .. stop - 1` leave the sequence."""
    return index - (min(max(index, start), stop) - start)
