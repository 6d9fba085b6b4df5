"""What stays cached for later prompts, and what gives way when live sequences need the room."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

import numpy as np

from kvcache._util.arrays import Ints
from kvcache._util.buffer import NOTHING
from kvcache.cells.allocator import PAGE
from kvcache.cells.ledger import Ledger
from kvcache.cells.span import Span
from kvcache.core.resume import Offer
from kvcache.core.track import Pin, Track
from kvcache.errors import CacheFullError
from kvcache.pools.base import Pool
from kvcache.prefix import eviction
from kvcache.prefix.checkpoints import Checkpoint, Checkpoints
from kvcache.prefix.node import Place
from kvcache.prefix.order import Visit
from kvcache.prefix.schedule import WANTED
from kvcache.prefix.tree import PrefixTree
from kvcache.settings import Settings
from kvcache.stats import PoolKind

_LARGE = 8192


class Retention:
    """The prefix tree keeps the full pool's cells. Checkpoints keep those of the other pools."""

    def __init__(
        self, pools: Collection[Pool], live: Collection[Track], settings: Settings
    ) -> None:
        self._live, self._settings = live, settings
        self.full = next((pool for pool in pools if pool.layout.kind is PoolKind.FULL), None)
        self._bounded = [pool.ledger for pool in pools if pool is not self.full]
        self.checkpoints = Checkpoints(settings.checkpoints)
        order = eviction.ORDERS[settings.eviction]()
        self.tree = PrefixTree(
            self.full.ledger if self.full else None, self.checkpoints.drop, order
        )
        self.evictions = 0

    @property
    def takes_checkpoints(self) -> bool:
        return bool(self._bounded and self._settings.prefix_caching and self.checkpoints.limit)

    def offers(self, place: Place) -> Iterator[Offer]:
        """The window rows and states that checkpoints and live sequences have along a prefix."""
        if not (self._bounded and place.length):
            return
        path = dict(place.path())
        for checkpoint in self.checkpoints.kept:
            if shared := checkpoint.place.shared_with(path):
                yield Offer(shared, checkpoint.spans, checkpoint)
        for track in self._live:
            if shared := track.place.shared_with(path):
                yield Offer(shared, self._bounded_only(track.spans()))
                if track.pin:
                    yield Offer(shared, track.pin.spans)

    def cached_cells(self, place: Place) -> Offer:
        """The full pool's cells along a prefix."""
        spans = {self.full.ledger: Span(0, self.tree.cells(place))} if self.full else {}
        return Offer(place.length, spans)

    def publish(self, track: Track) -> None:
        """Offer a sequence's committed, unedited tokens for reuse."""
        if self._settings.prefix_caching:
            stop = track.length if track.edited is None else track.edited
            track.place = self.tree.insert(track.chain, stop, track.place, self._full_cells(track))

    def note_use(self, track: Track, counts: bool) -> None:
        """A published sequence is ending. Only one that `counts` teaches eviction anything."""
        length = track.place.length
        visit = Visit(track.chain, length, track.matched, track.resend_length or length)
        stamps = self.tree.leaves.stamps(visit) if counts and length else {}
        self.tree.touch(track.place, track.chain, stamps)

    def keep_checkpoint(self, track: Track, rank: int = WANTED) -> None:
        """Keep what resuming a published sequence at its present length would need."""
        self._keep(track, track.length, track.spans(), rank)

    def adopt(self, place: Place, spans: Mapping[Ledger, Span], rank: int = WANTED) -> None:
        """Make a checkpoint of newly allocated cells, and give up the references that they had."""
        self.checkpoints.add(place, spans, rank, None)
        for ledger, span in spans.items():
            ledger.release(span.cells)

    def along(self, place: Place) -> list[Checkpoint]:
        """The checkpoints on the way to a place, the shortest first."""
        path = place.path()
        found = (c for node, stop in path for c in node.checkpoints.values() if c.length <= stop)
        return sorted(found, key=lambda checkpoint: checkpoint.length)

    def pin(self, track: Track) -> None:
        if not self._bounded:
            return
        if track.pin is None and self.checkpoints.pinned >= self.checkpoints.limit:
            raise CacheFullError(
                f"all {self.checkpoints.limit} checkpoints are pinned by live sequences; "
                "release one of them, or raise checkpoints"
            )
        self.unpin(track, rank=0)
        spans = self._bounded_only(track.spans())
        self.set_pin(track, Pin(track.length, {each: span.copy() for each, span in spans.items()}))

    def set_pin(self, track: Track, pin: Pin) -> None:
        """For a sequence with no pin, while not all checkpoints are pinned."""
        if not self.checkpoints.make_room(self._own_prompts(track)):
            self.checkpoints.make_room(None)
        track.pin = pin
        pin.retain()
        self.checkpoints.pinned += 1

    def unpin(self, track: Track, rank: int | None) -> None:
        """Let a sequence's pin go. With a `rank`, it stays as an ordinary checkpoint."""
        if pin := track.pin:
            track.pin = None
            self.checkpoints.pinned -= 1
            if rank is not None:
                self._keep(track, pin.length, pin.spans, rank)
            pin.release()

    def make_room(self, ledger: Ledger, wanted: int) -> None:
        """Evict until `wanted <= ledger.room` cells are free.

        Cells freed a few at a time would be dealt out to the sequences in turn, and attention is
        half as fast on scattered cells. So a large, busy pool frees enough for a stretch each.
        """
        if ledger.free >= wanted:
            return
        if ledger is self.tree.ledger:
            if len(self._live) > 1 and ledger.size >= _LARGE:
                ahead = min(PAGE * len(self._live), ledger.size // 32, ledger.cached // 2)
                wanted = max(wanted, ahead)
            live = {track.place: partial(self._full_cells, track) for track in self._live}
            before = ledger.free
            eviction.free_cells(self.tree, ledger, wanted, live)
            self.evictions += ledger.free - before
        else:
            self.checkpoints.evict(
                ledger, lambda cells: (ledger.refs[cells] == 0) & (ledger.free < wanted)
            )

    def give_way(self, ledger: Ledger, cells: Ints) -> None:
        """Stop caching these cells, so that their one live holder may change them."""
        if ledger is self.tree.ledger:
            before = self.tree.size
            eviction.forget(self.tree, lambda cached: np.isin(cached, cells))
            self.evictions += before - self.tree.size
        else:
            self.checkpoints.evict(ledger, lambda cached: np.isin(cached, cells))

    def stay_bounded(self) -> None:
        """With no full pool nothing else limits the tree, so `capacity` does."""
        if not self.full:
            needed = (holder.place for holder in self._holders())
            before = self.tree.size
            eviction.bound(self.tree, self._settings.capacity, needed)
            self.evictions += before - self.tree.size

    def clear(self) -> None:
        evictions = self.checkpoints.evictions
        self.tree.cut(self.tree.root, 0)
        self.checkpoints.evictions = evictions

    def _keep(self, track: Track, length: int, spans: Mapping[Ledger, Span], rank: int) -> None:
        if self.takes_checkpoints and 0 < length <= track.place.length:
            place, spared = track.place.back_to(length), self._own_prompts(track)
            self.checkpoints.add(place, self._bounded_only(spans), rank, spared)

    def _own_prompts(self, track: Track) -> Checkpoint | None:
        """The checkpoint that a resend of the sequence's prompt needs."""
        return self.checkpoints.at(track.place, track.resend_length)

    def _holders(self) -> Iterator[Track | Checkpoint]:
        yield from self._live
        yield from self.checkpoints.kept

    def _bounded_only(self, spans: Mapping[Ledger, Span]) -> dict[Ledger, Span]:
        return {ledger: spans[ledger] for ledger in self._bounded}

    def _full_cells(self, track: Track) -> Ints:
        return track.holdings[self.full].span.cells if self.full else NOTHING
