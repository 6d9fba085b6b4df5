"""The few questions that every pool answers, so that the code above need not ask its kind.

One idea makes them alike. To go on from length `n`, a pool needs its rows for the tokens from
`first_needed(n)` to `n - 1`. A full pool needs them all, and a window its last few. A recurrent
pool needs one: the state after token `n - 1` counts as that token's row.
"""

from abc import ABC, abstractmethod

from kvcache._util.arrays import Array, Ints
from kvcache.cells.ledger import Ledger
from kvcache.cells.runs import Runs
from kvcache.cells.span import Span
from kvcache.pools.layout import PoolLayout


class Holding(ABC):
    """What one live sequence holds in one pool. No method can fail."""

    @property
    @abstractmethod
    def span(self) -> Span:
        """Its cells, good until the next change. Rows past the committed length are not ready."""

    @abstractmethod
    def reserve(self, tokens: Ints, positions: Ints) -> None:
        """Take the `demand` cells of a step, which must be free."""

    @abstractmethod
    def commit(self) -> None:
        """Keep the step, and give up what the next token no longer needs."""

    @abstractmethod
    def cut(self, length: int) -> None:
        """Go back to a length that `span` serves. This is also how a step is undone."""

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def check(self, tokens: Ints, runs: Runs) -> Ints:
        """Audit the holding against its sequence, and return every cell that it refers to."""


class Pool(ABC):
    layout: PoolLayout
    ledger: Ledger

    @abstractmethod
    def first_needed(self, runs: Runs, lengths: Ints, next_positions: Ints) -> Ints:
        """For each length, the first token whose row the next token needs. Never decreasing."""

    @abstractmethod
    def demand(self, tokens: int) -> int:
        """The cells that one sequence's step of `tokens` takes."""

    @abstractmethod
    def resume(self, span: Span) -> Holding:
        """Share `span` with a sequence whose length is `span.stop`."""

    @abstractmethod
    def tables(self) -> dict[str, Array]:
        """Writable views of all its tensors, with the cell as the first axis, named by layer."""

    @abstractmethod
    def label(self, cells: Ints, tokens: Ints, positions: Ints) -> None:
        """Record what new cells stand for, when their rows come from outside a step."""

    @abstractmethod
    def close(self) -> None:
        """Give the tensors' memory back."""
