"""Make room by shortening cached prefixes from their ends.

The tree only ever gives up its own reference to a cell, so a live sequence loses nothing.
"""

from collections.abc import Callable, Iterable

import numpy as np

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable
from kvcache.prefix.adaptive import Adaptive
from kvcache.prefix.node import Node, PrefixCursor
from kvcache.prefix.policy import EvictionPolicy
from kvcache.prefix.tree import PrefixTree

POLICIES: dict[str, type[EvictionPolicy]] = {"lru": EvictionPolicy, "adaptive": Adaptive}


def free_cells(
    tree: PrefixTree, refs: CellRefs, wanted: int, live: Iterable[tuple[PrefixCursor, CellTable]]
) -> None:
    """Evict until `wanted` cells are free. That must be no more than `refs.available`.

    `live` gives each live sequence's cursor and table, and is read only as a last resort.
    """

    def shortest(leaf: Node) -> int:
        """Drop whole pages from the end, but no more than are wanted and none that is in use."""
        enough = -(-(leaf.stop - (wanted - refs.free)) // refs.page_size) * refs.page_size
        length = max(enough, tree.held_to(leaf))
        return leaf.stop - refs.idle_at_end(leaf.cells_from(length))

    _shorten_leaves(tree, lambda: refs.free >= wanted, shortest)
    # Whatever else is cached lies on the way to something in use. A sequence that computed a
    # prefix again can lend the tree its own copy, so that no prefix or checkpoint is lost.
    for cursor, table in live:
        if refs.free >= wanted:
            return
        tree.swap_cells(cursor, table.span())
    if refs.free < wanted:  # what remains was left behind by an edit
        forget(tree, lambda cells: ~refs.in_use(cells) & (refs.free < wanted))


def forget(tree: PrefixTree, unwanted: Callable[[Ints], Mask]) -> None:
    """Cut each prefix at its first cell that `unwanted` picks. O(the whole tree)."""
    for node in tree.root.subtree():
        found = np.flatnonzero(unwanted(node.cells.values))
        if len(found):
            tree.cut(node, node.start + found.item(0))


def bound(tree: PrefixTree, limit: int) -> None:
    """With no cells to run out of, keep at most `limit` tokens beyond those that are held."""
    most = limit + tree.held
    _shorten_leaves(
        tree,
        lambda: tree.size <= most,
        lambda leaf: max(leaf.stop - (tree.size - most), tree.held_to(leaf)),
    )


def _shorten_leaves(
    tree: PrefixTree, done: Callable[[], bool], shortest: Callable[[Node], int]
) -> None:
    """Cut leaves in the policy's order, each to its `shortest` length, until `done`."""
    busy = []
    while tree.policy and not done():
        leaf = tree.policy.first()
        if (length := shortest(leaf)) < leaf.stop:
            tree.cut(leaf, length)
        else:
            tree.policy.discard(leaf)
            busy.append(leaf)
    for leaf in busy:
        tree.policy.touch(leaf)
        tree.policy.add(leaf)
