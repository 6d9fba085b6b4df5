"""A replay's windows and state, with the cache's own choice of checkpoints.

A real `Cache` would spend most of its time on cells that no figure depends on. Here a pool only
counts what is in it, and a cell is the fingerprint of the prefix that ends with it.
"""

import collections
from typing import cast

from kvcache._util.arrays import Ints
from kvcache.cells.refs import CellRefs
from kvcache.cells.table import Span
from kvcache.core.pools import PoolLayout
from kvcache.core.settings import Settings
from kvcache.prefix.chain import HashChain
from kvcache.prefix.checkpoints import Checkpoints, Schedule
from kvcache.prefix.forecast import ANYWHERE, Forecast
from kvcache.prefix.nearby import Nearby
from kvcache.prefix.node import PrefixCursor
from kvcache.prefix.tree import PrefixTree
from kvcache.stats import PoolKind

_COUNTED = 64  # cells of a window; of a longer one, a sample of about as many


class _Pool:
    """Stands in for a pool's `CellRefs`. It has room for the checkpoints and one sequence."""

    def __init__(self, layout: PoolLayout, settings: Settings, unit: int) -> None:
        self.is_state, chunk = layout.kind is PoolKind.RECURRENT, layout.visibility.chunk
        self._chunk = chunk and -(-chunk // unit)
        self._seen = -(-((layout.visibility.limit or 1) - 1) // unit)  # by the next token
        self._rewind = 0 if self.is_state else settings.rewind // unit
        self.size = (settings.checkpoints + 1) * max(self._seen + self._rewind, 1)
        self._stride = max(self._seen // _COUNTED, 1)
        self._cached: collections.Counter[int] = collections.Counter()

    @property
    def is_overfull(self) -> bool:
        return len(self._cached) * self._stride > self.size

    def first_seen(self, length: int) -> int:
        """The index of the first cell that is needed to go on from `length`."""
        return length - length % self._chunk if self._chunk else max(length - self._seen, 0)

    def first_kept(self, length: int) -> int:
        return self.first_seen(max(length - self._rewind, 0))

    def cache(self, cells: Ints) -> None:
        self._cached.update(self._sample(cells))

    def uncache(self, cells: Ints) -> None:
        for cell in self._sample(cells):
            if count := self._cached.pop(cell) - 1:
                self._cached[cell] = count

    def _sample(self, cells: Ints) -> list[int]:
        chosen = cells if self._stride == 1 else cells[cells % self._stride == 0]
        return cast("list[int]", chosen.tolist())


class Checkpointed:
    """Owns the checkpoints on a replay's tree. Lengths are in units of `unit` tokens."""

    def __init__(
        self, tree: PrefixTree, pools: list[PoolLayout], settings: Settings, unit: int
    ) -> None:
        self._pools = [_Pool(each, settings, unit) for each in pools]
        self.has_state = any(pool.is_state for pool in self._pools)
        self.checkpoints = Checkpoints(tree, settings.checkpoints + 2, shares_cells=False)
        reach = 0 if self.has_state else settings.rewind // unit
        self._forecast = Forecast(self.checkpoints, reach, -(-settings.max_batch // unit), unit)
        self._interval = -(-(settings.checkpoint_interval or 1) // unit)
        self._takes_any = bool(settings.checkpoints)
        self._held_back = int(unit == 1)  # a prompt's last token is always computed

    def serve(self, chain: HashChain, match: PrefixCursor, end: PrefixCursor) -> int:
        """Where a request resumes. It then takes its checkpoints, on its way to `end`."""
        resend = max(end.length - self._held_back, 0)
        match = match.back_to(resend)
        resumed = self._resumable(match)
        if self._takes_any and end.length:
            turn = self._forecast.begin(chain, match, resend, ())
            due = sorted({resumed, match.length, *self._forecast.lengths(turn), end.length})
            schedule = Schedule(tuple(due), self._interval if self._has_room(end.length) else None)
            at, cells = max(resumed - 1, 0), chain.fingerprints(end.length)
            while (at := schedule.next_after(at)) <= end.length:
                new = self.checkpoints.add(end.back_to(at), self._spans(cells, at), at not in due)
                self._forecast.note_checkpoint(turn, new, schedule.share(at, end.length))
            self._forecast.end(turn, end)
            unwanted = self.checkpoints.least_worth_first()
            while any(pool.is_overfull for pool in self._pools):
                self.checkpoints.drop(next(unwanted))
        return resumed

    def _resumable(self, match: PrefixCursor) -> int:
        """The greatest length up to a match's from which every pool can go on."""
        pools = self._pools
        if self.has_state:
            nearest = match.last_checkpoint(match.length)
            return nearest.length if nearest else 0
        served = [
            shared
            for shared, checkpoint in Nearby(match, beyond=True).checkpoints
            if all(pool.first_kept(checkpoint.length) <= pool.first_seen(shared) for pool in pools)
        ]
        start = min(pool.first_seen(match.length) for pool in pools)
        needs_nothing = all(pool.first_seen(start) == start for pool in pools)  # a chunk begins
        return max([start * needs_nothing, *served])

    def _has_room(self, length: int) -> bool:
        """Whether even one periodic checkpoint of a request could stay. If not, none is taken."""
        room = sum((length - pool.first_kept(length) or 1) / pool.size for pool in self._pools)
        return self.checkpoints.ranking.would_stay(ANYWHERE * length / room)

    def _spans(self, cells: Ints, length: int) -> dict[CellRefs, Span]:
        whole = Span(0, cells)
        return {
            cast("CellRefs", pool): whole.between(pool.first_kept(length), length)
            for pool in self._pools
        }
