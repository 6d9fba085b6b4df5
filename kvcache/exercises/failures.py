"""Put what the oracle found into the guide's words.

The oracle sees only that some numbers are wrong. The board knows which page they came from, and who
wrote them there.
"""

import re
from typing import Any

import numpy as np

from kvcache.conformance.violation import RULES, Violation
from kvcache.exercises.board import Board, letter
from kvcache.exercises.program import Mistake

_RULES = RULES | {  # without what only a full cache can do
    "rows": "a sequence's rows are those that a run with no cache would compute",
    "attention": "a query mixes the values of its own token and all earlier ones, by the weights "
    "softmax(keys @ query / sqrt(dim))",
    "hit": "a hit covers only tokens that were committed after the same tokens, with the same "
    "salt and LoRA adapter, and never the prompt's last",
    "reuse": "a prefix that was committed, and has not been evicted, is reused",
}


def explain(wrong: Violation, board: Board, runner: Any) -> str:
    """What went wrong in the runner's last operation, and the rule that it broke."""
    if isinstance(wrong.__context__, Mistake):  # the oracle takes it for a crash of the engine
        return str(wrong.__context__)
    return f"{_problem(wrong, board, runner)}\nThe rule: {_RULES[wrong.rule]}."


def refusal(board: Board, seq: str, length: int, count: int) -> str:
    """Why a sequence of this length should have got cells for `count` more tokens."""
    table, size = board.tables.get(seq, {}), board.page_size
    written = range(length // size, (length + count - 1) // size + 1)
    wanted = sum(n not in table or len(board.holders(table[n])) > 1 for n in written)
    spare = sum(not board.holders(page) for page in range(board.pages))
    text = (
        f"reserve refused {seq}, though there is room. New pages that it needs: {wanted}. "
        f"Pages that no table lists: {spare}."
    )
    if board.state_slots:
        text += f" Slots that nobody holds: {board.state_slots - len({*board.slots.values()})}."
    return text


def _problem(wrong: Violation, board: Board, runner: Any) -> str:
    name, *arguments = runner.trace[-1]
    if wrong.rule == "attention" and wrong.token is not None:
        return _wrong_attention(board, letter(arguments[0]), wrong.token)
    if wrong.seq is not None and wrong.token is not None:
        return _wrong_row(board, letter(wrong.seq), wrong.token)
    if wrong.seq is not None:
        return _wrong_state(board, letter(wrong.seq), len(runner.live[wrong.seq].rows))
    if wrong.rule in ("hit", "reuse") and name == "begin":
        seq = letter(arguments[0])
        return f"{seq} reused {wrong.actual} tokens, and should have reused {wrong.expected}."
    if wrong.rule == "room" and name == "step":
        seq, tokens = arguments
        return refusal(board, letter(seq), len(runner.live[seq].rows), len(tokens))
    if wrong.rule == "progress":
        stuck = " and ".join(map(letter, runner.live))
        return f"{stuck} never ended." + " schedule gives no more chunks." * board.is_idle
    text = f"{wrong.message}.\nExpected: {wrong.expected}\nActual: {wrong.actual}"
    return _renamed(text[0].upper() + text[1:], board)


def _wrong_row(board: Board, seq: str, index: int) -> str:
    page, offset = board.tables[seq][index // board.page_size], index % board.page_size
    label = board.rows.get(board.cells(page)[offset], ".")
    there = "nothing has been written" if label == "." else f"the row is {label}"
    return (
        f"{seq} reads the wrong row for its token {index}. Its table leads to page {page}, "
        f"where {there}."
    )


def _wrong_state(board: Board, seq: str, length: int) -> str:
    wanted = f"the state after its own token {length - 1}" if length else "a state of zeros"
    if (slot := board.slots.get(seq)) is None:
        return f"{seq} needs {wanted}. It has no slot."
    label = board.states.get(slot, "nothing")
    return f"{seq} needs {wanted}. Its slot {slot} has the state after {label}."


def _wrong_attention(board: Board, seq: str, index: int) -> str:
    """Try the usual slips, and name one if it gives the learner's very numbers."""
    text = f"attend gave a wrong result for {seq}'s token {index}, counting from 0."
    keys, values = (np.array(rows) for rows in zip(*board.given[seq], strict=True))
    query, result = board.attended[index]

    def comes_from(start: int, stop: int, divisor: float) -> bool:
        weights = np.exp(keys[start:stop].astype(float) @ query / divisor)
        return bool(np.allclose(weights @ values[start:stop] / weights.sum(), result, atol=1e-5))

    if comes_from(0, index + 1, len(query) ** 0.5):  # only the other head of queries was wrong
        return text
    for start in range(len(keys)):
        for stop in range(start + 1, len(keys) + 1):
            if comes_from(start, stop, len(query) ** 0.5):
                seen, visible = _tokens(start, stop - 1), _tokens(0, index)
                return f"{text} It saw {seen}, and should see {visible}."
    if comes_from(0, index + 1, 1):
        return f"{text} Its scores were not divided by sqrt(dim)."
    return text


def _tokens(first: int, last: int) -> str:
    return f"tokens {first} to {last}" if last > first else f"token {first}"


def _renamed(text: str, board: Board) -> str:
    """The oracle's own sentence, with letters for its requests and pages for its cells."""
    text = re.sub(r"request (\d+)", lambda found: letter(int(found[1])), text)
    text = re.sub(r"cell (\d+)", lambda found: f"page {int(found[1]) // board.page_size}", text)
    return text.replace("layer 0's", "the")
