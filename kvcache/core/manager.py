"""The life of sequences across all pools: begin, fork, step, truncate and release."""

import dataclasses
import itertools
import string
from collections.abc import Iterable, Mapping

from kvcache._util import memory
from kvcache._util.arrays import Ints
from kvcache._util.buffer import Buffer
from kvcache.core.resume import Offer, Search
from kvcache.core.retention import Retention
from kvcache.core.tier import Tier
from kvcache.core.track import Track
from kvcache.errors import CacheFullError, RewindError
from kvcache.layers import Layer
from kvcache.pools.attention import AttentionPool
from kvcache.pools.base import Pool
from kvcache.pools.layout import lay_out
from kvcache.pools.recurrent import RecurrentPool
from kvcache.prefix.node import Place
from kvcache.prefix.reuse import Reason, Reuse
from kvcache.prefix.schedule import WANTED, Schedule
from kvcache.settings import Settings
from kvcache.stats import PoolKind, Stats
from kvcache.tensors.kernels import threads


class Manager:
    def __init__(self, layers: tuple[Layer, ...], settings: Settings) -> None:
        self.layers, self.settings = layers, settings
        self.threads = settings.threads or min(threads.available(), threads.MOST)
        layouts = lay_out(layers, settings)
        nbytes = sum(each.bookkeeping_bytes + each.nbytes * settings.tensors for each in layouts)
        with memory.claim(nbytes, f"a cache with a capacity of {settings.capacity:,}"):
            self.pools: list[Pool] = [
                RecurrentPool(layout, settings.tensors)
                if layout.states
                else AttentionPool(layout, settings.rewind, settings.tensors)
                for layout in layouts
            ]
        self.pools_of: list[list[Pool]] = [[] for _ in layers]  # its own, then its exact rows'
        for pool in self.pools:
            for layer in (*pool.layout.rows, *pool.layout.states):
                self.pools_of[layer].append(pool)
        self.live: dict[Track, None] = {}  # a set, in a repeatable order
        self.stepping: dict[Track, Ints] = {}  # the open step's tokens
        self.retention = Retention(self.pools, self.live, settings)
        self._names = itertools.cycle(string.ascii_uppercase)
        self.tier = None
        if settings.store is not None:
            self.tier = Tier(layers, settings, self.pools, self.retention)
        self._prompt_tokens = self._reused_tokens = self._store_tokens = 0

    def begin(self, track: Track, checkpoint_at: Iterable[int]) -> Reuse:
        """Bring a new track to life at the longest prefix of its prompt that can be resumed."""
        retention, last = self.retention, track.resend_length
        place, search, length = self._match(track)
        matched, in_memory = place.length, length
        if self.tier and length < last:
            stored = self.tier.fetch(track, place)
            place, search, length = self._match(track)
            matched = max(place.length, stored)
        lacking = search.lacking(self.pools, matched) if length < matched else []

        self._resume(track, search, length)
        track.place, track.matched = place.back_to(length), matched
        if retention.takes_checkpoints:
            due = {last, *checkpoint_at, *([matched] if lacking else [])}
            track.schedule = Schedule(tuple(sorted(due)), self.settings.checkpoint_interval)
        self.admit(track)
        if length in track.schedule.lengths:  # no step will end here, so take it now
            retention.keep_checkpoint(track)
            retention.stay_bounded()
        self._prompt_tokens += track.prompt_length
        self._reused_tokens += length
        self._store_tokens += (from_store := max(length - in_memory, 0))
        if self.tier:
            retention.stay_bounded()
        return Reuse(length, matched, self._reason(matched, last, lacking), from_store)

    def admit(self, track: Track) -> None:
        track.name = next(self._names)
        self.live[track] = None

    def fork(self, track: Track) -> Track:
        tokens = Buffer(track.tokens.values)
        twin = dataclasses.replace(
            track,
            tokens=tokens,
            runs=track.runs.copy(),
            chain=track.chain.fork(tokens),
            holdings={pool: pool.resume(held.span) for pool, held in track.holdings.items()},
            pin=None,
        )
        self.admit(twin)
        return twin

    def open_step(self, batch: Mapping[Track, Ints]) -> list[Ints]:
        """Reserve all that a step needs, and return each sequence's positions."""
        demands = {p: sum(p.demand(len(tokens)) for tokens in batch.values()) for p in self.pools}
        for track in batch:
            track.attempts += 1
        for pool, demand in demands.items():
            self.require_room(pool, demand, "the step")

        for pool, demand in demands.items():
            self.retention.make_room(pool.ledger, demand)
        self.stepping = dict(batch)
        placed = [track.extend(tokens) for track, tokens in batch.items()]
        for (track, tokens), positions in zip(batch.items(), placed, strict=True):
            for holding in track.holdings.values():
                holding.reserve(tokens, positions)
        return placed

    def commit_step(self) -> None:
        for track, tokens in self.stepping.items():
            track.length += len(tokens)
            for holding in track.holdings.values():
                holding.commit()
            self.retention.publish(track)
            if (rank := track.schedule.rank(track.length)) is not None:
                self.retention.keep_checkpoint(track, rank)
                self.retention.stay_bounded()
        self.stepping = {}

    def abort_step(self) -> None:
        for track in self.stepping:
            track.keep(max(track.length, track.prompt_length))
            for holding in track.holdings.values():
                holding.cut(track.length)
        self.stepping = {}

    def truncate(self, track: Track, length: int) -> None:
        search = Search(track.runs, [Offer(track.length, track.spans())])
        if search.lacking(self.pools, length):
            search = self.rewind_search(track)
            if lacking := search.lacking(self.pools, length):
                nearest = search.greatest(self.pools, length - 1)
                raise RewindError(
                    f"cannot truncate to {length:,} tokens: {missing(lacking)}. The nearest length "
                    f"that works is {nearest:,}; call checkpoint() where you may want to return",
                    nearest,
                )

        self._resume(track, search, length)
        if track.pin and track.pin.length > length:
            self.retention.unpin(track, rank=0)
        if track.edited is None or length <= track.edited:
            track.edited = None
            track.chain.truncate(length)
        if length < track.prompt_length:
            track.prompt_length, track.media = 0, ()
            track.schedule = Schedule((), track.schedule.interval)
        if length < track.resend_length:
            track.resend_length = 0
        track.keep(length)
        track.place = track.place.back_to(length)
        self.retention.stay_bounded()

    def release(self, track: Track, keep: bool) -> None:
        retention = self.retention
        retention.publish(track)
        retention.note_use(track, keep)
        retention.unpin(track, WANTED if keep else None)
        if keep:
            retention.keep_checkpoint(track)
            if self.tier:
                self.tier.keep(track)
        for holding in track.holdings.values():
            holding.release()
        track.holdings = {}
        del self.live[track]
        retention.stay_bounded()

    def close(self) -> None:
        self.abort_step()
        for track in list(self.live):
            self.release(track, keep=self.tier is not None)
        self.retention.clear()
        for pool in self.pools:
            pool.close()
        if self.tier:
            self.tier.store.close()

    def rewind_search(self, track: Track) -> Search:
        """A search of all that a sequence could go back to: its own rows first."""
        own = [Offer(track.length, track.spans())]
        if track.pin:
            own.append(Offer(track.length, track.pin.spans))
        return Search(track.runs, [*own, *self.retention.offers(track.place)])

    def require_room(self, pool: Pool, demand: int, what: str) -> None:
        if demand > pool.ledger.room:
            kind = pool.layout.kind
            unit, setting = _SIZED_BY.get(kind, ("cells", "sequences or max_batch"))
            raise CacheFullError(
                f"{what} needs {demand:,} {unit} of the {kind} pool, but live sequences hold "
                f"{pool.ledger.used:,} of its {pool.ledger.size:,}; "
                f"release or shorten a sequence, ask for less, or raise {setting}"
            )

    def stats(self) -> Stats:
        pools = tuple(
            pool.layout.stats(pool.ledger.used, pool.ledger.cached) for pool in self.pools
        )
        checkpoints = self.retention.checkpoints
        return Stats(
            nbytes=sum(pool.nbytes for pool in pools),
            prompt_tokens=self._prompt_tokens,
            reused_tokens=self._reused_tokens,
            evictions=self.retention.evictions,
            checkpoints=len(checkpoints.kept) + checkpoints.pinned,
            checkpoint_evictions=checkpoints.evictions,
            pools=pools,
            store_tokens=self._store_tokens,
            store_errors=self.tier.store.guard.errors if self.tier else 0,
        )

    def _match(self, track: Track) -> tuple[Place, Search, int]:
        """How far a prompt is cached, the rows along it, and the greatest length they serve."""
        place = self.retention.tree.match(track.chain, track.resend_length)
        offers = [self.retention.cached_cells(place), *self.retention.offers(place)]
        search, length = Search(track.runs, offers, follows_prompt=True), place.length
        if search.lacking(self.pools, length):
            length = search.greatest(self.pools, length)
        return place, search, length

    def _resume(self, track: Track, search: Search, length: int) -> None:
        """Give a track the rows for a `length` that no pool lacks."""
        found = {pool: rows for pool in self.pools if (rows := search.rows(pool, length))}
        for pool, (span, offer) in found.items():
            old = track.holdings.get(pool)
            if old and offer is search.offers[0]:
                old.cut(length)
                continue
            track.holdings[pool] = pool.resume(span)
            if old:
                old.release()
            if offer and offer.checkpoint:
                self.retention.checkpoints.touch(offer.checkpoint)
        track.length = length

    def _reason(self, matched: int, last: int, lacking: list[Pool]) -> Reason:
        if not self.settings.prefix_caching:
            return Reason.DISABLED
        if lacking:
            return Reason.STATE if any(pool.layout.states for pool in lacking) else Reason.WINDOW
        return (
            Reason.COLD if not matched else Reason.COMPLETE if matched == last else Reason.PARTIAL
        )


_SIZED_BY = {PoolKind.FULL: ("cells", "capacity"), PoolKind.RECURRENT: ("slots", "sequences")}


def missing(lacking: list[Pool]) -> str:
    """What the pools lack, for an error message."""
    if any(pool.layout.states for pool in lacking):
        return "a recurrent state cannot be rewound, and none was kept there"
    return f"the {lacking[0].layout.kind} pool has evicted rows that the next token would see"
