"""Give one call of `forward` to a batch, and put its outputs in the shape that was asked for."""

from typing import Any

import numpy as np
import torch

from kvcache.errors import CacheFullError, InvalidInputError, UnsupportedError
from kvcache.hf import call, images
from kvcache.hf.batch import Batch, Row
from kvcache.hf.passes import Outputs, Passes


def extend(batch: Batch, passes: Passes, arguments: dict[str, Any], hidden: bool) -> dict[str, Any]:
    """The logits, and the hidden states if `hidden`. An error leaves the batch as it was."""
    asked = arguments.get("logits_to_keep")
    if isinstance(asked, torch.Tensor):
        picked, last = asked, 0
    else:
        picked, last = slice(-(asked or 0), None), 0 if hidden else asked or 0
    real = call.padding(arguments, batch.real, batch.limits)
    lines = call.lines(arguments, real, last)
    if not batch.get_seq_length():
        batch.reset()
        batch.rows = [Row() for _ in lines]
    batch.trim()
    grown = _grown(passes.model, batch, lines, arguments)
    for row, new in zip(batch.rows, grown, strict=True):
        if new.text_start > len(row.tokens):  # its sequence must begin again to be told of that
            row.release(keep=True)
        row.origin, row.images, row.spans = new.origin, new.images, new.spans
    for row, line in zip(batch.rows, lines, strict=True):
        row.tokens += line.tokens
    wanted = {row: line.wanted for row, line in zip(batch.rows, lines, strict=True) if line.wanted}
    try:
        results = passes.run(batch, wanted, hidden)
    except BaseException as error:
        batch.park(error)  # and the next call trims the new tokens off
        if isinstance(error, CacheFullError) and not batch.limits.all_full and len(lines) > 1:
            error.add_note(f"Each row and beam is a sequence: attach with sequences={len(lines)}.")
        raise
    batch.real = real

    width = arguments["input_ids"].shape[1]
    by_row = [results.get(row, []) for row in batch.rows]
    logits, *states = _padded(by_row, lines, width, min(last or width, width))
    return {"logits": logits if last else logits[:, picked], "hidden_states": tuple(states) or None}


def _grown(
    model: Any, batch: Batch, lines: list[call.Line], arguments: dict[str, Any]
) -> list[Row]:
    """Each row's origin, images and spans once it has its new tokens. Nothing changes yet."""
    if not any(line.tokens for line in lines):
        raise InvalidInputError("the attention_mask hides every token")
    lengths = [len(row.tokens) for row in batch.rows]
    added = images.by_row(model, arguments, [line.tokens for line in lines], lengths)
    types, width = arguments.get("token_type_ids"), arguments["input_ids"].shape[1]
    grown = []
    for at, (row, line) in enumerate(zip(batch.rows, lines, strict=True)):
        origin = line.positions[-1].item(0) if line.tokens and not row.tokens else row.origin
        new = Row(origin=origin, images=(*row.images, *added[at]), spans=row.spans)
        if types is not None:
            own = types[at, -width:].numpy()[line.columns]
            new.spans += tuple(images.bidirectional(model, own, lengths[at]))
        _check_positions(new, lengths[at], line, arguments.get("position_ids") is not None)
        if origin + lengths[at] + len(line.tokens) > batch.limits.longest:
            raise UnsupportedError(
                f"past {batch.limits.longest:,} tokens this model's RoPE changes with the length "
                "of the text, so cached keys would not be a cold run's"
            )
        grown.append(new)
    return grown


def _check_positions(row: Row, start: int, line: call.Line, were_given: bool) -> None:
    """A row's positions follow from its origin and its images, and the call must agree."""
    stop, planes = start + len(line.tokens), line.positions
    counted = row.origin + np.arange(start, stop)
    expected = row.positions(start, stop) if were_given else counted
    if len(planes) == 4 and (planes[0] == counted).all():  # a plain count, then M-RoPE's axes
        planes = planes[1:]
    if len(planes) not in (1, 3) or (planes != expected).any():
        raise UnsupportedError(call.JUMPS)


def _padded(results: list[list[Outputs]], lines: list[call.Line], width: int, last: int) -> Outputs:
    """Each output as [rows, the `last` columns, …], with zeros where there was padding."""
    if all(len(pieces) == 1 and len(pieces[0][0]) == last for pieces in results):  # as in decoding
        return [torch.stack(rows) for rows in zip(*(pieces[0] for pieces in results), strict=True)]
    sample = next(pieces[0] for pieces in results if pieces)
    outputs = [each.new_zeros(len(lines), last, *each.shape[1:]) for each in sample]
    for at, (pieces, line) in enumerate(zip(results, lines, strict=True)):
        columns = line.columns[len(line.columns) - line.wanted :] - (width - last)
        for output, parts in zip(outputs, zip(*pieces, strict=True), strict=False):
            output[at, columns] = torch.cat(parts)
    return outputs
