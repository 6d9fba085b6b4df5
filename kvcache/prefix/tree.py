"""The tree of cached prefixes. Each node is a stretch of tokens, and it can branch at any token.

A digest picks the branch, in O(1) however many prompts part there, and then the tokens are
compared. So are the *marks*, which note a salt, an image or unusual positions. A hash collision can
therefore cost a miss but never gives a wrong hit. Each prefix is in the tree once, with the cells
that were committed first.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from kvcache._util.arrays import NOTHING, Ints
from kvcache._util.buffer import Buffer
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, Span
from kvcache.errors import audit
from kvcache.prefix.chain import HashChain, Mark, between
from kvcache.prefix.policy import UNSTAMPED, EvictionPolicy, Stamp

if TYPE_CHECKING:
    from kvcache.prefix.checkpoints import Checkpoint


class Node:
    """The tokens `start .. stop - 1` of every cached prefix that passes through here.

    Its `key` in its parent's `children` is the digest of the prefix that ends on its first token.
    """

    __slots__ = (
        "can_grow",
        "cells",
        "checkpoints",
        "children",
        "key",
        "last_used",
        "marks",
        "parent",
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
        self.checkpoints: dict[int, Checkpoint] = {}  # by length, above `start` and up to `stop`
        self.last_used, self.stamp, self.worth = 0, UNSTAMPED, 0.0  # for the eviction policy
        # A node that has lost tokens never grows again. If it did, an old cursor into it would
        # seem to match the new tokens.
        self.can_grow = False

    def agreement(self, chain: HashChain, start: int, stop: int) -> int:
        """The index up to which this node equals a sequence, comparing from `start` to `stop`."""
        stop = min(stop, self.stop)
        own = self.tokens.values[start - self.start : stop - self.start]
        differing = (own != chain.tokens.values[start:stop]).nonzero()[0]
        if len(differing):
            stop = start + differing.item(0)
        ours, theirs = between(self.marks, start, stop), chain.marks(start, stop)
        return stop if ours == theirs else min(set(ours) ^ set(theirs))[0]


class PrefixCursor:
    """Points at the end of a cached prefix.

    The tree may be split and trimmed under it at any time. It then points at what is left.
    """

    __slots__ = ("_length", "_node")

    def __init__(self, node: Node, length: int) -> None:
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
        """A cursor at the first `length` tokens, or at this one's end if that is earlier."""
        return PrefixCursor(self._node, min(length, self._length))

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


