"""What stays cached for later prompts, and what is evicted when live sequences need the room.

The prefix tree keeps the full pool's cells. The other pools are *bounded*: a sequence holds only
its last few cells there, so later prompts need checkpoints. A checkpoint is a cached reference to
the cells that a sequence had in those pools at one length.

Publishing a token costs more than all the rest of a decode step. So an answer's tokens wait until
somebody looks for a prefix, or until their sequence takes a checkpoint, goes back or ends. With
events on, they are also published whenever they complete a block.
"""

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.cells.allocator import ZONE
from kvcache.cells.array import CellArray
from kvcache.cells.table import BlockTable, Span
from kvcache.core.pools import Pool
from kvcache.core.resume import ResumeSource
from kvcache.core.sequence_state import Pin, SequenceState
from kvcache.core.settings import Settings
from kvcache.errors import CacheFullError
from kvcache.prefix import eviction
from kvcache.prefix.checkpoints import Checkpoints
from kvcache.prefix.journal import Journal
from kvcache.prefix.nearby import Nearby
from kvcache.prefix.node import Checkpoint, CheckpointReason, PrefixCursor, by_length
from kvcache.prefix.policy import Policies
from kvcache.prefix.tree import PrefixTree
from kvcache.stats import PoolKind

_LARGE_POOL = 8192
_COMPACT_EVERY = 16  # truncations of one sequence


