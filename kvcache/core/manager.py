"""The life of a sequence, across all pools: begin, reserve, commit, fork, truncate and release.

A token's path starts here. `begin` finds the longest prefix that can be reused. `reserve` takes
cells for what comes next, a pass writes rows there, and `commit` names their tokens. A step is
those two calls around one pass.
"""

import itertools
import string
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace

from kvcache._util import inputs
from kvcache._util.arrays import IntList, Ints32
from kvcache.core.batch import StepBatch
from kvcache.core.lookup import Fetched, Lookup
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.reservation import Reservation, Target
from kvcache.core.resume import ResumeSearch, what_is_missing
from kvcache.core.sequence_state import IDLE, Prompt, SequenceState, Status
from kvcache.core.settings import Settings
from kvcache.core.tables import NO_COPIES, frozen
from kvcache.errors import InvalidInputError, RewindError
from kvcache.prefix.node import CheckpointReason
from kvcache.prefix.policy import Policies
from kvcache.reuse import Reuse
from kvcache.stats import PoolStats, Stats


class Manager:
    """Owns the live sequences, the prefix cache, the open step and the counters."""

    def __init__(
        self, pools: list[Pool], settings: Settings, policies: Callable[[], Policies]
    ) -> None:
        self.pools, self.settings = pools, settings
        self.released: list[SequenceState] = []  # those that a store has yet to take
        self.live: dict[SequenceState, None] = {}  # a set, in a repeatable order
        self.prefixes = PrefixCache(pools, self.live, settings, policies)
        self.step: StepBatch | None = None
        self.closed = False
        self._windows = [pool for pool in self.prefixes.bounded if not pool.is_state]
        self.no_copies = (NO_COPIES,) * len(pools)
        self._names = itertools.cycle(string.ascii_uppercase)
        self._prompt_tokens = self._reused_tokens = self._store_tokens = 0

    # Beginning

    def begin(self, prompt: Prompt, checkpoint_at: list[int]) -> SequenceState:
        """A new sequence, at the longest prefix of its prompt that every pool can resume."""
        return self.start(self.new_sequence(prompt), checkpoint_at, Fetched())

    def start(
        self, sequence: SequenceState, checkpoint_at: list[int], fetched: Fetched
    ) -> SequenceState:
        """The second half of `begin`. A store is read between the two."""
        prefixes = self.prefixes
        found = Lookup(sequence, self.pools, prefixes)
        sequence.report(reuse := found.reuse(self.settings, fetched))
        self.admit(sequence)
        if prefixes.takes_checkpoints:
            policy = prefixes.checkpoints.policy
            sequence.plan_checkpoints(policy.plan(sequence, found.cursor, checkpoint_at))
        self._resume(sequence, found)
        self._prompt_tokens += sequence.prompt_length
        self._store_tokens += reuse.from_store
        return sequence

    def peek(self, prompt: Prompt) -> Reuse:
        return Lookup(self.new_sequence(prompt), self.pools, self.prefixes).reuse(self.settings)

    def admits(self, prompt: Prompt) -> bool:
        found = Lookup(self.new_sequence(prompt), self.pools, self.prefixes)
        return found.has_room(self.settings.max_batch)

    def catch_up(self, sequence: SequenceState) -> int:
        """Take over what others have committed of the prompt left. Return the tokens gained."""
        sequence.require_idle()
        prefixes, before = self.prefixes, sequence.reuse
        if sequence.private_from is not None or sequence.reuse_limit <= sequence.length:
            return 0
        if prefixes.match(sequence).length <= sequence.length:
            return 0
        found = Lookup(sequence, self.pools, prefixes)
        gained = max(found.length - sequence.length, 0)
        reuse = replace(found.reuse(self.settings), from_store=before.from_store)
        sequence.report(replace(reuse, length=before.length + gained))
        if prefixes.takes_checkpoints:
            sequence.plan_checkpoints(prefixes.checkpoints.policy.replan(sequence))
        self._resume(sequence, found)
        if sequence.is_fork:  # `begin` never counted its prompt
            self._prompt_tokens += gained
        return gained

    def fork(self, sequence: SequenceState) -> SequenceState:
        self.require_state(sequence)
        self.prefixes.publish(sequence)
        twin = self.admit(sequence.fork())
        if self.prefixes.takes_checkpoints:
            self.prefixes.checkpoints.policy.on_fork(sequence, twin)
        return twin

    def admit(self, sequence: SequenceState) -> SequenceState:
        """Make a sequence live."""
        interval = self.settings.checkpoint_interval if self.prefixes.takes_checkpoints else None
        sequence.start(next(self._names), interval)
        self.live[sequence] = None
        self.prefixes.admit(sequence)
        return sequence

    # Reserving and committing

    def reserve(self, sequence: SequenceState, count: int, slots: int) -> tuple[Ints32, ...]:
        """Hold cells for `count` tokens past the length. Return each pool's cells to copy first."""
        sequence.require_idle()
        if slots and not self.prefixes.state:
            raise InvalidInputError("no layer is recurrent, so there are no states to reserve")
        # A copy holds two pages until its commit, so make none that the next reservation may miss.
        targets = {sequence: Target(sequence.length + count, slots)}
        reservation = Reservation(self.pools, targets, self.live, spare=sequence.prompt_left or 1)
        copies = reservation.take(self.prefixes, "the reservation")
        if not copies:
            return self.no_copies
        return tuple(frozen(copies[p][sequence]) if p in copies else NO_COPIES for p in self.pools)

    def commit(
        self, batch: Mapping[SequenceState, IntList], states: Mapping[SequenceState, int]
    ) -> None:
        """Name the tokens in each sequence's first reserved cells, and take over its state."""
        for sequence, tokens in batch.items():
            if sequence.status is not IDLE or sequence.length + len(tokens) > sequence.reserved_to:
                sequence.require_idle()
                raise InvalidInputError(
                    f"{len(tokens):,} tokens cannot be committed, since "
                    f"{sequence.reserved_to - sequence.length:,} are reserved; reserve cells "
                    "before the pass that writes them"
                )
            if sequence.length < sequence.prompt_length:
                sequence.require_next(tokens)
        for sequence, slot in states.items():
            _require_slot(sequence, slot, batch)
        self._commit(batch, states)

    def _commit(
        self, batch: Mapping[SequenceState, IntList], states: Mapping[SequenceState, int]
    ) -> None:
        prefixes = self.prefixes
        for sequence, tokens in batch.items():
            start = sequence.length
            sequence.commit(tokens)
            if prefixes.state and sequence in states:
                sequence.take_state(prefixes.state, states[sequence])
            prefixes.follow_commit(sequence, start)
            for window in self._windows:
                sequence.slide(window)

    def next_checkpoint(self, sequence: SequenceState) -> int | None:
        sequence.require_live()
        length = sequence.checkpoint_after(sequence.length)
        is_wanted = self.prefixes.state and sequence.private_from is None
        return length if is_wanted and length <= inputs.MAX_ID else None

    # Steps

    def fits(self, counts: Mapping[SequenceState, int]) -> bool:
        has_room = self._step_reservation(counts).fits()
        spans = (each.bidirectional.around(each.length + count) for each, count in counts.items())
        return has_room and not any(spans)

    def open_step(self, batch: Mapping[SequenceState, IntList]) -> StepBatch:
        step = StepBatch(batch)
        reservation = self._step_reservation(dict(zip(batch, step.counts, strict=True)))
        for sequence, tokens in batch.items():
            if sequence.length < sequence.prompt_length:
                sequence.require_next(tokens)
        step.open(reservation.take(self.prefixes, "the step"))
        self.step = step
        return step

    def commit_step(self, step: StepBatch) -> None:
        step.require_open()
        step.end()
        with_state = step.sequences if self.prefixes.state else ()
        self._commit(step.new, {sequence: sequence.slots[-1] for sequence in with_state})
        self.step = None

    def abort_step(self, step: StepBatch | None) -> None:
        """Harmless if that step is not the open one."""
        if step and step is self.step:
            step.abort()
            self.step = None

    def _step_reservation(self, counts: Mapping[SequenceState, int]) -> Reservation:
        """A step writes each new state in a slot of its own, and leaves the engine's alone."""
        self.require_open()
        if self.step:
            raise InvalidInputError("another step is open; commit or abort it first")
        targets = {}
        for sequence, count in counts.items():
            self.require_state(sequence)
            targets[sequence] = Target(sequence.length + count, len(sequence.slots) + 1)
        return Reservation(self.pools, targets, self.live)

    # Going back, and ending

    def pin(self, sequence: SequenceState) -> None:
        self.require_state(sequence)
        self.prefixes.pin(sequence)

    def truncate(self, sequence: SequenceState, length: int) -> None:
        sequence.require_idle()
        inputs.integer("the length", length, 0, sequence.length)
        self.prefixes.publish(sequence)
        span, own = sequence.bidirectional.around(length), sequence.sources(length)
        lacking = sequence.search(own[:1]).lacking(self.pools, length)
        search = sequence.search(own)  # with its pin
        if span or search.lacking(lacking, length):
            self.prefixes.publish_all()  # another sequence may have what this one lacks
            search = self.rewind_search(sequence, length)
            if (missing := search.lacking(lacking, length)) or span:
                nearest = search.greatest(self.pools, length - 1)
                why = f"that splits the bidirectional span {span}" if span else None
                raise RewindError(
                    f"cannot truncate to {length:,} tokens: {why or what_is_missing(missing)}. The "
                    f"nearest length that works is {nearest:,}; call checkpoint() where you may "
                    "want to return",
                    nearest,
                )
        sequence.index.set_tables(search.tables(lacking, length))
        self.prefixes.rewind(sequence, length)
        sequence.truncate(length)

    def rewind_search(self, sequence: SequenceState, most: int) -> ResumeSearch:
        """A search of what a sequence could go back to, up to `most` tokens. Its own is first."""
        others = self.prefixes.window_and_state_sources(sequence.cursor.back_to(most))
        return sequence.search([*sequence.sources(most), *others])

    def release(self, sequence: SequenceState, keep: bool, abort_step: bool = False) -> None:
        """Harmless if the sequence has been released already."""
        if sequence not in self.live:
            return
        if abort_step and sequence.status is Status.STEPPING:
            self.abort_step(self.step)
        sequence.require_idle()
        self.prefixes.finish(sequence, keep)
        if keep and self.settings.store is not None:
            self.released.append(sequence)
        sequence.release()
        del self.live[sequence]

    def clear(self) -> None:
        """The weights may have changed, so no row that exists now is ever offered again."""
        for sequence in self.live:
            if sequence.reserved_to or sequence.slots:
                sequence.make_private(0)
        self.prefixes.clear()

    def close(self) -> None:
        self.closed = True
        self.abort_step(self.step)
        for sequence in list(self.live):
            self.release(sequence, keep=self.settings.store is not None)

    def abandon(self, sequences: Set[SequenceState]) -> None:
        """End sequences, and their step, without touching the counts. For `recovery` alone."""
        for sequence in sequences & self.live.keys():
            sequence.end(Status.INTERRUPTED)
            del self.live[sequence]
        if self.step and not sequences.isdisjoint(self.step.sequences):
            self.step.end(was_interrupted=True)
            self.step = None

    # Questions

    def require_open(self) -> None:
        if self.closed:
            raise InvalidInputError("the cache is closed; make a new one")

    def require_state(self, sequence: SequenceState) -> None:
        """The sequence must be idle, and able to go on without the engine's reserved slots."""
        sequence.require_idle()
        if (pool := self.prefixes.state) and sequence.index.tables[pool].stop != sequence.length:
            raise InvalidInputError(
                f"the sequence has no state at its length of {sequence.length:,}; hand one over "
                "with cache.commit({seq: []}, states={seq: slot})"
            )

    def stats(self, empty_pools: Iterable[PoolStats], store_errors: int) -> Stats:
        """`empty_pools` have the formats and bytes, which the books do not know."""
        pools = tuple(
            replace(empty, used=pool.used, cached=pool.evictable, free=pool.free)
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
            store_errors=store_errors,
        )

    def new_sequence(self, prompt: Prompt) -> SequenceState:
        self.require_open()
        root = self.prefixes.tree.start()
        return SequenceState.of(prompt, self.pools, self.settings.block_size, root)

    def _resume(self, sequence: SequenceState, found: Lookup) -> None:
        """Move a sequence on to what was found, if that is ahead of it."""
        if found.length > sequence.length:
            self._reused_tokens += found.length - sequence.length
            sequence.resume(found.length, found.tables())
            self.prefixes.move_cursor(sequence, found.cursor, found.length)
            # What served this prompt may serve another.
            self.prefixes.keep_checkpoint(sequence, found.length, CheckpointReason.PLANNED)


def _require_slot(
    sequence: SequenceState, slot: int, batch: Mapping[SequenceState, IntList]
) -> None:
    if sequence not in batch:
        raise InvalidInputError("a sequence in states must be in the commit too, if only with []")
    if slot not in sequence.slots:
        raise InvalidInputError(
            f"slot {slot:,} is not reserved for the sequence, which has {list(sequence.slots)}; "
            "take one with seq.reserve(count, states=1)"
        )
    if not sequence.length + len(batch[sequence]):
        raise InvalidInputError(
            "a sequence with no tokens has a state of zeros, and takes no other"
        )
