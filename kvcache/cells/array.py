"""A pool of cells to use by itself, with parallel arrays as in llama.cpp's `llama_kv_cells`.

A `Cache` keeps no such arrays: it reads tokens and positions from each sequence's index.
"""

import numpy as np

from kvcache._util import inputs, memory
from kvcache._util.arrays import Array, Ints, read_only
from kvcache.cells.refs import BYTES_PER_PAGE, CellRefs


class CellArray:
    """`size` cells, each with a token, a position and a count of the sequences that share it.

    Sequences take and give up cells through a `PositionIndex`; any number may share one array.
    The token and position of a free cell mean nothing.
    """

    def __init__(self, size: int) -> None:
        self.size = inputs.integer("size", size, 1)
        with memory.claim(self.size * (BYTES_PER_PAGE + 16), f"an array of {self.size:,} cells"):
            self.counts = CellRefs(self.size)
            self._tokens = np.zeros(self.size, np.int64)
            self._positions = np.zeros(self.size, np.int64)
        self.tokens: Ints = read_only(self._tokens)
        self.positions: Ints = read_only(self._positions)
        self.refs: Array = read_only(self.counts.live)

    @property
    def used(self) -> int:
        """How many cells some sequence holds."""
        return self.counts.used

    @property
    def free(self) -> int:
        """How many cells can be taken."""
        return self.counts.free

    def label(self, cells: Ints, tokens: Ints, positions: Ints) -> None:
        """Record what new cells stand for. `PositionIndex.append` calls this."""
        self._tokens[cells] = tokens
        self._positions[cells] = positions

    def __repr__(self) -> str:
        return f"<CellArray: {self.used:,} of {self.size:,} cells used>"
