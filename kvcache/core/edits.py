"""Editing positions: removing tokens, and moving them.

The rows after an edit were computed in the old context, so they are not a cold run's. That is why
nothing from the first edited token on is offered for reuse. No edit changes or copies a row: see
`SequenceState.key_positions`. Edits need pages of one cell.
"""

from kvcache._util.inputs import MAX_ID
from kvcache.cells.positions import Positions
from kvcache.cells.table import after_removal
from kvcache.core.manager import Manager
from kvcache.core.resume import what_is_missing
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import InvalidInputError, RewindError, UnsupportedError


def remove(manager: Manager, sequence: SequenceState, start: int, stop: int | None) -> None:
    """Remove the tokens at the positions from `start` up to `stop`."""
    low, high = _indices(manager, sequence, start, stop)
    if low == high:
        return
    if high == sequence.length:  # a truncation, which checkpoints can serve too
        manager.truncate(sequence, low)
        sequence.make_private(low)
        return
    positions = sequence.index.positions.spliced(low, sequence.index.positions, high)
    _require_rows(manager, sequence, positions, low, high)
    manager.prefixes.move_cursor(sequence, sequence.cursor, low)
    sequence.remove(low, high, positions)


def shift(
    manager: Manager, sequence: SequenceState, start: int, stop: int | None, delta: int
) -> None:
    """Add `delta` to the positions from `start` up to `stop`."""
    low, high = _indices(manager, sequence, start, stop)
    if low < high and delta:
        old = sequence.index.positions
        _move(manager, sequence, low, high, old.spliced(low, old, low, delta))


def divide(
    manager: Manager, sequence: SequenceState, start: int, stop: int | None, divisor: int
) -> None:
    """Floor-divide the positions from `start` up to `stop`."""
    low, high = _indices(manager, sequence, start, stop)
    positions = sequence.index.positions.copy()
    low = max(low, positions.search(1))  # position 0 stays as it is
    if low < high and divisor > 1:
        positions.set_from(low, positions.between(low, high) // divisor)
        _move(manager, sequence, low, high, positions)


def _move(manager: Manager, sequence: SequenceState, low: int, high: int, moved: Positions) -> None:
    """Give the tokens `low .. high - 1` the positions that they have in `moved`."""
    _require_order(sequence, low, high, moved.at(low), moved.at(high - 1))
    positions = moved.spliced(high, sequence.index.positions, high).truncated(sequence.length)
    _require_rows(manager, sequence, positions, low, low)
    manager.prefixes.move_cursor(sequence, sequence.cursor, low)
    sequence.move(low, positions)


def _indices(
    manager: Manager, sequence: SequenceState, start: int, stop: int | None
) -> tuple[int, int]:
    """The indices of the tokens in a range of positions, if the sequence can be edited at all."""
    sequence.require_idle()
    if manager.settings.page_size > 1:
        raise UnsupportedError(
            "removing tokens would leave a hole in a page; use page_size=1, or truncate and step "
            "the rest again"
        )
    if manager.prefixes.state:
        raise UnsupportedError(
            "positions cannot be edited in a model with a recurrent layer, whose state has taken "
            "in every token; truncate to a checkpoint and step again instead"
        )
    if sequence.prompt_left:
        raise InvalidInputError(
            f"{sequence.prompt_left:,} tokens of the prompt remain; step them, or call "
            "truncate(len(seq)) to forget them, before editing positions"
        )
    if sequence.reserved_to > sequence.length:
        raise InvalidInputError(
            "the sequence has reserved cells; commit them, or call truncate(len(seq)) to give "
            "them back, before editing positions"
        )
    manager.prefixes.publish(sequence)
    search, length = sequence.index.positions.search, sequence.length
    return min(search(start), length), length if stop is None else min(search(stop), length)


def _require_order(sequence: SequenceState, low: int, high: int, first: int, last: int) -> None:
    """The tokens `low .. high - 1` are to have positions from `first` to `last`."""
    for position in (first, last):
        if not 0 <= position <= MAX_ID:
            raise InvalidInputError(
                f"the edit would move a token to position {position:,}, outside 0 to {MAX_ID:,}"
            )
    old = sequence.index.positions
    below = old.at(low - 1) if low else first
    above = old.at(high) if high < sequence.length else last
    for before, after in ((below, first), (last, above)):
        if before > after:
            raise InvalidInputError(
                f"the edit would reorder tokens, with position {before:,} before {after:,}; "
                "remove or move the tokens in the way first"
            )


def _require_rows(
    manager: Manager, sequence: SequenceState, runs: Positions, low: int, high: int
) -> None:
    """An edit may bring evicted tokens back into view, of the next token or of the pinned one.

    It gives the sequence the positions `runs`, and removes the tokens `low .. high - 1`.
    """
    ends = {"": (sequence.length, sequence.index.tables)}
    if sequence.pin:
        ends[" at the pinned checkpoint"] = sequence.pin
    for where, (length, tables) in ends.items():
        length = after_removal(length, low, high)
        position = runs.after(length)
        lacking = [
            pool
            for pool in manager.pools
            if (table := tables.get(pool))
            and pool.visibility.first(runs, length, position)
            < after_removal(table.start, low, high)
        ]
        if lacking:
            nearest = manager.rewind_search(sequence, low).greatest(manager.pools, low)
            raise RewindError(
                f"cannot make this edit: {what_is_missing(lacking)}{where} after it. "
                f"Raise rewind, or truncate to {nearest:,} tokens and step again",
                nearest,
            )
