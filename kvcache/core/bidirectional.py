"""Spans of a prompt whose tokens also see the later ones in the span, as an image's may.

A span's rows depend on all of it. So it is computed in one step, and no sequence ever has a length
that is inside one. Its two ends are not inside it.
"""

from bisect import bisect_left

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.table import after_removal


class Bidirectional(tuple[tuple[int, int], ...]):
    """(start, stop) indices, in order and apart."""

    __slots__ = ()

    def around(self, length: int) -> tuple[int, int] | None:
        """The span that a sequence of this length would end inside, if there is one."""
        started = bisect_left(self, (length,))
        return self[started - 1] if started and length < self[started - 1][1] else None

    def floor(self, length: int) -> int:
        """The greatest length up to this one that a sequence may have."""
        return span[0] if (span := self.around(length)) else length

    def rule_out(self, lengths: Mask) -> None:
        """In a mask over the lengths from 0 on, clear those that no sequence may have."""
        for start, stop in self._starting_in(0, len(lengths)):
            lengths[start + 1 : stop] = False

    def widen(self, stops: Ints, first: int) -> None:
        """`stops` says how far each token from index `first` on sees. Extend those in a span."""
        for start, stop in self._starting_in(first, first + len(stops)):
            stops[start - first : stop - first] = stop

    def without(self, low: int, high: int) -> "Bidirectional":
        """The spans once the tokens `low .. high - 1` are removed."""
        if not self or self[-1][1] <= low:
            return self
        kept = bisect_left(self, (self.floor(low),))
        later = ((after_removal(a, low, high), after_removal(b, low, high)) for a, b in self[kept:])
        return Bidirectional((*self[:kept], *((a, b) for a, b in later if a < b)))

    def _starting_in(self, low: int, high: int) -> tuple[tuple[int, int], ...]:
        return self[bisect_left(self, (low,)) : bisect_left(self, (high,))]


CAUSAL = Bidirectional()
