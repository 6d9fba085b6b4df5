"""An int64 array that grows at its end and shrinks at both, in amortised O(1) a value."""

import numpy as np

from kvcache._util.arrays import Ints

NOTHING: Ints = np.empty(0, np.int64)


class Buffer:
    """`values` is a view of the contents, good until the next change.

    The memory behind it stays within a constant factor of the contents.
    """

    __slots__ = ("_first", "_store", "values")

    def __init__(self, values: Ints = NOTHING) -> None:
        self._move(values, spare=len(values) // 8)

    def __len__(self) -> int:
        return len(self.values)

    def extend(self, values: Ints) -> None:
        size = len(self.values) + len(values)
        if self._first + size > len(self._store):
            self._move(self.values, spare=len(values) + size // 2)
        end = self._first + size
        self._store[end - len(values) : end] = values
        self.values: Ints = self._store[self._first : end]

    def keep(self, start: int, stop: int) -> None:
        """Keep `values[start:stop]`."""
        self._first += start
        self.values = self.values[start:stop]
        if len(self._store) > 4 * len(self.values) + 64:
            self._move(self.values, spare=0)

    def _move(self, values: Ints, spare: int) -> None:
        self._store: Ints = np.empty(len(values) + spare + 8, np.int64)
        self._first = 0
        self.values = self._store[: len(values)]
        self.values[:] = values
