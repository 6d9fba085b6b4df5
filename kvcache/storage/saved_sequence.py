"""One sequence as a record, and back. Loading checks the record before it takes a cell."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvcache._util import inputs
from kvcache._util.arrays import Array
from kvcache.cells.array import CellArray
from kvcache.cells.index import PositionIndex
from kvcache.cells.positions import Positions
from kvcache.cells.table import BlockTable, Span
from kvcache.core.bidirectional import Bidirectional
from kvcache.core.manager import Manager
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.sequence_state import Pin, SequenceState
from kvcache.errors import CorruptDataError, UnsupportedError
from kvcache.prefix.chain import HashChain, Media
from kvcache.prefix.node import CheckpointReason
from kvcache.reuse import Reason, Reuse
from kvcache.storage import saved_rows
from kvcache.storage.record import Record
from kvcache.storage.saved_rows import Contents, SavedRows
from kvcache.storage.signature import as_now_planned, require_same, signature
from kvcache.tensors.pools import Tensors
from kvcache.tensors.transfer import TransferError

KIND = "sequence"


def to_record(manager: Manager, tensors: Tensors, sequence: SequenceState) -> Record:
    """Only committed rows are read: a table's reserved cells and its pending copy have none."""
    manager.require_state(sequence)
    model, index = signature(tensors.layout), sequence.index
    kept = manager.prefixes.worth_saving(sequence)
    parts: dict[str, tuple[int, Mapping[CellArray, Span | BlockTable]]]
    parts = {"rows": (sequence.length, index.tables)}
    parts |= {f"checkpoint.{each.length}": (each.length, each.spans) for each in kept}
    if sequence.pin:
        parts["pin"] = sequence.pin
    arrays = {
        f"{part}.{name}": array
        for part, (length, held) in parts.items()
        for pool, mover in tensors.movers.items()
        if pool in held
        for name, array in mover.read(held[pool].between(0, length).cells).items()
    }
    arrays["tokens"] = index.tokens.values.copy()
    arrays["positions"] = index.positions.between(0, index.stop)
    scope, marks = sequence.chain.identity
    fields = {
        "signature": model,
        "length": sequence.length,
        "prompt_length": sequence.prompt_length,
        "resend_length": sequence.reusable_length,
        "edited": sequence.private_from,
        "scope": scope.hex(),
        "marks": [[at, context.hex()] for at, context in marks],
        "media": [[item.start, item.stop] for item in sequence.media],
        "due": list(sequence.due),
        "checkpoints": [[each.length, 1 if each.is_routine else None] for each in kept],
        "pin": sequence.pin and sequence.pin.length,
    }
    if sequence.bidirectional:
        fields["bidirectional"] = [list(span) for span in sequence.bidirectional]
    if sequence.reuse_limit < sequence.reusable_length:
        fields["reuse_limit"] = sequence.reuse_limit
    if sequence.key_positions and (offsets := sequence.offsets(0, sequence.length)).any():
        starts = np.flatnonzero(np.diff(offsets, prepend=offsets[0] - 1))
        fields["offsets"] = np.column_stack([starts, offsets[starts]]).tolist()
    return Record(KIND, fields, arrays)


def restore(
    manager: Manager, tensors: Tensors, model: dict[str, Any], saved: Record
) -> SequenceState:
    """An error's message is the rest of a sentence about the file, if that is at fault."""
    require_same(as_now_planned(saved, model), model)
    try:
        sequence = _sequence(manager, saved.fields, saved.tensors)
        kept = [
            (inputs.integer("a checkpoint", n, 1, sequence.length), periodic is not None)
            for n, periodic in saved.fields["checkpoints"]
        ]
        pin = _length(saved.fields, "pin", sequence.length, optional=True)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise CorruptDataError(f"is malformed: {error}") from None

    if sequence.key_positions and not tensors.is_own:
        raise UnsupportedError(
            "has keys that were moved by shift or divide, which only the cache's own attention "
            'makes up for; load it into a cache without tensors="external"'
        )
    if sequence.key_positions and tensors.calibrated:
        raise CorruptDataError("is malformed: it has calibrated keys that were moved")
    manager.require_open()
    prefixes = manager.prefixes
    if prefixes.full:
        prefixes.full.require_room(sequence.length, "the saved sequence")
    own = _rows(tensors, sequence, saved, "rows", sequence.length, manager.pools)
    if own is None:
        raise _lacking(prefixes, tensors)
    for each in own:
        each.pool.require_room(each.cells_needed, "the saved sequence")

    sequence.index.set_tables(_load(own, prefixes).values())
    manager.admit(sequence)
    prefixes.publish(sequence)
    try:
        _restore_checkpoints(prefixes, tensors, sequence, saved, pin, kept)
    except TransferError:
        manager.release(sequence, keep=False)
        raise
    return sequence


def _load(saved: list[SavedRows], prefixes: PrefixCache) -> dict[CellArray, BlockTable]:
    """A table with each pool's rows; or none, if live sequences hold the room."""
    tables = saved_rows.allocate(saved, prefixes)
    try:
        for rows in saved if tables else ():
            for block in rows.blocks():
                block.write(rows.mover, tables[rows.pool], rows.start, rows.stop)
    except TransferError:
        for table in tables.values():
            table.release()
        raise
    return tables


