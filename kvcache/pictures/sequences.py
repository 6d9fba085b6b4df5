"""Draw each live sequence: its index in every pool, and its masks."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from kvcache.core.manager import Manager
from kvcache.core.pools import Pool, Visibility
from kvcache.core.sequence_state import SequenceState
from kvcache.pictures.canvas import Ink, Line, Shade, grid, words
from kvcache.pictures.cells import pool_name, rule_name
from kvcache.stats import PoolKind

_MOST_SEQUENCES = 6
_MOST_TOKENS = 16


def sequences(manager: Manager) -> Iterator[Line]:
    yield from words("Sequences (each token's cell in each pool; - where it has none)")
    yield from _each(manager, partial(_index, manager.pools))


def mask(rules: list[Visibility], manager: Manager) -> Iterator[Line]:
    yield from words("Masks (# where the query on the left sees the key above, by position)")
    yield from _each(manager, partial(_masks, rules))


def _each(manager: Manager, draw: Callable[[SequenceState], Iterator[Line]]) -> Iterator[Line]:
    for number, sequence in enumerate(itertools.islice(manager.live, _MOST_SEQUENCES)):
        yield from [[]] * bool(number)
        yield from draw(sequence)
    if not manager.live:
        yield from words("none is live", 2)
    elif (more := len(manager.live) - _MOST_SEQUENCES) > 0:
        yield from words(f"and {more:,} more", 2)


def _index(pools: list[Pool], sequence: SequenceState) -> Iterator[Line]:
    notes = [f"{sequence.name}: {sequence.length:,} token{'s' * (sequence.length != 1)}"]
    if sequence.prompt_left:
        notes.append(f"{sequence.prompt_left:,} more of its prompt to come")
    if reserved := sequence.reserved_to - sequence.length:
        notes.append(f"cells reserved for {reserved:,} more")
    if sequence.slots:
        notes.append(f"reserved slots {', '.join(map(str, sequence.slots))}")
    if sequence.private_from is not None:
        notes.append(f"not for reuse from index {sequence.private_from:,}")
    yield from words(", ".join(notes), 2)

    def cell(pool: Pool, index: int) -> Ink:
        held = sequence.index.tables[pool].between(index, index + 1)
        if held.start != index or not len(held.cells):
            return Ink("-", Shade.EMPTY)
        shared = pool.refs[held.cells[0] // pool.page_size] > 1
        return Ink(str(held.cells[0]), Shade.SHARED if shared else Shade.OWNED)

    labels, columns = ["index", "token", "position", *map(pool_name, pools)], []
    for index in _last(sequence):
        facts = index, sequence.index.tokens.values[index], sequence.index.positions.at(index)
        columns.append([*map(Ink, map(str, facts)), *(cell(p, index) for p in pools)])
    if sequence.length > _MOST_TOKENS:
        columns[: _MOST_TOKENS // 2] = [[Ink("..")] * len(labels)]
    yield from grid(labels, columns)
    for pool in pools if sequence.length > _MOST_TOKENS else ():
        if pool.kind in (PoolKind.WINDOW, PoolKind.CHUNK):
            first = sequence.index.tables[pool].start
            yield from words(f"{pool_name(pool)} has the rows from index {first:,} on", 2)


def _masks(rules: list[Visibility], sequence: SequenceState) -> Iterator[Line]:
    if not (rules and sequence.length):
        yield from words(f"{sequence.name}: no keys", 2)
        return
    shown = _last(sequence)
    positions = [sequence.index.positions.at(index) for index in shown]
    if positions[-1] > 999:  # wider numbers would not fit in one band
        shown, positions = shown[-5:], positions[-5:]
    spans = (sequence.bidirectional.around(index + 1) for index in shown)
    stops = [span[1] if span else index + 1 for span, index in zip(spans, shown, strict=True)]
    for rule in rules:
        seen = [
            range(rule.first(sequence.index.positions, index, position), stop)
            for index, position, stop in zip(shown, positions, stops, strict=True)
        ]
        oldest = sequence.index.positions.at(seen[-1].start)
        part = f"; the last token sees back to position {oldest:,}" * (len(shown) < sequence.length)
        yield from words(f"{sequence.name}, {rule_name(rule)}{part}", 2)
        columns = [
            [Ink(str(position)), *(_SEEN if key in each else _HIDDEN for each in seen)]
            for key, position in zip(shown, positions, strict=True)
        ]
        digits = len(str(positions[-1]))
        yield from grid(["", *(str(position).rjust(digits) for position in positions)], columns)


def _last(sequence: SequenceState) -> range:
    return range(max(sequence.length - _MOST_TOKENS, 0), sequence.length)


_SEEN, _HIDDEN = Ink("#", Shade.OWNED), Ink(".", Shade.EMPTY)
