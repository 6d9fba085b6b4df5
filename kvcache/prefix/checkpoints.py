"""Checkpoints: window cells and recurrent state, kept so that a sequence can resume there.

A checkpoint hangs on the node of the prefix tree that has its last token, by its absolute length.
It has no hash of its own, and goes when that token does.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, Span
from kvcache.errors import audit
from kvcache.prefix.nearby import Nearby
from kvcache.prefix.node import PrefixCursor
from kvcache.prefix.tree import PrefixTree
from kvcache.prefix.worth import LEAST_DEMAND, Ranking


@dataclass(frozen=True)
class Schedule:
    """When a sequence's checkpoints are due: at the sorted `lengths`, and at each `interval`."""

    lengths: tuple[int, ...] = ()
    interval: int | None = None

    def next_after(self, length: int) -> int:
        later = bisect_right(self.lengths, length)
        periodic = (length // self.interval + 1) * self.interval if self.interval else sys.maxsize
        return min((periodic, *self.lengths[later : later + 1]))

    def share(self, length: int, total: int) -> float:
        """The part of `total` tokens that a periodic checkpoint at `length` stands for."""
        is_periodic = self.interval and not length % self.interval
        return self.interval / max(total, length) if self.interval and is_periodic else 0

    def is_due(self, length: int) -> bool:
        if self.interval and not length % self.interval:
            return True
        return bool(self.lengths) and length <= self.lengths[-1] and length in self.lengths


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The cells that a sequence had in each window or recurrent pool, at one length."""

    cursor: PrefixCursor
    length: int
    spans: dict[CellRefs, Span]
    is_periodic: bool
    """Whether it was taken only because one was due, or left behind by a pin."""
    # For the `Ranking`:
    as_of: float
    demand: float = LEAST_DEMAND
    """As of that time."""
    least_gain: float = 0
    """For one that matters more than the tokens that it saves."""
    heir: "Checkpoint | None" = None
    """Once it has been evicted, the one that got its bets."""

    def before(self) -> "Checkpoint | None":
        return self.cursor.last_checkpoint(self.length - 1)


class Checkpoints:
    """Owns the kept checkpoints, and one cached reference to each of their cells.

    They stay until a pool needs their room. The pools have room for `promised` whole ones. Short
    windows take so little that their number needs a limit too.
    """

    def __init__(
        self, tree: PrefixTree, promised: int, evictions: int = 0, shares_cells: bool = True
    ) -> None:
        self._tree, self._most = tree, 64 * promised
        self._shares_cells = shares_cells
        self.kept: dict[Checkpoint, None] = {}  # a set, in a repeatable order
        self.ranking = Ranking()
        self.evictions = evictions
        self.last_to_go: Checkpoint | None = None
        """The one that a resend of the latest prompt needs."""

    def add(
        self, cursor: PrefixCursor, held: Mapping[CellRefs, CellTable | Span], is_periodic: bool
    ) -> Checkpoint:
        """Keep the `held` cells, which end at `cursor`, unless there is a checkpoint already."""
        length = cursor.length
        if (old := cursor.last_checkpoint(length)) and old.length == length:
            old.is_periodic &= is_periodic
            return old
        if len(self.kept) >= self._most:
            self.drop(next(self.least_worth_first()))
        spans = {refs: cells.between(0, length).copy() for refs, cells in held.items()}
        new = Checkpoint(cursor.copy(), length, spans, is_periodic, self.ranking.now)
        if self._shares_cells:
            _share_cells(new)
        for refs, span in spans.items():
            refs.cache(span.cells)
        self._tree.hang(new)
        self.kept[new] = None
        self.ranking.add(new)
        return new

    def free_cells(self, refs: CellRefs, wanted: int) -> None:
        """Evict until `wanted` cells are free. That must be no more than `refs.available`."""
        candidates = self.least_worth_first()
        while refs.free < wanted:
            checkpoint = next(candidates)
            if not refs.in_use(checkpoint.spans[refs].cells).all():
                self.drop(checkpoint)

    def forget(self, refs: CellRefs, unwanted: Callable[[Ints], Mask]) -> None:
        """Drop each checkpoint that has a cell which `unwanted` picks. O(checkpoints)."""
        for checkpoint in [each for each in self.kept if unwanted(each.spans[refs].cells).any()]:
            self.drop(checkpoint)

    def drop(self, checkpoint: Checkpoint) -> None:
        self._remove(checkpoint)
        self.evictions += 1

    def clear(self) -> None:
        """Drop them all, which does not count as evicting."""
        for checkpoint in list(self.kept):
            self._remove(checkpoint)

    def check(self) -> None:
        hanging = [each for node in self._tree.root.subtree() for each in node.checkpoints]
        for listed in (hanging, self.ranking):
            audit(sorted(map(id, listed)) == sorted(map(id, self.kept)), "checkpoints are counted")
        for checkpoint in self.kept:
            node, length = checkpoint.cursor.find()
            audit(checkpoint in node.checkpoints, "a checkpoint hangs on its prefix")
            stops = {length, *(span.stop for span in checkpoint.spans.values())}
            audit(stops == {checkpoint.length}, "a checkpoint's rows end at its length")

    def least_worth_first(self) -> Iterator[Checkpoint]:
        yield from (each for each in self.ranking.in_order() if each is not self.last_to_go)
        if self.last_to_go in self.kept:
            yield self.last_to_go

    def _remove(self, checkpoint: Checkpoint) -> None:
        self.ranking.remove(checkpoint)
        self._tree.take_down(checkpoint)
        del self.kept[checkpoint]
        while checkpoint.spans:
            refs, span = checkpoint.spans.popitem()
            refs.uncache(span.cells)


def _share_cells(new: Checkpoint) -> None:
    """Where an older checkpoint has whole pages of the same prefix, use those instead."""
    earliest = min(span.start for span in new.spans.values())
    if earliest >= new.length - 1:  # just a state
        return
    for shared, older in Nearby(new.cursor, beyond=True).checkpoints:
        if shared > earliest:
            for refs, span in new.spans.items():
                size, theirs = refs.page_size, older.spans[refs]
                start = max(span.start, -(-theirs.start // size) * size)
                theirs = theirs.between(start, shared // size * size)
                span.between(theirs.start, theirs.stop).cells[:] = theirs.cells