def _restore_checkpoints(
    prefixes: PrefixCache,
    tensors: Tensors,
    sequence: SequenceState,
    saved: Record,
    pin: int | None,
    kept: list[tuple[int, bool]],
) -> None:
    """As far as there is room. The one that a resend needs goes last, so that it stays."""

    def loaded(part: str, length: int) -> dict[CellArray, BlockTable]:
        found = _rows(tensors, sequence, saved, part, length, prefixes.bounded)
        return _load(found or [], prefixes)

    may_pin = prefixes.pins < tensors.layout.settings.checkpoints
    if pin is not None and may_pin and (tables := loaded("pin", pin)):
        for table in tables.values():
            table.truncate(pin)  # nothing will be written after it
        prefixes.pin(sequence, Pin(pin, tables))
    for length, is_periodic in sorted(kept, key=lambda each: each[0] == sequence.reusable_length):
        published = prefixes.takes_checkpoints and length <= sequence.cursor.length
        if published and (tables := loaded(f"checkpoint.{length}", length)):
            reason = CheckpointReason.PERIODIC if is_periodic else CheckpointReason.RESTORED
            prefixes.adopt(sequence, sequence.cursor.back_to(length), tables, reason)


def _rows(
    tensors: Tensors,
    sequence: SequenceState,
    saved: Record,
    part: str,
    length: int,
    pools: list[Pool],
) -> list[SavedRows] | None:
    """What the pools need to go on from `length`, or None if the record lacks some of it."""
    arrays, runs = _part(saved.tensors, part), sequence.index.positions
    for name, array in _part(saved.tensors, "rows").items():
        if name not in arrays and array.ndim and len(array) == sequence.length:
            arrays[name] = array[:length]  # the saver had this window among its full layers
    specs = {name: spec for pool in pools for name, spec in tensors.movers[pool].arrays.items()}
    usable = {
        name: each for name, each in arrays.items() if name in specs and specs[name].fits(each)
    }
    contents = Contents.of(usable, length)
    found = [SavedRows(pool, tensors.movers[pool], contents, length) for pool in pools]
    found = [each.as_held_at(runs, length) for each in found]
    lacking = saved_rows.search(sequence, found, length).lacking(pools, length)
    return None if lacking else found


def _sequence(
    manager: Manager, fields: dict[str, Any], arrays: Mapping[str, Array]
) -> SequenceState:
    tokens, positions = inputs.ids("tokens", arrays["tokens"]), arrays["positions"]
    if positions.dtype != np.int64 or positions.shape != (len(tokens),):
        raise ValueError("it has not one position for each token")
    if (np.diff(positions, prepend=0) < 0).any() or (positions > 2**60).any():
        raise ValueError("its positions are out of order")
    length, prompt_length = (
        _length(fields, n, len(tokens)) or 0 for n in ("length", "prompt_length")
    )
    marks = [(inputs.integer("a mark", at), bytes.fromhex(text)) for at, text in fields["marks"]]
    if max(length, prompt_length) != len(tokens) or marks != sorted(dict(marks).items()):
        raise ValueError("its lengths or marks do not fit its tokens")
    spans = Bidirectional(
        inputs.spans("bidirectional", fields.get("bidirectional", ()), len(tokens))
    )
    if spans.around(length):
        raise ValueError("it ends inside a bidirectional span")
    resend = inputs.integer("resend_length", fields["resend_length"])
    index, settings = PositionIndex([*manager.pools]), manager.settings
    index.record(tokens, positions)
    sequence = SequenceState(
        pools=manager.pools,
        index=index,
        chain=HashChain(index.tokens, settings.block_size, bytes.fromhex(fields["scope"]), marks),
        cursor=manager.prefixes.tree.start(),
        prompt_length=prompt_length,
        reusable_length=resend,
        reuse_limit=inputs.integer("reuse_limit", fields.get("reuse_limit", resend), 0, resend),
        media=tuple(Media(int(start), int(stop), b"") for start, stop in fields["media"]),
        bidirectional=spans,
        length=length,
        reserved_to=length,
        reuse=Reuse(0, 0, Reason.COLD if settings.prefix_caching else Reason.DISABLED),
        private_from=_length(fields, "edited", length, optional=True),
        key_positions=_key_positions(fields, positions),
    )
    due = inputs.lengths("checkpoint lengths", fields["due"])
    sequence.plan_checkpoints(due if manager.prefixes.takes_checkpoints else ())
    return sequence


def _key_positions(fields: dict[str, Any], positions: Array) -> Positions | None:
    if "offsets" not in fields:
        return None
    length = len(positions)
    runs = [
        (
            inputs.integer("an index", at, 0, length),
            inputs.integer("an offset", by, -(2**60), 2**60),
        )
        for at, by in fields["offsets"]
    ]
    starts, offsets = np.array(runs, np.int64).T
    if starts[0] or (np.diff(starts) <= 0).any():
        raise ValueError("its offsets are out of order")
    edited = _length(fields, "edited", length, optional=True)
    if edited is None or offsets[starts < edited].any():
        raise ValueError("a token has moved that was not edited")
    unmoved, stored = positions - offsets.repeat(np.diff(starts, append=length)), Positions()
    if (np.diff(unmoved, prepend=0) < 0).any():
        raise ValueError("its keys' positions are out of order")
    stored.set_from(0, unmoved)
    return stored


def _length(fields: dict[str, Any], name: str, most: int, optional: bool = False) -> int | None:
    return (
        None if optional and fields[name] is None else inputs.integer(name, fields[name], 0, most)
    )


def _part(arrays: Mapping[str, Array], part: str) -> dict[str, Array]:
    prefix = f"{part}."
    return {n.removeprefix(prefix): array for n, array in arrays.items() if n.startswith(prefix)}


def _lacking(prefixes: PrefixCache, tensors: Tensors) -> Exception:
    in_full = prefixes.full.layout.layers if prefixes.full else ()
    if any(tensors.bindings.attention(number).visibility.limit for number in in_full):
        return UnsupportedError(
            "has only the last rows of its window layers, and at this capacity they share the full "
            "pool, which needs them all; raise capacity, or lower sequences or checkpoints"
        )
    return CorruptDataError("is malformed: it lacks rows that its next token would see")
