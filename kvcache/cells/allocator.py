"""Choose which free page of a pool to hand out next.

Any free page would be correct, so fragmentation never refuses a request. The choice affects only
speed, and nothing else in the cache depends on it. No cost here grows with the size of the pool.
"""

import numpy as np

from kvcache._util.arrays import IntList, Mask
from kvcache.errors import audit

ZONE = 256
"""Neighbouring cells that `ZoneAllocator` keeps for one sequence if it can."""
_OFFSETS = np.arange(ZONE)


class FreeList:
    """Hands out the page that was freed last. For pages that are large enough to be read alone."""

    def __init__(self, size: int) -> None:
        self.free = size
        self._untouched = 0  # pages from here on were never used, and cost no memory yet
        self._freed: list[int] = []

    def take(self, count: int, after: int) -> IntList:
        """Take `count <= free` pages for a sequence whose last page is `after`, or -1."""
        self.free -= count
        if count == 1 and self._freed:
            return [self._freed.pop()]
        reused = [self._freed.pop() for _ in range(min(count, len(self._freed)))]
        first, self._untouched = self._untouched, self._untouched + count - len(reused)
        return np.array([*reused, *range(first, self._untouched)], np.int64)

    def give_back(self, pages: IntList) -> None:
        self.free += len(pages)
        self._freed += pages if isinstance(pages, list) else pages.tolist()

    def rebuild(self, taken: Mask) -> None:
        """Start again, with just these pages taken."""
        self.free = int(np.count_nonzero(~taken))
        self._untouched = int(np.flatnonzero(taken).max(initial=-1)) + 1
        self._freed = np.flatnonzero(~taken[: self._untouched]).tolist()

    def check(self, taken: Mask) -> None:
        audit(self.free == np.count_nonzero(~taken), "the free count is right")
        free = [*sorted(self._freed), *range(self._untouched, len(taken))]
        audit(free == np.flatnonzero(~taken).tolist(), "no page has leaked")


class ZoneAllocator:
    """For pages of one cell, which attention reads twice as fast if they are neighbours.

    Cells are grouped in zones. While empty zones last, a sequence fills one of its own before it
    starts another.
    """

    def __init__(self, size: int) -> None:
        self.free = self._size = size
        self._zones = -(-size // ZONE)
        self._taken = np.zeros(self._zones * ZONE, np.bool_)
        self._taken[size:] = True  # the last zone may reach past the pool
        self._by_zone = self._taken.reshape(-1, ZONE)
        self._loads = np.zeros(self._zones, np.int32)  # how many of each zone's cells are taken
        self._is_taken, self._load = self._taken.data, self._loads.data  # quicker for one cell
        self._untouched = 0  # zones from here on were never used, and cost no memory yet
        self._empty: set[int] = set()
        self._partial: set[int] = set()  # every other zone with room, and some that have filled
        self._last_freed = 0

    def take(self, count: int, after: int) -> IntList:
        self.free -= count
        cell = after + 1
        goes_on = cell % ZONE != 0 and not self._is_taken[cell]
        if count == 1:
            if goes_on:
                return self._take_one(cell)
            last = self._last_freed
            if not self.free and not self._is_taken[last] and self._load[last // ZONE]:
                return self._take_one(last)  # it is the only free cell, as after each eviction
        cells = np.empty(count, np.int64)
        done = 0
        while done < count:
            if not goes_on and (zones := self._empty_zones((count - done) // ZONE)):
                self._by_zone[zones], self._loads[zones] = True, ZONE
                whole = cells[done : (done := done + len(zones) * ZONE)].reshape(-1, ZONE)
                np.add(np.array(zones)[:, None] * ZONE, _OFFSETS, out=whole)
                continue
            if not goes_on:
                cell = self._start_in(self._next_zone(), count - done)
            goes_on = False
            zone = cell // ZONE
            vacant = (~self._taken[cell : (zone + 1) * ZONE]).nonzero()[0]
            found = vacant[: count - done] + cell
            self._taken[found] = True
            self._load[zone] += len(found)
            cells[done : done + len(found)] = found
            done += len(found)
            if len(found) < len(vacant):
                self._partial.add(zone)
        return cells

    def give_back(self, pages: IntList) -> None:
        self.free += len(pages)
        if len(pages) == 1:
            cell = self._last_freed = int(pages[0])
            self._is_taken[cell] = False
            self._unload(cell // ZONE, 1)
        elif len(pages):
            self._taken[pages] = False
            zones = np.asarray(pages) // ZONE
            ends = np.append(np.flatnonzero(zones[1:] != zones[:-1]), len(zones) - 1)
            counts = np.diff(ends, prepend=-1)
            for zone, count in zip(zones[ends].tolist(), counts.tolist(), strict=True):
                self._unload(zone, count)

    def rebuild(self, taken: Mask) -> None:
        self.free = int(np.count_nonzero(~taken))
        self._taken[: self._size] = taken
        self._loads[:] = np.bincount(np.flatnonzero(taken) // ZONE, minlength=self._zones)
        self._partial = set(np.flatnonzero(self._loads).tolist())
        self._untouched = max(self._partial, default=-1) + 1
        self._empty = set(range(self._untouched)) - self._partial

    def check(self, taken: Mask) -> None:
        audit(np.array_equal(taken, self._taken[: self._size]), "no cell has leaked")
        audit(self.free == np.count_nonzero(~taken), "the free count is right")
        loads = np.bincount(np.flatnonzero(taken) // ZONE, minlength=self._zones)
        audit(np.array_equal(loads, self._loads), "each zone's load is right")
        empty = set(np.flatnonzero(loads[: self._untouched] == 0).tolist())
        audit(empty == self._empty, "the empty zones are known")
        audit(not loads[self._untouched :].any(), "untouched zones are empty")
        roomy = set((np.flatnonzero(~taken) // ZONE).tolist())
        known = self._empty | self._partial | set(range(self._untouched, self._zones))
        audit(roomy <= known, "every free cell can be found")

    def _take_one(self, cell: int) -> IntList:
        self._is_taken[cell] = True
        self._load[cell // ZONE] += 1
        return [cell]

    def _unload(self, zone: int, count: int) -> None:
        self._load[zone] = load = self._load[zone] - count
        if load:
            self._partial.add(zone)
        else:
            self._partial.discard(zone)
            self._empty.add(zone)

    def _empty_zones(self, most: int) -> list[int]:
        """Up to so many that are empty, and lie wholly inside the pool."""
        zones: list[int] = []
        while len(zones) < most and (self._empty or self._untouched < self._zones):
            zones.append(self._next_zone())
        if (short := self._size // ZONE) in zones:
            zones.remove(short)
            self._empty.add(short)
        return zones

    def _next_zone(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self._zones:
            self._untouched += 1
            return self._untouched - 1
        return self._partial.pop()

    def _start_in(self, zone: int, count: int) -> int:
        """The cell from which to take `count` free ones.

        In a zone that others use, a few cells start in the middle of the widest gap, so that the
        sequence before that gap can still grow.
        """
        start = zone * ZONE
        if count <= ZONE // 8 and self._load[zone]:
            edges = np.concatenate(([-1], self._by_zone[zone].nonzero()[0], [ZONE]))
            widest = int((edges[1:] - edges[:-1]).argmax())
            first, stop = edges.item(widest) + 1, edges.item(widest + 1)
            if stop - first >= max(2 * count, 16):
                self._partial.add(zone)
                return start + int(first + stop) // 2
        return start
