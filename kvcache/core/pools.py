"""Pools, and the one question that each answers: what is the first token that a query needs?

Layers with the same rule for what a query sees share a pool. Positions never decrease, so a query
sees one stretch of tokens that ends with itself, and a mask is just the first index of it.

A recurrent pool fits the same question. Its cell is a *slot* with the state after some token, and
the next token needs exactly that one. So reuse, truncation and edits treat all pools alike.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.cells.array import CellArray
from kvcache.cells.positions import Positions
from kvcache.errors import CacheFullError
from kvcache.stats import PoolKind

_Position = TypeVar("_Position", int, Ints)


@dataclass(frozen=True)
class Visibility:
    """A sliding `window`, a `chunk`, the `recent` last tokens, or with none of them everything.

    Windows and chunks go by position, and `recent` by index. The query itself counts as seen.
    """

    window: int | None = None
    chunk: int | None = None
    recent: int | None = None

    @property
    def limit(self) -> int | None:
        """The most tokens that a query sees, unless positions repeat."""
        return self.window or self.chunk or self.recent

    def first(self, runs: Positions, index: int, position: int) -> int:
        """The index of the first token that the query at `index` and `position` sees."""
        if self.window or self.chunk:
            return min(runs.search(self._oldest(position)), index)
        return max(index + 1 - self.recent, 0) if self.recent else 0

    def firsts(self, runs: Positions, indices: Ints, positions: Ints) -> Ints:
        """`first`, for some queries in order."""
        if self.window or self.chunk:
            return np.minimum(runs.search_all(self._oldest(positions), int(indices[-1])), indices)
        return np.maximum(indices + (1 - self.recent), 0) if self.recent else np.zeros_like(indices)

    def _oldest(self, position: _Position) -> _Position:
        if self.window:
            return position - (self.window - 1)
        return position - position % (self.chunk or 1)


EVERYTHING = Visibility()
PREVIOUS_TOKEN = Visibility(recent=2)
"""What a recurrent layer sees: the token itself, and the state after the one before it."""


@dataclass(frozen=True)
class PoolLayout:
    """A pool of `size` cells for the given layer numbers."""

    kind: PoolKind
    layers: tuple[int, ...]
    visibility: Visibility
    size: int
    page_size: int = 1
    rewind: int = 0
    """How many tokens a sequence can go back without a checkpoint."""


class Pool(CellArray):
    """The cells of the layers that have one rule for what a query sees."""

    def __init__(self, layout: PoolLayout) -> None:
        self.layout, self.kind, self.visibility = layout, layout.kind, layout.visibility
        self.is_state = layout.kind is PoolKind.RECURRENT
        single_cells = layout.page_size == 1 and not self.is_state
        super().__init__(layout.size, layout.page_size, neighbours=single_cells)

    def first_kept(self, runs: Positions, length: int) -> int:
        """The first token that a sequence of `length` keeps, so that it can still rewind."""
        anchor = length - 1 - self.layout.rewind
        return self.visibility.first(runs, anchor, runs.at(anchor)) if anchor > 0 else 0

    def require_room(self, needed: int, what: str) -> None:
        """Refuse if `needed` cells would not fit even with everything cached evicted."""
        if needed > self.available:
            unit, setting = _SIZED_BY.get(self.kind, ("cells", "sequences or max_batch"))
            pages = f", in pages of {self.page_size:,}" * (self.page_size > 1)
            raise CacheFullError(
                f"{what} needs {needed:,} {unit} of the {self.kind} pool, but live sequences hold "
                f"{self.used:,} of its {self.size:,}{pages}; "
                f"release or shorten a sequence, ask for less, or raise {setting}",
                pool=self.kind,
                needed=needed,
                available=self.available,
            )


_SIZED_BY = {PoolKind.FULL: ("cells", "capacity"), PoolKind.RECURRENT: ("slots", "sequences")}
