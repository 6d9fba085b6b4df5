"""Checkpoints: window cells and recurrent state, kept so that a sequence can resume there.

A checkpoint hangs on the node of the prefix tree that has its last token, by its absolute length.
It has no hash of its own, and goes when that token does.
"""

import itertools
import sys
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, Span
from kvcache.errors import audit
from kvcache.prefix.tree import PrefixCursor

TOP_RANK = sys.maxsize
"""The rank of a checkpoint that was taken for a reason, and not just because one was due."""


@dataclass(frozen=True)
class Schedule:
    """When a sequence's checkpoints are due: at the sorted `lengths`, and at each `interval`."""

    lengths: tuple[int, ...] = ()
    interval: int | None = None

    def next_after(self, length: int) -> int:
        later = bisect_right(self.lengths, length)
        periodic = (length // self.interval + 1) * self.interval if self.interval else sys.maxsize
        return min((periodic, *self.lengths[later : later + 1]))

    def is_due(self, length: int) -> bool:
        if self.interval and not length % self.interval:
            return True
        return bool(self.lengths) and length <= self.lengths[-1] and length in self.lengths

    def rank(self, length: int) -> int:
        """The priority of the checkpoint that is due at `length`. The lowest is evicted first.

        The k-th periodic one ranks by the power of two in k. Dropping the lowest first doubles
        the spacing again and again, so the rest stay spread over the whole sequence.
        """
        if length in self.lengths or not self.interval:
            return TOP_RANK
        k = length // self.interval
        return (k & -k).bit_length()


@dataclass(eq=False)
class Checkpoint:
    """The cells that a sequence had in each window or recurrent pool, at one length."""

    cursor: PrefixCursor
    length: int
    spans: dict[CellRefs, Span]
    rank: int
    last_used: int = 0


class Checkpoints:
    """Owns the kept checkpoints, and one cached reference to each of their cells.

    There are at most `limit`, less those that live sequences have `pinned`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.pinned = 0
        self.evictions = 0
        self.kept: dict[Checkpoint, None] = {}  # a set, in a repeatable order
        self._clock = itertools.count(1)

    def start_afresh(self, pinned: int) -> None:
        """Forget them all, without touching the counts of their cells."""
        self.kept, self.pinned = {}, pinned

    def at(self, cursor: PrefixCursor, length: int) -> Checkpoint | None:
        """The checkpoint at `length` on the way to `cursor`."""
        return cursor.back_to(length).find()[0].checkpoints.get(length) if self.kept else None

    def along(self, cursor: PrefixCursor) -> list[Checkpoint]:
        """The checkpoints on the way to `cursor`, the shortest first."""
        path = cursor.path()
        found = (c for node, stop in path for c in node.checkpoints.values() if c.length <= stop)
        return sorted(found, key=lambda checkpoint: checkpoint.length)

    def add(
        self,
        cursor: PrefixCursor,
        tables: Mapping[CellRefs, CellTable],
        rank: int,
        spared: Checkpoint | None,
    ) -> None:
        """Keep the cells of `tables`, which end at `cursor`, unless that would evict `spared`."""
        node, length = cursor.find()
        if length in node.checkpoints:
            self.touch(node.checkpoints[length], rank)
            return
        if not self._make_room(spared, periodic=rank < TOP_RANK):
            return
        spans = {refs: table.span().copy() for refs, table in tables.items()}
        new = Checkpoint(cursor, length, spans, rank)
        self._share_cells(new)
        for refs, span in spans.items():
            refs.cache(span.cells)
        node.checkpoints[length] = new
        self.kept[new] = None
        self.touch(new, rank)

    def touch(self, checkpoint: Checkpoint, rank: int = TOP_RANK) -> None:
        checkpoint.rank = max(checkpoint.rank, rank)
        checkpoint.last_used = next(self._clock)

    def count_pin(self, spared: Checkpoint | None) -> None:
        """Make room for one more pin. `spared` is evicted only if nothing else can be."""
        if not self._make_room(spared):
            self._make_room(None)
        self.pinned += 1

    def uncount_pin(self) -> None:
        self.pinned -= 1

    def evict(self, refs: CellRefs, unwanted: Callable[[Ints], Mask]) -> None:
        """Drop each checkpoint that has a cell which `unwanted` picks, the least worth first."""
        for checkpoint in sorted(self.kept, key=_worth):
            if unwanted(checkpoint.spans[refs].cells).any():
                self.drop(checkpoint)

    def drop(self, checkpoint: Checkpoint) -> None:
        self._remove(checkpoint)
        self.evictions += 1

    def clear(self) -> None:
        """Drop them all, which does not count as evicting."""
        for checkpoint in list(self.kept):
            self._remove(checkpoint)

    def check(self) -> None:
        audit(
            len(self.kept) + self.pinned <= self.limit, "there are no more checkpoints than asked"
        )
        for checkpoint in self.kept:
            found = self.at(checkpoint.cursor, checkpoint.length)
            audit(found is checkpoint, "a checkpoint hangs on its prefix")
            stops = np.array([span.stop for span in checkpoint.spans.values()])
            audit((stops == checkpoint.length).all(), "a checkpoint's rows end at its length")

    def _remove(self, checkpoint: Checkpoint) -> None:
        del checkpoint.cursor.find()[0].checkpoints[checkpoint.length]
        del self.kept[checkpoint]
        for refs, span in checkpoint.spans.items():
            refs.uncache(span.cells)

    def _make_room(self, spared: Checkpoint | None, periodic: bool = False) -> bool:
        """See that one more fits, without evicting `spared`; return whether it does.

        Periodic checkpoints go first, so a new one can evict only its own kind.
        """
        if len(self.kept) + self.pinned < self.limit:
            return True
        others = (c for c in self.kept if c is not spared and not (periodic and c.rank == TOP_RANK))
        victim = min(others, key=_worth, default=None)
        if victim:
            self.drop(victim)
        return victim is not None

    def _share_cells(self, new: Checkpoint) -> None:
        """Where an older checkpoint has whole pages of the same prefix, use those instead."""
        path = dict(new.cursor.path())
        earliest = min(span.start for span in new.spans.values())
        for older in self.kept:
            if older.length > earliest and (shared := older.cursor.shared_with(path)) > earliest:
                for refs, span in new.spans.items():
                    size, theirs = refs.page_size, older.spans[refs]
                    start = max(span.start, -(-theirs.start // size) * size)
                    theirs = theirs.between(start, shared // size * size)
                    span.between(theirs.start, theirs.stop).cells[:] = theirs.cells


def _worth(checkpoint: Checkpoint) -> tuple[int, int]:
    return checkpoint.rank, checkpoint.last_used
