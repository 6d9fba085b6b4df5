"""One sequence as a record, and back. Loading checks everything first, and then cannot fail."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvcache._util import inputs
from kvcache._util.arrays import Array
from kvcache._util.buffer import Buffer
from kvcache.cells.ledger import Ledger
from kvcache.cells.runs import Runs
from kvcache.cells.span import Span
from kvcache.core import cargo
from kvcache.core.cargo import Cargo
from kvcache.core.manager import Manager
from kvcache.core.track import Pin, Track
from kvcache.errors import CorruptDataError, UnsupportedError
from kvcache.pools.base import Pool
from kvcache.prefix.chain import Chain, Media
from kvcache.prefix.node import Place
from kvcache.prefix.schedule import WANTED, Schedule
from kvcache.stats import PoolKind
from kvcache.storage.record import Record
from kvcache.storage.signature import require_same, signature

KIND = "sequence"


def to_record(manager: Manager, track: Track) -> Record:
    model = signature(manager.layers, manager.settings)
    kept = manager.retention.along(track.place)
    ends = {"rows": track.spans()} | {f"checkpoint.{c.length}": c.spans for c in kept}
    if track.pin:
        ends["pin"] = track.pin.spans
    tensors = {
        f"{end}.{name}": array
        for end, spans in ends.items()
        for name, array in cargo.copy_out(manager.pools, spans).items()
    }
    tensors["tokens"] = track.tokens.values.copy()
    tensors["positions"] = track.runs.positions(0, track.runs.stop)
    scope, marks = track.chain.identity
    fields = {
        "signature": model,
        "length": track.length,
        "prompt_length": track.prompt_length,
        "resend_length": track.resend_length,
        "edited": track.edited,
        "scope": scope.hex(),
        "marks": [[index, context.hex()] for index, context in marks],
        "media": [[item.start, item.stop] for item in track.media],
        "due": list(track.schedule.lengths),
        "checkpoints": [[each.length, None if each.rank == WANTED else each.rank] for each in kept],
        "pin": track.pin and track.pin.length,
    }
    return Record(KIND, fields, tensors)


def restore(manager: Manager, model: dict[str, Any], saved: Record) -> Track:
    """An error's message is the rest of a sentence about the file, unless the cache is full."""
    require_same(saved.fields.get("signature"), model)
    try:
        track = _track(manager, saved.fields, saved.tensors)
        kept = [
            (inputs.integer("a checkpoint", n, 1, track.length), WANTED if r is None else int(r))
            for n, r in saved.fields["checkpoints"]
        ]
        pin = _length(saved.fields, "pin", track.length, optional=True)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise CorruptDataError(f"is malformed: {error}") from None

    if full := manager.retention.full:
        manager.require_room(full, track.length, "the saved sequence")
    own = _rows(manager, track, saved, "rows", track.length, manager.pools)
    if own is None:
        raise _lacking(manager)
    for each in own:
        manager.require_room(each.pool, len(each), "the saved sequence")

    for each in own:
        span = each.unload(manager.retention, track)
        track.holdings[each.pool] = each.pool.resume(span)
        each.pool.ledger.release(span.cells)
    manager.admit(track)
    manager.retention.publish(track)
    _restore_checkpoints(manager, track, saved, pin, kept)
    manager.retention.stay_bounded()
    return track


def _restore_checkpoints(
    manager: Manager, track: Track, saved: Record, pin: int | None, kept: list[tuple[int, int]]
) -> None:
    """As far as there is room. The one that a resend needs goes last, so that it stays."""
    retention, books = manager.retention, manager.retention.checkpoints
    bounded = [pool for pool in manager.pools if pool is not retention.full]

    def unloaded(end: str, length: int) -> dict[Ledger, Span]:
        found = _rows(manager, track, saved, end, length, bounded) or []
        return cargo.unload(found, retention, track) if cargo.fit(found) else {}

    if pin is not None and books.pinned < books.limit and (spans := unloaded("pin", pin)):
        retention.set_pin(track, pinned := Pin(pin, spans))
        pinned.release()
    for length, rank in sorted(kept, key=lambda each: each[0] == track.resend_length):
        offered = retention.takes_checkpoints and length <= track.place.length
        if offered and (spans := unloaded(f"checkpoint.{length}", length)):
            retention.adopt(track.place.back_to(length), spans, rank)


def _rows(
    manager: Manager, track: Track, saved: Record, end: str, length: int, pools: list[Pool]
) -> list[Cargo] | None:
    """What the pools need to go on from `length`, or None if the record lacks some of it."""
    arrays = _part(saved.tensors, end)
    for name, array in _part(saved.tensors, "rows").items():
        if name not in arrays and array.ndim and len(array) == track.length:
            arrays[name] = array[:length]  # the saver had this window among its full layers
    rewind = manager.settings.rewind
    found = [Cargo(pool, arrays, length).narrow(track, length, rewind) for pool in pools]
    return None if cargo.search(track, found, length).lacking(pools, length) else found


def _track(manager: Manager, fields: dict[str, Any], tensors: Mapping[str, Array]) -> Track:
    tokens, positions = Buffer(inputs.ids("tokens", tensors["tokens"])), tensors["positions"]
    if positions.dtype != np.int64 or positions.shape != (len(tokens),):
        raise ValueError("it has not one position for each token")
    if (np.diff(positions, prepend=0) < 0).any() or (positions > 2**60).any():
        raise ValueError("its positions are out of order")
    length, prompt_length = (
        _length(fields, n, len(tokens)) or 0 for n in ("length", "prompt_length")
    )
    marks = [
        (inputs.integer("a mark", index), bytes.fromhex(text)) for index, text in fields["marks"]
    ]
    if max(length, prompt_length) != len(tokens) or marks != sorted(dict(marks).items()):
        raise ValueError("its lengths or marks do not fit its tokens")
    due = tuple(sorted(inputs.ids("checkpoint lengths", fields["due"]).tolist()))
    schedule = Schedule(due, manager.settings.checkpoint_interval)
    return Track(
        tokens=tokens,
        runs=Runs(positions),
        chain=Chain(tokens, manager.settings.block_size, bytes.fromhex(fields["scope"]), marks),
        place=Place(manager.retention.tree.root, 0),
        prompt_length=prompt_length,
        resend_length=inputs.integer("resend_length", fields["resend_length"]),
        media=tuple(Media(int(start), int(stop), b"") for start, stop in fields["media"]),
        schedule=schedule if manager.retention.takes_checkpoints else Schedule(),
        length=length,
        edited=_length(fields, "edited", length, optional=True),
    )


def _length(fields: dict[str, Any], name: str, most: int, optional: bool = False) -> int | None:
    return (
        None if optional and fields[name] is None else inputs.integer(name, fields[name], 0, most)
    )


def _part(tensors: Mapping[str, Array], end: str) -> dict[str, Array]:
    prefix = f"{end}."
    return {n.removeprefix(prefix): array for n, array in tensors.items() if n.startswith(prefix)}


def _lacking(manager: Manager) -> Exception:
    full = (pool.layout for pool in manager.pools if pool.layout.kind is PoolKind.FULL)
    if any(row.reach.limit for layout in full for row in layout.rows.values()):
        return UnsupportedError(
            "has only the last rows of its window layers, and at this capacity they share the full "
            "pool, which needs them all; raise capacity, or lower sequences or checkpoints"
        )
    return CorruptDataError("is malformed: it lacks rows that its next token would see")
