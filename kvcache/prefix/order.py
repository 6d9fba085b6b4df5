"""The order in which the leaves of the prefix tree are evicted."""

import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from sortedcontainers import SortedKeyList

from kvcache.prefix.chain import Chain
from kvcache.prefix.node import Node, Stamp


class Visit(NamedTuple):
    """A request that has ended, and whose first `length` tokens are cached."""

    chain: Chain
    length: int
    matched: int
    """How much of it was cached when it began."""
    prompt: int
    """Where its prompt ended, less the last token."""


class Order:
    """Leaves, the least worth first, and of equals the least recently used.

    Here all are worth the same, so this is LRU. A subclass stamps the stretches of each visit, and
    says what a stamp is worth. Each method is O(log leaves).

    Only a prefix's last node is touched. A parent inherits the time when its last child goes.
    """

    def __init__(self) -> None:
        self._leaves: SortedKeyList[Node, tuple[float, int]] = SortedKeyList(
            key=attrgetter("worth", "last_used")
        )
        self._clock = itertools.count(1)

    def __len__(self) -> int:
        return len(self._leaves)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._leaves)

    def first(self) -> Node:
        return self._leaves[0]

    def add(self, leaf: Node, used: bool = False) -> None:
        if used:
            leaf.last_used = next(self._clock)
        leaf.worth = self.worth(leaf.stamp)
        self._leaves.add(leaf)

    def discard(self, node: Node) -> None:
        self._leaves.discard(node)

    def touch(self, node: Node) -> None:
        if node in self._leaves:
            self._leaves.remove(node)
            self.add(node, used=True)
        else:
            node.last_used = next(self._clock)

    def stamps(self, visit: Visit) -> dict[int, Stamp]:
        """By rising length, the stamp for the tokens up to there. The last is the visit's own."""
        return {}

    def worth(self, stamp: Stamp) -> float:
        return 0.0

    def _revalue(self) -> None:
        leaves = list(self._leaves)
        self._leaves.clear()
        for leaf in leaves:
            leaf.worth = self.worth(leaf.stamp)
        self._leaves.update(leaves)
