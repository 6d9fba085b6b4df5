"""How far back a query sees.

Positions never decrease, so what a query sees is always one stretch of tokens that ends with
itself. A mask is therefore a single number for each query: the index of the first visible token.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.cells.runs import Runs

_Position = TypeVar("_Position", int, Ints)


@dataclass(frozen=True)
class Reach:
    """A sliding window, a chunk, the `recent` last tokens, or with none the whole sequence."""

    window: int | None = None
    chunk: int | None = None
    recent: int | None = None

    @property
    def limit(self) -> int | None:
        """The most tokens that a query sees, unless positions repeat."""
        return self.window or self.chunk or self.recent

    def first(self, runs: Runs, index: int, position: int) -> int:
        """The index of the first token in `runs` that the query at `index` and `position` sees."""
        if self.window or self.chunk:
            return runs.search(self._oldest(position))
        return max(runs.start, index + 1 - self.recent) if self.recent else runs.start

    def firsts(self, runs: Runs, indices: Ints, positions: Ints) -> Ints:
        """`first`, for many queries."""
        if self.window or self.chunk:
            return runs.search_all(self._oldest(positions))
        if self.recent:
            return np.maximum(indices + (1 - self.recent), runs.start)
        return np.full(len(indices), runs.start)

    def _oldest(self, position: _Position) -> _Position:
        if self.window:
            return position - (self.window - 1)
        return position - position % (self.chunk or 1)


EVERYTHING = Reach()
