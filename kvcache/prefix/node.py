"""The parts of the prefix tree: a stretch of tokens, and a place in one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from kvcache._util.buffer import Buffer
from kvcache.prefix.chain import Chain, Mark, between

if TYPE_CHECKING:
    from kvcache.prefix.checkpoints import Checkpoint

Stamp: TypeAlias = tuple[int, int]
"""A kind and a time, by which an `Order` values a node."""
UNSTAMPED: Stamp = (0, 0)


class Node:
    """The tokens `start .. stop - 1` of every cached prefix that passes through here.

    Its `key` in its parent's `children` is the digest of the prefix that ends on its first token.
    """

    __slots__ = (
        "cells",
        "checkpoints",
        "children",
        "key",
        "last_used",
        "marks",
        "parent",
        "sealed",
        "stamp",
        "start",
        "tokens",
        "worth",
    )

    def __init__(self, parent: "Node | None" = None, key: bytes = b"") -> None:
        self.parent = parent or self  # the root is its own
        self.key = key
        self.start: int = parent.stop if parent else 0
        self.tokens = Buffer()
        self.cells = Buffer()  # in the full pool; empty if there is none
        self.marks: list[Mark] = []
        self.children: dict[bytes, Node] = {}
        self.checkpoints: dict[int, Checkpoint] = {}  # by length, above `start` and up to `stop`
        self.last_used, self.stamp, self.worth = 0, UNSTAMPED, 0.0
        self.sealed = parent is None  # once trimmed it never grows, so old places stay true

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def agreement(self, chain: Chain, start: int, stop: int) -> int:
        """The index up to which this node equals a sequence, comparing from `start` to `stop`."""
        stop = min(stop, self.stop)
        own = self.tokens.values[start - self.start : stop - self.start]
        differing = (own != chain.tokens.values[start:stop]).nonzero()[0]
        if len(differing):
            stop = start + differing.item(0)
        ours, theirs = between(self.marks, start, stop), chain.marks(start, stop)
        return stop if ours == theirs else min(set(ours) ^ set(theirs))[0]


class Place:
    """The end of a cached prefix. The tree may be split and trimmed under it at any time."""

    __slots__ = ("_length", "_node")

    def __init__(self, node: Node, length: int) -> None:
        self._node, self._length = node, length

    def find(self) -> tuple[Node, int]:
        """The node with the prefix's last token, and how much of the prefix is still cached."""
        node = self._node
        length = min(self._length, node.stop)
        while length <= node.start and node.parent is not node:
            node = node.parent
            length = min(length, node.stop)
        self._node, self._length = node, length
        return node, length

    @property
    def length(self) -> int:
        return self.find()[1]

    def back_to(self, length: int) -> "Place":
        """The place of the first `length` tokens, or this one if it is no longer."""
        return Place(self._node, min(length, self._length))

    def path(self) -> Iterator[tuple[Node, int]]:
        """Each node from here up to the root, with the index at which the prefix leaves it."""
        node, length = self.find()
        yield node, length
        while node.parent is not node:
            node = node.parent
            yield node, node.stop

    def shared_with(self, path: dict[Node, int]) -> int:
        """How many tokens this prefix has in common with the one that has `path`."""
        node, length = self.find()
        while node not in path:
            node, length = node.parent, node.start
        return min(length, path[node])