class PrefixTree:
    """Owns the nodes, and one cached reference to each of their cells.

    `refs` is the full pool's, if the model has one. `lost` is told of each checkpoint whose
    prefix leaves the tree.
    """

    def __init__(
        self, refs: CellRefs | None, lost: Callable[["Checkpoint"], None], policy: EvictionPolicy
    ) -> None:
        self.refs = refs
        self.root = Node()
        self.policy = policy
        self.size = 0  # in tokens
        self._lost = lost

    def start(self) -> PrefixCursor:
        """A cursor at the empty prefix."""
        return PrefixCursor(self.root, 0)

    def match(self, chain: HashChain, stop: int, known: PrefixCursor) -> PrefixCursor:
        """The longest cached prefix of the first `stop` tokens, going on from a `known` one."""
        node, at = known.find()
        while at < stop:
            child = node
            if at == node.stop:
                if not node.children or (found := node.children.get(chain.digest(at + 1))) is None:
                    break
                child = found
            agreed = child.agreement(chain, at, stop)
            if agreed > at:
                node, at = child, agreed
            if agreed < child.stop:
                break
        return PrefixCursor(node, at)

    def insert(
        self, chain: HashChain, stop: int, known: PrefixCursor, table: CellTable | None = None
    ) -> PrefixCursor:
        """Cache the first `stop` tokens. Those not cached yet get their cells from `table`."""
        node, at = known.find()
        # A decoding sequence is at the end of a leaf of its own, and just appends to it.
        if not (node.can_grow and at == node.stop < stop):
            known = self.match(chain, stop, known)
            at = known.length
            if at >= stop or (leaf := self._leaf_after(known, chain)) is None:
                return known
            node = leaf
        if table is not None:
            cells, size = table.cells(at, stop), table.refs.page_size
            if at % size and node.cells.last() + 1 != cells[0]:
                # The sequence copied the page that it went on in. Keep just the copy.
                self.swap_cells(known, table.between(at - at % size, at))
            node.cells.extend(cells)
            table.refs.cache(cells)
        node.tokens.extend(chain.tokens.between(at, stop))
        node.marks += chain.marks(at, stop)
        node.stop = stop
        self.size += stop - at
        return PrefixCursor(node, stop)

    def cells(self, cursor: PrefixCursor) -> Ints:
        """The full pool's cells of a whole prefix."""
        parts = [node.cells.values[: length - node.start] for node, length in cursor.path()]
        return np.concatenate(parts[::-1])

    def swap_cells(self, cursor: PrefixCursor, span: Span) -> None:
        """For the last tokens of a prefix, cache `span`, which has the same rows, instead.

        Cells that a live sequence still uses stay, since letting them go would free nothing.
        """
        assert self.refs
        for node, stop in cursor.path():
            if stop <= span.start:
                return
            start, new = span.between(node.start, stop)
            own = node.cells.values[start - node.start : stop - node.start]
            idle = ~self.refs.in_use(own)
            self.refs.uncache(own[idle])
            own[idle] = new[idle]
            self.refs.cache(own[idle])

    def touch(self, cursor: PrefixCursor, chain: HashChain, stamps: Mapping[int, Stamp]) -> None:
        """Note that a prefix was used just now, and that what follows it was not.

        `stamps` has, by rising length, the stamp for the tokens up to there.
        """
        node = end = self._split_at(cursor, chain)
        stops = [0, *stamps]
        while stops[1:]:
            stamp, start = stamps[stops.pop()], stops[-1]
            while node.stop > start:
                if node.start < start:
                    self._split_at(PrefixCursor(node, start), chain)
                node.stamp, node = stamp, node.parent
        self.policy.touch(end)

    def demote(self, cursor: PrefixCursor, chain: HashChain, start: int) -> None:
        """Have a prefix's tokens from index `start` on evicted first, unless others go on there."""
        node = self._split_at(cursor, chain)
        self._split_at(cursor.back_to(start), chain)
        while node.stop > start:
            self.policy.demote(node)
            node = node.parent

    def cut(self, node: Node, length: int) -> None:
        """Drop the node's tokens from index `length` on, and everything below it."""
        if node.children:
            for below in reversed(list(self.nodes(node))[1:]):
                self._trim(below, below.start)
        if node is not self.root:
            self._trim(node, length)

    def nodes(self, top: Node | None = None) -> Iterator[Node]:
        """Every node from `top` down, parents first."""
        stack = [top or self.root]
        while stack:
            yield (node := stack.pop())
            stack.extend(node.children.values())

    def check(self) -> Ints:
        """Audit the tree, and return the cells that it holds."""
        nodes = list(self.nodes())[1:]
        for node in nodes:
            audit(len(node.tokens) == node.stop - node.start > 0, "nodes have their tokens")
            audit(node.start == node.parent.stop, "nodes follow their parents")
            audit(node.parent.children.get(node.key) is node, "nodes are under their keys")
            audit(len(node.cells) == (len(node.tokens) if self.refs else 0), "tokens have cells")
            audit(node.marks == between(node.marks, node.start, node.stop), "marks are in place")
            audit(all(node.start < n <= node.stop for n in node.checkpoints), "checkpoints hang")
            audit(not (node.can_grow and node.children), "only a leaf grows")
        audit(self.size == sum(len(node.tokens) for node in nodes), "the tree's size is right")
        leaves = sorted(id(node) for node in nodes if not node.children)
        audit(leaves == sorted(map(id, self.policy)), "exactly the leaves can be evicted")
        return np.concatenate([NOTHING, *(node.cells.values for node in nodes)])

    def _leaf_after(self, cursor: PrefixCursor, chain: HashChain) -> Node | None:
        """The leaf that takes the chain's next tokens; None if another prefix has their digest."""
        node = self._split_at(cursor, chain)
        if node.can_grow:
            return node
        key = chain.digest(node.stop + 1)
        if key in node.children:
            return None
        self.policy.discard(node)
        leaf = node.children[key] = Node(node, key)
        leaf.can_grow = True
        self.policy.add(leaf, used=True)
        return leaf

    def _split_at(self, cursor: PrefixCursor, chain: HashChain) -> Node:
        """The node that ends at `cursor`, split off if need be. The old node stays as the tail."""
        tail, at = cursor.find()
        if at == tail.stop:
            return tail
        head, size = Node(tail.parent, tail.key), at - tail.start
        head.parent.children[head.key] = head
        head.tokens, tail.tokens = _split(tail.tokens, size)
        head.cells, tail.cells = _split(tail.cells, size)
        head.marks, tail.marks = between(tail.marks, 0, at), [m for m in tail.marks if m[0] >= at]
        head.checkpoints = {n: tail.checkpoints.pop(n) for n in list(tail.checkpoints) if n <= at}
        head.last_used, head.stamp = tail.last_used, tail.stamp
        tail.parent, tail.start, head.stop = head, at, at
        tail.key = chain.branch(at, tail.tokens.values.item(0), between(tail.marks, at, at + 1))
        head.children[tail.key] = tail
        return head

    def _trim(self, leaf: Node, length: int) -> None:
        kept = length - leaf.start
        self.size -= leaf.stop - length
        for beyond in [at for at in leaf.checkpoints if at > length]:
            self._lost(leaf.checkpoints[beyond])
        if self.refs:
            self.refs.uncache(leaf.cells.values[kept:])
        leaf.tokens.keep(0, kept)
        leaf.cells.keep(0, kept)
        leaf.marks = between(leaf.marks, 0, length)
        leaf.stop, leaf.can_grow = length, False
        if not kept:
            parent = leaf.parent
            self.policy.discard(leaf)
            del parent.children[leaf.key]
            parent.last_used = max(parent.last_used, leaf.last_used)
            if not parent.children and parent is not self.root:
                self.policy.add(parent)
            elif self.refs and (offset := parent.stop % self.refs.page_size):
                # The parent may end in the leaf's page. Another child's page has the same rows.
                cell = next(iter(parent.children.values())).cells.values.item(0)
                same_rows = Span(parent.stop - offset, np.arange(cell - offset, cell))
                self.swap_cells(PrefixCursor(parent, parent.stop), same_rows)


def _split(buffer: Buffer, size: int) -> tuple[Buffer, Buffer]:
    tail = Buffer(buffer.values[size:])
    buffer.keep(0, size)
    return buffer, tail
