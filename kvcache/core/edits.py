"""Editing positions: removing tokens, and moving them with their keys.

The rows after an edit were computed in the old context, so they are not a cold run's. That is why
nothing from the first edited token on is offered for reuse.
"""

from collections.abc import Callable

import numpy as np

from kvcache._util.arrays import Ints
from kvcache._util.inputs import MAX_ID
from kvcache.cells.ledger import Ledger
from kvcache.cells.runs import Runs
from kvcache.cells.span import Span
from kvcache.core.manager import Manager, missing
from kvcache.core.resume import Offer, Search
from kvcache.core.track import Pin, Track
from kvcache.errors import InvalidInputError, RewindError, UnsupportedError
from kvcache.layers import Attention, Recurrent, rotated_dims, value_dim
from kvcache.pools.attention import AttentionPool
from kvcache.pools.move import Move


def remove(manager: Manager, track: Track, start: int, stop: int | None) -> None:
    """Remove the tokens at the positions from `start` up to `stop`."""
    low, high = _indices(manager, track, start, stop)
    if low == high:
        return
    if high == track.length:  # a truncation, which checkpoints can serve too
        manager.truncate(track, low)
        track.edited = low if track.edited is None else track.edited
        return

    def without(spans: dict[Ledger, Span]) -> dict[Ledger, Span]:
        return {ledger: span.without(low, high) for ledger, span in spans.items()}

    runs = Runs(np.delete(track.runs.positions(0, track.length), slice(low, high)))
    spans, pin = without(track.spans()), track.pin
    if pin:
        pin = Pin(pin.length - (min(max(pin.length, low), high) - low), without(pin.spans))
    _require_rows(manager, track, low, runs, spans, pin)

    tail = track.tokens.values[high:].copy()
    track.tokens.keep(0, low)
    track.tokens.extend(tail)
    _install(manager, track, low, runs, spans, pin)


def move(
    manager: Manager, track: Track, start: int, stop: int | None, to: Callable[[Ints], Ints]
) -> None:
    """Give the tokens at the positions from `start` up to `stop` the positions `to(old ones)`."""
    low, high = _indices(manager, track, start, stop)
    old = track.runs.positions(0, track.length)
    positions = np.concatenate([old[:low], to(old[low:high]), old[high:]])
    changed = np.flatnonzero(positions != old)
    if not len(changed):
        return
    _require_order(positions, changed)
    _require_rope(manager)
    first, runs, spans, pin = changed.item(0), Runs(positions), track.spans(), track.pin
    _require_rows(manager, track, first, runs, spans, pin)
    owned = [spans, pin.spans] if pin else [spans]
    moves = [
        Move(pool, [each[pool.ledger] for each in owned if pool.ledger in each], positions)
        for pool in manager.pools
        if isinstance(pool, AttentionPool)
    ]
    for each in moves:
        manager.require_room(each.pool, int(each.shared.sum()), "copying the shared rows")

    for each in moves:
        ledger = each.pool.ledger
        while len(each.copies) > ledger.free:  # evicting may leave more of our cells cached
            if len(each.copies) > ledger.room:
                manager.retention.give_way(ledger, each.cells[~each.shared])
            manager.retention.make_room(ledger, len(each.copies))
    copies = {each.pool.ledger: each.apply() for each in moves}
    by_ledger = {each.pool.ledger: each for each in moves}

    def follow(spans: dict[Ledger, Span]) -> dict[Ledger, Span]:
        return {ledger: by_ledger[ledger].follow(span) for ledger, span in spans.items()}

    _install(manager, track, first, runs, follow(spans), pin and Pin(pin.length, follow(pin.spans)))
    for ledger, cells in copies.items():
        ledger.release(cells)


def _indices(manager: Manager, track: Track, start: int, stop: int | None) -> tuple[int, int]:
    if any(isinstance(layer, Recurrent) for layer in manager.layers):
        raise UnsupportedError(
            "positions cannot be edited in a model with a recurrent layer, whose state has taken "
            "in every token; truncate to a checkpoint and step again instead"
        )
    if track.prompt_left:
        raise InvalidInputError(
            f"{track.prompt_left:,} tokens of the prompt remain; step them, or call "
            "truncate(len(seq)) to forget them, before editing positions"
        )
    return track.runs.search(start), track.length if stop is None else track.runs.search(stop)


def _require_order(positions: Ints, changed: Ints) -> None:
    for position in (positions[changed].min(), positions[changed].max()):
        if not 0 <= position <= MAX_ID:
            raise InvalidInputError(
                f"the edit would move a token to position {position:,}, outside 0 to {MAX_ID:,}"
            )
    falling = np.flatnonzero(np.diff(positions) < 0)
    if len(falling):
        before, after = positions[falling[0] : falling[0] + 2]
        raise InvalidInputError(
            f"the edit would reorder tokens, with position {before:,} before {after:,}; "
            "remove or move the tokens in the way first"
        )


def _require_rope(manager: Manager) -> None:
    for number, layer in enumerate(manager.layers):
        if not isinstance(layer, Attention):
            continue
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
    manager: Manager,
    track: Track,
    first: int,
    runs: Runs,
    spans: dict[Ledger, Span],
    pin: Pin | None,
) -> None:
    """An edit may bring evicted tokens back into view, of the next token or of the pinned one."""
    ends = [("", Pin(runs.stop, spans)), *([(" at the pinned checkpoint", pin)] if pin else [])]
    for where, end in ends:
        pools = [pool for pool in manager.pools if pool.ledger in end.spans]
        if lacking := Search(runs, [Offer(end.length, end.spans)]).lacking(pools, end.length):
            nearest = manager.rewind_search(track).greatest(manager.pools, first)
            raise RewindError(
                f"cannot make this edit: {missing(lacking)}{where} after it. "
                f"Raise rewind, or truncate to {nearest:,} tokens and step again",
                nearest,
            )


def _install(
    manager: Manager,
    track: Track,
    first: int,
    runs: Runs,
    spans: dict[Ledger, Span],
    pin: Pin | None,
) -> None:
    for pool, old in track.holdings.items():
        track.holdings[pool] = pool.resume(spans[pool.ledger])
        old.release()
    if pin and track.pin:
        pin.retain()
        track.pin.release()
    track.runs, track.length, track.pin = runs, runs.stop, pin
    track.edited = first if track.edited is None else min(first, track.edited)
    track.chain.truncate(track.edited)
    track.place = track.place.back_to(track.edited)
    track.prompt_length, track.media = min(track.prompt_length, track.length), ()
    manager.retention.stay_bounded()
