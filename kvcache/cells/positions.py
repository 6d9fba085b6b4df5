"""The position of each token of a sequence, and of all the tokens that may follow.

A token's *index* is its place in the order of writing: 0, 1, 2, … Its *position* is what RoPE
sees. Positions may repeat or skip but never decrease, so a search by position is a binary search.
"""

from bisect import bisect_left, bisect_right

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.errors import audit


class Positions:
    """Runs of tokens, each with its first index, its first position, and the *stride* to the next.

    Text is one run of stride 1 however long it is, and an image that repeats one position is a run
    of stride 0. The last run has stride 1 and no end, so adding a plain token changes nothing here,
    and a reserved cell has its position already. Costs are in the number of runs.
    """

    __slots__ = ("_firsts", "_starts", "_strides")

    def __init__(self, start: int = 0) -> None:
        """The token with index `start` is at position 0."""
        self._starts, self._firsts, self._strides = [start], [0], [1]

    def at(self, index: int) -> int:
        run = bisect_right(self._starts, index) - 1
        return self._firsts[run] + (index - self._starts[run]) * self._strides[run]

    def after(self, length: int) -> int:
        """The position of a plain token that follows the first `length`."""
        return self.at(length - 1) + 1 if length > self._starts[0] else 0

    def between(self, start: int, stop: int) -> Ints:
        """The positions of the tokens `start .. stop - 1`, as a new array."""
        low, high = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
        if high <= low + 1 and self._strides[low] == 1:
            return np.arange(first := self.at(start), first + stop - start)
        runs = np.array([each[low:high] for each in (self._starts, self._firsts, self._strides)])
        indices = np.arange(start, stop)
        starts, firsts, strides = runs[:, runs[0].searchsorted(indices, "right") - 1]
        return np.asarray(firsts + (indices - starts) * strides, np.int64)

    def search(self, position: int) -> int:
        """The index of the first token at `position` or above."""
        starts, later = self._starts, bisect_left(self._firsts, position)
        if not later:
            return starts[0]
        if not (stride := self._strides[later - 1]):
            return starts[later]
        index = starts[later - 1] - (self._firsts[later - 1] - position) // stride
        return starts[later] if later < len(starts) and index > starts[later] else index

    def search_all(self, positions: Ints, stop: int) -> Ints:
        """`search` for each of an array, but at most `stop`. The cost follows their spread."""
        if not positions.size:
            return positions.copy()
        low, high = (min(self.search(int(at)), stop) for at in (positions.min(), positions.max()))
        return self.between(low, high).searchsorted(positions) + low

    def copy(self) -> "Positions":
        twin = Positions()
        twin._starts, twin._firsts = self._starts.copy(), self._firsts.copy()
        twin._strides = self._strides.copy()
        return twin

    def set_from(self, index: int, positions: Ints) -> None:
        """Give the tokens from `index` on these positions. Plain tokens follow them."""
        if len(positions):
            strides = np.diff(positions, prepend=self.after(index) - 1)
            self._drop_from(index)
            for at in np.flatnonzero(np.diff(strides, prepend=strides[0] - 1)).tolist():
                self._add(index + at, positions.item(at), strides.item(at))
            self._add(index + len(positions), positions.item(-1) + 1, 1)

    def truncated(self, stop: int) -> "Positions":
        """The same, but with plain tokens from index `stop` on."""
        if stop > self._starts[-1]:
            return self
        return self.spliced(stop, Positions(), 0, self.after(stop))

    def drop_before(self, start: int) -> None:
        """Forget the runs that end before index `start`."""
        count = bisect_right(self._starts, start) - 1
        del self._starts[:count], self._firsts[:count], self._strides[:count]

    def spliced(self, index: int, other: "Positions", start: int, delta: int = 0) -> "Positions":
        """A copy that has, from `index` on, another's positions from `start` on plus `delta`."""
        twin = self.copy()
        twin._drop_from(index)
        for run in range(bisect_right(other._starts, start) - 1, len(other._starts)):
            at = max(other._starts[run], start)
            twin._add(at - start + index, other.at(at) + delta, other._strides[run])
        return twin

    def check(self) -> None:
        positions = self.between(self._starts[0], self._starts[-1] + 1)
        audit((np.diff(positions, prepend=0) >= 0).all(), "positions never decrease")
        audit(self._starts == sorted(set(self._starts)), "runs are in the order of writing")
        audit(self._strides[-1] == 1, "plain tokens follow the last")

    def _drop_from(self, index: int) -> None:
        kept = bisect_left(self._starts, index)
        del self._starts[kept:], self._firsts[kept:], self._strides[kept:]

    def _add(self, start: int, position: int, stride: int) -> None:
        """Add a run, unless it only goes on with the last one."""
        if self._strides[-1:] != [stride] or self.at(start) != position:
            self._starts.append(start)
            self._firsts.append(position)
            self._strides.append(stride)
