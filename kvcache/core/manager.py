"""The life of a sequence, across all pools: begin, step, fork, truncate and release.

A token's path starts here. `begin` finds the longest prefix that can be reused, `open_step` makes
a plan and reserves its cells, and `commit_step` makes them the sequence's and publishes them.
"""

import itertools
import string
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import NamedTuple, Protocol

from kvcache._util import inputs
from kvcache._util.arrays import IntList
from kvcache.cells.table import CellTable
from kvcache.core.plan import StepPlan
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import (
    ResumeSearch,
    ResumeSource,
    lacks_state,
    table_from,
    what_is_missing,
)
from kvcache.core.sequence_state import Prompt, SequenceState
from kvcache.core.settings import Settings
from kvcache.errors import InvalidInputError, RewindError
from kvcache.prefix.checkpoints import Schedule
from kvcache.prefix.node import PrefixCursor
from kvcache.reuse import Reason, Reuse
from kvcache.stats import PoolStats, Stats


class Store(Protocol):
    """A tier under the prefix cache, which outlives the process."""

    @property
    def errors(self) -> int: ...

    def fetch(
        self, prefixes: PrefixCache, sequence: SequenceState, cursor: PrefixCursor
    ) -> tuple[int, str]:
        """Cache what the store adds to a prompt that matches memory as far as `cursor`.

        Return how far the prompt matched, if that is further than could be cached, and any fault.
        """

    def keep(self, prefixes: PrefixCache, sequence: SequenceState) -> None:
        """Start writing a published sequence's prefix, and the checkpoints along it."""


class Match(NamedTuple):
    """The tokens match up to `cursor`. Every pool can resume at `length`, which may be less."""

    cursor: PrefixCursor
    search: ResumeSearch
    length: int


