"""Make room by shortening cached prefixes from their ends, in the order that the policy gives.

The tree only ever gives up its own reference to a cell, so a live sequence loses nothing.
"""

from collections.abc import Callable, Iterable

import numpy as np

from kvcache._util.arrays import Ints, Mask
from kvcache.cells.array import CellArray
from kvcache.cells.table import BlockTable
from kvcache.prefix.node import Node, PrefixCursor
from kvcache.prefix.tree import PrefixTree


def free_cells(
    tree: PrefixTree, array: CellArray, wanted: int, live: Iterable[tuple[PrefixCursor, BlockTable]]
) -> None:
    """Evict until `wanted` cells are free. That must be no more than `array.available`.

    `live` gives each live sequence's cursor and table, and is read only as a last resort.
    """

    def shortest(leaf: Node, excess: int) -> int:
        """Drop whole pages from the end, but no more than are wanted and none that is in use."""
        enough = -(-(leaf.stop - excess) // array.page_size) * array.page_size
        return leaf.stop - array.idle_at_end(leaf.cells_from(max(enough, tree.held_to(leaf))))

    _shorten_leaves(tree, lambda: wanted - array.free, shortest)
    # Whatever else is cached lies on the way to something in use. A sequence that computed a
    # prefix again can lend the tree its own copy, so that no prefix or checkpoint is lost.
    for cursor, table in live:
        if array.free >= wanted:
            return
        tree.swap_cells(cursor, table.between(0, cursor.length))
    if array.free < wanted:  # what remains was left behind by an edit
        evict_cells(tree, lambda cells: ~array.in_use(cells) & (array.free < wanted))


def evict_cells(tree: PrefixTree, unwanted: Callable[[Ints], Mask]) -> None:
    """Cut each prefix at its first cell that `unwanted` picks. O(the whole tree)."""
    for node in tree.root.subtree():
        found = np.flatnonzero(unwanted(node.cells.values))
        if len(found):
            tree.cut(node, node.start + found.item(0))


def limit_idle_tokens(tree: PrefixTree, limit: int) -> None:
    """For a tree with no cells to run out of."""
    _shorten_leaves(
        tree,
        lambda: tree.idle - limit,
        lambda leaf, excess: max(leaf.stop - excess, tree.held_to(leaf)),
    )


def _shorten_leaves(
    tree: PrefixTree, excess: Callable[[], int], shortest: Callable[[Node, int], int]
) -> None:
    """Cut each of the policy's victims to its `shortest` length, until there is no `excess`."""
    busy = []
    while tree.evictable and (count := excess()) > 0:
        leaf = tree.policy.next_victim(tree.evictable)
        if (length := shortest(leaf, count)) < leaf.stop:
            tree.cut(leaf, length)
        else:
            tree.set_evictable(leaf, False)
            busy.append(leaf)
    for leaf in busy:
        tree.policy.on_use(leaf)
        tree.refresh(leaf)
