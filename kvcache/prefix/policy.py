"""Which cached prefix to shorten next: the order of the prefix tree's leaves."""

import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from sortedcontainers import SortedKeyList

from kvcache.prefix.chain import HashChain

if TYPE_CHECKING:
    from kvcache.prefix.node import Node

Stamp: TypeAlias = tuple[int, int]
"""What a policy notes on a node, to judge it by later: a class of prefix, and a time."""
UNSTAMPED: Stamp = (0, 0)


class FinishedRequest(NamedTuple):
    """A request that has ended, and whose first `length` tokens are cached."""

    chain: HashChain
    length: int
    matched: int
    """How much of it was cached when it began."""
    prompt: int
    """Where its prompt ended, less the last token."""


class EvictionPolicy:
    """Owns the order of the idle leaves: the least worth first, then the least recently used.

    In this class all leaves are worth the same, so it is LRU. A subclass stamps the parts of each
    finished request, and says what a stamp is worth. Each method is O(log leaves).

    A use is noted only on the prefix's last node. A parent inherits that time from its last child.
    """

    def __init__(self) -> None:
        self._leaves: SortedKeyList[Node, tuple[float, int]] = SortedKeyList(
            key=attrgetter("worth", "last_used")
        )
        self._clock = itertools.count(1)

    def __len__(self) -> int:
        return len(self._leaves)

    def __iter__(self) -> Iterator["Node"]:
        return iter(self._leaves)

    def first(self) -> "Node":
        return self._leaves[0]

    def add(self, leaf: "Node") -> None:
        self._value(leaf)
        self._leaves.add(leaf)
        leaf.is_listed = True

    def discard(self, node: "Node") -> None:
        if node.is_listed:
            self._leaves.remove(node)
            node.is_listed = False

    def touch(self, node: "Node") -> None:
        self._set_last_used(node, next(self._clock))

    def demote(self, node: "Node") -> None:
        """Put a node first in line, as one that was never used."""
        self._set_last_used(node, 0)

    def stamps(self, request: FinishedRequest) -> dict[int, Stamp]:
        """By rising length, the stamp for the tokens up to there. The last length is its own."""
        return {}

    def worth(self, stamp: Stamp) -> float:
        return 0.0

    def _set_last_used(self, node: "Node", when: int) -> None:
        was_listed = node.is_listed
        self.discard(node)
        node.last_used = when
        if was_listed:
            self.add(node)

    def _value(self, leaf: "Node") -> None:
        leaf.worth = self.worth(leaf.stamp) if leaf.last_used else 0.0

    def _revalue(self) -> None:
        leaves = list(self._leaves)
        self._leaves.clear()
        for leaf in leaves:
            self._value(leaf)
        self._leaves.update(leaves)
