"""Count the tree's tokens that may not be evicted, for a model with no full pool to count them."""

import collections
from collections.abc import Callable

from kvcache.prefix.node import Node
from kvcache.prefix.policy import TreeObserver


class HeldTokens(TreeObserver):
    """`total` is the tokens that lie on the way to some holder or checkpoint."""

    def __init__(self) -> None:
        self.total = 0
        self._tokens = collections.defaultdict[Node, int](int)
        self._children = collections.defaultdict[Node, int](int)  # how many have any such token

    def recount(self, node: Node, held_to: Callable[[Node], int]) -> None:
        """Count a node again, and its parents as far as that changes them."""
        while node.parent is not node:
            before = self._tokens[node]
            self._tokens[node] = (node.stop if self._children[node] else held_to(node)) - node.start
            self.total += self._tokens[node] - before
            if bool(self._tokens[node]) == bool(before):
                return
            node = node.parent
            self._children[node] += -1 if before else 1

    def on_split(self, head: Node, tail: Node) -> None:
        self._tokens[head] = min(self._tokens[tail], head.stop - head.start)
        self._tokens[tail] -= self._tokens[head]
        self._children[head] = int(self._tokens[tail] > 0)

    def on_join(self, head: Node, tail: Node) -> None:
        self._tokens[head] += self._tokens.pop(tail, 0)
        self._children[head] = self._children.pop(tail, 0)

    def on_shorten(self, leaf: Node) -> None:
        if leaf.start == leaf.stop:
            self._tokens.pop(leaf, 0)
            self._children.pop(leaf, 0)
