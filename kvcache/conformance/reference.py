"""What a KV cache must do, as plain lists.

A sequence is a list of rows, one for each token that it has computed. This model never forgets a
row and never shares storage, so it has no cells, no eviction and no hashes to get wrong. A real
cache has all three, and must behave as if it did not.

It says what must hold, and not how. A cache may miss, and may refuse; what it may not do is hand
back anything but what these lists say. (`promises` has the stricter rules that a cache can opt in
to.) Nothing here is shared with the fast path.
"""

import collections
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

from kvcache.layers import Attention


@dataclass(frozen=True, eq=False)
class Row:
    """A computed token.

    In a real model its keys, values and state depend on all that came before it. Its `fingerprint`
    does too, and the numbers that the cache is given are made from that.
    """

    token: int
    position: int
    fingerprint: int
    span: int = 0
    """Names the bidirectional span that it is in; 0 for none."""
    moves: int = 0
    content: int = 0
    """Names the image that it stands for; 0 for none."""


@dataclass(frozen=True)
class Input:
    """A token that is not computed yet. `content` tells one image's placeholder from another's."""

    token: int
    position: int
    content: int = 0
    span: int = 0


@dataclass
class Sequence:
    scope: int
    """Its salt and adapter: what its rows depend on besides its tokens."""
    rows: list[Row] = field(default_factory=list)
    prompt: list[Input] = field(default_factory=list)
    """What is left of the prompt."""
    adapter: str | None = None
    weights: int = 0
    """Names the version of the model and of the adapter that computes its next rows."""

    @property
    def tokens(self) -> list[int]:
        return [row.token for row in self.rows]

    @property
    def positions(self) -> list[int]:
        return [row.position for row in self.rows]

    @property
    def next_position(self) -> int:
        if self.prompt:
            return self.prompt[0].position
        return self.rows[-1].position + 1 if self.rows else 0

    def copy(self) -> "Sequence":
        """A fork, or a saved sequence: whatever happens to one later leaves the other alone."""
        return replace(self, rows=list(self.rows), prompt=list(self.prompt))

    def token_at(self, position: int) -> int:
        """The token at the greatest position not above this one; on a tie, the last written."""
        found = -1
        for row in self.rows:
            if row.position <= position:
                found = row.token
        return found

    def is_plain_from(self, length: int) -> bool:
        """Whether the tokens from there on, and the prompt left, are text at rising positions."""
        tokens: list[Row | Input] = [*self.rows, *self.prompt]
        before = [-1, *(each.position for each in tokens)]
        return not any(
            each.content or each.span or each.position != last + 1
            for each, last in zip(tokens[length:], before[length:], strict=False)
        )

    def compute(self, tokens: list[int]) -> list[Row]:
        """The rows that a step would add. While some of the prompt remains, it goes first."""
        past = self.scope
        for row in self.rows:
            past = hash((past, row.fingerprint, row.position))
        new: list[Row] = []
        for index, token in enumerate(tokens):
            if index < len(self.prompt):
                given = self.prompt[index]
            else:
                given = Input(token, new[-1].position + 1 if new else self.next_position)
            own = given.token, given.position, given.content, given.span
            fingerprint = hash((past, self.weights, *own))
            new.append(Row(given.token, given.position, fingerprint, given.span, 0, given.content))
            past = hash((past, fingerprint, given.position))
        return new

    def append(self, rows: list[Row]) -> None:
        self.rows += rows
        del self.prompt[: len(rows)]

    def truncate(self, length: int) -> None:
        del self.rows[length:]
        self.prompt = []

    def edited(self, how: str, start: int, stop: int | None, amount: int = 0) -> list[Row]:
        """The rows after a `remove`, `shift` or `divide` of the positions in [start, stop).

        A moved row keeps its fingerprint: its key turns, but is not computed again.
        """
        rows = []
        for row in self.rows:
            if row.position < start or (stop is not None and row.position >= stop):
                rows.append(row)
            elif how != "remove":
                position = row.position + amount if how == "shift" else row.position // amount
                moved = replace(row, position=position, moves=row.moves + 1)
                rows.append(row if position == row.position else moved)
        return rows


