"""A node of the prefix tree, which is a stretch of tokens, and cursors that point into nodes."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from kvcache._util.arrays import IntList
from kvcache._util.buffer import Buffer
from kvcache.prefix.chain import HashChain, Mark, between
from kvcache.prefix.policy import UNSTAMPED

if TYPE_CHECKING:
    from kvcache.prefix.checkpoints import Checkpoint
    from kvcache.prefix.forecast import Landmark

_ONLY_CHILD = b""  # the key of a node that has never had a sibling
_FEW_CHILDREN = 4  # so few are quicker to compare than a long prefix is to hash
by_length = attrgetter("length")


class Node:
    """The tokens `start .. stop - 1` of every cached prefix that passes through here.

    Its `key` in its parent's `children` is the digest of the prefix that ends on its first token.
    What belongs to a prefix *hangs* on the node with that prefix's last token, by its length.
    """

    __slots__ = (
        "cells",
        "checkpoints",
        "children",
        "held",
        "held_children",
        "holders",
        "is_listed",
        "key",
        "landmarks",
        "last_used",
        "marks",
        "parent",
        "settled",
        "stamp",
        "start",
        "stop",
        "tokens",
        "worth",
    )

    def __init__(self, parent: "Node | None" = None, key: bytes = b"") -> None:
        self.parent = parent or self  # the root is its own parent
        self.key = key
        self.start: int = parent.stop if parent else 0
        self.stop: int = self.start
        self.tokens = Buffer()
        self.cells = Buffer()  # in the full pool; empty if the model has none
        self.marks: list[Mark] = []
        self.children: dict[bytes, Node] = {}
        self.checkpoints: list[Checkpoint] = []  # the shortest first
        self.landmarks: list[Landmark] = []  # likewise
        self.holders: dict[int, dict[PrefixCursor, Any]] = {}  # each cursor with its live sequence
        self.settled = 0  # the index up to which finished requests had its tokens
        self.held = self.held_children = 0  # its tokens and children on the way to some holder
        # For the eviction policy:
        self.is_listed, self.last_used, self.stamp, self.worth = False, 0, UNSTAMPED, 0.0

    def child_for(self, chain: HashChain) -> "Node | None":
        """The only child that a sequence which has come this far might go on in."""
        at = self.stop
        if len(self.children) > _FEW_CHILDREN:
            return self.children.get(chain.digest(at + 1))
        wanted = chain.tokens.at(at), chain.marks(at, at + 1)
        return next((each for each in self.children.values() if each.first() == wanted), None)

    def first(self) -> tuple[int, list[Mark]]:
        """Its first token, and that token's mark if it has one."""
        return self.tokens.at(0), between(self.marks, self.start, self.start + 1)

    def cells_from(self, index: int) -> IntList:
        return self.cells.between(index - self.start, self.stop - self.start)

    def add_child(self, chain: HashChain) -> "Node | None":
        """An empty child for a sequence that goes on from here; None if its digest is taken."""
        if only := self.children.pop(_ONLY_CHILD, None):
            only.key = chain.branch(self.stop, *only.first())
            self.children[only.key] = only
        key = chain.digest(self.stop + 1)
        if key in self.children:
            return None
        self.children[key] = Node(self, key)
        return self.children[key]

    def agreement(self, chain: HashChain, start: int, stop: int) -> int:
        """The index up to which this node equals a sequence, comparing from `start` to `stop`."""
        stop = min(stop, self.stop)
        own = self.tokens.values[start - self.start : stop - self.start]
        differing = (own != chain.tokens.values[start:stop]).nonzero()[0]
        if len(differing):
            stop = start + differing.item(0)
        ours, theirs = between(self.marks, start, stop), chain.marks(start, stop)
        return stop if ours == theirs else min(set(ours) ^ set(theirs))[0]

    def split(self, at: int) -> "Node":
        """Move the tokens before index `at`, and all that hangs on them, to a new parent."""
        head, size = Node(self.parent, self.key), at - self.start
        head.parent.children[head.key] = head
        head.tokens, self.tokens = _split_buffer(self.tokens, size)
        head.cells, self.cells = _split_buffer(self.cells, size)
        head.marks, self.marks = between(self.marks, 0, at), between(self.marks, at, self.stop)
        head.checkpoints, self.checkpoints = _split_list(self.checkpoints, at)
        head.landmarks, self.landmarks = _split_list(self.landmarks, at)
        head.holders = {n: self.holders.pop(n) for n in list(self.holders) if n <= at}
        head.held, self.held = min(self.held, size), max(self.held - size, 0)
        head.held_children, head.settled = int(self.held > 0), min(self.settled, at)
        head.last_used, head.stamp = self.last_used, self.stamp
        self.parent, self.key, self.start, head.stop = head, _ONLY_CHILD, at, at
        head.children[_ONLY_CHILD] = self
        return head

    def absorb(self, child: "Node") -> None:
        """Undo a split. The child is left empty, so that cursors into it come up to this node."""
        self.tokens.extend(child.tokens.values)
        self.cells.extend(child.cells.values)
        self.marks += child.marks
        self.checkpoints += child.checkpoints
        self.landmarks += child.landmarks
        self.holders |= child.holders
        self.held, self.held_children = self.held + child.held, child.held_children
        if child.settled > child.start:
            self.settled = child.settled
        self.last_used, self.stamp = max(self.last_used, child.last_used), child.stamp
        self.children, self.stop, child.start = child.children, child.stop, child.stop
        for below in self.children.values():
            below.parent = self

    def shorten(self, stop: int) -> None:
        """Forget the tokens from index `stop` on, which must have no checkpoint or holder."""
        self.tokens.keep(0, stop - self.start)
        self.cells.keep(0, stop - self.start)
        if self.marks or self.landmarks:
            self.marks = between(self.marks, 0, stop)
            self.landmarks = _split_list(self.landmarks, stop)[0]
        self.stop, self.settled = stop, min(self.settled, stop)

    def subtree(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())


