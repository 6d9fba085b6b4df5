"""The tree of cached prefixes. Each node is a stretch of tokens, and it can branch at any token.

A digest picks the branch, in O(1) however many prompts part there, and then the tokens are
compared. So are the *marks*, which note a salt, an image or unusual positions. A hash collision can
therefore cost a miss but never gives a wrong hit. Each prefix is in the tree once, with the cells
that were committed first.

A live sequence *holds* its place in the tree. Nodes know their holders, so nothing has to ask every
sequence where it is.
"""

import itertools
from bisect import insort
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from kvcache._util.arrays import NOTHING, Ints
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, Span
from kvcache.errors import audit
from kvcache.prefix.chain import HashChain, between
from kvcache.prefix.node import Node, PrefixCursor, by_length
from kvcache.prefix.policy import EvictionPolicy, Stamp

if TYPE_CHECKING:
    from kvcache.prefix.checkpoints import Checkpoint

_LONG_PATH = 32  # nodes
_STUB = 256  # tokens
_MOST_STUBS = 16  # at one node; where more prompts part, they are not looked through


class PrefixTree:
    """Owns the nodes, and one cached reference to each of their cells.

    `refs` is the full pool's, if the model has one. `lost` is told of each checkpoint whose
    prefix leaves the tree. If `checkpoints_hold`, that never happens by eviction.
    """

    def __init__(
        self,
        refs: CellRefs | None,
        lost: Callable[["Checkpoint"], None],
        policy: EvictionPolicy,
        checkpoints_hold: bool = False,
    ) -> None:
        self.refs = refs
        self.root = Node()
        self.policy = policy
        self.size = 0  # in tokens
        self.held = 0  # the tokens on the way to some holder; counted only without `refs`
        self._lost, self._checkpoints_hold = lost, checkpoints_hold

    # Finding

    def start(self) -> PrefixCursor:
        """A cursor at the empty prefix."""
        return PrefixCursor(self.root, 0)

    def match(self, chain: HashChain, stop: int, known: PrefixCursor) -> PrefixCursor:
        """The longest cached prefix of the first `stop` tokens, going on from a `known` one."""
        node, at = known.find()
        while at < stop and (child := node if at < node.stop else node.child_for(chain)):
            agreed = child.agreement(chain, at, stop)
            if agreed > at:
                node, at = child, agreed
            if agreed < child.stop:
                break
        return PrefixCursor(node, at)

    def cells(self, cursor: PrefixCursor) -> Ints:
        """The full pool's cells of a whole prefix."""
        parts = [node.cells.values[: length - node.start] for node, length in cursor.path()]
        return np.concatenate(parts[::-1])

    # Adding

    def insert(
        self, chain: HashChain, stop: int, known: PrefixCursor, table: CellTable | None = None
    ) -> PrefixCursor:
        """Cache the first `stop` tokens. Those not cached yet get their cells from `table`."""
        known = self.match(chain, stop, known)
        if known.length >= stop:
            return known
        leaf = parent = self._split_at(known)
        if parent.children or parent is self.root:
            if (child := parent.add_child(chain)) is None:
                return known
            self.policy.touch(leaf := child)
        self._append(leaf, chain, stop, table)
        self._refresh(leaf)
        return PrefixCursor(leaf, stop)

    def advance(
        self, holder: PrefixCursor, chain: HashChain, stop: int, table: CellTable | None
    ) -> None:
        """`insert` a live sequence's new tokens, and move its cursor to their end."""
        node, at = holder.find()
        if 0 < at == node.stop < stop and not node.children and len(node.holders[at]) == 1:
            # A decoding sequence is alone at the end of a leaf, and just appends to it.
            self._append(node, chain, stop, table)
            node.holders[stop] = node.holders.pop(at)
            holder.point_at(node, stop)
            if not self.refs:
                self._count_held(node)
        else:
            self.move(holder, self.insert(chain, stop, holder, table))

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

    # Holders and checkpoints

    def hold(self, cursor: PrefixCursor, sequence: object) -> None:
        """Spare a prefix from eviction. From now on only the tree may move the cursor."""
        node, length = cursor.find()
        node.holders.setdefault(length, {})[cursor] = sequence
        self._refresh(node)

    def let_go(self, holder: PrefixCursor) -> None:
        node, length = holder.find()
        del node.holders[length][holder]
        if not node.holders[length]:
            del node.holders[length]
            self._refresh(node)

    def move(self, holder: PrefixCursor, to: PrefixCursor) -> None:
        node, length = holder.find()
        if (place := to.find()) != (node, length):
            sequence = node.holders[length][holder]
            self.let_go(holder)
            holder.point_at(*place)
            self.hold(holder, sequence)

    def hang(self, checkpoint: "Checkpoint") -> None:
        node, _ = checkpoint.cursor.find()
        insort(node.checkpoints, checkpoint, key=by_length)
        if self._checkpoints_hold:
            self._refresh(node)

    def take_down(self, checkpoint: "Checkpoint") -> None:
        node, _ = checkpoint.cursor.find()
        node.checkpoints.remove(checkpoint)
        if self._checkpoints_hold:
            self._refresh(node)

    def held_to(self, node: Node) -> int:
        """The index up to which what hangs on a node needs its tokens."""
        length = max(node.holders) if node.holders else node.start
        if self._checkpoints_hold and node.checkpoints:
            return max(length, node.checkpoints[-1].length)
        return length

    # Noting uses

    def touch(self, cursor: PrefixCursor, stamps: Mapping[int, Stamp]) -> None:
        """Note that a prefix was used just now, and that what follows it was not.

        `stamps` has, by rising length, the stamp for the tokens up to there.
        """
        self._split_at(cursor)
        self.straighten(cursor)
        node = end = cursor.find()[0]
        stops = [0, *stamps]
        while stops[1:]:
            stamp, start = stamps[stops.pop()], stops[-1]
            while node.stop > start:
                if node.start < start:
                    node.split(start)
                node.stamp, node = stamp, node.parent
        self.policy.touch(end)

    def settle(self, cursor: PrefixCursor) -> None:
        """Note that a request ended with this prefix, so that no part of it is a stub."""
        for node, stop in cursor.path():
            if node.settled >= stop:
                return
            node.settled = stop

    def demote(self, cursor: PrefixCursor, start: int) -> None:
        """Have a prefix's tokens from index `start` on evicted first, unless others go on there."""
        node = self._split_at(cursor)
        self._split_at(cursor.back_to(start))
        while node.stop > start:
            self.policy.demote(node)
            node = node.parent

    # Removing

    def cut(self, node: Node, length: int) -> None:
        """Drop the node's tokens from index `length` on, and everything below it."""
        if node.children:
            for below in reversed(list(node.subtree())[1:]):
                self._trim(below, below.start)
        if node is not self.root:
            self._trim(node, length)

    def straighten(self, cursor: PrefixCursor) -> None:
        """Each node costs time to match. On a long path, drop the stubs and join what is left.

        A *stub* is a short branch that no request ended in: a rejected draft, or a dead beam.
        """
        path = [node for node, _ in cursor.path()]
        if len(path) <= _LONG_PATH:
            return
        top = path[-2]
        for node in reversed(path[:-2]):
            if len(top.children) <= _MOST_STUBS:
                for side in [each for each in top.children.values() if each is not node]:
                    if _is_stub(side):
                        self.cut(side, side.start)
            if len(top.children) == 1:
                self.policy.discard(node)
                top.absorb(node)
                self._refresh(top)
            else:
                top = node

    def check(self) -> Ints:
        """Audit the tree, and return the cells that it holds."""
        nodes = list(self.root.subtree())[1:]
        for node in nodes:
            audit(len(node.tokens) == node.stop - node.start > 0, "nodes have their tokens")
            audit(node.start == node.parent.stop, "nodes follow their parents")
            audit(node.parent.children.get(node.key) is node, "nodes are under their keys")
            audit(len(node.cells) == (len(node.tokens) if self.refs else 0), "tokens have cells")
            audit(node.marks == between(node.marks, node.start, node.stop), "marks are in place")
            for hanging in (node.checkpoints, node.landmarks):
                lengths = [node.start, *map(by_length, hanging), node.stop + 1]
                audit(all(a < b for a, b in itertools.pairwise(lengths)), "all hangs in order")
            audit(node.is_listed == self._is_evictable(node), "idle leaves can be evicted")
            if not self.refs:
                is_passed = any(child.held for child in node.children.values())
                stop = node.stop if is_passed else self.held_to(node)
                audit(node.held == stop - node.start, "held tokens are counted")
        audit(self.size == sum(len(node.tokens) for node in nodes), "the tree's size is right")
        audit(self.held == sum(node.held for node in nodes), "the held tokens add up")
        audit({node for node in nodes if node.is_listed} == set(self.policy), "leaves are listed")
        return np.concatenate([NOTHING, *(node.cells.values for node in nodes)])

    def _append(self, leaf: Node, chain: HashChain, stop: int, table: CellTable | None) -> None:
        at = leaf.stop
        if table is not None:
            cells, size = table.cells(at, stop), table.refs.page_size
            if at % size and leaf.cells.last() + 1 != cells[0]:
                # The sequence copied the page that it went on in. Keep just the copy.
                self.swap_cells(PrefixCursor(leaf, at), table.between(at - at % size, at))
            leaf.cells.extend(cells)
            table.refs.cache(cells)
        leaf.tokens.extend(chain.tokens.between(at, stop))
        leaf.marks += chain.marks(at, stop)
        leaf.stop = stop
        self.size += stop - at

    def _split_at(self, cursor: PrefixCursor) -> Node:
        """The node that ends at `cursor`, split off if need be."""
        node, at = cursor.find()
        return node if at == node.stop else node.split(at)

    def _trim(self, leaf: Node, length: int) -> None:
        self.size -= leaf.stop - length
        while leaf.checkpoints and leaf.checkpoints[-1].length > length:
            self._lost(leaf.checkpoints[-1])
        for beyond in [at for at in leaf.holders if at > length]:
            for holder in list(leaf.holders[beyond]):
                self.move(holder, PrefixCursor(leaf, length))
        if self.refs:
            self.refs.uncache(leaf.cells_from(length))
        leaf.shorten(length)
        self._refresh(leaf)
        if length == leaf.start:
            parent = leaf.parent
            del parent.children[leaf.key]
            parent.last_used = max(parent.last_used, leaf.last_used)
            if not parent.children:
                self._refresh(parent)
            elif self.refs and (offset := parent.stop % self.refs.page_size):
                # The parent may end in the leaf's page. Another child's page has the same rows.
                cell = next(iter(parent.children.values())).cells.at(0)
                same_rows = Span(parent.stop - offset, np.arange(cell - offset, cell))
                self.swap_cells(PrefixCursor(parent, parent.stop), same_rows)

    def _is_evictable(self, node: Node) -> bool:
        return not node.children and self.held_to(node) < node.stop

    def _refresh(self, node: Node) -> None:
        """After a node's tokens, children or holders have changed."""
        if not self._is_evictable(node):
            self.policy.discard(node)
        elif not node.is_listed:
            self.policy.add(node)
        if not self.refs:
            self._count_held(node)

    def _count_held(self, node: Node) -> None:
        while node is not self.root:
            before = node.held
            node.held = (node.stop if node.held_children else self.held_to(node)) - node.start
            self.held += node.held - before
            if bool(node.held) == bool(before):
                return
            node = node.parent
            node.held_children += -1 if before else 1


def _is_stub(top: Node) -> bool:
    if top.settled > top.start:
        return False
    return not any(node.holders or node.stop - top.start > _STUB for node in top.subtree())