class PrefixCache:
    """Owns the prefix tree, the checkpoints and their policies. It reads the manager's `live`."""

    def __init__(
        self,
        pools: Collection[Pool],
        live: Collection[SequenceState],
        settings: Settings,
        policies: Callable[[], Policies],
    ) -> None:
        self._live, self._settings, self._policies = live, settings, policies
        self.full = next((pool for pool in pools if pool.kind is PoolKind.FULL), None)
        self.state = next((pool for pool in pools if pool.is_state), None)
        self.bounded = [pool for pool in pools if pool is not self.full]
        self.takes_checkpoints = bool(
            self.bounded and settings.prefix_caching and settings.checkpoints
        )
        self.evictions = 0
        self.journal = Journal(settings.block_size) if settings.events else None
        self._make_empty(checkpoint_evictions=0)

    def start_afresh(self) -> None:
        """Forget all that is cached, without touching the counts, which must have none of it."""
        self._make_empty(self.checkpoints.evictions)
        for sequence in self._live:
            sequence.cursor.point_at(self.tree.root, 0)
            self.admit(sequence)
            if sequence.pin:
                self._hold_pin(sequence, sequence.pin.length)
        if self.journal:
            self.journal.on_clear()
            self.publish_all()

    # Finding

    def match(self, sequence: SequenceState) -> PrefixCursor:
        """The longest cached prefix of a sequence's prompt."""
        self.publish_all()
        cursor = self.tree.match(sequence.chain, sequence.reusable_length, sequence.cursor)
        if span := sequence.bidirectional.around(cursor.length):  # the rest of it was evicted
            return cursor.back_to(span[0])
        return cursor

    def full_source(self, cursor: PrefixCursor) -> ResumeSource:
        """The full pool's cells along a prefix."""
        spans: dict[CellArray, Span] = {}
        if self.full:
            spans[self.full] = Span(0, self.tree.cells(cursor))
        return ResumeSource(cursor.length, spans)

    def window_and_state_sources(self, cursor: PrefixCursor) -> Iterator[ResumeSource]:
        """The window cells and states that checkpoints and live sequences have near a prefix."""
        if self.bounded:
            nearby = Nearby(cursor, beyond=not self.state)
            for shared, checkpoint in nearby.checkpoints:
                yield ResumeSource(shared, checkpoint.spans)
            for shared, sequence in nearby.sequences:
                yield from sequence.sources(shared)

    def worth_saving(self, sequence: SequenceState) -> list[Checkpoint]:
        """The checkpoints along a sequence that are likeliest to be hit, the shortest first."""

        def need(checkpoint: Checkpoint) -> tuple[bool, float]:
            is_resend = checkpoint.length == sequence.reusable_length
            return is_resend, self.checkpoints.policy.hit_probability(checkpoint)

        chosen = heapq.nlargest(self._settings.checkpoints, sequence.cursor.checkpoints(), key=need)
        return sorted(chosen, key=by_length)

    # Following a live sequence

    def admit(self, sequence: SequenceState) -> None:
        self.tree.hold(sequence.cursor, sequence)
        if sequence.length:
            self.unpublished[sequence] = None

    def follow_commit(self, sequence: SequenceState, start: int) -> None:
        """The tokens from `start` on were just committed, and the windows have not moved on yet.

        So a window has the rows of every checkpoint on the way. A state exists only for the last.
        """
        if start < sequence.prompt_length:  # others may be waiting to catch up with it
            self.publish(sequence)
        elif self.journal and sequence.length % self._settings.block_size < sequence.length - start:
            self.publish(sequence)  # a block is complete
        else:
            self.unpublished[sequence] = None
        if self.takes_checkpoints:
            if self.state and sequence.index.tables[self.state].stop == start < sequence.length:
                self.publish(sequence)  # no state came with these tokens, so keep the last one
                self.keep_checkpoint(sequence, start, CheckpointReason.LEFT_BEHIND)
            length = sequence.length - 1 if self.state else start
            while (length := sequence.checkpoint_after(length)) <= sequence.length:
                self.publish(sequence)
                is_planned = length in sequence.due
                reason = CheckpointReason.PLANNED if is_planned else CheckpointReason.PERIODIC
                self.keep_checkpoint(sequence, length, reason)

    def publish(self, sequence: SequenceState) -> None:
        """Cache a sequence's committed tokens that are not private, with their full pool's cells.

        A prefix that is cached already keeps its earlier cells. Window cells need a checkpoint.
        """
        self.unpublished.pop(sequence, None)
        if self._settings.prefix_caching:
            table = sequence.index.tables[self.full] if self.full else None
            self.tree.advance(sequence.cursor, sequence.chain, sequence.public_length, table)

    def publish_all(self) -> None:
        for sequence in list(self.unpublished):
            self.publish(sequence)

    def move_cursor(self, sequence: SequenceState, cursor: PrefixCursor, length: int) -> None:
        """From now on the sequence shares the first `length` tokens on the way to `cursor`."""
        self.tree.move(sequence.cursor, cursor.back_to(length))
        if pinned := self._pinned.get(sequence):
            self.tree.move(pinned, pinned.back_to(length))
        self._limit_idle_tokens()

    def rewind(self, sequence: SequenceState, length: int) -> None:
        """A published sequence is about to be truncated."""
        if sequence.pin and sequence.pin.length > length:
            self.unpin(sequence, CheckpointReason.LEFT_BEHIND)
        if sequence.cursor.length - length < self._settings.page_size:
            # The sequence will go on in a copy, and a whole page be left for these few tokens.
            self.tree.reject(sequence.cursor, length)
        self.move_cursor(sequence, sequence.cursor, length)
        if sequence.truncations % _COMPACT_EVERY == _COMPACT_EVERY - 1:
            self.tree.compact_path(sequence.cursor)

    def finish(self, sequence: SequenceState, keep: bool) -> None:
        """A sequence is ending. With `keep=False` it leaves no checkpoint and trains no policy."""
        self.publish(sequence)
        length = sequence.cursor.length
        self.tree.finish(sequence, is_kept=keep and length > 0)
        self.unpin(sequence, CheckpointReason.PINNED if keep else None)
        if keep:
            self.keep_checkpoint(sequence, sequence.length, CheckpointReason.RELEASED)
        else:
            self.tree.reject(sequence.cursor, length - length % self._settings.page_size)
        if self.takes_checkpoints:
            self.checkpoints.policy.on_release(sequence, is_kept=keep and length > 0)
        self.tree.release(sequence.cursor)
        self._limit_idle_tokens()

    # Checkpoints and pins

    def keep_checkpoint(
        self,
        sequence: SequenceState,
        length: int,
        reason: CheckpointReason,
        tables: Mapping[CellArray, BlockTable] | None = None,
    ) -> None:
        """Keep what resuming at a published length needs, from `tables` or the sequence's own."""
        if self.takes_checkpoints and 0 < length <= sequence.cursor.length:
            tables = tables or sequence.index.tables
            if not self.state or tables[self.state].stop == length:
                self._add_checkpoint(sequence, sequence.cursor.back_to(length), tables, reason)

    def adopt(
        self,
        sequence: SequenceState,
        cursor: PrefixCursor,
        tables: Mapping[CellArray, BlockTable],
        reason: CheckpointReason = CheckpointReason.RESTORED,
    ) -> None:
        """Make a checkpoint of tables that were read from a file or a store, and release them."""
        self._add_checkpoint(sequence, cursor, tables, reason)
        for table in tables.values():
            table.release()

    @property
    def pins(self) -> int:
        return len(self._pinned)

    def pin(self, sequence: SequenceState, pin: Pin | None = None) -> None:
        """Pin a sequence's present length, or give it a `pin` that was loaded with it."""
        if not self.bounded:
            return
        if sequence.pin is None and self.pins >= self._settings.checkpoints:
            raise CacheFullError(
                f"all {self._settings.checkpoints} checkpoints are pinned by live sequences; "
                "release one of them, or raise checkpoints"
            )
        self.publish(sequence)
        self.unpin(sequence, CheckpointReason.LEFT_BEHIND)
        length, tables = sequence.length, sequence.index.tables
        pin = pin or Pin(length, {pool: tables[pool].fork(length) for pool in self.bounded})
        sequence.set_pin(pin)
        self._hold_pin(sequence, pin.length)

    def unpin(self, sequence: SequenceState, reason: CheckpointReason | None) -> None:
        """Let a sequence's pin go. With a `reason` it stays as a checkpoint while there is room."""
        if sequence.pin:
            if reason is not None:
                self.keep_checkpoint(sequence, sequence.pin.length, reason, sequence.pin.tables)
            self.tree.release(self._pinned.pop(sequence))
            sequence.set_pin(None)

    # Evicting

    def make_room(self, pool: CellArray, wanted: int) -> None:
        """Evict until `wanted` cells are free. That must be no more than `pool.available`.

        Cells that were freed a few at a time would be dealt out to the sequences in turn, and
        attention is half as fast on scattered cells. So a large, busy pool frees a zone for each.
        """
        if pool.free >= wanted:
            return
        if pool is not self.full:
            self.checkpoints.free_cells(pool, wanted)
            return
        if len(self._live) > 1 and pool.size >= _LARGE_POOL:
            wanted = max(wanted, min(ZONE * len(self._live), pool.size // 32, pool.evictable // 2))
        live = ((sequence.cursor, sequence.index.tables[pool]) for sequence in self._live)
        before = pool.free
        eviction.free_cells(self.tree, pool, wanted, live)
        self.evictions += pool.free - before

    def evict_cells(self, pool: Pool, cells: Ints) -> None:
        """Stop caching these cells, so that their live holder may write over them."""
        if pool is self.full:
            before = self.tree.size
            eviction.evict_cells(self.tree, lambda cached: np.isin(cached, cells))
            self.evictions += before - self.tree.size
            # A sequence with its own copy of a prefix that was cut would publish it again at some
            # later `peek`, which the events so far would not have foretold.
            for sequence in self._live if self.journal else ():
                self.publish(sequence)
        else:
            self.checkpoints.evict_cells(pool, lambda cached: np.isin(cached, cells))

    def clear(self) -> None:
        self.checkpoints.clear()
        self.tree.cut(self.tree.root, 0)
        if self.journal:
            self.journal.on_clear()

    def _add_checkpoint(
        self,
        sequence: SequenceState,
        cursor: PrefixCursor,
        tables: Mapping[CellArray, BlockTable],
        reason: CheckpointReason,
    ) -> None:
        """Keep the cells that end at `cursor`, which is a prefix of the sequence's tokens."""
        positions, length = sequence.index.positions, cursor.length
        spans: dict[CellArray, Span] = {
            pool: tables[pool].between(pool.first_kept(positions, length), length)
            for pool in self.bounded
        }
        checkpoint = self.checkpoints.add(cursor, spans, reason)
        self.checkpoints.policy.on_checkpoint(sequence, checkpoint, reason)

    def _limit_idle_tokens(self) -> None:
        """With no full pool nothing else limits the tree, so `capacity` does."""
        if not self.full and self.tree.idle > self._settings.capacity:
            before = self.tree.size
            eviction.limit_idle_tokens(self.tree, self._settings.capacity)
            self.evictions += before - self.tree.size

    def _make_empty(self, checkpoint_evictions: int) -> None:
        order, chooser = self._policies()
        self.tree: PrefixTree = PrefixTree(
            self.full, order, [chooser], lambda each: self.checkpoints.evict(each), self.journal
        )
        most = 64 * (self._settings.checkpoints + 2 * self._settings.sequences)
        self.checkpoints: Checkpoints = Checkpoints(self.tree, chooser, most, checkpoint_evictions)
        self.unpublished: dict[SequenceState, None] = {}  # a set, the longest waiting first
        self.incoming: dict[Any, dict[CellArray, BlockTable]] = {}  # a store is filling these
        self._pinned: dict[SequenceState, PrefixCursor] = {}  # where each pin is in the tree

    def _hold_pin(self, sequence: SequenceState, length: int) -> None:
        self._pinned[sequence] = cursor = sequence.cursor.back_to(length)
        self.tree.hold(cursor, sequence)
