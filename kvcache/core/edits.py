"""Editing positions: removing tokens, and moving them with their keys.

The rows after an edit were computed in the old context, so they are not a cold run's. That is why
nothing from the first edited token on is offered for reuse. Edits need pages of one cell.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from kvcache._util.arrays import Ints
from kvcache._util.inputs import MAX_ID
from kvcache.cells.index import PositionRuns
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, Span
from kvcache.core.manager import Manager
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import ResumeSearch, ResumeSource, what_is_missing
from kvcache.core.sequence_state import Pin, SequenceState
from kvcache.errors import InvalidInputError, RewindError, UnsupportedError
from kvcache.layers import Layer, attention_layers, rotated_dims, value_dim
from kvcache.stats import PoolKind


class MovePlan:
    """One pool's part of a move: the keys in `cells` are rotated by `deltas` positions.

    They end up in `destinations`: the same cell, or a copy if anyone else holds the original.
    """

    def __init__(self, pool: Pool, spans: list[Span], old: PositionRuns, new: PositionRuns) -> None:
        """`spans` may overlap. They are one sequence's, whose positions go from `old` to `new`."""
        self.pool = pool
        held = np.concatenate([span.cells for span in spans])
        ranges = [(span.start, span.stop) for span in spans]
        by = np.concatenate([new.between(*each) - old.between(*each) for each in ranges])
        self.cells, first, own = np.unique(held[by != 0], return_index=True, return_counts=True)
        self.deltas = by[by != 0][first]
        self.shared = pool.refs.live[self.cells] > own  # with another live sequence
        self.destinations = self.cells.copy()

    def make_room(self, prefixes: PrefixCache) -> None:
        """Free a cell for each copy. Cached rows are given up only if they cannot be copied."""
        refs = self.pool.refs
        while (count := len(self._to_copy())) > refs.free:  # evicting may cache more of our cells
            if count > refs.available:
                prefixes.give_way(refs, self.cells[~self.shared])
            prefixes.make_room(refs, len(self._to_copy()))

    def allocate(self) -> CellTable:
        """Settle the destinations. The table that is returned holds the copies for now."""
        copies, which = CellTable(self.pool.refs), self._to_copy()
        self.destinations[which] = copies.grow(len(which))
        return copies

    def follow(self, span: Span) -> Span:
        """Where the rows of a span are after the move."""
        cells = span.cells.copy()
        moved = np.isin(cells, self.cells)
        cells[moved] = self.destinations[self.cells.searchsorted(cells[moved])]
        return Span(span.start, cells)

    def _to_copy(self) -> Ints:
        return np.flatnonzero(self.shared | (self.pool.refs.cached[self.cells] > 0))


class Mover(Protocol):
    """Whoever has the keys."""

    @property
    def layers(self) -> tuple[Layer, ...]: ...

    def prepare_move(self, plans: Iterable[MovePlan]) -> Callable[[], None]:
        """Work out the rotated keys, or refuse. What is returned writes them to `destinations`."""


class _End(NamedTuple):
    """The cells of a sequence at its own length, or at its pin's."""

    length: int
    spans: dict[CellRefs, Span]


def remove(manager: Manager, sequence: SequenceState, start: int, stop: int | None) -> None:
    """Remove the tokens at the positions from `start` up to `stop`."""
    low, high = _indices(manager, sequence, start, stop)
    if low == high:
        return
    if high == sequence.length:  # a truncation, which checkpoints can serve too
        manager.truncate(sequence, low)
        sequence.note_edit(low, low)
        return
    old = sequence.index.positions
    positions = old.before(low)
    positions.extend_from(old, high, old.stop)
    ends = [
        _End(
            length - (min(max(length, low), high) - low),
            {refs: span.without(low, high) for refs, span in spans.items()},
        )
        for length, spans in _ends(sequence)
    ]
    _require_rows(manager, sequence, low, positions, ends)
    _install(manager, sequence, low, high, positions, ends)


def shift(
    manager: Manager,
    sequence: SequenceState,
    start: int,
    stop: int | None,
    delta: int,
    mover: Mover,
) -> None:
    """Add `delta` to the positions from `start` up to `stop`."""
    low, high = _indices(manager, sequence, start, stop)
    if low < high and delta:
        old = sequence.index.positions
        _require_order(old, low, high, old.at(low) + delta, old.at(high - 1) + delta)
        positions = old.before(low)
        positions.extend_from(old, low, high, delta)
        _move(manager, sequence, low, positions, mover)