class Reference:
    """The live sequences, and a memory of every row that was ever committed."""

    def __init__(self) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.committed: set[int] = set()
        self._reloads: collections.Counter[str | None] = collections.Counter()

    def begin(self, prompt: list[int], **options: Any) -> Sequence:
        """A sequence under today's weights. It is not live yet, since the cache may refuse it."""
        sequence = new_sequence(prompt, **options)
        sequence.weights = self._weights(sequence.adapter)
        return sequence

    def reload_weights(self, adapter: str | None) -> None:
        """Old rows stay as they are, and so no cold run has them, or any row that follows them."""
        self._reloads[adapter] += 1
        for sequence in self.sequences.values():
            sequence.weights = self._weights(sequence.adapter)

    def _weights(self, adapter: str | None) -> int:
        """It grows whenever the model or this adapter is reloaded."""
        return sum(self._reloads[name] for name in {None, adapter})

    def commit(self, seq: int, rows: list[Row]) -> None:
        self.sequences[seq].append(rows)
        self.committed.update(row.fingerprint for row in rows)


def new_sequence(
    prompt: list[int],
    salt: str | None = None,
    adapter: str | None = None,
    media: Any = (),
    positions: list[int] | None = None,
    bidirectional: Any = (),
    checkpoint_at: Any = (),
) -> Sequence:
    """A sequence with all of its prompt ahead of it. Where checkpoints fall changes no row."""
    inputs = []
    for index, token in enumerate(prompt):
        inside = [(start, stop, digest) for start, stop, digest in media if start <= index < stop]
        position = positions[index] if positions else index
        inputs.append(Input(token, position, _number(inside) if inside else 0))
    for start, stop in bidirectional:  # each of its rows depends on all of it
        name = _number((start, inputs[start:stop]))
        inputs[start:stop] = [replace(given, span=name) for given in inputs[start:stop]]
    return Sequence(_number((salt, adapter)), [], inputs, adapter)


def reusable(sequence: Sequence, available: set[int], keeps_logits: bool = False) -> list[Row]:
    """The most that a new sequence may take over: a cold run's rows, as far as they exist.

    The last token has to be computed for its logits, unless the cache keeps those. A row that was
    aborted, or computed after an edit, has a fingerprint that is not there or that no cold run has.
    """
    rows = []
    wanted = sequence.prompt if keeps_logits else sequence.prompt[:-1]
    for row in sequence.compute([given.token for given in wanted]):
        if row.fingerprint not in available:
            break
        rows.append(row)
    return rows[: before_span(sequence.prompt, len(rows))]


def splits_span(tokens: list[Row] | list[Input], length: int) -> bool:
    """Whether the first `length` tokens end inside a bidirectional span. No sequence may."""
    return 0 < length < len(tokens) and tokens[length - 1].span == tokens[length].span != 0


def before_span(tokens: list[Row] | list[Input], length: int) -> int:
    while splits_span(tokens, length):
        length -= 1
    return length


def after_span(tokens: list[Row] | list[Input], length: int) -> int:
    """Also how many tokens the one at `length - 1` can see, since it sees the rest of its span."""
    while splits_span(tokens, length):
        length += 1
    return length


def visible(layer: Attention, rows: list[Row], position: int, sinks: int = 0) -> list[Row]:
    """Which of the rows written so far a query at `position` sees."""
    if layer.window:
        return rows[:sinks] + [r for r in rows[sinks:] if position - r.position < layer.window]
    if layer.chunk:
        return [row for row in rows if row.position >= position // layer.chunk * layer.chunk]
    return rows


def in_order(rows: list[Row]) -> bool:
    """Positions start at 0 or later and never decrease. An edit that breaks this is refused."""
    positions = [row.position for row in rows]
    return positions == sorted(positions) and min(positions, default=0) >= 0


def _number(value: object) -> int:
    """Python's `hash` of a string differs between processes, and this does not."""
    return zlib.crc32(ascii(value).encode()) + 1
