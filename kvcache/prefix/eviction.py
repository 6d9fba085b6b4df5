"""Make room by shortening cached prefixes from their ends.

The tree only ever gives up its own hold on a cell, so a live sequence loses nothing.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.ledger import Ledger
from kvcache.prefix.adaptive import Adaptive
from kvcache.prefix.node import Node, Place
from kvcache.prefix.order import Order
from kvcache.prefix.tree import PrefixTree

ORDERS: dict[str, type[Order]] = {"lru": Order, "adaptive": Adaptive}


def free_cells(
    tree: PrefixTree, ledger: Ledger, wanted: int, live: Mapping[Place, Callable[[], Ints]]
) -> None:
    """Evict until `wanted <= ledger.room` cells are free.

    `live` has each live sequence's place, and a way to get its own cells.
    """
    floors: dict[Node, int] = {}
    for node, length in map(Place.find, live):
        floors[node] = max(length, floors.get(node, 0))

    def idle_tail(leaf: Node, most: int) -> int:
        tail = leaf.cells.values[
            max(floors.get(leaf, 0), leaf.stop - most, leaf.start) - leaf.start :
        ]
        busy = ledger.refs[tail].nonzero()[0]
        return len(tail) - 1 - busy.item(-1) if len(busy) else len(tail)

    _shed(tree, wanted - ledger.free, idle_tail)
    # Whatever else is cached lies on the way to something in use. A sequence that computed a
    # prefix again can lend the tree its own copy, so that no prefix or checkpoint is lost.
    for place, own in live.items():
        if ledger.free >= wanted:
            return
        for node, stop in place.path():
            idle = np.flatnonzero(ledger.refs[node.cells.values[: stop - node.start]] == 0)
            ledger.drop(node.cells.values[idle])
            node.cells.values[idle] = own()[node.start + idle]
            ledger.hold(node.cells.values[idle])
    if ledger.free < wanted:  # what remains was left behind by an edit
        forget(tree, lambda cells: (ledger.refs[cells] == 0) & (ledger.free < wanted))


def forget(tree: PrefixTree, unwanted: Callable[[Ints], Mask]) -> None:
    """Cut each prefix at its first cell that `unwanted` picks. O(the whole tree)."""
    for node in tree.nodes():
        found = np.flatnonzero(unwanted(node.cells.values))
        if len(found):
            tree.cut(node, node.start + found.item(0))


def bound(tree: PrefixTree, limit: int, needed: Iterable[Place]) -> None:
    """With no cells to run out of, keep at most `limit` tokens beyond the `needed` prefixes."""
    if tree.size <= limit:
        return
    floors: dict[Node, int] = {}
    for place in needed:
        for node, length in place.path():
            seen = node in floors
            floors[node] = max(length, floors.get(node, 0))
            if seen:
                break
    excess = tree.size - sum(length - node.start for node, length in floors.items()) - limit
    _shed(tree, excess, lambda leaf, most: min(most, leaf.stop - floors.get(leaf, leaf.start)))


def _shed(tree: PrefixTree, count: int, spare: Callable[[Node, int], int]) -> None:
    """Drop up to `count` tokens from the leaves. `spare` says how many a leaf can do without."""
    busy = []
    while count > 0 and tree.leaves:
        leaf = tree.leaves.first()
        if dropped := spare(leaf, count):
            tree.cut(leaf, leaf.stop - dropped)
            count -= dropped
        else:
            tree.leaves.discard(leaf)
            busy.append(leaf)
    for leaf in busy:
        tree.leaves.add(leaf, used=True)
