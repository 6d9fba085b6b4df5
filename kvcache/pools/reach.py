"""How far back a query sees.

Positions never decrease, so what a query sees is always one stretch of tokens that ends with
itself. A mask is therefore a single number for each query: the index of the first visible token.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kvcache.arrays import Ints
from kvcache.cells.runs import Runs

_Position = TypeVar("_Position", int, Ints)


@dataclass(frozen=True)
class Reach:
    """A sliding window, a chunk, or with neither the whole sequence."""

    window: int | None = None
    chunk: int | None = None

    @property
    def limit(self) -> int | None:
        """The most positions that a query sees."""
        return self.window or self.chunk

    def first(self, runs: Runs, position: int) -> int:
        """The index of the first token in `runs` that a query at `position` sees."""
        return runs.search(self._oldest(position)) if self.limit else runs.start

    def firsts(self, runs: Runs, positions: Ints) -> Ints:
        """`first`, for many queries."""
        if self.limit:
            return runs.search_all(self._oldest(positions))
        return np.full(len(positions), runs.start)

    def _oldest(self, position: _Position) -> _Position:
        if self.window:
            return position - (self.window - 1)
        return position - position % (self.chunk or 1)


EVERYTHING = Reach()
