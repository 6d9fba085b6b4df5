"""Evict the least recently used prefix, from its end."""

import collections
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from sortedcontainers import SortedList

from kvcache.prefix.node import Node, PrefixCursor
from kvcache.prefix.policy import EvictionPolicy, Request

Stamp: TypeAlias = tuple[int, int]
"""What a subclass notes of a node, to judge its worth by later: a class of prefix, and a time."""
UNSTAMPED: Stamp = (0, 0)

_LONGEST_DRAFT = 256  # tokens
_Rank: TypeAlias = tuple[float, int, int, Node]


@dataclass(slots=True)
class _Record:
    last_used: int = 0
    """0 if it never was. A parent inherits this time from its children as they are evicted."""
    stamp: Stamp = UNSTAMPED
    finished_to: int = 0
    """The index up to which requests that have ended had the node's tokens."""


class LeastRecentlyUsed(EvictionPolicy):
    """Owns the order of the idle leaves: the least worth first, then the least recently used.

    In this class all leaves are worth the same. A subclass stamps the parts of each finished
    request, and says what a stamp is worth. Each method is O(log leaves).
    """

    def __init__(self) -> None:
        self._records: dict[Node, _Record] = collections.defaultdict(_Record)
        self._ranks: dict[Node, _Rank] = {}
        self._order: SortedList[_Rank] = SortedList()
        self._clock = itertools.count(1)

    def stamps(self, request: Request) -> dict[int, Stamp]:
        """By rising length, the stamp for the tokens up to there. The last length is its own."""
        return {}

    def worth(self, stamp: Stamp) -> float:
        return 0.0

    def next_victim(self, evictable: Collection[Node]) -> Node:
        return self._order[0][-1]

    def is_disposable(self, branch: Node) -> bool:
        """A short branch in which no request ended is a rejected draft, or a dead beam."""
        if self._records[branch].finished_to > branch.start:
            return False
        return all(node.stop - branch.start <= _LONGEST_DRAFT for node in branch.subtree())

    def on_evictable(self, node: Node, is_evictable: bool) -> None:
        if rank := self._ranks.pop(node, None):
            self._order.remove(rank)
        if is_evictable:
            self._ranks[node] = rank = self._rank(node)
            self._order.add(rank)

    def on_use(self, node: Node) -> None:
        self._set_last_used(node, next(self._clock))

    def on_reject(self, node: Node) -> None:
        self._set_last_used(node, 0)

    def on_finish(self, request: Request, split: Callable[[PrefixCursor], Node]) -> None:
        for node, stop in request.cursor.path():
            if (record := self._records[node]).finished_to >= stop:
                break
            record.finished_to = stop
        stamps, node = self.stamps(request), request.cursor.find()[0]
        for start, stop in reversed(list(itertools.pairwise([0, *stamps]))):
            while node.stop > start:
                if node.start < start:
                    split(PrefixCursor(node, start))
                self._records[node].stamp, node = stamps[stop], node.parent

    def on_split(self, head: Node, tail: Node) -> None:
        old = self._records[tail]
        self._records[head] = _Record(old.last_used, old.stamp, min(old.finished_to, head.stop))

    def on_join(self, head: Node, tail: Node) -> None:
        first, last = self._records[head], self._records.pop(tail)
        first.last_used, first.stamp = max(first.last_used, last.last_used), last.stamp
        first.finished_to = max(first.finished_to, last.finished_to)

    def on_shorten(self, leaf: Node) -> None:
        record = self._records[leaf]
        record.finished_to = min(record.finished_to, leaf.stop)
        if leaf.start == leaf.stop:
            parent = self._records[leaf.parent]
            parent.last_used = max(parent.last_used, self._records.pop(leaf).last_used)

    def _set_last_used(self, node: Node, when: int) -> None:
        self._records[node].last_used = when
        if node in self._ranks:
            self.on_evictable(node, True)

    def _rank(self, leaf: Node) -> _Rank:
        record = self._records[leaf]
        worth = self.worth(record.stamp) if record.last_used else 0.0
        return worth, record.last_used, next(self._clock), leaf

    def _rank_all_again(self) -> None:
        self._ranks = {leaf: self._rank(leaf) for *_, leaf in self._order}
        self._order = SortedList(self._ranks.values())
