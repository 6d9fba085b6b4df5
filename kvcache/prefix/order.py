"""The order in which the leaves of the prefix tree are evicted."""

import itertools
from collections.abc import Iterator

from sortedcontainers import SortedKeyList

from kvcache.prefix.node import Node


class LeastRecentlyUsed:
    """Leaves, the least recently used first. Each method is O(log leaves).

    Only a prefix's last node is touched. A parent inherits the time when its last child goes.
    """

    def __init__(self) -> None:
        self._leaves: SortedKeyList[Node, int] = SortedKeyList(key=lambda node: node.last_used)
        self._clock = itertools.count(1)

    def __len__(self) -> int:
        return len(self._leaves)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._leaves)

    def first(self) -> Node:
        return self._leaves[0]

    def add(self, leaf: Node) -> None:
        self._leaves.add(leaf)

    def discard(self, node: Node) -> None:
        self._leaves.discard(node)

    def touch(self, node: Node) -> None:
        is_leaf = node in self._leaves
        if is_leaf:
            self._leaves.remove(node)
        node.last_used = next(self._clock)
        if is_leaf:
            self._leaves.add(node)
