"""What stays cached for later prompts, and what gives way when live sequences need the room.

The prefix tree keeps the full pool's cells. The other pools are *bounded*: a sequence holds only
its last few cells there, so later prompts need checkpoints. A checkpoint is a cached reference to
the cells that a sequence had in those pools at one length, and it hangs on the tree there.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from kvcache._util.arrays import Ints
from kvcache.cells.allocator import ZONE
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import CellTable, Span
from kvcache.core.pools import Pool
from kvcache.core.resume import ResumeSource
from kvcache.core.sequence_state import Pin, SequenceState
from kvcache.core.settings import Settings
from kvcache.errors import CacheFullError
from kvcache.prefix import eviction
from kvcache.prefix.checkpoints import TOP_RANK, Checkpoint, Checkpoints
from kvcache.prefix.policy import FinishedRequest
from kvcache.prefix.tree import PrefixCursor, PrefixTree
from kvcache.stats import PoolKind

_LARGE_POOL = 8192


class PrefixCache:
    """Owns the prefix tree and the checkpoints. It reads `live`, the manager's live sequences."""

    def __init__(
        self, pools: Collection[Pool], live: Collection[SequenceState], settings: Settings
    ) -> None:
        self._live, self._settings = live, settings
        self.full = next((pool for pool in pools if pool.kind is PoolKind.FULL), None)
        self.bounded = [pool for pool in pools if pool is not self.full]
        self.checkpoints = Checkpoints(settings.checkpoints)
        self.takes_checkpoints = bool(
            self.bounded and settings.prefix_caching and settings.checkpoints
        )
        self.evictions = 0
        self._loosened = False  # whether some tokens in the tree may have lost their last holder
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget all that is cached, without touching the counts, which must have none of it."""
        self.checkpoints.start_afresh(pinned=sum(each.pin is not None for each in self._live))
        policy = eviction.POLICIES[self._settings.eviction]()
        self.tree = PrefixTree(self.full.refs if self.full else None, self.checkpoints.drop, policy)
        for sequence in self._live:
            sequence.cursor = self.tree.start()

    # Finding

    def full_source(self, cursor: PrefixCursor) -> ResumeSource:
        """The full pool's cells along a prefix."""
        spans = {self.full.refs: Span(0, self.tree.cells(cursor))} if self.full else {}
        return ResumeSource(cursor.length, spans)

    def window_and_state_sources(self, cursor: PrefixCursor) -> Iterator[ResumeSource]:
        """The window cells and states that checkpoints and live sequences have along a prefix."""
        if not (self.bounded and cursor.length):
            return
        path = dict(cursor.path())
        for checkpoint in self.checkpoints.kept:
            if shared := checkpoint.cursor.shared_with(path):
                yield ResumeSource(shared, checkpoint.spans, checkpoint)
        for sequence in self._live:
            if shared := sequence.cursor.shared_with(path):
                yield ResumeSource(shared, self._bounded_tables(sequence))
                if sequence.pin:
                    yield ResumeSource(shared, sequence.pin.tables)

    # Keeping

    def publish(self, sequence: SequenceState) -> None:
        """Cache a sequence's committed, unedited tokens, with their cells in the full pool.

        A prefix that is cached already keeps its earlier cells. Window cells need a checkpoint.
        """
        if self._settings.prefix_caching:
            stop = sequence.length if sequence.edited is None else sequence.edited
            table = sequence.index.tables[self.full.refs] if self.full else None
            sequence.cursor = self.tree.insert(sequence.chain, stop, sequence.cursor, table)

    def move_cursor(self, sequence: SequenceState, cursor: PrefixCursor, length: int) -> None:
        """From now on the sequence shares the first `length` tokens on the way to `cursor`."""
        sequence.cursor, self._loosened = cursor.back_to(length), True

    def rewind(self, sequence: SequenceState, length: int) -> None:
        """A sequence is about to be truncated."""
        if sequence.cursor.length - length < self._settings.page_size:
            self._demote_tail(sequence, length)
        self.move_cursor(sequence, sequence.cursor, length)

    def insert(
        self, sequence: SequenceState, length: int, known: PrefixCursor, table: CellTable | None
    ) -> PrefixCursor:
        """Cache the start of a prompt whose cells came from a store, and not from its sequence."""
        self._loosened = True
        return self.tree.insert(sequence.chain, length, known, table)

    def keep_checkpoint(self, sequence: SequenceState, rank: int = TOP_RANK) -> None:
        """Keep what resuming a published sequence at its present length would need."""
        self._keep(sequence, sequence.length, self._bounded_tables(sequence), rank)

    def adopt(
        self, cursor: PrefixCursor, tables: Mapping[CellRefs, CellTable], rank: int = TOP_RANK
    ) -> None:
        """Make a checkpoint of tables that belong to no sequence, and release them."""
        self._loosened = True
        self.checkpoints.add(cursor, tables, rank, None)
        for table in tables.values():
            table.release()

    def finish(self, sequence: SequenceState, keep: bool) -> None:
        """A sequence is ending. With `keep=False` it leaves no checkpoint and trains no policy."""
        self.publish(sequence)
        self._loosened = True
        length, stamps = sequence.cursor.length, {}
        if keep and length:
            prompt = sequence.reusable_length or length
            request = FinishedRequest(sequence.chain, length, sequence.reuse.matched, prompt)
            stamps = self.tree.policy.stamps(request)
        self.tree.touch(sequence.cursor, sequence.chain, stamps)
        self.unpin(sequence, TOP_RANK if keep else None)
        if keep:
            self.keep_checkpoint(sequence)
        else:
            self._demote_tail(sequence, length - length % self._settings.page_size)

    def pin(self, sequence: SequenceState, pin: Pin | None = None) -> None:
        """Pin a sequence's present length, or give it a `pin` that was loaded with it."""
        if not self.bounded:
            return
        if sequence.pin is None and self.checkpoints.pinned >= self.checkpoints.limit:
            raise CacheFullError(
                f"all {self.checkpoints.limit} checkpoints are pinned by live sequences; "
                "release one of them, or raise checkpoints"
            )
        self._loosened = True
        self.unpin(sequence, rank=0)
        self.checkpoints.count_pin(spared=self._for_resend(sequence))
        if pin is None:
            tables = self._bounded_tables(sequence).items()
            pin = Pin(sequence.length, {refs: table.fork() for refs, table in tables})
        sequence.set_pin(pin)

    def unpin(self, sequence: SequenceState, rank: int | None) -> None:
        """Let a sequence's pin go. With a `rank`, it stays as an ordinary checkpoint."""
        if sequence.pin:
            self.checkpoints.uncount_pin()
            if rank is not None:
                self._keep(sequence, *sequence.pin, rank)
            sequence.set_pin(None)

    # Giving way

    def make_room(self, refs: CellRefs, wanted: int) -> None:
        """Evict until `wanted` cells are free. That must be no more than `refs.available`.

        Cells that were freed a few at a time would be dealt out to the sequences in turn, and
        attention is half as fast on scattered cells. So a large, busy pool frees a zone for each.
        """
        if refs.free >= wanted:
            return
        if refs is not self.tree.refs:
            self.checkpoints.evict(refs, lambda cells: ~refs.in_use(cells) & (refs.free < wanted))
            return
        if len(self._live) > 1 and refs.size >= _LARGE_POOL:
            wanted = max(wanted, min(ZONE * len(self._live), refs.size // 32, refs.evictable // 2))
        live = {sequence.cursor: sequence.index.tables[refs] for sequence in self._live}
        before = refs.free
        eviction.free_cells(self.tree, refs, wanted, live)
        self.evictions += refs.free - before

    def give_way(self, refs: CellRefs, cells: Ints) -> None:
        """Stop caching these cells, so that their one live holder may change them."""
        if refs is self.tree.refs:
            before = self.tree.size
            eviction.forget(self.tree, lambda cached: np.isin(cached, cells))
            self.evictions += before - self.tree.size
        else:
            self.checkpoints.evict(refs, lambda cached: np.isin(cached, cells))

    def stay_bounded(self) -> None:
        """With no full pool nothing else limits the tree, so `capacity` does.

        The gate calls this after every change.
        """
        loosened, self._loosened = self._loosened, False
        if loosened and not self.full and self.tree.size > self._settings.capacity:
            holders: list[SequenceState | Checkpoint] = [*self._live, *self.checkpoints.kept]
            before = self.tree.size
            eviction.bound(self.tree, self._settings.capacity, (each.cursor for each in holders))
            self.evictions += before - self.tree.size

    def clear(self) -> None:
        self.checkpoints.clear()
        self.tree.cut(self.tree.root, 0)

    def _demote_tail(self, sequence: SequenceState, start: int) -> None:
        """A rejected draft or a dead beam holds a whole page for a few tokens, so it goes first."""
        if start < sequence.cursor.length:
            self.tree.demote(sequence.cursor, sequence.chain, start)

    def _keep(
        self, sequence: SequenceState, length: int, tables: dict[CellRefs, CellTable], rank: int
    ) -> None:
        if self.takes_checkpoints and 0 < length <= sequence.cursor.length:
            cursor, self._loosened = sequence.cursor.back_to(length), True
            self.checkpoints.add(cursor, tables, rank, self._for_resend(sequence))

    def _for_resend(self, sequence: SequenceState) -> Checkpoint | None:
        """The checkpoint that a resend of the sequence's prompt needs."""
        return self.checkpoints.at(sequence.cursor, sequence.reusable_length)

    def _bounded_tables(self, sequence: SequenceState) -> dict[CellRefs, CellTable]:
        return {pool.refs: sequence.index.tables[pool.refs] for pool in self.bounded}
