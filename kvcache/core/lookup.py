"""Look a prompt up: how much of it can be reused, why not more, and whether the rest has room."""

from typing import NamedTuple

import numpy as np

from kvcache.cells.table import BlockTable
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import lacks_state
from kvcache.core.sequence_state import SequenceState
from kvcache.core.settings import Settings
from kvcache.reuse import Reason, Reuse


class Fetched(NamedTuple):
    """What came of asking a store for a prompt."""

    in_memory: int | None = None
    """What memory alone would have reused, if the store has added to it."""
    matched: int = 0
    fault: str = ""


class Lookup:
    """The tokens match up to `cursor`. Every pool can resume at `length`, which may be less.

    It holds no cell, and is good until the books next change.
    """

    def __init__(self, sequence: SequenceState, pools: list[Pool], prefixes: PrefixCache) -> None:
        self._sequence, self._pools = sequence, pools
        self.cursor = prefixes.match(sequence)
        allowed = self.cursor.back_to(sequence.reuse_limit)
        sources = [prefixes.full_source(allowed), *prefixes.window_and_state_sources(allowed)]
        if allowed.length < self.cursor.length:  # those further on may have these rows too
            sources += prefixes.window_and_state_sources(self.cursor)
        self._search = sequence.search(sources, follows_prompt=True)
        self.length = allowed.length
        if self._search.lacking(pools, self.length):
            self.length = self._search.greatest(pools, self.length)

    def tables(self) -> list[BlockTable]:
        """New tables, which share the cells that are needed to resume."""
        return self._search.tables(self._pools, self.length)

    def reuse(self, settings: Settings, fetched: Fetched = Fetched()) -> Reuse:  # noqa: B008
        """A store may have matched further than memory has."""
        sequence, matched = self._sequence, max(self.cursor.length, fetched.matched)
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
        from_store = 0 if fetched.in_memory is None else max(self.length - fetched.in_memory, 0)
        return Reuse(self.length, matched, reason, from_store, fetched.fault)

    def has_room(self, max_batch: int) -> bool:
        """Whether the rest of the prompt could be computed in chunks, beside the live sequences."""
        return all(self._most_cells(pool, max_batch) <= pool.available for pool in self._pools)

    def _most_cells(self, pool: Pool, max_batch: int) -> int:
        """The most cells that the sequence would hold at once, and no live one does now."""
        sequence, size, total = self._sequence, pool.page_size, self._sequence.prompt_length
        hit = self._search.span(pool, self.length)
        held_by_others = np.flatnonzero(pool.in_use(hit.cells)) + hit.start
        if pool.is_state or not total:  # a pass reads one state and writes another
            return min(total - self.length + len(hit.cells) - len(held_by_others), 2)
        whole_pages = held_by_others[held_by_others % size == size - 1] // size
        # In a pass, a window holds what it keeps behind the first token, and one chunk.
        starts = np.arange(self.length if pool.visibility.limit else total - 1, total)
        positions, oldest = sequence.index.positions, np.maximum(starts - 1 - pool.layout.rewind, 0)
        firsts = (
            pool.visibility.firsts(positions, oldest, positions.between(0, total)[oldest]) // size
        )
        chunk = max([max_batch, *(stop - start for start, stop in sequence.bidirectional)])
        stops = -(-np.minimum(starts + chunk, total) // size)
        shared = len(whole_pages) - whole_pages.searchsorted(firsts)
        return int((stops - firsts - shared).max()) * size
