"""Which cell each token of a sequence has in one pool: vLLM's block table.

The token with index `i` always lies at offset `i % page_size` of its page. So a table lists only
pages, and two sequences with the same beginning can share them.
"""

from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import NOTHING, IntList, Ints
from kvcache._util.buffer import Buffer
from kvcache.cells.array import CellArray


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


class PendingCopy(NamedTuple):
    """The `page` that will take the place of a table's page with this `number`."""

    number: int
    page: int


class BlockTable:
    """Owns one live reference to each page that has a cell for the tokens `start .. stop - 1`.

    It does not know which of those cells have rows yet: the sequence does.

    Of the tables that share a partly filled page, at most one `is_writer` and may go on in it. Any
    other first gets a `copy` of the page. The table keeps the original until the copy is confirmed,
    so that nobody reuses a copy that the engine has not made yet.
    """

    __slots__ = ("_pages", "array", "copy", "is_writer", "start", "stop")

    def __init__(self, array: CellArray, span: Span = Span(0, NOTHING)) -> None:  # noqa: B008
        """Share the cells of `span`, which must not be free."""
        self.array, self.start, self.is_writer = array, span.start, False
        self.copy: PendingCopy | None = None
        pages, size = span.cells, array.page_size
        if size > 1 and len(pages):
            # A cached prefix may change pages in the middle of one, where a sequence once copied
            # that page. The copy has all the earlier rows too, so go by each page's last token.
            lasts = np.arange(span.start // size * size + size - 1, span.stop + size - 1, size)
            pages = span.cells[np.minimum(lasts, span.stop - 1) - span.start] // size
        self._pages = Buffer(pages)
        self.stop = (span.start // size + len(pages)) * size
        array.retain(pages)

    @property
    def pages(self) -> Ints:
        """A view, good until the next change. With pages of one cell, these are the cells."""
        return self._pages.values

    def pages_to_write(self) -> Ints:
        """`pages`, with any copy in the place of its original."""
        if not self.copy:
            return self._pages.values
        pages = self._pages.values.copy()
        pages[self.copy.number - self.start // self.array.page_size] = self.copy.page
        return pages

    def page_of(self, index: int) -> int:
        """The page that has a token's cell, or -1 if the table has not."""
        size = self.array.page_size
        at = index // size - self.start // size
        return self._pages.at(at) if 0 <= at < len(self._pages) else -1

    def cells(self, start: int, stop: int) -> IntList:
        """The cells of the tokens `start .. stop - 1`, which must be in the table."""
        size = self.array.page_size
        if size == 1:
            return self._pages.between(start - self.start, stop - self.start)
        if start // size == (stop - 1) // size:  # one page, so neighbours
            first = self.page_of(start) * size + start % size
            return [first] if start == stop - 1 else np.arange(first, first + stop - start)
        indices = np.arange(start, stop)
        cells: Ints = self.pages[indices // size - self.start // size] * size + indices % size
        return cells

    def between(self, start: int, stop: int) -> Span:
        """As `Span.between`."""
        start, stop = max(start, self.start), min(stop, self.stop)
        return Span(start, np.asarray(self.cells(start, stop)) if start < stop else NOTHING)

    def fork(self, stop: int) -> "BlockTable":
        """A second table with the same cells for the tokens before index `stop`."""
        return BlockTable(self.array, self.between(0, stop))

    # Growing

    def pages_needed(self, stop: int) -> int:
        """The new pages that the tokens before index `stop` take."""
        return -((self.stop - stop) // self.array.page_size) if stop > self.stop else 0

    def shared_page(self, length: int) -> int:
        """The page that token `length` would go in, if others may have rows there; or -1."""
        if self.is_writer or not length % self.array.page_size:
            return -1
        page = self.page_of(length)
        return page if page >= 0 and (self.array.refs[page] > 1 or self.array.cached[page]) else -1

    def grow(self, stop: int) -> None:
        """Allocate pages up to token `stop`. Any `shared_page` must have been dealt with."""
        self.is_writer = True
        if stop > self.stop:
            count = self.pages_needed(stop)
            self._pages.extend(self.array.allocate(count, self._pages.last()))
            self.stop += count * self.array.page_size

    def start_copy(self, length: int) -> Ints:
        """Allocate a copy of token `length`'s page. Return the (from, to) cells of its rows."""
        size = self.array.page_size
        self.copy = PendingCopy(length // size, int(self.array.allocate(1)[0]))
        cells = self.between(length // size * size, length).cells
        return np.column_stack([cells, self.copy.page * size + cells % size])

    def confirm_copy(self) -> None:
        """The engine has made the copy, so the original can go."""
        if self.copy:
            self.array.release([self.page_of(self.copy.number * self.array.page_size)])
            self._pages.values[:] = self.pages_to_write()
            self.copy = None

    def cancel_copy(self) -> None:
        if self.copy:
            self.array.release([self.copy.page])
            self.copy, self.is_writer = None, False

    def replace(self, index: int, cell: int) -> None:
        """Hold just this cell, whose reference passes to the table, as a recurrent state does."""
        if self.stop > self.start:
            self.array.release([self._pages.last()])
            self._pages.values[0] = cell
        else:
            self._pages.extend([cell])
        self.start, self.stop = index, index + 1

    # Shrinking

    def drop_before(self, start: int) -> None:
        """Give up the tokens before index `start`, as a window does. O(tokens given up)."""
        size = self.array.page_size
        if gone := start // size - self.start // size:
            self.array.release(self._pages.between(0, gone))
            self._pages.keep(gone, len(self._pages))
        self.start = start

    def shrink(self, stop: int) -> None:
        """Give up the pages that have no token before index `stop`. O(pages given up)."""
        size = self.array.page_size
        kept = -(-stop // size) - self.start // size if stop > self.start else 0
        if kept < len(self._pages):
            self.array.release(self._pages.between(kept, len(self._pages)))
            self._pages.keep(0, kept)
        self.start = min(self.start, stop)
        self.stop = (self.start // size + len(self._pages)) * size

    def truncate(self, stop: int) -> None:
        """`shrink`, where the tokens that go had rows, which others may go on using."""
        self.cancel_copy()
        self.shrink(stop)
        self.is_writer = False

    def remove(self, start: int, stop: int) -> None:
        """Give up the tokens `start .. stop - 1`, and renumber the rest. For pages of one cell."""
        low, high = (min(max(at, self.start), self.stop) - self.start for at in (start, stop))
        self.array.release(self.pages[low:high])
        self._pages.delete(low, high)
        self.start, self.stop = (after_removal(at, start, stop) for at in (self.start, self.stop))

    def release(self) -> None:
        """Give up every page."""
        self.truncate(self.start)


def after_removal(index: int, start: int, stop: int) -> int:
    """What an index or a length becomes when the tokens `start .. stop - 1` leave the sequence."""
    return index - (min(max(index, start), stop) - start)
