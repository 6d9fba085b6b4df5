"""Draw what is kept for reuse: the prefix tree, and the checkpoints on it."""

import collections
from collections.abc import Iterator

from kvcache.core.manager import Manager
from kvcache.pictures.canvas import WIDTH, Ink, Line, Shade, words
from kvcache.pictures.cells import pool_name
from kvcache.prefix.node import Node

_MOST_LINES = 24
_DEEPEST = 8


def checkpoints(manager: Manager) -> Iterator[Line]:
    kept = manager.prefixes.checkpoints.kept
    found = [(c.length, "periodic" if c.is_routine else "kept", c.spans) for c in kept]
    for sequence in manager.live:
        if pin := sequence.pin:
            spans = {pool: table.between(0, pin.length) for pool, table in pin.tables.items()}
            found.append((pin.length, f"pinned by {sequence.name}", spans))
    if manager.pools == [manager.prefixes.full]:
        yield from words("Checkpoints: full attention needs none")
        return
    yield from words(f"Checkpoints: {len(found):,} ({manager.settings.checkpoints:,} always fit)")
    for length, kind, spans in sorted(found, key=lambda each: each[0])[:_MOST_LINES]:
        held = [
            f"state in slot {span.cells[0]:,}"
            if pool.is_state
            else f"{pool_name(pool)} rows {span.start:,} to {span.stop - 1:,}"
            for pool in manager.pools
            if (span := spans.get(pool)) is not None and len(span.cells)
        ]
        yield from words(f"length {length:,}, {kind}: {'; '.join(held) or 'no rows'}", 2)
    if len(found) > _MOST_LINES:
        yield from words(f"and {len(found) - _MOST_LINES:,} more", 2)


def tree(manager: Manager) -> Iterator[Line]:
    root, ends = manager.prefixes.tree.root, collections.defaultdict(list)
    for sequence in manager.live:
        node, length = sequence.cursor.find()
        ends[node].append(f"{sequence.name} at {length:,}")
    yield from words(
        f"Prefix tree: {manager.prefixes.tree.size:,} tokens (first and last index: tokens)"
    )
    stack = _below(root, "  ")
    for _ in range(_MOST_LINES):
        if not stack:
            return
        node, lead, is_last = stack.pop()
        notes = [*(f"checkpoint at {c.length:,}" for c in node.checkpoints), *ends[node]]
        notes[:0] = ["marked"] * any(context for _, context in node.marks)
        head = f"{lead}{'`-' if is_last else '|-'} {node.start:,}-{node.stop - 1:,}:"
        tokens = _tokens(node)
        remark = f"  ({', '.join(notes)})" * bool(notes)
        if len(remark) > (room := max(WIDTH - len(head + tokens), 0)):
            remark = f"{remark[: room - 3]}..)" * (room > 8)
        yield [Ink(head), Ink(tokens, Shade.CACHED), Ink(remark)]
        below = lead + ("   " if is_last else "|  ")
        if len(below) <= 2 + 3 * _DEEPEST:
            stack += _below(node, below)
        elif node.children:
            yield [Ink(f"{below}.. and deeper")]
    if stack:
        yield from words(".. and more", 2)


def _below(node: Node, lead: str) -> list[tuple[Node, str, bool]]:
    """Its children as a stack, each with whether it is drawn last."""
    return [(child, lead, at == 0) for at, child in enumerate(reversed(node.children.values()))]


def _tokens(node: Node) -> str:
    values = node.tokens.values
    if len(values) <= 12 and len(whole := "".join(f" {token}" for token in values)) <= 32:
        return whole
    return f" {values[0]} .. {values[-1]}"
