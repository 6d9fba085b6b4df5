"""Check every redundant structure against the others. Slow: for tests and debugging."""

import numpy as np

from kvcache._util.arrays import NOTHING, IntList, Ints
from kvcache.core.manager import Manager
from kvcache.core.pools import Pool
from kvcache.core.resume import ResumeSource
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import audit
from kvcache.stats import PoolKind


def check(manager: Manager) -> None:
    tree, checkpoints = manager.prefixes.tree, manager.prefixes.checkpoints
    in_tree = tree.check()
    checkpoints.check()
    pins = [sequence.pin for sequence in manager.live if sequence.pin]
    audit(len(pins) == manager.prefixes.pins, "every pin is counted")
    holders = [
        cursor.find() == (node, length)
        for node in tree.root.subtree()
        for length, cursors in node.holders.items()
        for cursor in cursors
    ]
    audit(holders == [True] * (len(manager.live) + len(pins)), "the tree knows its holders")
    for sequence in manager.live:
        _check_sequence(manager, sequence)
    for pool in manager.pools:
        refs = pool.refs
        tables = [table for sequence in manager.live for table in sequence.tables_in(refs)]
        if refs is tree.refs:
            cached = [in_tree]
        else:
            cached = [checkpoint.spans[refs].cells for checkpoint in checkpoints.kept]
        live: list[IntList] = [table.pages for table in tables]
        refs.check(live + (manager.plan.parts[pool].new_pages if manager.plan else []), cached)
        owned = [t.last_page() for t in tables if t.owns_last_page and t.stop % refs.page_size]
        owned = [page for page in owned if page >= 0]
        audit(len(set(owned)) == len(owned), "one sequence at most may write in a page")
        _check_holders_agree(manager, pool)


def _check_sequence(manager: Manager, sequence: SequenceState) -> None:
    index, length = sequence.index, sequence.length
    index.check()
    stepping = manager.plan.members.get(sequence, 0) if manager.plan else 0
    audit(len(index) == max(length + stepping, sequence.prompt_length), "no token is left over")
    for pool in manager.pools:
        table = index.tables[pool.refs]
        audit(table.stop == length, "a table ends with its sequence")
        if pool.kind is PoolKind.RECURRENT:
            audit(len(table.pages) == min(length, 1), "a sequence has one state")
    own = sequence.search([ResumeSource(length, index.tables)], follows_prompt=True)
    audit(not own.lacking(manager.pools, length), "a live sequence can go on")
    audit(not sequence.bidirectional.around(length), "no sequence ends inside a span")
    if pin := sequence.pin:
        audit(pin.length <= length, "a pin is within its sequence")
        search = manager.rewind_search(sequence, pin.length)
        audit(not search.lacking(manager.pools, pin.length), "a pinned length can be resumed")
    tree, published = manager.prefixes.tree, sequence.cursor.length
    audit(
        published <= (length if sequence.private_from is None else sequence.private_from),
        "edits are private",
    )
    found = tree.match(sequence.chain, published, tree.start())
    audit(found.find() == sequence.cursor.find(), "a sequence's cursor is at its own prefix")


def _check_holders_agree(manager: Manager, pool: Pool) -> None:
    """All who hold a cell take it for the same token, and live ones for the same position."""
    cells, tokens, positions = [NOTHING], [NOTHING], [NOTHING]
    for sequence in manager.live:
        index = sequence.index
        for table in sequence.tables_in(pool.refs):
            cells.append(table.span().cells)
            tokens.append(index.tokens.values[table.start : table.stop])
            positions.append(sequence.key_positions(table.start, table.stop))
    audit(_one_each(cells, positions), "cells have their positions")
    if pool is manager.prefixes.full:
        for node in manager.prefixes.tree.root.subtree():
            cells.append(node.cells.values)
            tokens.append(node.tokens.values)
    audit(_one_each(cells, tokens), "cells have their tokens")


def _one_each(keys: list[Ints], values: list[Ints]) -> bool:
    """Whether equal keys always come with equal values."""
    _, first, which = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
    flat = np.concatenate(values)
    return np.array_equal(flat[first][which], flat)
