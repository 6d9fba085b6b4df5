"""The cells of one pool, as parallel arrays."""

import numpy as np

from kvcache._util import inputs, memory
from kvcache._util.arrays import Array, Ints, read_only
from kvcache.cells import ledger

BYTES_PER_CELL = ledger.BYTES_PER_CELL + 16


class CellArray:
    """`size` cells, each with a token, a position and a count of the sequences that share it.

    Sequences take and give up cells through a `PositionIndex`; any number may share one array.
    The token and position of a free cell mean nothing.
    """

    def __init__(self, size: int) -> None:
        self.size = inputs.integer("size", size, 1)
        with memory.claim(self.size * BYTES_PER_CELL, f"an array of {self.size:,} cells"):
            self._ledger = ledger.Ledger(self.size)
            self._tokens = np.zeros(self.size, np.int64)
            self._positions = np.zeros(self.size, np.int64)
        self.tokens: Ints = read_only(self._tokens)
        self.positions: Ints = read_only(self._positions)
        self.refs: Array = read_only(self._ledger.refs)

    @property
    def used(self) -> int:
        """How many cells some sequence holds."""
        return self._ledger.used

    @property
    def free(self) -> int:
        """How many cells can be taken."""
        return self._ledger.free

    def __repr__(self) -> str:
        return f"<CellArray: {self.used:,} of {self.size:,} cells used>"


# For the rest of the package. These are functions so that they stay off the public class.


def ledger_of(array: CellArray) -> ledger.Ledger:
    return array._ledger


def label(array: CellArray, cells: Ints, tokens: Ints, positions: Ints) -> None:
    """Record what cells stand for. No other sequence may hold them."""
    array._tokens[cells] = tokens
    array._positions[cells] = positions
