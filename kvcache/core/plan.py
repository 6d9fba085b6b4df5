"""A step as a plan: the cells that each pool gives it, and what each of its tokens sees.

Making a plan changes nothing, and says whether it fits. `reserve` takes its cells, which only the
plan holds until `commit` hands them to the sequences' tables. So `abort` just gives them back, and
nobody can reuse a row that has not been committed.

The cache's own tensors and an outside engine both carry out this same plan.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import numpy as np

from kvcache._util.arrays import IntList, Ints, joined, read_only
from kvcache.core.pools import Pool, Visibility
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import InvalidInputError
from kvcache.stats import PoolKind


class StepPlan:
    """Owns a step's tokens and positions, and in `parts` a plan for each pool."""

    def __init__(self, pools: Iterable[Pool], batch: Mapping[SequenceState, int]) -> None:
        """`batch` says how many tokens each sequence gains."""
        self.sequences, self.counts = list(batch), list(batch.values())
        self.members = batch
        self.is_open = self.interrupted = False
        self.handle: weakref.ref[object] | None = None  # the caller's `Step`
        self.thread = threading.get_ident()
        self._on_end: list[Callable[[], None]] = []
        self.parts: dict[Pool, PoolPlan] = {}
        for pool in pools:
            kind = StatePlan if pool.kind is PoolKind.RECURRENT else RowPlan
            self.parts[pool] = kind(pool, self.sequences, self.counts)

    def fits(self) -> bool:
        return all(part.needed <= pool.refs.available for pool, part in self.parts.items())

    def reserve(self, tokens: list[IntList], prefixes: PrefixCache) -> None:
        """Take the cells for each sequence's `tokens`, or refuse before anything is evicted."""
        for pool, part in self.parts.items():
            pool.require_room(part.needed, "the step")
        for part in self.parts.values():
            part.reserve(prefixes)
        self._tokens = tokens
        self._positions = list(map(SequenceState.open_step, self.sequences, tokens))
        self.is_open = True

    def require_open(self) -> None:
        if not self.is_open:
            if self.interrupted:
                self.sequences[0].require_trusted()
            raise InvalidInputError("the step has ended; open a new one with cache.step()")

    def on_end(self, callback: Callable[[], None]) -> None:
        self._on_end.append(callback)

    def end(self, interrupted: bool = False) -> None:
        """From now on nobody may write in the step's cells."""
        for callback in self._on_end:
            callback()
        self.is_open, self.interrupted, self.handle = False, interrupted, None

    def commit(self) -> None:
        self.require_open()
        self.end()
        for sequence, count in self.members.items():
            sequence.length += count
        for part in self.parts.values():
            part.commit()

    def abort(self) -> None:
        self.end()
        for part in self.parts.values():
            part.abort()
        for sequence in self.sequences:
            sequence.abort_step()

    # For whoever carries the plan out. Each is worked out only if it is asked for.

    @cached_property
    def tokens(self) -> Ints:
        return read_only(joined(self._tokens))

    @cached_property
    def positions(self) -> Ints:
        return read_only(joined(self._positions))

    @cached_property
    def query_starts(self) -> Ints:
        """Where each sequence's tokens begin in the step, and at last where they all end."""
        return np.array([0, *self.counts]).cumsum()

    @cached_property
    def queries(self) -> list[slice]:
        """Each sequence's part of the step's tokens."""
        starts = self.query_starts.tolist()
        return list(map(slice, starts, starts[1:]))

    @cached_property
    def numbers(self) -> dict[SequenceState, int]:
        """Each sequence's place in the step."""
        return {sequence: number for number, sequence in enumerate(self.sequences)}

    @cached_property
    def indices(self) -> Ints:
        """Each token's index in its own sequence."""
        lengths = np.array([sequence.length for sequence in self.sequences])
        offsets = (lengths - self.query_starts[:-1]).repeat(self.counts)
        indices: Ints = np.arange(len(offsets)) + offsets
        return indices

    def prev_tokens(self, n: int) -> Ints:
        wanted = self.positions[:, None] + np.arange(-n, 0)
        parts = zip(self.sequences, self.queries, strict=True)
        return np.concatenate([each.index.tokens_at(wanted[own]) for each, own in parts])

    def visible(self, visibility: Visibility) -> Ints:
        """[2, tokens]: each token sees the indices from the first row up to the second."""
        ranges = np.zeros((2, len(self.indices)), np.int64)
        ranges[1] = self.indices + 1
        for sequence, own in zip(self.sequences, self.queries, strict=True):
            if sequence.bidirectional:
                sequence.bidirectional.widen(ranges[1, own], sequence.length)
        if visibility.limit:
            for sequence, own, positions in zip(
                self.sequences, self.queries, self._positions, strict=True
            ):
                runs = sequence.index.positions
                if len(positions) == 1:
                    ranges[0, own] = visibility.first(runs, sequence.length, int(positions[0]))
                else:
                    ranges[0, own] = visibility.firsts(runs, self.indices[own], self.positions[own])
        return ranges


