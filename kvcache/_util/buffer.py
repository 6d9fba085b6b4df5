"""An int64 array that grows at its end and shrinks at both, in amortised O(1) a value."""

import numpy as np

from kvcache._util.arrays import NOTHING, IntList, Ints


class Buffer:
    """The memory behind it stays within a constant factor of its contents."""

    __slots__ = ("_end", "_first", "_store")

    def __init__(self, values: Ints = NOTHING) -> None:
        self._store, self._first, self._end = NOTHING, 0, 0  # it has `_store[_first:_end]`
        if len(values):
            self._move(values, spare=len(values) // 8)

    def __len__(self) -> int:
        return self._end - self._first

    @property
    def values(self) -> Ints:
        """A view of the contents, good until the next change."""
        return self._store[self._first : self._end]

    def at(self, index: int) -> int:
        return self._store.item(self._first + index)

    def last(self) -> int:
        """The last value, or -1 if there is none."""
        return self._store.item(self._end - 1) if self._end > self._first else -1

    def between(self, start: int, stop: int) -> IntList:
        """`values[start:stop]`, for bounds within the contents."""
        if stop - start == 1:
            return [self._store.item(self._first + start)]
        return self._store[self._first + start : self._first + stop]

    def extend(self, values: IntList) -> None:
        count = len(values)
        if self._end + count > len(self._store):
            self._grow(count)
        if count == 1:
            self._store[self._end] = values[0]
        else:
            self._store[self._end : self._end + count] = values
        self._end += count

    def split(self, size: int) -> "Buffer":
        """Keep the first `size` values, and return the rest."""
        rest = Buffer(self.values[size:])
        self.keep(0, size)
        return rest

    def keep(self, start: int, stop: int) -> None:
        """Keep `values[start:stop]`."""
        self._end = min(self._first + stop, self._end)
        self._first = min(self._first + start, self._end)
        if len(self._store) > 4 * (self._end - self._first) + 64:
            self._move(self.values, spare=0)

    def delete(self, start: int, stop: int) -> None:
        """Take out `values[start:stop]`, by moving whichever side of it is shorter."""
        values, count = self.values, stop - start
        if not count:
            return
        if start < len(values) - stop:
            values[count:stop] = values[:start]
            self.keep(count, len(values))
        else:
            values[start:-count] = values[stop:]
            self.keep(0, len(values) - count)

    def _grow(self, count: int) -> None:
        self._move(self.values, spare=count + (len(self) + count) // 2)

    def _move(self, values: Ints, spare: int) -> None:
        store: Ints = np.empty(len(values) + spare + 8, np.int64)
        store[: len(values)] = values
        self._store, self._first, self._end = store, 0, len(values)
