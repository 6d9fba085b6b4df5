"""Checkpoints: window cells and recurrent state, kept so that a sequence can resume there.

A checkpoint hangs on the node of the prefix tree that has its last token, by its absolute length.
It has no hash of its own, and goes when that token does.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.ledger import Ledger
from kvcache.cells.span import Span
from kvcache.errors import audit
from kvcache.prefix.node import Place
from kvcache.prefix.schedule import WANTED


@dataclass(eq=False)
class Checkpoint:
    place: Place
    length: int
    spans: dict[Ledger, Span]
    rank: int
    last_used: int = 0


class Checkpoints:
    """At most `limit` checkpoints, less those that live sequences have `pinned`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.pinned = 0
        self.evictions = 0
        self.kept: dict[Checkpoint, None] = {}  # a set, in a repeatable order
        self._clock = itertools.count(1)

    def at(self, place: Place, length: int) -> Checkpoint | None:
        """The checkpoint at `length` on the way to `place`."""
        return place.back_to(length).find()[0].checkpoints.get(length) if self.kept else None

    def add(
        self, place: Place, spans: Mapping[Ledger, Span], rank: int, spared: Checkpoint | None
    ) -> None:
        """Keep `spans`, which end at `place`, unless that would displace `spared`."""
        node, length = place.find()
        if length in node.checkpoints:
            self.touch(node.checkpoints[length], rank)
            return
        if not self.make_room(spared, periodic=rank < WANTED):
            return
        new = Checkpoint(place, length, {pool: span.copy() for pool, span in spans.items()}, rank)
        self._share_rows(new)
        for ledger, span in new.spans.items():
            ledger.hold(span.cells)
        node.checkpoints[length] = new
        self.kept[new] = None
        self.touch(new, rank)

    def touch(self, checkpoint: Checkpoint, rank: int = WANTED) -> None:
        checkpoint.rank = max(checkpoint.rank, rank)
        checkpoint.last_used = next(self._clock)

    def make_room(self, spared: Checkpoint | None, periodic: bool = False) -> bool:
        """See that one more fits, without displacing `spared`; return whether it does.

        Periodic checkpoints go first, so a new one can displace only its own kind.
        """
        if len(self.kept) + self.pinned < self.limit:
            return True
        others = (c for c in self.kept if c is not spared and not (periodic and c.rank == WANTED))
        victim = min(others, key=_worth, default=None)
        if victim:
            self.drop(victim)
        return victim is not None

    def evict(self, ledger: Ledger, unwanted: Callable[[Ints], Mask]) -> None:
        """Drop each checkpoint that has a cell which `unwanted` picks, the least worth first."""
        for checkpoint in sorted(self.kept, key=_worth):
            if unwanted(checkpoint.spans[ledger].cells).any():
                self.drop(checkpoint)

    def drop(self, checkpoint: Checkpoint) -> None:
        del checkpoint.place.find()[0].checkpoints[checkpoint.length]
        del self.kept[checkpoint]
        for ledger, span in checkpoint.spans.items():
            ledger.drop(span.cells)
        self.evictions += 1

    def _share_rows(self, new: Checkpoint) -> None:
        """Where an older checkpoint has rows for the same prefix, use those: none is kept twice."""
        path = dict(new.place.path())
        earliest = min(span.start for span in new.spans.values())
        for older in self.kept:
            if older.length > earliest and (shared := older.place.shared_with(path)) > earliest:
                for ledger, span in new.spans.items():
                    theirs = older.spans[ledger].between(span.start, shared)
                    span.between(theirs.start, theirs.stop).cells[:] = theirs.cells

    def check(self) -> None:
        audit(
            len(self.kept) + self.pinned <= self.limit, "there are no more checkpoints than asked"
        )
        for checkpoint in self.kept:
            found = self.at(checkpoint.place, checkpoint.length)
            audit(found is checkpoint, "a checkpoint hangs on its prefix")
            stops = np.array([span.stop for span in checkpoint.spans.values()])
            audit((stops == checkpoint.length).all(), "a checkpoint's rows end at its length")


def _worth(checkpoint: Checkpoint) -> tuple[int, int]:
    return checkpoint.rank, checkpoint.last_used