class Manager:
    """Owns the live sequences, the prefix cache, the open step's plan and the counters."""

    def __init__(self, pools: list[Pool], settings: Settings, store: Store | None) -> None:
        self.pools, self.settings, self._store = pools, settings, store
        self.live: dict[SequenceState, None] = {}  # a set, in a repeatable order
        self.prefixes = PrefixCache(pools, self.live, settings)
        self.plan: StepPlan | None = None
        self.closed = False
        self._names = itertools.cycle(string.ascii_uppercase)
        self._prompt_tokens = self._reused_tokens = self._store_tokens = 0

    # Beginning

    def begin(self, prompt: Prompt, checkpoint_at: list[int]) -> SequenceState:
        """A new sequence, at the longest prefix of its prompt that every pool can resume."""
        sequence = self._new_sequence(prompt)
        in_memory = match = self._match(sequence)
        stored, fault = 0, ""
        if self._store and match.length < sequence.reusable_length:
            stored, fault = self._store.fetch(self.prefixes, sequence, match.cursor)
            match = self._match(sequence)
        from_store = max(match.length - in_memory.length, 0)
        sequence.reuse = self._reuse(sequence, match, stored, from_store)
        if fault:
            sequence.reuse = replace(sequence.reuse, store_fault=fault)
        self.admit(sequence)
        if self.prefixes.takes_checkpoints:
            forecast, resend = self.prefixes.forecast, sequence.reusable_length
            sequence.turn = forecast.begin(sequence.chain, match.cursor, resend, checkpoint_at)
            self.schedule_checkpoints(sequence, [*checkpoint_at, *forecast.lengths(sequence.turn)])
        self._resume(sequence, match)
        self._prompt_tokens += sequence.prompt_length
        self._store_tokens += from_store
        return sequence

    def peek(self, prompt: Prompt) -> Reuse:
        sequence = self._new_sequence(prompt)
        return self._reuse(sequence, self._match(sequence))

    def catch_up(self, sequence: SequenceState) -> int:
        """Take over what others have committed of the prompt left. Return the tokens gained."""
        self.require_idle(sequence)
        if sequence.private_from is not None or sequence.reusable_length <= sequence.length:
            return 0
        cursor = self.prefixes.tree.match(sequence.chain, sequence.reusable_length, sequence.cursor)
        if cursor.length <= sequence.length:
            return 0
        match, before = self._match(sequence), sequence.reuse
        gained = max(match.length - sequence.length, 0)
        reuse = self._reuse(sequence, match, from_store=before.from_store)
        sequence.reuse = replace(reuse, length=before.length + gained)
        self.prefixes.forecast.catch_up(sequence.turn, reuse.matched)
        self._resume(sequence, match)
        sequence.revision += bool(gained)
        if sequence.is_fork:  # `begin` never counted its prompt
            self._prompt_tokens += gained
        return gained

    def fork(self, sequence: SequenceState) -> SequenceState:
        self.require_idle(sequence)
        return self.admit(sequence.fork())

    def admit(self, sequence: SequenceState) -> SequenceState:
        """Make a sequence live. It must have a table in every pool."""
        sequence.name = next(self._names)
        self.live[sequence] = None
        self.prefixes.admit(sequence)
        return sequence

    def schedule_checkpoints(self, sequence: SequenceState, lengths: Iterable[int]) -> None:
        """Have checkpoints taken at these lengths too, if this cache takes any."""
        if self.prefixes.takes_checkpoints:
            lengths = map(sequence.bidirectional.floor, lengths)
            due = tuple(sorted({*sequence.schedule.lengths, *lengths}))
            sequence.schedule = Schedule(due, self.settings.checkpoint_interval)

    # Stepping

    def plan_step(self, batch: Mapping[SequenceState, int]) -> StepPlan:
        """What a step would need, if each sequence gained that many tokens. It changes nothing."""
        self.require_open()
        if self.plan:
            raise InvalidInputError("another step is open; commit or abort it first")
        if not batch.keys() <= self.live.keys():
            for sequence in batch:
                self.require_live(sequence)
        return StepPlan(self.pools, batch)

    def fits(self, batch: Mapping[SequenceState, int]) -> bool:
        has_room = self.plan_step(batch).fits()
        spans = (each.bidirectional.around(each.length + count) for each, count in batch.items())
        return has_room and not any(spans)

    def open_step(self, batch: Mapping[SequenceState, IntList]) -> StepPlan:
        plan = self.plan_step({sequence: len(tokens) for sequence, tokens in batch.items()})
        for sequence, tokens in batch.items():
            if sequence.length < sequence.prompt_length:
                sequence.require_next(tokens)
                sequence.revision += 1
        plan.reserve(list(batch.values()), self.prefixes)
        self.plan = plan
        return plan

    def commit_step(self, plan: StepPlan) -> None:
        plan.commit()
        prefixes = self.prefixes
        for sequence in plan.sequences:
            prefixes.publish(sequence)
            if prefixes.takes_checkpoints and sequence.schedule.is_due(sequence.length):
                prefixes.keep_checkpoint(sequence)
        self.plan = None

    def abort_step(self, plan: StepPlan | None) -> None:
        """Harmless if that step is not the open one."""
        if plan and plan is self.plan:
            plan.abort()
            self.plan = None

    # Going back, and ending

    def pin(self, sequence: SequenceState) -> None:
        self.require_idle(sequence)
        self.prefixes.pin(sequence)

    def truncate(self, sequence: SequenceState, length: int) -> None:
        self.require_idle(sequence)
        inputs.integer("the length", length, 0, sequence.length)
        own = ResumeSource(sequence.length, sequence.index.tables)
        search = sequence.search([own])
        span = sequence.bidirectional.around(length)
        if span or search.lacking(self.pools, length):
            search = self.rewind_search(sequence, length)
            if (lacking := search.lacking(self.pools, length)) or span:
                nearest = search.greatest(self.pools, length - 1)
                why = f"that splits the bidirectional span {span}" if span else None
                raise RewindError(
                    f"cannot truncate to {length:,} tokens: {why or what_is_missing(lacking)}. The "
                    f"nearest length that works is {nearest:,}; call checkpoint() where you may "
                    "want to return",
                    nearest,
                )
            self._share_cells(sequence, search, length)
        if sequence.pin and sequence.pin.length > length:
            self.prefixes.unpin(sequence, keep=True)
        self.prefixes.rewind(sequence, length)
        sequence.cut(length)

    def rewind_search(self, sequence: SequenceState, most: int) -> ResumeSearch:
        """A search of what a sequence could go back to, up to `most` tokens. Its own is first."""
        own = [ResumeSource(sequence.length, sequence.index.tables)]
        if sequence.pin:
            own.append(ResumeSource(sequence.length, sequence.pin.tables))
        others = self.prefixes.window_and_state_sources(sequence.cursor.back_to(most))
        return sequence.search([*own, *others])

    def release(self, sequence: SequenceState, keep: bool, abort_step: bool = False) -> None:
        """Harmless if the sequence has been released already."""
        if sequence not in self.live:
            return
        if abort_step and self.is_stepping(sequence):
            self.abort_step(self.plan)
        self.require_idle(sequence)
        self.prefixes.finish(sequence, keep)
        if keep and self._store:
            self._store.keep(self.prefixes, sequence)
        sequence.index.release_tables()
        del self.live[sequence]
        sequence.handle = None

    def clear(self) -> None:
        """The weights may have changed, so no row that exists now is ever offered again."""
        for sequence in self.live:
            if sequence.length or self.is_stepping(sequence):
                sequence.make_private(0)
        self.prefixes.clear()

    def close(self) -> None:
        self.closed = True
        self.abort_step(self.plan)
        for sequence in list(self.live):
            self.release(sequence, keep=self._store is not None)
        self.clear()

    def abandon(self, sequences: Set[SequenceState]) -> None:
        """End sequences, and their step, without touching the counts. For `recovery` alone."""
        for sequence in sequences & self.live.keys():
            sequence.interrupted = True
            del self.live[sequence]
        if self.plan and not sequences.isdisjoint(self.plan.sequences):
            self.plan.end(interrupted=True)
            self.plan = None

    # Questions

    def is_live(self, sequence: SequenceState) -> bool:
        return sequence in self.live

    def is_stepping(self, sequence: SequenceState) -> bool:
        return self.plan is not None and sequence in self.plan.members

    def require_open(self) -> None:
        if self.closed:
            raise InvalidInputError("the cache is closed; make a new one")

    def require_live(self, sequence: SequenceState) -> None:
        if sequence not in self.live:
            sequence.require_trusted()
            raise InvalidInputError("the sequence was released; begin a new one")

    def require_idle(self, sequence: SequenceState) -> None:
        self.require_live(sequence)
        if self.is_stepping(sequence):
            raise InvalidInputError("the sequence is in the open step; commit or abort that first")

    def stats(self, empty_pools: Iterable[PoolStats]) -> Stats:
        """`empty_pools` have the formats and bytes, which the books do not know."""
        pools = tuple(
            replace(empty, used=pool.refs.used, cached=pool.refs.evictable, free=pool.refs.free)
            for empty, pool in zip(empty_pools, self.pools, strict=True)
        )
        checkpoints = self.prefixes.checkpoints
        return Stats(
            nbytes=sum(pool.nbytes for pool in pools),
            prompt_tokens=self._prompt_tokens,
            reused_tokens=self._reused_tokens,
            evictions=self.prefixes.evictions,
            checkpoints=len(checkpoints.kept) + self.prefixes.pins,
            checkpoint_evictions=checkpoints.evictions,
            pools=pools,
            store_tokens=self._store_tokens,
            store_errors=self._store.errors if self._store else 0,
        )

    # The parts of beginning

    def _new_sequence(self, prompt: Prompt) -> SequenceState:
        self.require_open()
        sequence = SequenceState.of(prompt, self.settings.block_size, self.prefixes.tree.start())
        for pool in self.pools:
            sequence.index.set_table(CellTable(pool.refs))
        return sequence

    def _match(self, sequence: SequenceState) -> Match:
        """How far a prompt is cached, and the greatest length up to there that can be resumed."""
        prefixes = self.prefixes
        cursor = prefixes.tree.match(sequence.chain, sequence.reusable_length, sequence.cursor)
        if span := sequence.bidirectional.around(cursor.length):  # the rest of it was evicted
            cursor = cursor.back_to(span[0])
        sources = [prefixes.full_source(cursor), *prefixes.window_and_state_sources(cursor)]
        search = sequence.search(sources, follows_prompt=True)
        length = cursor.length
        if search.lacking(self.pools, length):
            length = search.greatest(self.pools, length)
        return Match(cursor, search, length)

    def _reuse(
        self, sequence: SequenceState, match: Match, stored: int = 0, from_store: int = 0
    ) -> Reuse:
        """How much is reused, and why not more. The store may have matched up to `stored`."""
        matched = max(match.cursor.length, stored)
        lacking = match.search.lacking(self.pools, matched) if match.length < matched else []
        if not self.settings.prefix_caching:
            reason = Reason.DISABLED
        elif lacking:
            reason = Reason.STATE if lacks_state(lacking) else Reason.WINDOW
        elif not matched:
            reason = Reason.COLD
        else:
            reason = Reason.COMPLETE if matched == sequence.reusable_length else Reason.PARTIAL
        return Reuse(match.length, matched, reason, from_store)

    def _resume(self, sequence: SequenceState, match: Match) -> None:
        """Move a sequence on to a match's length, if that is ahead of it."""
        if sequence.reuse.reason in (Reason.STATE, Reason.WINDOW):
            # The tokens matched this far, but the window or the state was gone. Take a checkpoint
            # there in passing, for the next prompt.
            self.schedule_checkpoints(sequence, [sequence.reuse.matched])
        if match.length > sequence.length:
            self._share_cells(sequence, match.search, match.length)
            self._reused_tokens += match.length - sequence.length
            sequence.length = match.length
            self.prefixes.move_cursor(sequence, match.cursor, match.length)
            self.prefixes.keep_checkpoint(sequence)  # what served this prompt may serve another

    def _share_cells(self, sequence: SequenceState, search: ResumeSearch, length: int) -> None:
        """Share the cells that are needed to resume at `length`. Every pool must have them."""
        for pool in self.pools:
            source = search.source(pool, length)
            assert source
            if source.cells is not sequence.index.tables:
                sequence.index.set_table(table_from(source, pool.refs, length))
