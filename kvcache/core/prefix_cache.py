"""What stays cached for later prompts, and what gives way when live sequences need the room.

The prefix tree keeps the full pool's cells. The other pools are *bounded*: a sequence holds only
its last few cells there, so later prompts need checkpoints. A checkpoint is a cached reference to
the cells that a sequence had in those pools at one length, and it hangs on the tree there.
"""

import heapq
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
from kvcache.prefix.checkpoints import Checkpoint, Checkpoints
from kvcache.prefix.forecast import Forecast
from kvcache.prefix.nearby import Nearby
from kvcache.prefix.node import PrefixCursor, by_length
from kvcache.prefix.policy import FinishedRequest
from kvcache.prefix.tree import PrefixTree
from kvcache.stats import PoolKind

_LARGE_POOL = 8192
_STRAIGHTEN_EVERY = 16  # rewinds of one sequence


class PrefixCache:
    """Owns the prefix tree and the checkpoints. It reads `live`, the manager's live sequences."""

    def __init__(
        self, pools: Collection[Pool], live: Collection[SequenceState], settings: Settings
    ) -> None:
        self._live, self._settings = live, settings
        self.full = next((pool for pool in pools if pool.kind is PoolKind.FULL), None)
        self.bounded = [pool for pool in pools if pool is not self.full]
        self._has_state = any(pool.kind is PoolKind.RECURRENT for pool in pools)
        self.takes_checkpoints = bool(
            self.bounded and settings.prefix_caching and settings.checkpoints
        )
        self.evictions = 0
        self._make_empty(checkpoint_evictions=0)

    def start_afresh(self) -> None:
        """Forget all that is cached, without touching the counts, which must have none of it."""
        self._make_empty(self.checkpoints.evictions)
        for sequence in self._live:
            sequence.cursor = self.tree.start()
            self.admit(sequence)
            if sequence.pin:
                self._hold_pin(sequence, sequence.pin.length)

    # Finding

    def full_source(self, cursor: PrefixCursor) -> ResumeSource:
        """The full pool's cells along a prefix."""
        spans = {self.full.refs: Span(0, self.tree.cells(cursor))} if self.full else {}
        return ResumeSource(cursor.length, spans)

    def window_and_state_sources(self, cursor: PrefixCursor) -> Iterator[ResumeSource]:
        """The window cells and states that checkpoints and live sequences have near a prefix."""
        if not self.bounded:
            return
        nearby = Nearby(cursor, beyond=not self._has_state)
        for shared, checkpoint in nearby.checkpoints:
            yield ResumeSource(shared, checkpoint.spans)
        for shared, sequence in nearby.sequences:
            yield ResumeSource(shared, self._bounded_tables(sequence))
            if sequence.pin:
                yield ResumeSource(shared, sequence.pin.tables)

    def worth_saving(self, sequence: SequenceState) -> list[Checkpoint]:
        """The checkpoints along a sequence that are most in demand, the shortest first."""

        def need(checkpoint: Checkpoint) -> tuple[bool, float]:
            demand = self.checkpoints.ranking.demand(checkpoint)
            return checkpoint.length == sequence.reusable_length, demand

        chosen = heapq.nlargest(self._settings.checkpoints, sequence.cursor.checkpoints(), key=need)
        return sorted(chosen, key=by_length)

    # Following a live sequence

    def admit(self, sequence: SequenceState) -> None:
        self.tree.hold(sequence.cursor, sequence)

    def publish(self, sequence: SequenceState) -> None:
        """Cache a sequence's committed, unedited tokens, with their cells in the full pool.

        A prefix that is cached already keeps its earlier cells. Window cells need a checkpoint.
        """
        if self._settings.prefix_caching:
            stop = sequence.length if sequence.private_from is None else sequence.private_from
            table = sequence.index.tables[self.full.refs] if self.full else None
            self.tree.advance(sequence.cursor, sequence.chain, stop, table)

    def move_cursor(self, sequence: SequenceState, cursor: PrefixCursor, length: int) -> None:
        """From now on the sequence shares the first `length` tokens on the way to `cursor`."""
        self.tree.move(sequence.cursor, cursor.back_to(length))
        if pinned := self._pinned.get(sequence):
            self.tree.move(pinned, pinned.back_to(length))

    def rewind(self, sequence: SequenceState, length: int) -> None:
        """A sequence is about to be truncated."""
        if sequence.cursor.length - length < self._settings.page_size:
            self._demote_tail(sequence, length)
        self.move_cursor(sequence, sequence.cursor, length)
        sequence.rewinds += 1
        if not sequence.rewinds % _STRAIGHTEN_EVERY:
            self.tree.straighten(sequence.cursor)

    def finish(self, sequence: SequenceState, keep: bool) -> None:
        """A sequence is ending. With `keep=False` it leaves no checkpoint and trains no policy."""
        self.publish(sequence)
        cursor, length, stamps = sequence.cursor, sequence.cursor.length, {}
        if keep and length:
            prompt = sequence.reusable_length or length
            request = FinishedRequest(sequence.chain, length, sequence.reuse.matched, prompt)
            stamps = self.tree.policy.stamps(request)
            self.tree.settle(cursor)
        self.tree.touch(cursor, stamps)
        self.unpin(sequence, keep, is_wanted=True)
        if not keep:
            self._demote_tail(sequence, length - length % self._settings.page_size)
        elif self.takes_checkpoints and length:
            self._keep(sequence, sequence.length, self._bounded_tables(sequence))
            self.forecast.end(sequence.turn, cursor)
        self.tree.let_go(cursor)

    # Checkpoints and pins

    def keep_checkpoint(self, sequence: SequenceState) -> None:
        """Keep what resuming a published sequence at its present length would need."""
        length, schedule = sequence.length, sequence.schedule
        share = schedule.share(length, sequence.prompt_length)
        is_periodic = bool(share) and length not in schedule.lengths
        if self._keep(sequence, length, self._bounded_tables(sequence), is_periodic, share):
            self.forecast.place_bets(sequence.turn, sequence.cursor)

    def adopt(
        self, cursor: PrefixCursor, tables: Mapping[CellRefs, CellTable], is_periodic: bool = False
    ) -> Checkpoint:
        """Make a checkpoint of tables that belong to no sequence, and release them."""
        checkpoint = self.checkpoints.add(cursor, tables, is_periodic)
        self.forecast.note_restored(checkpoint)
        for table in tables.values():
            table.release()
        return checkpoint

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
        self.unpin(sequence, keep=True)
        if pin is None:
            tables = self._bounded_tables(sequence).items()
            pin = Pin(sequence.length, {refs: table.fork() for refs, table in tables})
        sequence.set_pin(pin)
        self._hold_pin(sequence, pin.length)

    def unpin(self, sequence: SequenceState, keep: bool, is_wanted: bool = False) -> None:
        """Let a sequence's pin go. With `keep` it stays as a checkpoint, while there is room."""
        if sequence.pin:
            if keep:
                self._keep(sequence, *sequence.pin, not is_wanted, share=is_wanted)
            self.tree.let_go(self._pinned.pop(sequence))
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
            self.checkpoints.free_cells(refs, wanted)
            return
        if len(self._live) > 1 and refs.size >= _LARGE_POOL:
            wanted = max(wanted, min(ZONE * len(self._live), refs.size // 32, refs.evictable // 2))
        live = ((sequence.cursor, sequence.index.tables[refs]) for sequence in self._live)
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
            self.checkpoints.forget(refs, lambda cached: np.isin(cached, cells))

    def stay_bounded(self) -> None:
        """With no full pool nothing else limits the tree, so `capacity` does.

        The gate calls this after every change.
        """
        tree = self.tree
        if not self.full and (before := tree.size) > self._settings.capacity + tree.held:
            eviction.bound(tree, self._settings.capacity)
            self.evictions += before - tree.size

    def clear(self) -> None:
        self.checkpoints.clear()
        self.tree.cut(self.tree.root, 0)

    def _make_empty(self, checkpoint_evictions: int) -> None:
        settings = self._settings
        self.tree: PrefixTree = PrefixTree(
            self.full.refs if self.full else None,
            lambda checkpoint: self.checkpoints.drop(checkpoint),
            eviction.POLICIES[settings.eviction](),
            checkpoints_hold=not self.full,
        )
        promised = settings.checkpoints + 2 * settings.sequences
        self.checkpoints: Checkpoints = Checkpoints(self.tree, promised, checkpoint_evictions)
        reach = 0 if self._has_state else settings.rewind
        self.forecast = Forecast(self.checkpoints, reach, settings.max_batch)
        self._pinned: dict[SequenceState, PrefixCursor] = {}  # where each pin is in the tree

    def _hold_pin(self, sequence: SequenceState, length: int) -> None:
        self._pinned[sequence] = cursor = sequence.cursor.back_to(length)
        self.tree.hold(cursor, sequence)

    def _demote_tail(self, sequence: SequenceState, start: int) -> None:
        """A rejected draft or a dead beam holds a whole page for a few tokens, so it goes first."""
        if start < sequence.cursor.length:
            self.tree.demote(sequence.cursor, start)

    def _keep(
        self,
        sequence: SequenceState,
        length: int,
        tables: dict[CellRefs, CellTable],
        is_periodic: bool = False,
        share: float = 0,
    ) -> bool:
        """Return whether it is kept. Edited rows never are."""
        if not (self.takes_checkpoints and 0 < length <= sequence.cursor.length):
            return False
        checkpoint = self.checkpoints.add(sequence.cursor.back_to(length), tables, is_periodic)
        self.forecast.note_checkpoint(sequence.turn, checkpoint, share)
        return True

    def _bounded_tables(self, sequence: SequenceState) -> dict[CellRefs, CellTable]:
        return {pool.refs: sequence.index.tables[pool.refs] for pool in self.bounded}
