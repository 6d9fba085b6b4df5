"""Look a prompt up: how much of it can be reused, why not more, and whether the rest has room."""

import numpy as np

from kvcache.cells.table import BlockTable
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import lacks_state
from kvcache.core.sequence_state import SequenceState
from kvcache.core.settings import Settings
from kvcache.reuse import Reason, Reuse


class Lookup:
    """The tokens match up to `cursor`. Every pool can resume at `length`, which may be less.

    It holds no cell, and is good until the books next change.
    """

    def __init__(self, sequence: SequenceState, pools: list[Pool], prefixes: PrefixCache) -> None:
        self._sequence, self._pools, self._full = sequence, pools, prefixes.full
        self.cursor = prefixes.match(sequence)
        allowed = self.cursor.back_to(sequence.reuse_limit)
        sources = [prefixes.full_source(allowed), *prefixes.window_and_state_sources(allowed)]
        if allowed.length < self.cursor.length:  # a limit hides nobody who could serve it
            sources += prefixes.window_and_state_sources(self.cursor)
        self._search = sequence.search(sources, follows_prompt=True)
        self.length = allowed.length
        if self._search.lacking(pools, self.length):
            self.length = self._search.greatest(pools, self.length)

    def tables(self) -> list[BlockTable]:
        """New tables, which share the cells that are needed to resume."""
        return self._search.tables(self._pools, self.length)

    def reuse(self, settings: Settings, stored: int = 0, from_store: int = 0) -> Reuse:
        """A store may have matched further than memory has, up to `stored`."""
        sequence, matched = self._sequence, max(self.cursor.length, stored)
        allowed = min(matched, sequence.reuse_limit)
        lacking = self._search.lacking(self._pools, allowed) if self.length < allowed else []
        if not settings.prefix_caching:
            reason = Reason.DISABLED
        elif lacking:
            reason = Reason.STATE if lacks_state(lacking) else Reason.WINDOW
        elif allowed < matched:
            reason = Reason.LIMITED
        elif not matched:
            reason = Reason.COLD
        else:
            reason = Reason.COMPLETE if matched == sequence.reusable_length else Reason.PARTIAL
        return Reuse(self.length, matched, reason, from_store)

    def has_room(self, max_batch: int) -> bool:
        """Whether the rest of the prompt could be computed in chunks, beside the live sequences."""
        return all(self._most_cells(pool, max_batch) <= pool.available for pool in self._pools)

    def _most_cells(self, pool: Pool, max_batch: int) -> int:
        """The most cells that the sequence would hold at once, and no live one does now."""
        sequence, size = self._sequence, pool.page_size
        total, hit = sequence.prompt_length, self._search.span(pool, self.length)
        if pool.is_state or not total:
            return min(total, 2)  # a pass reads one state and writes another
        is_used = pool.in_use(hit.cells)
        if pool is self._full:
            shared = np.count_nonzero(is_used[size - 1 :: size])  # whole pages
            return (-(-total // size) - int(shared)) * size
        # A window holds what it keeps behind the next token, and one chunk.
        positions, starts = sequence.index.positions, np.arange(self.length, total)
        oldest = np.maximum(starts - 1 - pool.layout.rewind, 0)
        firsts = pool.visibility.firsts(positions, oldest, positions.between(0, total)[oldest])
        chunk = max([max_batch, *(stop - start for start, stop in sequence.bidirectional)])
        pages = -(-np.minimum(starts + chunk, total) // size) - firsts // size
        return int(pages.max()) * size
