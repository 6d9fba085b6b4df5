"""The positions of a sequence's tokens, ordered and searchable.

Positions never decrease, so the order by position is the order of writing, and a tie goes to the
token written last. They are kept as runs of equal strides: text is one run of stride 1 however
long it is, an image that repeats one position is a run of stride 0, and a gap is one long stride.
"""

from bisect import bisect_right
from operator import itemgetter
from typing import TypeAlias

import numpy as np
from sortedcontainers import SortedList

from kvcache._util.arrays import Ints
from kvcache._util.buffer import NOTHING
from kvcache.errors import audit

Run: TypeAlias = tuple[int, int, int]
"""(first position, first index, stride): each token is `stride` above the one before it."""


class Runs:
    """The positions of the tokens with indices `start .. stop - 1`. Costs are in runs, r."""

    __slots__ = ("_runs", "_stride", "last", "start", "stop")

    def __init__(self, positions: Ints = NOTHING, start: int = 0) -> None:
        self._runs: SortedList[Run] = SortedList()
        self.start = self.stop = start
        self.last = -1  # the greatest position
        self._stride = -1  # that of the last run
        self.extend(positions)

    def extend(self, positions: Ints) -> None:
        """Add tokens whose positions are in order and at least `last`. O(1) if they go on a run."""
        if not len(positions):
            return
        if len(positions) > 1 or positions.item(0) - self.last != self._stride:
            padded = np.concatenate(((self.last - self._stride, self.last), positions))
            strides = padded[1:] - padded[:-1]
            at = (strides[1:] != strides[:-1]).nonzero()[0]
            if len(at):
                fields = positions[at], at + self.stop, strides[at + 1]
                self._runs.update(zip(*(field.tolist() for field in fields), strict=True))
                self._stride = strides.item(-1)
        self.stop += len(positions)
        self.last = positions.item(-1)

    def keep(self, start: int, stop: int) -> None:
        """Keep the tokens `start .. stop - 1`, which must be present."""
        if start == stop:
            self._runs.clear()
            self.last = self._stride = -1
        else:
            if stop < self.stop:
                self.last = self.position(stop - 1)
                del self._runs[self._run_of(stop - 1) + 1 :]
                self._stride = self._runs[-1][2]
            if len(self._runs) > 1 and self._runs[1][1] <= start:
                del self._runs[: self._run_of(start)]
        self.start, self.stop = start, stop

    def copy(self) -> "Runs":
        twin = Runs(start=self.start)
        twin._runs = self._runs.copy()
        twin.stop, twin.last, twin._stride = self.stop, self.last, self._stride
        return twin

    def position(self, index: int) -> int:
        """The position of a token that is present."""
        position, first, stride = self._runs[self._run_of(index)]
        return position + (index - first) * stride

    def positions(self, start: int, stop: int) -> Ints:
        """The positions of the tokens `start .. stop - 1`, as a new array."""
        indices = np.arange(start, stop)
        if start >= stop:
            return indices
        low, high = self._run_of(start), self._run_of(stop - 1)
        if low == high:
            position, first, stride = self._runs[low]
            return indices * stride + (position - first * stride)
        runs = np.array(self._runs[low : high + 1])
        each = runs[runs[:, 1].searchsorted(indices, "right") - 1]
        result: Ints = each[:, 0] + (indices - each[:, 1]) * each[:, 2]
        return result

    def search(self, position: int) -> int:
        """The index of the first token at `position` or above; `stop` if none is. O(log r)."""
        if position > self.last:
            return self.stop
        after = self._runs.bisect_left((position, 0, 0))  # the runs before it begin lower
        if after == 0:
            return self.start
        base, first, stride = self._runs[after - 1]
        end = self._runs[after][1] if after < len(self._runs) else self.stop
        index = min(first - (base - position) // stride, end) if stride else end
        return max(index, self.start)

    def search_all(self, positions: Ints) -> Ints:
        """`search` for each of an array of positions, at a cost that follows their spread."""
        if positions.size < 2:
            found = [self.search(position) for position in positions.ravel().tolist()]
            return np.array(found, np.int64).reshape(positions.shape)
        low, high = self.search(int(positions.min())), self.search(int(positions.max()))
        return self.positions(low, high).searchsorted(positions) + low

    def _run_of(self, index: int) -> int:
        if index >= self._runs[-1][1]:
            return len(self._runs) - 1
        return bisect_right(self._runs, index, key=itemgetter(1)) - 1

    def check(self) -> None:
        positions = self.positions(self.start, self.stop)
        audit((np.diff(positions, prepend=0) >= 0).all(), "positions never decrease")
        audit(self.last == (positions[-1] if len(positions) else -1), "the last position is known")
        firsts = [first for _, first, _ in self._runs]
        audit(firsts == sorted(set(firsts)), "runs are in the order of writing")
