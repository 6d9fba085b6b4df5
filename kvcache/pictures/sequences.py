"""Draw each live sequence: its index in every pool, and its masks."""

import itertools
from collections.abc import Callable, Iterator

from kvcache.core.manager import Manager
from kvcache.core.track import Track
from kvcache.pictures.canvas import Ink, Line, Shade, grid, words
from kvcache.pictures.cells import pool_name, rule_name
from kvcache.pools.base import Pool

_MOST_SEQUENCES = 6
_MOST_TOKENS = 16


def sequences(manager: Manager) -> Iterator[Line]:
    yield from words("Sequences (each token's cell in each pool; - where it has none)")
    yield from _each(manager, _index)


def mask(manager: Manager) -> Iterator[Line]:
    yield from words("Masks (# where the query on the left sees the key above, by position)")
    yield from _each(manager, _masks)


def _each(manager: Manager, draw: Callable[[Manager, Track], Iterator[Line]]) -> Iterator[Line]:
    for number, track in enumerate(itertools.islice(manager.live, _MOST_SEQUENCES)):
        yield from [[]] * bool(number)
        yield from draw(manager, track)
    if not manager.live:
        yield from words("none is live", 2)
    elif (more := len(manager.live) - _MOST_SEQUENCES) > 0:
        yield from words(f"and {more:,} more", 2)


def _index(manager: Manager, track: Track) -> Iterator[Line]:
    notes = [f"{track.name}: {track.length:,} token{'s' * (track.length != 1)}"]
    if track.prompt_left:
        notes.append(f"{track.prompt_left:,} more of its prompt to come")
    if track.edited is not None:
        notes.append(f"edited from index {track.edited:,}")
    yield from words(", ".join(notes), 2)

    def cell(pool: Pool, index: int) -> Ink:
        held = track.holdings[pool].span.between(index, index + 1)
        if held.start != index or not len(held.cells):
            return Ink("-", Shade.EMPTY)
        shared = pool.ledger.refs[held.cells[0]] > 1
        return Ink(str(held.cells[0]), Shade.SHARED if shared else Shade.OWNED)

    labels, columns = ["index", "token", "position", *map(pool_name, manager.pools)], []
    for index in _last(track):
        facts = index, track.tokens.values[index], track.runs.position(index)
        columns.append([*map(Ink, map(str, facts)), *(cell(p, index) for p in manager.pools)])
    if track.length > _MOST_TOKENS:
        columns[: _MOST_TOKENS // 2] = [[Ink("..")] * len(labels)]
    yield from grid(labels, columns)
    for pool in manager.pools if track.length > _MOST_TOKENS else ():
        if pool.layout.reach.limit:
            first = track.holdings[pool].span.start
            yield from words(f"{pool_name(pool)} has the rows from index {first:,} on", 2)


def _masks(manager: Manager, track: Track) -> Iterator[Line]:
    rules = dict.fromkeys(row.reach for pool in manager.pools for row in pool.layout.rows.values())
    if not (rules and track.length):
        yield from words(f"{track.name}: no keys", 2)
        return
    shown = _last(track)
    positions = [track.runs.position(index) for index in shown]
    if positions[-1] > 999:  # wider numbers would not fit in one band
        shown, positions = shown[-5:], positions[-5:]
    for rule in rules:
        seen = [
            range(rule.first(track.runs, index, position), index + 1)
            for index, position in zip(shown, positions, strict=True)
        ]
        oldest = track.runs.position(seen[-1].start)
        part = f"; the last token sees back to position {oldest:,}" * (len(shown) < track.length)
        yield from words(f"{track.name}, {rule_name(rule)}{part}", 2)
        columns = [
            [Ink(str(position)), *(_SEEN if key in each else _HIDDEN for each in seen)]
            for key, position in zip(shown, positions, strict=True)
        ]
        digits = len(str(positions[-1]))
        yield from grid(["", *(str(position).rjust(digits) for position in positions)], columns)


def _last(track: Track) -> range:
    return range(max(track.length - _MOST_TOKENS, 0), track.length)


_SEEN, _HIDDEN = Ink("#", Shade.OWNED), Ink(".", Shade.EMPTY)
