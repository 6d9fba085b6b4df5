"""The lengths at which a sequence's checkpoints are due."""

import sys
from bisect import bisect_right
from dataclasses import dataclass

WANTED = sys.maxsize
"""The rank of a checkpoint that was taken for a reason, and not just because one was due."""


@dataclass(frozen=True)
class Schedule:
    """The sorted `lengths`, and every multiple of `interval`."""

    lengths: tuple[int, ...] = ()
    interval: int | None = None

    def next_after(self, length: int) -> int:
        later = bisect_right(self.lengths, length)
        periodic = (length // self.interval + 1) * self.interval if self.interval else sys.maxsize
        return min((periodic, *self.lengths[later : later + 1]))

    def rank(self, length: int) -> int | None:
        """How long to keep the checkpoint that is due at `length`; None if none is.

        The k-th periodic one ranks by the power of two in k. Dropping the lowest first doubles
        the spacing again and again, so the rest stay spread over the whole sequence.
        """
        if self.next_after(length - 1) != length:
            return None
        if length in self.lengths or not self.interval:
            return WANTED
        k = length // self.interval
        return (k & -k).bit_length()