class PoolPlan:
    """One pool's part of a step. It owns the `new_pages` of each sequence until the step ends."""

    needed: int
    """The cells without which the step cannot go ahead."""
    new_pages: list[IntList]

    def __init__(self, pool: Pool, sequences: list[SequenceState], counts: list[int]) -> None:
        self.pool, self.counts, self._sequences = pool, counts, sequences
        refs = pool.refs
        self.tables = [sequence.index.tables[refs] for sequence in sequences]

    def reserve(self, prefixes: PrefixCache) -> None:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        for pages in self.new_pages:
            self.pool.refs.release(pages)


class RowPlan(PoolPlan):
    """In an attention pool each new token gets a cell, and a window then lets its oldest go.

    A sequence that would write into a page which someone else holds gets a copy of that page. With
    the default `page_size` of 1 a page is one cell, and nothing is ever copied.
    """

    def __init__(self, pool: Pool, sequences: list[SequenceState], counts: list[int]) -> None:
        super().__init__(pool, sequences, counts)
        self._wanted = counts  # pages, by sequence
        self.copying: list[int] = []  # the sequences, by number, whose first new page is a copy
        self._may_copy: list[int] = []  # those whose last page only the prefix cache shares
        if pool.refs.page_size > 1:
            self._count_pages()
        self.needed = sum(self._wanted) * pool.refs.page_size

    def reserve(self, prefixes: PrefixCache) -> None:
        refs, needed = self.pool.refs, self.needed
        for number in self._may_copy:
            if needed + refs.page_size <= refs.available:
                self._plan_copy(number)
                needed += refs.page_size
            else:  # cached rows never make a step fail, so write over the rest of the page
                table, size = self.tables[number], refs.page_size
                rest = table.last_page() * size + np.arange(table.stop % size, size)
                prefixes.give_way(refs, rest)
        if needed > refs.free:
            prefixes.make_room(refs, needed)
        self.new_pages = [
            refs.allocate(count, table.last_page()) if count else []
            for table, count in zip(self.tables, self._wanted, strict=True)
        ]

    def commit(self) -> None:
        for table, count, pages in zip(self.tables, self.counts, self.new_pages, strict=True):
            table.extend(count, pages)  # the plan's references become the table's
        if self.pool.kind is not PoolKind.FULL:
            for table, sequence in zip(self.tables, self._sequences, strict=True):
                first = self.pool.first_kept(sequence.index.positions, table.stop)
                if first > table.start:
                    table.drop_before(first)

    def _count_pages(self) -> None:
        refs, self._wanted = self.pool.refs, []
        sharing: dict[int, list[int]] = {}  # by last page, the sequences that may not write in it
        for number, table in enumerate(self.tables):
            self._wanted.append(table.pages_needed(self.counts[number]))
            if (
                table.stop % refs.page_size
                and table.start < table.stop
                and not table.owns_last_page
            ):
                sharing.setdefault(table.last_page(), []).append(number)
        for page, numbers in sharing.items():
            if refs.live[page] == len(numbers):  # nobody else holds it, so the longest may keep it
                numbers.sort(key=lambda number: self.tables[number].stop)
                longest = numbers.pop()
                if refs.cached[page]:
                    self._may_copy.append(longest)
            for number in numbers:
                self._plan_copy(number)

    def _plan_copy(self, number: int) -> None:
        self._wanted[number] += 1
        self.copying.append(number)


class StatePlan(PoolPlan):
    """In the recurrent pool each sequence gets one new slot, however many tokens it gains.

    A committed slot is never written again, so forks and checkpoints can share it.
    """

    def __init__(self, pool: Pool, sequences: list[SequenceState], counts: list[int]) -> None:
        super().__init__(pool, sequences, counts)
        self.needed = len(sequences)

    def reserve(self, prefixes: PrefixCache) -> None:
        refs = self.pool.refs
        if self.needed > refs.free:
            prefixes.make_room(refs, self.needed)
        self.new_pages = [refs.allocate(1) for _ in self.tables]

    def commit(self) -> None:
        for table, count, slot in zip(self.tables, self.counts, self.new_pages, strict=True):
            table.replace(table.stop + count, slot)
