"""Give one call of `forward` to a batch, and put its outputs in the shape that was asked for."""

from typing import Any

import torch

from kvcache.errors import CacheFullError, InvalidInputError, UnsupportedError
from kvcache.hf import call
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
    _check(batch, lines)

    for row, line in zip(batch.rows, lines, strict=True):
        row.origin = row.origin if row.tokens else line.position
        row.tokens += line.tokens
    wanted = {row: line.wanted for row, line in zip(batch.rows, lines, strict=True) if line.wanted}
    try:
        results = passes.run(batch, wanted, hidden)
    except BaseException as error:
        batch.park()
        for row, line in zip(batch.rows, lines, strict=True):
            row.cut(len(row.tokens) - len(line.tokens))
        if isinstance(error, CacheFullError) and not batch.limits.all_full and len(lines) > 1:
            error.add_note(f"Each row and beam is a sequence: attach with sequences={len(lines)}.")
        raise
    batch.real = real

    width = arguments["input_ids"].shape[1]
    by_row = [results.get(row, []) for row in batch.rows]
    logits, *states = _padded(by_row, lines, width, min(last or width, width))
    return {"logits": logits if last else logits[:, picked], "hidden_states": tuple(states) or None}


def _check(batch: Batch, lines: list[call.Line]) -> None:
    if not any(line.tokens for line in lines):
        raise InvalidInputError("the attention_mask hides every token")
    for row, line in zip(batch.rows, lines, strict=True):
        if row.tokens and line.tokens and line.position != row.origin + len(row.tokens):
            raise UnsupportedError(call.JUMPS)
        if line.position + len(line.tokens) > batch.limits.longest:
            raise UnsupportedError(
                f"past {batch.limits.longest:,} tokens this model's RoPE changes with the length "
                "of the text, so cached keys would not be a cold run's"
            )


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
