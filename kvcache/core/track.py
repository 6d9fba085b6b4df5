"""Everything that the cache knows of one sequence."""

from dataclasses import dataclass, field

import numpy as np

from kvcache._util.arrays import Ints
from kvcache._util.buffer import Buffer
from kvcache.cells.ledger import Ledger
from kvcache.cells.runs import Runs
from kvcache.cells.span import Span
from kvcache.pools.base import Holding, Pool
from kvcache.prefix.chain import Chain, Media
from kvcache.prefix.node import Place
from kvcache.prefix.schedule import Schedule


@dataclass(frozen=True)
class Pin:
    """A length that a sequence can go back to, with live references to the rows for it."""

    length: int
    spans: dict[Ledger, Span]

    def retain(self) -> None:
        for ledger, span in self.spans.items():
            ledger.retain(span.cells)

    def release(self) -> None:
        for ledger, span in self.spans.items():
            ledger.release(span.cells)


@dataclass(eq=False)
class Track:
    """The first `length` tokens are committed.

    `tokens` and `runs` go on past them with the rest of the prompt and with the open step.
    """

    tokens: Buffer
    runs: Runs
    chain: Chain
    place: Place
    """How much of the sequence is in the prefix tree."""
    prompt_length: int
    resend_length: int
    """Where a resend of the prompt would resume; 0 once the sequence was cut below that."""
    media: tuple[Media, ...] = ()
    schedule: Schedule = field(default_factory=Schedule)
    length: int = 0
    matched: int = 0
    """How much of the prompt was cached when it began."""
    holdings: dict[Pool, Holding] = field(default_factory=dict)
    edited: int | None = None
    """The index of the first edited token. From there on, rows are not a cold run's."""
    pin: Pin | None = None
    name: str = ""
    """A letter, for pictures."""
    attempts: int = 0
    """Steps asked for, whatever became of them."""

    @property
    def prompt_left(self) -> int:
        return max(self.prompt_length - self.length, 0)

    def spans(self) -> dict[Ledger, Span]:
        return {pool.ledger: holding.span for pool, holding in self.holdings.items()}

    def next_position(self) -> int:
        return (
            self.runs.position(self.length) if self.length < self.runs.stop else self.runs.last + 1
        )

    def extend(self, tokens: Ints) -> Ints:
        """Note a step's tokens, and return their positions."""
        known = min(self.prompt_left, len(tokens))
        positions = np.arange(self.runs.last + 1, self.runs.last + 1 + len(tokens) - known)
        self.tokens.extend(tokens[known:])
        self.runs.extend(positions)
        return self.runs.positions(self.length, self.length + len(tokens)) if known else positions

    def keep(self, count: int) -> None:
        """Keep the first `count` entries of `tokens` and `runs`."""
        self.tokens.keep(0, count)
        self.runs.keep(0, count)

    def tokens_at(self, positions: Ints) -> Ints:
        """The last token at or below each position, or -1."""
        counts = self.runs.search_all(positions + 1)
        return np.where(counts > 0, self.tokens.values[counts - 1], -1)

    def chunk_end(self, start: int, size: int) -> int:
        """Where the piece of the prompt that begins at `start` should end."""
        last = self.prompt_length - 1
        if start == last:
            return self.prompt_length
        stop = min(start + size, self.schedule.next_after(start), last)
        for item in self.media:
            if item.start < stop < item.stop and item.stop - item.start <= size:
                return item.start if item.start > start else min(item.stop, last)
        return stop
