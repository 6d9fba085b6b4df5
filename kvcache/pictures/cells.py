"""Draw each pool: who holds which cell."""

import collections
from collections.abc import Iterator

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.cells.table import Span
from kvcache.core.manager import Manager
from kvcache.core.pools import Pool, Visibility
from kvcache.pictures.canvas import Ink, Line, Shade, grid, words
from kvcache.prefix.chain import stride_in
from kvcache.prefix.node import PrefixCursor

_MOST_CELLS = 48  # one by one; more are drawn as stretches
_MOST_STRETCHES = 16
_CACHED, _FREE = Ink("+", Shade.CACHED), Ink(".", Shade.EMPTY)


def rule_name(rule: Visibility) -> str:
    kind = "window" if rule.window else "chunk" if rule.chunk else "exact"
    return f"{kind} {rule.limit:,}" if rule.limit else "full"


def pool_name(pool: Pool) -> str:
    return "state" if pool.is_state else rule_name(pool.visibility)


def cells(manager: Manager) -> Iterator[Line]:
    yield from words("Cells (letters are the sequences that hold one; + is cached; . is free)")
    if any(each.reserved_to > each.length or each.slots for each in manager.live):
        yield from words("A small letter is a sequence that has only reserved it.", 2)
    for number, pool in enumerate(manager.pools):
        unit = "slot" if pool.is_state else "cell"
        size = f"{pool.size:,} {unit}s" + f" in pages of {pool.page_size:,}" * (pool.page_size > 1)
        counts = f"{pool.used:,} used, {pool.evictable:,} cached, {pool.free:,} free"
        yield from [[]] * bool(number)
        yield from words(f"{pool_name(pool)} pool, {size}: {counts}", 2)
        taken = np.flatnonzero(pool.refs | pool.cached)
        if len(taken) * pool.page_size > _MOST_CELLS:
            yield from _stretches(manager, pool, taken, unit)
        elif len(taken):
            yield from _one_by_one(manager, pool, taken, unit)


def _one_by_one(manager: Manager, pool: Pool, pages: Ints, unit: str) -> list[Line]:
    holders, size, page_size = _holders(manager, pool, pages), pool.size, pool.page_size
    taken = (pages[:, None] * page_size + np.arange(page_size)).ravel().tolist()
    facts = [] if pool.is_state else ["token", "position"]
    contents = _contents(manager, pool) if facts else {}
    shown = range(size) if size <= 16 else [*taken, *[size] * (taken[-1] < size - 1)]
    columns, last = [], -1
    for cell in shown:
        if cell > last + 1:
            columns.append([Ink(".."), *(Ink("") for _ in facts), Ink("..", Shade.EMPTY)])
        if cell < size:
            known = (Ink(str(fact)) for fact in contents.get(cell, [""] * len(facts)))
            columns.append([Ink(str(cell)), *known, holders.get(cell // page_size, _FREE)])
        last = cell
    return grid([unit, *facts, "held by"], columns)


def _stretches(manager: Manager, pool: Pool, pages: Ints, unit: str) -> Iterator[Line]:
    """Runs of neighbouring pages that have the same holders."""
    starts_run = np.zeros(pages[-1] + 2, bool)
    for _, held in _pages_by_sequence(manager, pool):
        starts_run[np.setxor1d(held, held + 1)] = True  # where its own runs start and stop
    changes = starts_run[pages[1:]] | (np.diff(pages) > 1) | (np.diff(pool.refs[pages]) != 0)
    ends = np.append(np.flatnonzero(changes), len(pages) - 1)
    firsts, lasts = pages[np.append(0, ends[:-1] + 1)], pages[ends]
    holders, size = _holders(manager, pool, firsts[:_MOST_STRETCHES]), pool.page_size
    for first, last in zip(firsts[:_MOST_STRETCHES].tolist(), lasts.tolist(), strict=False):
        text, shade = holders[first]
        extent = f"  {unit}s {first * size:>9,} to {(last + 1) * size - 1:>9,} "
        yield [Ink(extent), Ink(f" {text}", shade)]
    if len(firsts) > _MOST_STRETCHES:
        yield from words(f"and {len(firsts) - _MOST_STRETCHES:,} more stretches", 2)


def _holders(manager: Manager, pool: Pool, pages: Ints) -> dict[int, Ink]:
    names = collections.defaultdict(list)
    for name, held in _pages_by_sequence(manager, pool):
        for page in pages[np.isin(pages, held)].tolist():
            names[page].append(name)

    def ink(page: int) -> Ink:
        own = "".join(names[page])
        if len(own) > 1:
            return Ink(own if len(own) <= 4 else f"{own[:2]}..", Shade.SHARED)
        return Ink(own, Shade.OWNED if own.isupper() else Shade.RESERVED) if own else _CACHED

    return {page: ink(page) for page in pages.tolist()}


def _pages_by_sequence(manager: Manager, pool: Pool) -> Iterator[tuple[str, Ints]]:
    """The pages with a sequence's rows, and under its letter in lower case its reserved ones."""
    for sequence in manager.live:
        size, tables = pool.page_size, sequence.tables_in(pool)
        held = [table.pages[: -(-length // size) - table.start // size] for length, table in tables]
        yield sequence.name, (committed := np.concatenate(held))
        if sequence.reserved_to > sequence.length or sequence.slots or sequence.has_copies:
            every = np.concatenate(sequence.pages_in(pool)).astype(np.int64)
            yield sequence.name.lower(), np.setdiff1d(every, committed)


def _contents(manager: Manager, pool: Pool) -> dict[int, tuple[int, int]]:
    """The token and the position of each cell that has a committed row."""
    found: dict[int, tuple[int, int]] = {}

    def note(span: Span, tokens: Ints, positions: Ints) -> None:
        own = slice(span.start, span.stop)
        facts = zip(tokens[own].tolist(), positions[own].tolist(), strict=True)
        found.update(zip(span.cells.tolist(), facts, strict=True))

    prefixes = manager.prefixes
    if pool is prefixes.full:
        for node in prefixes.tree.root.subtree():
            note(Span(node.start, node.cells.values), *_prefix(PrefixCursor(node, node.stop)))
    else:
        for checkpoint in prefixes.checkpoints.kept:
            note(checkpoint.spans[pool], *_prefix(checkpoint.cursor))
    for sequence in manager.live:
        index, stored = sequence.index, sequence.key_positions or sequence.index.positions
        for length, table in sequence.tables_in(pool):
            note(table.between(0, length), index.tokens.values, stored.between(0, length))
    return found


def _prefix(cursor: PrefixCursor) -> tuple[Ints, Ints]:
    """The tokens and positions of a cached prefix. The tree has positions only as its marks."""
    nodes = [node for node, _ in cursor.path()][::-1]
    tokens = np.concatenate([node.tokens.values for node in nodes])
    marks = [(0, b""), *(mark for node in nodes for mark in node.marks)]
    counts = np.diff([index for index, _ in marks], append=len(tokens))
    strides = np.repeat([stride_in(context) for _, context in marks], counts)
    return tokens, strides.cumsum() - 1