def divide(
    manager: Manager,
    sequence: SequenceState,
    start: int,
    stop: int | None,
    divisor: int,
    mover: Mover,
) -> None:
    """Floor-divide the positions from `start` up to `stop`."""
    low, high = _indices(manager, sequence, start, stop)
    old = sequence.index.positions
    low = max(low, old.search(1))  # position 0 stays as it is
    if low < high and divisor > 1:
        _require_order(old, low, high, old.at(low) // divisor, old.at(high - 1) // divisor)
        positions = old.before(low)
        positions.extend(old.between(low, high) // divisor)
        _move(manager, sequence, low, positions, mover)


def _move(
    manager: Manager, sequence: SequenceState, first: int, positions: PositionRuns, mover: Mover
) -> None:
    """`positions` are the new ones, up to the last token that moves. `first` is the first such."""
    old, ends = sequence.index.positions, _ends(sequence)
    positions.extend_from(old, positions.stop, old.stop)
    _require_rope(mover.layers)
    _require_rows(manager, sequence, first, positions, ends)
    plans = {
        pool.refs: MovePlan(
            pool, [end.spans[pool.refs] for end in ends if pool.refs in end.spans], old, positions
        )
        for pool in manager.pools
    }
    write_keys = mover.prepare_move(plans.values())
    for plan in plans.values():
        plan.pool.require_room(int(plan.shared.sum()), "copying the shared rows")

    for plan in plans.values():
        plan.make_room(manager.prefixes)
    copies = [plan.allocate() for plan in plans.values()]
    write_keys()
    moved = [
        _End(length, {refs: plans[refs].follow(span) for refs, span in spans.items()})
        for length, spans in ends
    ]
    _install(manager, sequence, first, first, positions, moved)
    for table in copies:
        table.release()


def _indices(
    manager: Manager, sequence: SequenceState, start: int, stop: int | None
) -> tuple[int, int]:
    """The indices of the tokens in a range of positions, if the sequence can be edited at all."""
    manager.require_idle(sequence)
    if manager.settings.page_size > 1:
        raise UnsupportedError(
            "removing tokens would leave a hole in a page; use page_size=1, or truncate and step "
            "the rest again"
        )
    if any(pool.kind is PoolKind.RECURRENT for pool in manager.pools):
        raise UnsupportedError(
            "positions cannot be edited in a model with a recurrent layer, whose state has taken "
            "in every token; truncate to a checkpoint and step again instead"
        )
    if sequence.prompt_left:
        raise InvalidInputError(
            f"{sequence.prompt_left:,} tokens of the prompt remain; step them, or call "
            "truncate(len(seq)) to forget them, before editing positions"
        )
    runs = sequence.index.positions
    return runs.search(start), sequence.length if stop is None else runs.search(stop)


def _ends(sequence: SequenceState) -> list[_End]:
    """The sequence's own end, and then its pin's if it has one."""
    held = [Pin(sequence.length, sequence.index.tables), *([sequence.pin] if sequence.pin else [])]
    return [
        _End(length, {refs: table.span() for refs, table in tables.items()})
        for length, tables in held
    ]


def _require_order(old: PositionRuns, low: int, high: int, first: int, last: int) -> None:
    """The tokens `low .. high - 1` are to have positions from `first` to `last`."""
    for position in (first, last):
        if not 0 <= position <= MAX_ID:
            raise InvalidInputError(
                f"the edit would move a token to position {position:,}, outside 0 to {MAX_ID:,}"
            )
    below = old.at(low - 1) if low else first
    above = old.at(high) if high < old.stop else last
    for before, after in ((below, first), (last, above)):
        if before > after:
            raise InvalidInputError(
                f"the edit would reorder tokens, with position {before:,} before {after:,}; "
                "remove or move the tokens in the way first"
            )


def _require_rope(layers: tuple[Layer, ...]) -> None:
    for number, layer in attention_layers(layers).items():
        if layer.rope is None:
            raise UnsupportedError(
                f"the keys of layer {number} cannot be moved, because it has no rope; "
                "give it the model's Rope, or Rope(dims=0) if its keys do not depend on position"
            )
        if layer.latent and rotated_dims(layer) + value_dim(layer) > layer.head_dim:
            raise UnsupportedError(
                f"moving the keys of latent layer {number} would rotate its values too; "
                f"its Rope needs dims of at most {layer.head_dim - value_dim(layer)}"
            )


def _require_rows(
    manager: Manager, sequence: SequenceState, first: int, runs: PositionRuns, ends: list[_End]
) -> None:
    """An edit may bring evicted tokens back into view, of the next token or of the pinned one."""
    for (length, spans), where in zip(ends, ("", " at the pinned checkpoint"), strict=False):
        pools = [pool for pool in manager.pools if pool.refs in spans]
        if lacking := ResumeSearch(runs, [ResumeSource(length, spans)]).lacking(pools, length):
            nearest = manager.rewind_search(sequence, first).greatest(manager.pools, first)
            raise RewindError(
                f"cannot make this edit: {what_is_missing(lacking)}{where} after it. "
                f"Raise rewind, or truncate to {nearest:,} tokens and step again",
                nearest,
            )


def _install(
    manager: Manager,
    sequence: SequenceState,
    first: int,
    rest: int,
    positions: PositionRuns,
    ends: list[_End],
) -> None:
    """Make the edit. The tokens from index `rest` on come to stand from index `first` on."""
    own, *pins = [
        Pin(length, {refs: CellTable(refs, span) for refs, span in spans.items()})
        for length, spans in ends
    ]
    for table in own.tables.values():
        sequence.index.set_table(table)
    for pin in pins:
        sequence.set_pin(pin)
    sequence.index.edit(first, rest, positions)
    sequence.note_edit(first, rest)
    manager.prefixes.move_cursor(sequence, sequence.cursor, first)
