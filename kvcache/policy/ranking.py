"""Which checkpoint to evict next: the one that is worth least.

    worth = hit probability × gain / room

The *hit probability* is the sum of the hits that were predicted for it, which fade with time.
*Gain* is the tokens that it saves beyond the nearest checkpoint before it. *Room* is the share of
the pools that it takes beside that one.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from kvcache.prefix.node import Checkpoint

_LEAST_PROBABILITY = 1e-4
_FEW = 32
_Entry: TypeAlias = tuple[float, int, Checkpoint]


@dataclass(eq=False, slots=True)
class _Record:
    checkpoint: Checkpoint | None
    """None once it has been evicted."""
    updated_at: float
    hit_probability: float = _LEAST_PROBABILITY
    """The chance of a hit, when it was last updated."""
    least_gain: float = 0
    """For a checkpoint that matters more than the tokens that it saves."""
    fallback: "_Record | None" = None
    """After its eviction, the checkpoint before it, which took over its predicted hits."""

    def add(self, probability: float, when: float) -> None:
        """Add a hit probability that held at some time."""
        if when > self.updated_at:
            self.hit_probability *= math.exp2(self.updated_at - when)
            self.updated_at = when
        self.hit_probability += probability * math.exp2(when - self.updated_at)


class PredictedHit(NamedTuple):
    record: _Record
    probability: float
    when: float


class Ranking:
    """Owns the order of the checkpoints, and a time that is counted in half-lives.

    All predictions fade alike, so time alone never changes the order. A rise in worth is noticed
    only when the checkpoint is next in line. Each method is O(log checkpoints).
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._records: dict[Checkpoint, _Record] = {}
        self._heap: list[_Entry] = []
        self._entries: dict[Checkpoint, _Entry] = {}  # any other entry in the heap is out of date
        self._unranked: dict[Checkpoint, None] = {}  # a few, whose predictions are still moving
        # Those that were next in line and stayed, because live sequences use all their cells.
        self._set_aside: collections.OrderedDict[Checkpoint, None] = collections.OrderedDict()
        self._serials = itertools.count()

    def advance(self, half_lives: float) -> None:
        self._now += half_lives

    def hit_probability(self, checkpoint: Checkpoint) -> float:
        record = self._records[checkpoint]
        return record.hit_probability * math.exp2(record.updated_at - self._now)

    def predict(self, checkpoint: Checkpoint, probability: float) -> PredictedHit:
        (record := self._records[checkpoint]).add(probability, self._now)
        return PredictedHit(record, probability, self._now)

    def withdraw(self, hits: list[PredictedHit], keep: float = 0.0) -> list[PredictedHit]:
        """Take back all but the share `keep` of each. Returns what is left, unless it is tiny."""
        for record, probability, when in hits:
            while record.fallback:
                record = record.fallback
            part = (1 - keep) * probability * math.exp2(when - record.updated_at)
            record.hit_probability = max(record.hit_probability - part, _LEAST_PROBABILITY)
            if record.checkpoint and self._entries.pop(record.checkpoint, None):
                self._rank_later(record.checkpoint)
        left = (hit for hit in hits if hit.probability * keep > _LEAST_PROBABILITY)
        return [hit._replace(probability=hit.probability * keep) for hit in left]

    def raise_gain(self, checkpoint: Checkpoint, least: float) -> None:
        record = self._records[checkpoint]
        record.least_gain = max(record.least_gain, least)

    def add(self, checkpoint: Checkpoint) -> None:
        """Harmless if it is known already."""
        if checkpoint not in self._records:
            self._records[checkpoint] = _Record(checkpoint, self._now)
            self._rank_later(checkpoint)

    def remove(self, checkpoint: Checkpoint) -> None:
        """The checkpoint before it will serve whoever would have asked for this one."""
        for group in (self._entries, self._unranked, self._set_aside):
            group.pop(checkpoint, None)
        record = self._records.pop(checkpoint)
        record.checkpoint = None
        if before := checkpoint.before():
            record.fallback = self._records[before]
            record.fallback.add(record.hit_probability, record.updated_at)

    def in_order(self) -> Iterator[Checkpoint]:
        """Each checkpoint, the least worth first. One that the caller keeps is set aside."""
        for _ in range(min(len(self._set_aside), _FEW)):
            self._rank_later(self._set_aside.popitem(last=False)[0])
        self._rank_all_new()
        from_before, heap = len(self._set_aside), self._heap
        while heap:
            _, _, checkpoint = entry = heapq.heappop(heap)
            if self._entries.get(checkpoint) is not entry:
                continue
            worth = self._log_worth(checkpoint)
            if heap and worth > heap[0][0]:
                self._rank(checkpoint, worth)
            else:
                del self._entries[checkpoint]
                self._set_aside[checkpoint] = None
                yield checkpoint
        for _ in range(from_before):
            self._set_aside.move_to_end(checkpoint := next(iter(self._set_aside)))
            yield checkpoint

    def _rank_later(self, checkpoint: Checkpoint) -> None:
        if len(self._unranked) >= _FEW:
            self._rank_all_new()
        self._unranked[checkpoint] = None

    def _rank_all_new(self) -> None:
        if len(self._heap) > 2 * len(self._entries) + _FEW:
            self._heap = sorted(self._entries.values())
        for checkpoint in self._unranked:
            self._rank(checkpoint, self._log_worth(checkpoint))
        self._unranked = {}

    def _rank(self, checkpoint: Checkpoint, worth: float) -> None:
        self._entries[checkpoint] = entry = worth, next(self._serials), checkpoint
        heapq.heappush(self._heap, entry)

    def _log_worth(self, checkpoint: Checkpoint) -> float:
        """As it would have been at time 0, so that values from different times can be compared."""
        record, before = self._records[checkpoint], checkpoint.before()
        gain = max(checkpoint.length - (before.length if before else 0), record.least_gain)
        room = 0.0
        for array, span in checkpoint.spans.items():
            room += min(len(span.cells) or 1, gain) / array.size  # the rest is shared with `before`
        return math.log2(record.hit_probability * gain / room) + record.updated_at
