"""Eviction that learns which prefixes come back, and when.

Each request leaves a few *ghost entries*: fingerprints along its prefix, which outlive its cells.
A later request that has one of them is a return, whether or not it was a hit. So the cache learns
the time to reuse of each kind of prefix, and evicts the leaf that promises the fewest hits for its
room.
"""

import itertools
import math
from typing import NamedTuple

from kvcache.policy.lifetimes import Lifetimes
from kvcache.policy.lru import UNSTAMPED, LeastRecentlyUsed, Stamp
from kvcache.prefix.policy import Request

# Prefixes are sorted into kinds by a family, a count, and the size of the request's new part.
_NEW = 0  # the family of tokens first seen now; the count is of the conversation's earlier turns
_TAIL = 1  # the same from the prompt's last block on, which a next turn may rewrite
_SEEN = 2  # the family of tokens seen before; the count is of the times that they came back
_COUNTS, _SIZES = 6, 14  # how many counts and sizes are told apart, each a power of two

_GHOSTS = 4  # how many ghost entries are spread over the new part of a request
_KEPT_AT_EACH_END = 12
_LEAST_PERIOD = 16  # in requests


class GhostEntry(NamedTuple):
    """What is remembered of a prefix, cached or not: its episode, its returns and its turn."""

    slot: int
    returns: int
    turn: int


class Adaptive(LeastRecentlyUsed):
    def __init__(self) -> None:
        super().__init__()
        self._lifetimes = Lifetimes(3, _COUNTS * _SIZES)
        self._ghosts: dict[int, GhostEntry] = {}
        self._in_slot: dict[int, int] = {}
        self._now = self._next_fit = self._next_sort = 0

    def stamps(self, request: Request) -> dict[int, Stamp]:
        self._tick()
        block, length = request.chain.block_size, request.cursor.length
        names = request.chain.fingerprints(length)[block - 1 :: block].tolist()
        known_before = itertools.compress(itertools.count(1), map(self._ghosts.__contains__, names))
        found = {n: self._ghosts.pop(names[n - 1]) for n in known_before}
        for ghost in found.values():
            self._lifetimes.end(ghost.slot, self._now)
        returns = {n: ghost.returns + 1 for n, ghost in found.items()}

        # Those in the middle of a long conversation are not left again, or they would pile up.
        for n in list(returns)[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]:
            del returns[n]

        deepest = max(found, default=0)
        known = max(deepest, min(request.reuse.matched // block, len(names)))
        # A prefix that came back more than twice is a shared system prompt, not an earlier turn.
        turn = found[deepest].turn + 1 if returns.get(known, math.inf) <= 2 else 0
        if known > deepest:
            returns[known] = 1
        body = max(min(((request.reusable_length or length) - 1) // block, len(names)), known)
        size = body - known

        kinds = {n: _kind(_SEEN, count, size) for n, count in returns.items()}
        for part in range(1, _GHOSTS + 1) if size else ():
            kinds[known + math.ceil(size * part / _GHOSTS)] = _kind(_NEW, turn, size)
        if len(names) > body:
            kinds[len(names)] = _kind(_TAIL, turn, size)
        for n, kind in kinds.items():
            self._leave_ghost(names[n - 1], kind, returns.get(n, 0), turn)

        ends = {kind: n * block for n, kind in kinds.items()}
        last = kinds.get(len(names), _kind(_TAIL, turn, size))
        ends[last] = length
        return {stop: (kind, self._now) for kind, stop in sorted(ends.items(), key=lambda e: e[1])}

    def worth(self, stamp: Stamp) -> float:
        kind, when = (_kind(_NEW, 0, 0), self._now) if stamp is UNSTAMPED else stamp
        return self._lifetimes.worth(kind, self._now - when)

    def _leave_ghost(self, name: int, kind: int, returns: int, turn: int) -> None:
        slot = self._lifetimes.begin(kind, self._now)
        if (oldest := self._ghosts.get(self._in_slot.get(slot, 0))) and oldest.slot == slot:
            del self._ghosts[self._in_slot[slot]]
        self._ghosts[name], self._in_slot[slot] = GhostEntry(slot, returns, turn), name

    def _tick(self) -> None:
        """Count a request. Fitting the rates and sorting the leaves are slow, so they are rare."""
        self._now += 1
        if self._now >= self._next_fit:
            self._lifetimes.learn(self._now)
            self._next_fit = self._now + min(max(self._now // 8, _LEAST_PERIOD), 256)
        if self._now >= self._next_sort:
            self._rank_all_again()
            self._next_sort = self._now + max(len(self._ranks) // 16, _LEAST_PERIOD)


def _kind(family: int, count: int, size: int) -> int:
    count, size = min(count.bit_length(), _COUNTS - 1), min(size.bit_length(), _SIZES - 1)
    return (family * _COUNTS + count) * _SIZES + size
