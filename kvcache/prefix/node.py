"""The parts of the prefix tree: nodes, cursors that point into them, and checkpoints on them."""

from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import Any

from kvcache._util.arrays import IntList
from kvcache._util.buffer import Buffer
from kvcache.cells.array import CellArray
from kvcache.cells.table import Span
from kvcache.prefix.chain import HashChain, Mark, between

_ONLY_CHILD = b""  # the key of a node that has never had a sibling
_FEW_CHILDREN = 4  # so few are quicker to compare than a long prefix is to hash
by_length = attrgetter("length")


class Node:
    """The tokens `start .. stop - 1` of every cached prefix that passes through here.

    Its `key` in its parent's `children` is the digest of the prefix that ends on its first token.
    A prefix's checkpoint and its holders are filed on the node that has the prefix's last token.
    """

    __slots__ = (
        *("cells", "checkpoints", "children", "holders", "key"),
        *("marks", "parent", "start", "stop", "tokens"),
    )

    def __init__(self, parent: "Node | None" = None, key: bytes = b"") -> None:
        self.parent = parent or self  # the root is its own parent
        self.key = key
        self.start: int = parent.stop if parent else 0
        self.stop: int = self.start
        self.tokens = Buffer()
        self.cells = Buffer()  # in the full pool; empty if the model has none
        self.marks: list[Mark] = []
        self.children: OrderedDict[bytes, Node] = OrderedDict()
        self.checkpoints: list[Checkpoint] = []  # the shortest first
        self.holders: dict[int, dict[PrefixCursor, Any]] = {}  # by length: cursors, with sequences

    # Finding

    def child_for(self, chain: HashChain) -> "Node | None":
        """The only child that a sequence which has come this far might go on in."""
        at = self.stop
        if len(self.children) > _FEW_CHILDREN:
            return self.children.get(chain.digest(at + 1))
        wanted = chain.tokens.at(at), chain.marks(at, at + 1)
        for child in self.children.values():
            if child._first() == wanted:
                return child
        return None

    def agreement(self, chain: HashChain, start: int, stop: int) -> int:
        """The index up to which this node equals a sequence, comparing from `start` to `stop`."""
        stop = min(stop, self.stop)
        own = self.tokens.values[start - self.start : stop - self.start]
        differing = (own != chain.tokens.values[start:stop]).nonzero()[0]
        if len(differing):
            stop = start + differing.item(0)
        ours, theirs = between(self.marks, start, stop), chain.marks(start, stop)
        return stop if ours == theirs else min(set(ours) ^ set(theirs))[0]

    def cells_from(self, index: int) -> IntList:
        return self.cells.between(index - self.start, self.stop - self.start)

    def subtree(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())

    # Changing

    def add_child(self, chain: HashChain) -> "Node | None":
        """An empty child for a sequence that goes on from here; None if its digest is taken."""
        if only := self.children.pop(_ONLY_CHILD, None):
            only.key = chain.branch(self.stop, *only._first())
            self.children[only.key] = only
        key = chain.digest(self.stop + 1)
        if key in self.children:
            return None
        self.children[key] = Node(self, key)
        return self.children[key]

    def extend(self, chain: HashChain, stop: int, cells: IntList) -> None:
        """Add a sequence's tokens up to index `stop`."""
        self.tokens.extend(chain.tokens.between(self.stop, stop))
        self.cells.extend(cells)
        self.marks += chain.marks(self.stop, stop)
        self.stop = stop

    def shorten(self, stop: int) -> None:
        """Forget the tokens from index `stop` on. A node with none left leaves its parent."""
        self.tokens.keep(0, stop - self.start)
        self.cells.keep(0, stop - self.start)
        self.marks, self.stop = between(self.marks, 0, stop), stop
        if stop == self.start:
            del self.parent.children[self.key]

    def split(self, at: int) -> "Node":
        """Move the tokens before index `at`, and all that is filed on them, to a new parent."""
        head, size = Node(self.parent, self.key), at - self.start
        head.parent.children[head.key] = head
        head.tokens, self.tokens = self.tokens, self.tokens.split(size)
        head.cells, self.cells = self.cells, self.cells.split(size)
        head.marks, self.marks = between(self.marks, 0, at), between(self.marks, at, self.stop)
        count = bisect_right(self.checkpoints, at, key=by_length)
        head.checkpoints, self.checkpoints = self.checkpoints[:count], self.checkpoints[count:]
        head.holders = {n: self.holders.pop(n) for n in list(self.holders) if n <= at}
        self.parent, self.key, self.start, head.stop = head, _ONLY_CHILD, at, at
        head.children[_ONLY_CHILD] = self
        return head

    def join(self, child: "Node") -> None:
        """Undo a split. The child is left empty, so that cursors into it come up to this node."""
        self.tokens.extend(child.tokens.values)
        self.cells.extend(child.cells.values)
        self.marks += child.marks
        self.checkpoints += child.checkpoints
        self.holders |= child.holders
        self.children, self.stop, child.start = child.children, child.stop, child.stop
        for below in self.children.values():
            below.parent = self

    def add_holder(self, length: int, cursor: "PrefixCursor", sequence: object) -> None:
        self.holders.setdefault(length, {})[cursor] = sequence

    def remove_holder(self, length: int, cursor: "PrefixCursor") -> object:
        sequence = self.holders[length].pop(cursor)
        if not self.holders[length]:
            del self.holders[length]
        return sequence

    def move_holder(self, cursor: "PrefixCursor", length: int, to: int) -> None:
        """To a length at which there is no holder yet."""
        if len(self.holders[length]) == 1:
            self.holders[to] = self.holders.pop(length)
        else:
            self.holders[to] = {cursor: self.holders[length].pop(cursor)}

    def add_checkpoint(self, checkpoint: "Checkpoint") -> None:
        """The branch with the earliest checkpoint goes first, where `Nearby` always looks."""
        insort(self.checkpoints, checkpoint, key=by_length)
        rival = next(iter(self.parent.children.values())).checkpoints
        if not rival or checkpoint.length < rival[0].length:
            self.parent.children.move_to_end(self.key, last=False)

    def remove_checkpoint(self, checkpoint: "Checkpoint") -> None:
        self.checkpoints.remove(checkpoint)

    def _first(self) -> tuple[int, list[Mark]]:
        """Its first token, and that token's mark if it has one."""
        return self.tokens.at(0), between(self.marks, self.start, self.start + 1)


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
            yield from (each for each in reversed(node.checkpoints) if each.length <= stop)

    def last_checkpoint(self, most: int) -> "Checkpoint | None":
        """The nearest checkpoint on the way here that has at most `most` tokens."""
        node, length = self.find()
        most = min(most, length)
        while not (count := bisect_right(node.checkpoints, most, key=by_length)):
            if node.parent is node:
                return None
            node = node.parent
        return node.checkpoints[count - 1]


class CheckpointReason(IntEnum):
    """Why a checkpoint was taken. The first two are the weakest."""

    PERIODIC = 0
    """Its length is a multiple of `checkpoint_interval`."""
    LEFT_BEHIND = 1
    """A sequence had its pin there, or its last state, and has moved on."""
    PINNED = 2
    """A sequence had pinned it until its release."""
    PLANNED = 3
    """The policy or the caller asked for it, or a prompt has resumed there."""
    RELEASED = 4
    """A sequence ended there."""
    RESTORED = 5
    """It came from a file or a store."""


@dataclass(eq=False, slots=True)
class Checkpoint:
    """The cells that a sequence had in each window or recurrent pool, at one length."""

    cursor: PrefixCursor
    length: int
    spans: dict[CellArray, Span]
    reason: CheckpointReason

    @property
    def is_routine(self) -> bool:
        """Whether nothing in particular is expected to resume here."""
        return self.reason <= CheckpointReason.LEFT_BEHIND

    def add_reason(self, reason: CheckpointReason) -> None:
        self.reason = max(self.reason, reason)

    def before(self) -> "Checkpoint | None":
        return self.cursor.last_checkpoint(self.length - 1)
