"""From which lengths can a sequence go on? Prefix reuse, truncation and edits all ask.

The answer is the greatest length that *every* pool accepts. That is not the least of each pool's
best: a state saved at 100 and a window that serves only 120 agree on no length but 0.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvcache._util.arrays import Ints, Mask
from kvcache._util.buffer import NOTHING
from kvcache.cells.ledger import Ledger
from kvcache.cells.runs import Runs
from kvcache.cells.span import Span
from kvcache.pools.base import Pool
from kvcache.prefix.checkpoints import Checkpoint


@dataclass(frozen=True)
class Offer:
    """Rows that someone has, of a sequence whose first `shared` tokens are ours too."""

    shared: int
    spans: dict[Ledger, Span]
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class Search:
    """A search among `offers`, earlier ones first, for a sequence with the positions `runs`.

    The token after the resumed ones is one position on. If the sequence `follows_prompt`, it may
    instead repeat the last position, and then it sees further back.
    """

    runs: Runs
    offers: Sequence[Offer]
    follows_prompt: bool = False

    def rows(self, pool: Pool, length: int) -> tuple[Span, Offer | None] | None:
        """The pool's rows to go on from `length`, and whose they are; None if nobody has them."""
        first = self._firsts(pool, length, length).item()
        for offer in self.offers:
            span = offer.spans.get(pool.ledger)
            if span is not None and span.start <= first and length <= min(span.stop, offer.shared):
                return span.between(0, length), offer
        return (Span(length, NOTHING), None) if first >= length else None

    def lacking(self, pools: Iterable[Pool], length: int) -> list[Pool]:
        """The pools that cannot go on from `length`."""
        return [pool for pool in pools if self.rows(pool, length) is None]

    def greatest(self, pools: Iterable[Pool], most: int) -> int:
        """The greatest length up to `most` that no pool lacks; 0 always works. O(most)."""
        return int(self.served(pools, most).nonzero()[0][-1])

    def served(self, pools: Iterable[Pool], most: int) -> Mask:
        """For each length from 0 to `most`, whether no pool lacks it."""
        lengths = np.arange(most + 1)
        agreed = np.ones(most + 1, np.bool_)
        for pool in pools:
            firsts = self._firsts(pool, 0, most)
            works = firsts >= lengths
            for offer in self.offers:
                if (span := offer.spans.get(pool.ledger)) is not None:
                    works[firsts.searchsorted(span.start) : min(span.stop, offer.shared) + 1] = True
            agreed &= works
        return agreed

    def _firsts(self, pool: Pool, least: int, most: int) -> Ints:
        following = self.runs.positions(max(least - 1, 0), most) + 1
        if least == 0:
            following = np.append(0, following)
        if self.follows_prompt:
            planned = self.runs.positions(least, min(most + 1, self.runs.stop))
            following[: len(planned)] = np.minimum(following[: len(planned)], planned)
        return pool.first_needed(self.runs, np.arange(least, most + 1), following)
