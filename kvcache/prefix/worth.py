"""Which checkpoint to give up next: the one that is worth least.

    worth = demand × gain / room

*Demand* is the chance that it will be asked for: the sum of the bets on it, which fade with time.
*Gain* is the tokens that it saves beyond the nearest checkpoint before it. *Room* is the share of
the pools that it takes beside that one.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from kvcache.prefix.checkpoints import Checkpoint

LEAST_DEMAND = 1e-4
_FEW = 32
_Entry: TypeAlias = tuple[float, int, "Checkpoint"]


class Bet(NamedTuple):
    checkpoint: "Checkpoint"
    chance: float
    when: float


class Ranking:
    """Owns the order of the checkpoints, and the time `now`, which is counted in half-lives.

    All bets fade alike, so time alone never changes the order. A rise in worth is noticed only when
    the checkpoint is next in line. Each method is O(log checkpoints).
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[_Entry] = []
        self._entries: dict[Checkpoint, _Entry] = {}  # any other entry in the heap is out of date
        self._unranked: dict[Checkpoint, None] = {}  # a few, whose bets are still moving
        # Those that were next in line and stayed, because live sequences use all their cells.
        self._set_aside: collections.OrderedDict[Checkpoint, None] = collections.OrderedDict()
        self._serials = itertools.count()
        self._last_in_line = -math.inf

    def __iter__(self) -> Iterator["Checkpoint"]:
        return itertools.chain(self._entries, self._unranked, self._set_aside)

    def demand(self, checkpoint: "Checkpoint") -> float:
        return checkpoint.demand * math.exp2(checkpoint.as_of - self.now)

    def would_stay(self, worth: float) -> bool:
        """Whether that is more than the worth of what was last evicted."""
        return math.log2(worth) + self.now > self._last_in_line

    def bet(self, checkpoint: "Checkpoint", chance: float) -> Bet:
        checkpoint.demand, checkpoint.as_of = self.demand(checkpoint) + chance, self.now
        return Bet(checkpoint, chance, self.now)

    def withdraw(self, bet: Bet, share: float = 1.0) -> None:
        checkpoint = bet.checkpoint
        while checkpoint.heir:
            checkpoint = checkpoint.heir
        stake = share * bet.chance * math.exp2(bet.when - checkpoint.as_of)
        checkpoint.demand = max(checkpoint.demand - stake, LEAST_DEMAND)
        if self._entries.pop(checkpoint, None):
            self.add(checkpoint)

    def add(self, checkpoint: "Checkpoint") -> None:
        if len(self._unranked) >= _FEW:
            self._rank_all_new()
        self._unranked[checkpoint] = None

    def remove(self, checkpoint: "Checkpoint") -> None:
        """The checkpoint before it will serve whoever would have asked, and inherits the bets."""
        for group in (self._entries, self._unranked, self._set_aside):
            group.pop(checkpoint, None)
        if heir := checkpoint.before():
            as_of = max(heir.as_of, checkpoint.as_of)
            heir.demand *= math.exp2(heir.as_of - as_of)
            heir.demand += checkpoint.demand * math.exp2(checkpoint.as_of - as_of)
            heir.as_of, checkpoint.heir = as_of, heir

    def in_order(self) -> Iterator["Checkpoint"]:
        """Each checkpoint, the least worth first. One that the caller keeps is set aside."""
        for _ in range(min(len(self._set_aside), _FEW)):
            self.add(self._set_aside.popitem(last=False)[0])
        self._rank_all_new()
        from_before, heap = len(self._set_aside), self._heap
        while heap:
            _, _, checkpoint = entry = heapq.heappop(heap)
            if self._entries.get(checkpoint) is not entry:
                continue
            worth = _log_worth(checkpoint)
            if heap and worth > heap[0][0]:
                self._rank(checkpoint, worth)
            else:
                self._last_in_line = worth
                del self._entries[checkpoint]
                self._set_aside[checkpoint] = None
                yield checkpoint
        for _ in range(from_before):
            self._set_aside.move_to_end(checkpoint := next(iter(self._set_aside)))
            yield checkpoint

    def _rank_all_new(self) -> None:
        if len(self._heap) > 2 * len(self._entries) + _FEW:
            self._heap = sorted(self._entries.values())
        for checkpoint in self._unranked:
            self._rank(checkpoint, _log_worth(checkpoint))
        self._unranked = {}

    def _rank(self, checkpoint: "Checkpoint", worth: float) -> None:
        self._entries[checkpoint] = entry = worth, next(self._serials), checkpoint
        heapq.heappush(self._heap, entry)


def _log_worth(checkpoint: "Checkpoint") -> float:
    """As it would have been at time 0, so that values from different times can be compared."""
    before = checkpoint.before()
    gain = max(checkpoint.length - (before.length if before else 0), checkpoint.least_gain)
    room = 0.0
    for refs, span in checkpoint.spans.items():
        room += min(len(span.cells) or 1, gain) / refs.size  # the rest is shared with `before`
    return math.log2(checkpoint.demand * gain / room) + checkpoint.as_of