class PrefixCursor:
    """Points at the end of a cached prefix.

    Nodes may be split, joined and shortened under it. It then points at what is left.
    """

    __slots__ = ("_length", "_node")

    def __init__(self, node: Node, length: int) -> None:
        self._node, self._length = node, length

    def point_at(self, node: Node, length: int) -> None:
        self._node, self._length = node, length

    def find(self) -> tuple[Node, int]:
        """The node with the prefix's last token, and how much of the prefix is still cached."""
        node, length = self._node, self._length
        if not node.start < length <= node.stop:
            length = min(length, node.stop)
            while length <= node.start and node.parent is not node:
                node = node.parent
                length = min(length, node.stop)
            self._node, self._length = node, length
        return node, length

    @property
    def length(self) -> int:
        return self.find()[1]

    def back_to(self, length: int) -> "PrefixCursor":
        """A new cursor at the first `length` tokens, or at this one's end if that is earlier."""
        return PrefixCursor(self._node, min(length, self._length))

    def copy(self) -> "PrefixCursor":
        return PrefixCursor(self._node, self._length)

    def path(self) -> Iterator[tuple[Node, int]]:
        """Each node from here up to the root, with the index at which the prefix leaves it."""
        node, length = self.find()
        yield node, length
        while node.parent is not node:
            node = node.parent
            yield node, node.stop

    def checkpoints(self) -> Iterator["Checkpoint"]:
        """Those on the way here, the nearest first."""
        for node, stop in self.path():
            yield from reversed(_split_list(node.checkpoints, stop)[0])

    def last_checkpoint(self, most: int) -> "Checkpoint | None":
        """The nearest checkpoint on the way here that has at most `most` tokens."""
        node, length = self.find()
        most = min(most, length)
        while not (count := bisect_right(node.checkpoints, most, key=by_length)):
            if node.parent is node:
                return None
            node = node.parent
        return node.checkpoints[count - 1]

    def last_landmark(self) -> "Landmark | None":
        for node, stop in self.path():
            if count := bisect_right(node.landmarks, stop, key=by_length):
                return node.landmarks[count - 1]
        return None


def _split_buffer(buffer: Buffer, size: int) -> tuple[Buffer, Buffer]:
    tail = Buffer(buffer.values[size:])
    buffer.keep(0, size)
    return buffer, tail


def _split_list(hanging: list[Any], length: int) -> tuple[list[Any], list[Any]]:
    count = bisect_right(hanging, length, key=by_length)
    return hanging[:count], hanging[count:]
