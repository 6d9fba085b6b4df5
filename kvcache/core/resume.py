"""From which lengths can a sequence go on? Prefix reuse, truncation and edits all ask this.

To go on from length `n`, each pool needs the cells of the tokens that token `n` sees. The answer
is the greatest length at which *every* pool has them. That is not the least of each pool's best:
a state saved at 100 and a window that serves only 120 agree on no length but 0.

A source serves every length whose visible tokens it covers, so a checkpoint with a few spare cells
behind its window also serves a few lengths before its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import NOTHING, Mask
from kvcache.cells.array import CellArray
from kvcache.cells.positions import Positions
from kvcache.cells.table import BlockTable, Span
from kvcache.core.bidirectional import CAUSAL, Bidirectional
from kvcache.core.pools import Pool


class ResumeSource(NamedTuple):
    """Cells that we could share, by pool. Their holder's first `shared` tokens equal ours."""

    shared: int
    cells: Mapping[CellArray, Span | BlockTable]


NO_CELLS = ResumeSource(0, {})
"""The source for a pool in which the next token sees nothing earlier, as at length 0."""


class ResumeSearch(NamedTuple):
    """Looks through `sources`, earlier ones first, for a sequence with the given positions.

    It owns nothing and changes nothing. The token after the resumed ones is one position on. If
    the sequence `follows_prompt`, it may instead repeat the last position, and see further back.
    """

    runs: Positions
    sources: Sequence[ResumeSource]
    follows_prompt: bool = False
    bidirectional: Bidirectional = CAUSAL

    def source(self, pool: Pool, length: int) -> ResumeSource | None:
        """Who has the pool's cells to go on from `length`; None if nobody has."""
        position = self.runs.after(length)
        if self.follows_prompt:
            position = min(position, self.runs.at(length))
        first = pool.visibility.first(self.runs, length, position)
        for source in self.sources:
            held = source.cells.get(pool)
            if held is not None and held.start <= first and length <= min(held.stop, source.shared):
                return source
        return NO_CELLS if first == length else None

    def span(self, pool: Pool, length: int) -> Span:
        """The cells to go on from a length that the pool does not lack."""
        source = self.source(pool, length)
        assert source
        return source.cells[pool].between(0, length) if source.cells else Span(length, NOTHING)

    def tables(self, pools: Iterable[Pool], length: int) -> list[BlockTable]:
        """New tables with those cells. Each adds a live reference to its pages."""
        return [BlockTable(pool, self.span(pool, length)) for pool in pools]

    def lacking(self, pools: Iterable[Pool], length: int) -> list[Pool]:
        """The pools that cannot go on from `length`."""
        return [pool for pool in pools if self.source(pool, length) is None]

    def greatest(self, pools: Iterable[Pool], most: int) -> int:
        """The greatest length up to `most` that is `served`; 0 always is. O(most)."""
        return int(self.served(pools, most).nonzero()[0][-1])

    def served(self, pools: Iterable[Pool], most: int) -> Mask:
        """For each length from 0 to `most`, whether no pool lacks it and it splits no span."""
        lengths = np.arange(most + 1)
        positions = np.append(0, self.runs.between(0, most) + 1)
        if self.follows_prompt:
            positions = np.minimum(positions, self.runs.between(0, most + 1))
        agreed = np.ones(most + 1, np.bool_)
        self.bidirectional.rule_out(agreed)
        for pool in pools:
            firsts = pool.visibility.firsts(self.runs, lengths, positions)
            works = firsts == lengths
            for source in self.sources:
                if (held := source.cells.get(pool)) is not None:
                    works[firsts.searchsorted(held.start) : min(held.stop, source.shared) + 1] = (
                        True
                    )
            agreed &= works
        return agreed


def lacks_state(lacking: Iterable[Pool]) -> bool:
    return any(pool.is_state for pool in lacking)


def what_is_missing(lacking: list[Pool]) -> str:
    """For an error message."""
    if lacks_state(lacking):
        return "a recurrent state cannot be rewound, and none was kept there"
    return f"the {lacking[0].kind} pool has evicted rows that the next token would see"
