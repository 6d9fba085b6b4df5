"""Draw each pool: who holds which cell."""

import collections
from collections.abc import Iterator

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.core.manager import Manager
from kvcache.pictures.canvas import Ink, Line, Shade, grid, words
from kvcache.pools.attention import AttentionPool
from kvcache.pools.base import Pool
from kvcache.pools.reach import Reach

_MOST_CELLS = 48  # one by one; more are drawn as stretches
_MOST_STRETCHES = 16
_CACHED, _FREE = Ink("+", Shade.CACHED), Ink(".", Shade.EMPTY)


def rule_name(reach: Reach) -> str:
    kind = "window" if reach.window else "chunk" if reach.chunk else "exact"
    return f"{kind} {reach.limit:,}" if reach.limit else "full"


def pool_name(pool: Pool) -> str:
    return "state" if pool.layout.states else rule_name(pool.layout.reach)


def cells(manager: Manager) -> Iterator[Line]:
    yield from words("Cells (letters are the sequences that hold one; + is cached; . is free)")
    for number, pool in enumerate(manager.pools):
        ledger, unit = pool.ledger, "slot" if pool.layout.states else "cell"
        counts = f"{ledger.used:,} used, {ledger.cached:,} cached, {ledger.free:,} free"
        yield from [[]] * bool(number)
        yield from words(f"{pool_name(pool)} pool, {ledger.size:,} {unit}s: {counts}", 2)
        taken = np.flatnonzero(ledger.refs | ledger.holds)
        if len(taken) > _MOST_CELLS:
            yield from _stretches(manager, pool, taken, unit)
        elif len(taken):
            yield from _one_by_one(manager, pool, taken, unit)


def _one_by_one(manager: Manager, pool: Pool, taken: Ints, unit: str) -> list[Line]:
    holders, size = _holders(manager, pool, taken), pool.ledger.size
    labelled = [pool.array.tokens, pool.array.positions] if isinstance(pool, AttentionPool) else []
    shown = range(size) if size <= 16 else [*taken.tolist(), *[size] * (taken.item(-1) < size - 1)]
    columns, last = [], -1
    for cell in shown:
        if cell > last + 1:
            columns.append([Ink(".."), *(Ink("") for _ in labelled), Ink("..", Shade.EMPTY)])
        if cell < size:
            labels = (Ink(str(array[cell]) if cell in holders else "") for array in labelled)
            columns.append([Ink(str(cell)), *labels, holders.get(cell, _FREE)])
        last = cell
    return grid([unit, *["token", "position"] * bool(labelled), "held by"], columns)


def _stretches(manager: Manager, pool: Pool, taken: Ints, unit: str) -> Iterator[Line]:
    changes = (np.diff(taken) > 1) | (np.diff(pool.ledger.refs[taken]) != 0)
    for _, held in _holdings(manager, pool):
        changes |= np.diff(np.isin(taken, held))
    ends = np.append(np.flatnonzero(changes), len(taken) - 1)
    firsts, lasts = taken[np.append(0, ends[:-1] + 1)], taken[ends]
    holders = _holders(manager, pool, firsts[:_MOST_STRETCHES])
    for first, last in zip(firsts[:_MOST_STRETCHES].tolist(), lasts.tolist(), strict=False):
        text, shade = holders[first]
        yield [Ink(f"  {unit}s {first:>9,} to {last:>9,} "), Ink(f" {text}", shade)]
    if len(firsts) > _MOST_STRETCHES:
        yield from words(f"and {len(firsts) - _MOST_STRETCHES:,} more stretches", 2)


def _holders(manager: Manager, pool: Pool, wanted: Ints) -> dict[int, Ink]:
    names = collections.defaultdict(list)
    for name, held in _holdings(manager, pool):
        for cell in wanted[np.isin(wanted, held)].tolist():
            names[cell].append(name)

    def ink(cell: int) -> Ink:
        own = "".join(names[cell])
        if len(own) > 1:
            return Ink(own if len(own) <= 4 else f"{own[:2]}..", Shade.SHARED)
        if own or pool.ledger.refs[cell]:  # an open step's next state is in no span yet
            return Ink(own or "step", Shade.OWNED)
        return _CACHED

    return {cell: ink(cell) for cell in wanted.tolist()}


def _holdings(manager: Manager, pool: Pool) -> Iterator[tuple[str, Ints]]:
    for track in manager.live:
        ends = [track.spans(), *([track.pin.spans] if track.pin else [])]
        spans = [each[pool.ledger] for each in ends if pool.ledger in each]
        yield track.name, np.concatenate([span.cells for span in spans])
