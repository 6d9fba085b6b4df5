"""The index of cached prefixes: a tree of stretches of tokens, which branches at any token.

A digest picks the branch, in O(1) however many prompts part there, and then the tokens and marks
are compared. So a collision can cost a miss but never gives a wrong hit. Each prefix is in the
tree once, with the cells that were committed first.
"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from kvcache._util.arrays import Ints
from kvcache._util.buffer import NOTHING, Buffer
from kvcache.cells.ledger import Ledger
from kvcache.errors import audit
from kvcache.prefix.chain import Chain, between
from kvcache.prefix.checkpoints import Checkpoint
from kvcache.prefix.node import Node, Place, Stamp
from kvcache.prefix.order import Order


class PrefixTree:
    """`ledger` is the full pool's, if there is one. `lost` is told of each checkpoint cut off."""

    def __init__(
        self, ledger: Ledger | None, lost: Callable[[Checkpoint], None], order: Order
    ) -> None:
        self.ledger = ledger
        self.root = Node()
        self.leaves = order
        self.size = 0  # in tokens
        self._lost = lost

    def match(self, chain: Chain, stop: int, known: Place | None = None) -> Place:
        """The longest cached prefix of the first `stop` tokens, going on from a `known` one."""
        node, at = known.find() if known else (self.root, 0)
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
        return Place(node, at)

    def insert(self, chain: Chain, stop: int, known: Place, cells: Ints) -> Place:
        """Cache the first `stop` tokens, with a sequence's `cells` for those not cached yet."""
        place = self.match(chain, stop, known)
        at = place.length
        if at >= stop:
            return place
        node = self._end_node_at(place, chain)
        if node.children or node.sealed:
            key = chain.digest(at + 1)
            if key in node.children:  # another prefix has this digest, so ours stays uncached
                return place
            self.leaves.discard(node)
            node = Node(node, key)
            node.parent.children[key] = node
            self.leaves.add(node, used=True)
        node.tokens.extend(chain.tokens.values[at:stop])
        node.marks += chain.marks(at, stop)
        if self.ledger:
            node.cells.extend(cells[at:stop])
            self.ledger.hold(cells[at:stop])
        self.size += stop - at
        return Place(node, stop)

    def touch(self, place: Place, chain: Chain, stamps: Mapping[int, Stamp]) -> None:
        """Note that a prefix was used just now, and that what follows it was not.

        `stamps` has, by rising length, the stamp for the tokens up to there.
        """
        node = end = self._end_node_at(place, chain)
        stops = [0, *stamps]
        while stops[1:]:
            stamp, start = stamps[stops.pop()], stops[-1]
            while node.stop > start:
                if node.start < start:
                    self._end_node_at(Place(node, start), chain)
                node.stamp, node = stamp, node.parent
        self.leaves.touch(end)

    def cells(self, place: Place) -> Ints:
        parts = [node.cells.values[: length - node.start] for node, length in place.path()]
        return np.concatenate(parts[::-1])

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

    def _trim(self, leaf: Node, length: int) -> None:
        kept = length - leaf.start
        self.size -= leaf.stop - length
        for beyond in [at for at in leaf.checkpoints if at > length]:
            self._lost(leaf.checkpoints[beyond])
        if self.ledger:
            self.ledger.drop(leaf.cells.values[kept:])
        leaf.tokens.keep(0, kept)
        leaf.cells.keep(0, kept)
        leaf.marks = between(leaf.marks, 0, length)
        leaf.sealed = True
        if not kept:
            parent = leaf.parent
            self.leaves.discard(leaf)
            del parent.children[leaf.key]
            parent.last_used = max(parent.last_used, leaf.last_used)
            parent.sealed = True
            if not parent.children and parent is not self.root:
                self.leaves.add(parent)

    def _end_node_at(self, place: Place, chain: Chain) -> Node:
        """The node that ends at `place`, split off if need be. The old node stays as the tail."""
        tail, at = place.find()
        if at == tail.stop:
            return tail
        head, size = Node(tail.parent, tail.key), at - tail.start
        head.parent.children[head.key] = head
        head.tokens, tail.tokens = _split(tail.tokens, size)
        head.cells, tail.cells = _split(tail.cells, size)
        head.marks, tail.marks = between(tail.marks, 0, at), [m for m in tail.marks if m[0] >= at]
        head.checkpoints = {n: tail.checkpoints.pop(n) for n in list(tail.checkpoints) if n <= at}
        head.last_used, head.stamp = tail.last_used, tail.stamp
        tail.parent, tail.start = head, at
        tail.key = chain.branch(at, tail.tokens.values.item(0), between(tail.marks, at, at + 1))
        head.children[tail.key] = tail
        return head

    def check(self) -> Ints:
        """Audit the tree, and return the cells that it holds."""
        nodes = list(self.nodes())[1:]
        for node in nodes:
            audit(node.tokens and node.start == node.parent.stop, "nodes follow their parents")
            audit(node.parent.children.get(node.key) is node, "nodes are under their keys")
            audit(len(node.cells) == (len(node.tokens) if self.ledger else 0), "tokens have cells")
            audit(node.marks == between(node.marks, node.start, node.stop), "marks are in place")
            audit(all(node.start < n <= node.stop for n in node.checkpoints), "checkpoints hang")
        audit(self.size == sum(len(node.tokens) for node in nodes), "the tree's size is right")
        leaves = sorted(id(node) for node in nodes if not node.children)
        audit(leaves == sorted(map(id, self.leaves)), "exactly the leaves can be evicted")
        return np.concatenate([NOTHING, *(node.cells.values for node in nodes)])


def _split(buffer: Buffer, size: int) -> tuple[Buffer, Buffer]:
    tail = Buffer(buffer.values[size:])
    buffer.keep(0, size)
    return buffer, tail
