"""The cells of a stretch of tokens, as a plain value that holds no references."""

from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import Ints


class Span(NamedTuple):
    """`cells[i]` belongs to the token with index `start + i`."""

    start: int
    cells: Ints

    @property
    def stop(self) -> int:
        return self.start + len(self.cells)

    def between(self, start: int, stop: int) -> "Span":
        """The part that lies within the indices `start .. stop - 1`, as a view."""
        start = max(start, self.start)
        return Span(start, self.cells[start - self.start : max(stop, start) - self.start])

    def without(self, start: int, stop: int) -> "Span":
        """What is left, renumbered, when the tokens `start .. stop - 1` leave the sequence."""
        parts = self.between(0, start).cells, self.between(stop, self.stop).cells
        return Span(self.start - (min(max(self.start, start), stop) - start), np.concatenate(parts))

    def copy(self) -> "Span":
        return Span(self.start, self.cells.copy())
