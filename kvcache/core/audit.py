"""Check every redundant structure against the others. Slow: for tests and debugging."""

import numpy as np

from kvcache._util.arrays import NOTHING, Ints
from kvcache.core.manager import Manager
from kvcache.core.pools import Pool
from kvcache.core.sequence_state import IDLE, SequenceState, Status
from kvcache.errors import audit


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
        cached = (
            [in_tree] if pool is tree.array else [c.spans[pool].cells for c in checkpoints.kept]
        )
        live = [pages for each in manager.live for pages in each.pages_in(pool)]
        live += [each[pool].pages for each in manager.prefixes.incoming.values() if pool in each]
        pool.check(live, cached)
        if not pool.is_state:
            _check_writers(manager, pool)
        _check_holders_agree(manager, pool)


def _check_sequence(manager: Manager, sequence: SequenceState) -> None:
    index, length, step = sequence.index, sequence.length, manager.step
    index.check()
    audit(len(index) == max(length, sequence.prompt_length), "no token is left over")
    is_stepping = step is not None and sequence in step.new
    audit(sequence.status is (Status.STEPPING if is_stepping else IDLE), "a step knows its members")
    rows = [pool for pool in manager.pools if not pool.is_state]
    for pool in rows:
        table, stop = index.tables[pool], sequence.reserved_to
        spare = table.stop - stop if table.start < stop else 0
        audit(0 <= spare < pool.page_size, "a table has just the committed and reserved pages")
        audit(sequence.writable_to <= table.stop, "a sequence writes only in its pages")
        audit(table.is_writer or sequence.writable_to < 0, "only a page's writer reserves in it")
        audit(sequence.has_copies or not table.copy, "copies are known")
    if pool_of_states := manager.prefixes.state:
        table = index.tables[pool_of_states]
        audit(len(table.pages) <= 1 and table.stop <= length, "a state is of committed tokens")
        audit((pool_of_states.refs[list(sequence.slots)] == 1).all(), "reserved slots are private")
        audit(not pool_of_states.cached[list(sequence.slots)].any(), "no reserved slot is cached")
    own = sequence.search(sequence.sources(length)[:1], follows_prompt=True)
    audit(not own.lacking(rows, length), "a live sequence can go on")
    audit(not sequence.bidirectional.around(length), "no sequence ends inside a span")
    if pin := sequence.pin:
        audit(pin.length <= length, "a pin is within its sequence")
        search = manager.rewind_search(sequence, pin.length)
        audit(not search.lacking(manager.pools, pin.length), "a pinned length can be resumed")
    tree, published = manager.prefixes.tree, sequence.cursor.length
    audit(published <= length <= sequence.reserved_to, "published ≤ committed ≤ reserved")
    private = sequence.private_from
    audit(private is None or published <= private, "private rows are not published")
    found = tree.match(sequence.chain, published, tree.start())
    audit(found.find() == sequence.cursor.find(), "a sequence's cursor is at its own prefix")


def _check_writers(manager: Manager, pool: Pool) -> None:
    """No cell that a sequence may write is another's to write, has a committed row or is cached."""
    size, writable, committed = pool.page_size, [NOTHING], [NOTHING]
    for sequence in manager.live:
        table = sequence.index.tables[pool]
        if table.is_writer and (indices := np.arange(sequence.length, table.stop)).size:
            pages = table.pages_to_write()[indices // size - table.start // size]
            writable.append(pages * size + indices % size)
        committed += [each.between(0, held).cells for held, each in sequence.tables_in(pool)]
    if pool is manager.prefixes.full:
        committed += [node.cells.values for node in manager.prefixes.tree.root.subtree()]
    else:
        committed += [each.spans[pool].cells for each in manager.prefixes.checkpoints.kept]
    cells = np.concatenate(writable)
    audit(len(np.unique(cells)) == len(cells), "one sequence at most may write in a cell")
    audit(not np.isin(cells, np.concatenate(committed)).any(), "nothing shared is written")


def _check_holders_agree(manager: Manager, pool: Pool) -> None:
    """All who hold a cell take it for the same token, and live ones for the same position."""
    cells, tokens, positions = [NOTHING], [NOTHING], [NOTHING]
    for sequence in manager.live:
        stored = sequence.key_positions or sequence.index.positions
        for length, table in sequence.tables_in(pool):
            span = table.between(0, length)
            cells.append(span.cells)
            tokens.append(sequence.index.tokens.values[span.start : span.stop])
            positions.append(stored.between(span.start, span.stop))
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
