"""Take cells for tokens that are not committed yet: in every pool, or in none.

Making a `Reservation` changes nothing, and says whether it fits. Only `take` changes the books.

A sequence that would write into a page where others may have rows gets a copy of that page. With
the default `page_size` of 1 a page is one cell, and nothing is ever copied.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.sequence_state import SequenceState


class Target(NamedTuple):
    """A sequence wants cells up to the index `stop`, and this many `slots` in all."""

    stop: int
    slots: int


class _Need(NamedTuple):
    pool: Pool
    cells: int
    copying: list[SequenceState]
    in_place: list[SequenceState]
    """Those with no room for a copy. The page's cached rows past their length are evicted."""


class Reservation:
    def __init__(
        self,
        pools: Iterable[Pool],
        targets: Mapping[SequenceState, Target],
        live: Collection[SequenceState],
        spare: int = 0,
    ) -> None:
        """A page is copied only if `spare` cells are left after that, or if it has to be."""
        self._targets, self._live, self._spare = targets, live, spare
        self._needs = [self._need(pool) for pool in pools]

    def fits(self) -> bool:
        return all(need.cells <= need.pool.available for need in self._needs)

    def take(self, prefixes: PrefixCache, what: str) -> dict[Pool, dict[SequenceState, Ints]]:
        """Return the (from, to) cells to copy first. A refusal evicts nothing."""
        for need in self._needs:
            need.pool.require_room(need.cells, what)
        copies = {}
        for pool, cells, copying, in_place in self._needs:
            for sequence in in_place:
                size, page = pool.page_size, sequence.index.tables[pool].page_of(sequence.length)
                prefixes.evict_cells(pool, page * size + np.arange(sequence.length % size, size))
            prefixes.make_room(pool, cells)
            if copying:
                copies[pool] = {sequence: sequence.copy_last_page(pool) for sequence in copying}
        for sequence, target in self._targets.items():
            sequence.reserve(*target)
        return copies

    def _need(self, pool: Pool) -> _Need:
        count, sharing = 0, []  # of new pages or slots
        for sequence, (stop, slots) in self._targets.items():
            if pool.is_state:
                count += max(slots - len(sequence.slots), 0)
                continue
            table = sequence.index.tables[pool]
            count += table.pages_needed(stop)
            if not table.is_writer and table.shared_page(sequence.length) >= 0:
                sharing.append(sequence)
        # Cached rows never cause a refusal, and nor does a hit that would have fitted cold.
        in_place: dict[int, SequenceState] = {}  # by page
        room = pool.available - (0 if pool.visibility.limit else self._spare)
        for sequence in sharing:
            if (count + len(sharing) - len(in_place)) * pool.page_size > room:
                page = sequence.index.tables[pool].page_of(sequence.length)
                if page not in in_place and self._may_write_in(pool, page, sequence.length):
                    in_place[page] = sequence
        kept = list(in_place.values())
        copying = [sequence for sequence in sharing if sequence not in kept]
        return _Need(pool, (count + len(copying)) * pool.page_size, copying, kept)

    def _may_write_in(self, pool: Pool, page: int, length: int) -> bool:
        """Whether no live sequence has a row in a page from index `length` on, or may write one."""
        return pool.refs[page] == 1 or not any(
            table.page_of(length) == page
            and (held > length or (table.is_writer and not table.copy))
            for other in self._live
            for held, table in other.tables_in(pool)
        )
