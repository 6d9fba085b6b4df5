"""Learn how long a prefix of each kind takes to be used again, and what keeping it is worth.

An *episode* begins when a prefix is used, and ends when it is next used, if it ever is. Time is
counted in requests. Only the latest episodes are kept, so memory is bounded. What they showed
fades with time, so that new habits take over.
"""

import math
from bisect import bisect_right

import numpy as np

from kvcache._util.arrays import Array

EPISODES = 1 << 17

_EDGES = np.unique(np.floor(2 ** np.arange(-0.5, 20, 0.5)))  # of ages: 0, 1, 2, 4, 5, 8, 11, …
_AGES, _WIDTHS = _EDGES.tolist(), np.diff(_EDGES)
_OPEN = np.iinfo(np.int64).max
_HALF_LIVES = np.maximum(32 * _EDGES[1:], 256)  # short lives show a change sooner than long ones
_PRIOR_RETURNS = 8  # with fewer returns than this, a kind's rate is mostly its family's


class Lifetimes:
    """Kinds are numbered through `families` of `size` each. A rare kind borrows from its family."""

    def __init__(self, families: int, size: int) -> None:
        self._shape = families, size, len(_WIDTHS)
        self._kinds, self._began, self._ended = np.zeros((3, EPISODES), np.int64)
        self._count = self._learnt_at = 0
        self._evidence = np.zeros((2, *self._shape))
        self.learn(0)

    def begin(self, kind: int, now: int) -> int:
        """Returns the episode's slot, which is taken from the oldest once all are in use."""
        slot = self._count % EPISODES
        self._kinds[slot], self._began[slot], self._ended[slot] = kind, now, _OPEN
        self._count += 1
        return slot

    def end(self, slot: int, now: int) -> None:
        self._ended[slot] = now

    def worth(self, kind: int, age: int) -> float:
        """The hits that a token can be expected to earn for each request that it stays cached."""
        return self._worth[kind][min(bisect_right(_AGES, age), len(_WIDTHS)) - 1]

    def learn(self, now: int) -> None:
        before, self._learnt_at = self._learnt_at, now
        current = np.flatnonzero(self._ended[: self._count] >= before)
        self._evidence *= 0.5 ** ((now - before) / _HALF_LIVES)
        self._evidence += self._observed(current, now) - self._observed(current, before)
        returns, exposure = self._evidence
        # With no evidence the rate of return falls with age, so the order is LRU's.
        family = (returns.sum(1) + 1) / (exposure.sum(1) + 100 * _EDGES[1:])
        expected = exposure * family[:, None]
        relative_risk = (returns.sum(2) + _PRIOR_RETURNS) / (expected.sum(2) + _PRIOR_RETURNS)
        prior = relative_risk[:, :, None] * family[:, None]
        rates = (returns + _PRIOR_RETURNS) / (exposure + _PRIOR_RETURNS / prior)
        self._worth: list[list[float]] = _best_yield(rates.reshape(-1, len(_WIDTHS))).tolist()

    def _observed(self, slots: Array, now: int) -> Array:
        """By kind and age: the returns before `now`, and the time spent at that age till then."""
        slots = slots[self._began[slots] < now]
        kinds, began, ended = self._kinds[slots], self._began[slots], self._ended[slots]
        ages = np.minimum(np.minimum(ended, now - 1) - began, _EDGES[-1] - 1)
        bands = _EDGES.searchsorted(ages, "right") - 1

        def total(weights: Array | None) -> Array:
            cells = kinds * len(_WIDTHS) + bands
            return np.bincount(cells, weights, math.prod(self._shape)).reshape(self._shape)

        reached = total(None)
        passed = reached.sum(2, keepdims=True) - reached.cumsum(2)
        return np.array([total(ended < now), passed * _WIDTHS + total(ages - _EDGES[bands] + 1)])


def _best_yield(rates: Array) -> Array:
    """From each age on, the hits for the time spent, if kept until the age that pays best."""
    returning = -np.expm1(-rates * _WIDTHS)
    staying = returning / rates
    best = np.empty_like(rates)
    for band in range(rates.shape[1]):
        hazard = rates[:, band:] * _WIDTHS[band:]
        alive = np.exp(hazard - hazard.cumsum(1))
        hits, time = ((alive * each[:, band:]).cumsum(1) for each in (returning, staying))
        best[:, band] = (hits / time).max(1)
    return best
