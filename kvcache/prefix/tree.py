"""The tree of cached prefixes. Each node is a stretch of tokens, and it can branch at any token.

A digest picks the branch, in O(1) however many prompts part there, and then the tokens are
compared. So are the *marks*, which note a salt, an image or unusual positions. A hash collision can
therefore cost a miss but never gives a wrong hit. Each prefix is in the tree once, with the cells
that were published first.

A live sequence *holds* its place in the tree. Nodes know their holders, so nothing has to ask every
sequence where it is.
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from kvcache._util.arrays import NOTHING, Ints
from kvcache.cells.array import CellArray
from kvcache.cells.table import BlockTable, Span
from kvcache.errors import audit
from kvcache.prefix.chain import HashChain, between
from kvcache.prefix.held import HeldTokens
from kvcache.prefix.journal import Journal
from kvcache.prefix.node import Checkpoint, Node, PrefixCursor, by_length
from kvcache.prefix.policy import EvictionPolicy, Request, TreeObserver

_LONG_PATH = 32  # nodes
_MOST_SIDE_BRANCHES = 16  # at one node; where more prompts part, they are not looked through


class PrefixTree:
    """Owns the nodes, and one cached reference to each of their cells in the full pool's `array`.

    `on_cut` must detach a checkpoint whose prefix is leaving the tree. In a model with no full pool
    the tree is only a way to find checkpoints, so eviction spares their prefixes.
    """

    def __init__(
        self,
        array: CellArray | None,
        policy: EvictionPolicy,
        observers: Iterable[TreeObserver] = (),
        on_cut: Callable[[Checkpoint], None] = lambda checkpoint: None,
        journal: Journal | None = None,
    ) -> None:
        self.array, self.policy, self.root = array, policy, Node()
        self.size = 0  # in tokens
        self.evictable: dict[Node, None] = {}  # the leaves whose last tokens nothing holds
        self._held = HeldTokens()  # counted only without an array
        self._observers = [policy, *observers, *([] if array else [self._held])]
        self._observers += [journal] if journal else []
        self._on_cut, self._journal = on_cut, journal

    @property
    def idle(self) -> int:
        """The tokens that lie on the way to no holder and no checkpoint. Only without an array."""
        return self.size - self._held.total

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
        self, chain: HashChain, stop: int, known: PrefixCursor, table: BlockTable | None = None
    ) -> PrefixCursor:
        """Cache the first `stop` tokens. Those not cached yet get their cells from `table`."""
        known = self.match(chain, stop, known)
        if known.length >= stop:
            return known
        leaf = parent = self.split(known)
        if parent.children or parent is self.root:
            if (child := parent.add_child(chain)) is None:
                return known
            self.policy.on_use(leaf := child)
        self._extend(leaf, chain, stop, table)
        self.refresh(leaf)
        return PrefixCursor(leaf, stop)

    def advance(
        self, holder: PrefixCursor, chain: HashChain, stop: int, table: BlockTable | None
    ) -> None:
        """`insert` a live sequence's new tokens, and move its cursor to their end."""
        node, at = holder.find()
        if 0 < at == node.stop < stop and not node.children:
            self._extend(node, chain, stop, table)  # the usual case: it is at the end of a leaf
            node.move_holder(holder, at, stop)
            holder.point_at(node, stop)
            if not self.array:
                self.refresh(node)
        elif at < stop:
            self.move(holder, self.insert(chain, stop, holder, table))

    def swap_cells(self, cursor: PrefixCursor, span: Span) -> None:
        """For the last tokens of a prefix, cache `span`, which has the same rows, instead.

        Cells that a live sequence still uses stay, since letting them go would free nothing.
        """
        assert self.array
        for node, stop in cursor.path():
            if stop <= span.start:
                return
            start, new = span.between(node.start, stop)
            own = node.cells.values[start - node.start : stop - node.start]
            idle = ~self.array.in_use(own)
            self.array.uncache(own[idle])
            own[idle] = new[idle]
            self.array.cache(own[idle])

    def split(self, cursor: PrefixCursor) -> Node:
        """The node that ends at `cursor`, split off if need be."""
        node, at = cursor.find()
        if at == node.stop:
            return node
        head = node.split(at)
        for observer in self._observers:
            observer.on_split(head, node)
        return head

    # Holders and checkpoints

    def hold(self, cursor: PrefixCursor, sequence: object) -> None:
        """Spare a prefix from eviction. From now on only the tree may move the cursor."""
        node, length = cursor.find()
        node.add_holder(length, cursor, sequence)
        self.refresh(node)

    def release(self, holder: PrefixCursor) -> object:
        """Undo `hold`, and return the sequence."""
        node, length = holder.find()
        sequence = node.remove_holder(length, holder)
        if length not in node.holders:
            self.refresh(node)
        return sequence

    def move(self, holder: PrefixCursor, to: PrefixCursor) -> None:
        if (place := to.find()) != holder.find():
            sequence = self.release(holder)
            holder.point_at(*place)
            self.hold(holder, sequence)

    def attach_checkpoint(self, checkpoint: Checkpoint) -> None:
        (node := checkpoint.cursor.find()[0]).add_checkpoint(checkpoint)
        if not self.array:
            self.refresh(node)

    def detach_checkpoint(self, checkpoint: Checkpoint) -> None:
        (node := checkpoint.cursor.find()[0]).remove_checkpoint(checkpoint)
        if not self.array:
            self.refresh(node)

    def held_to(self, node: Node) -> int:
        """The index up to which a node's tokens may not be evicted, for what is filed on it."""
        length = max(node.holders) if node.holders else node.start
        if node.checkpoints and not self.array:
            return max(length, node.checkpoints[-1].length)
        return length

    def refresh(self, node: Node) -> None:
        """After a node's tokens, children or holders have changed."""
        held_to = self.held_to(node) if not (node.children and self.array) else node.stop
        self.set_evictable(node, not node.children and held_to < node.stop)
        if not self.array:
            self._held.recount(node, self.held_to)

    def set_evictable(self, node: Node, is_evictable: bool) -> None:
        if is_evictable != (node in self.evictable):
            if is_evictable:
                self.evictable[node] = None
            else:
                del self.evictable[node]
            self.policy.on_evictable(node, is_evictable)

    # Telling the policy

    def finish(self, request: Request, is_kept: bool) -> None:
        """A request has used its prefix just now, and not what follows that."""
        self.split(request.cursor)
        self.compact_path(request.cursor)
        if is_kept:
            self.policy.on_finish(request, self.split)
        self.policy.on_use(request.cursor.find()[0])

    def reject(self, cursor: PrefixCursor, start: int) -> None:
        """A prefix's tokens from index `start` on were a rejected draft, or a dead beam's."""
        if start < cursor.length:
            node = self.split(cursor)
            self.split(cursor.back_to(start))
            while node.stop > start:
                self.policy.on_reject(node)
                node = node.parent

    # Removing

    def cut(self, node: Node, length: int) -> None:
        """Drop the node's tokens from index `length` on, and everything below it."""
        if node.children:
            for below in reversed(list(node.subtree())[1:]):
                self._shorten(below, below.start)
        if node is not self.root:
            self._shorten(node, length)

    def compact_path(self, cursor: PrefixCursor) -> None:
        """Each node costs time to match. On a long path, drop side branches and join the rest."""
        path = [node for node, _ in cursor.path()]
        if len(path) <= _LONG_PATH:
            return
        head = path[-2]
        for node in reversed(path[:-2]):
            if len(head.children) <= _MOST_SIDE_BRANCHES:
                for side in [each for each in head.children.values() if each is not node]:
                    is_idle = (not each.holders for each in side.subtree())
                    if self.policy.is_disposable(side) and all(is_idle):
                        self.cut(side, side.start)
            if len(head.children) == 1:
                self.set_evictable(node, False)
                head.join(node)
                for observer in self._observers:
                    observer.on_join(head, node)
                self.refresh(head)
            else:
                head = node

    def check(self) -> Ints:
        """Audit the tree, and return the cells that it holds."""
        nodes, held = list(self.root.subtree())[1:], dict[Node, int]()
        for node in reversed(nodes):
            audit(len(node.tokens) == node.stop - node.start > 0, "nodes have their tokens")
            audit(node.start == node.parent.stop, "nodes follow their parents")
            audit(node.parent.children.get(node.key) is node, "nodes are under their keys")
            audit(len(node.cells) == (len(node.tokens) if self.array else 0), "tokens have cells")
            audit(node.marks == between(node.marks, node.start, node.stop), "marks are in place")
            lengths = [node.start, *map(by_length, node.checkpoints), node.stop + 1]
            audit(all(a < b for a, b in itertools.pairwise(lengths)), "checkpoints are in order")
            is_passed = any(held[child] for child in node.children.values())
            held[node] = (node.stop if is_passed else self.held_to(node)) - node.start
        leaves = {node for node in nodes if not node.children and self.held_to(node) < node.stop}
        audit(leaves == self.evictable.keys(), "idle leaves can be evicted")
        audit(self.size == sum(len(node.tokens) for node in nodes), "the tree's size is right")
        audit(self.array or self._held.total == sum(held.values()), "held tokens are counted")
        return np.concatenate([NOTHING, *(node.cells.values for node in nodes)])

    def _extend(self, leaf: Node, chain: HashChain, stop: int, table: BlockTable | None) -> None:
        at, cells = leaf.stop, table.cells(leaf.stop, stop) if table else []
        if table:
            array, size = table.array, table.array.page_size
            if (offset := at % size) and leaf.cells.last() + 1 != cells[0]:
                # The sequence copied the page that it went on in. Keep just the copy.
                self.swap_cells(PrefixCursor(leaf, at), table.between(at - offset, at))
            if offset + stop - at <= size:  # as while decoding
                array.cache_in_page(int(cells[0]) // size, stop - at)
            else:
                array.cache(cells)
        leaf.extend(chain, stop, cells)
        self.size += stop - at
        if self._journal:
            self._journal.on_extend(leaf, chain)

    def _shorten(self, leaf: Node, length: int) -> None:
        self.size -= leaf.stop - length
        while leaf.checkpoints and leaf.checkpoints[-1].length > length:
            self._on_cut(leaf.checkpoints[-1])
        for beyond in [at for at in leaf.holders if at > length]:
            for holder in list(leaf.holders[beyond]):
                self.move(holder, PrefixCursor(leaf, length))
        if self.array:
            self.array.uncache(leaf.cells_from(length))
        leaf.shorten(length)
        self.refresh(leaf)
        for observer in self._observers:
            observer.on_shorten(leaf)
        if length == leaf.start:
            parent = leaf.parent
            if not parent.children:
                self.refresh(parent)
            elif self.array and (offset := parent.stop % self.array.page_size):
                # The parent may end in the leaf's page. Another child's page has the same rows.
                cell = next(iter(parent.children.values())).cells.at(0)
                same_rows = Span(parent.stop - offset, np.arange(cell - offset, cell))
                self.swap_cells(PrefixCursor(parent, parent.stop), same_rows)
