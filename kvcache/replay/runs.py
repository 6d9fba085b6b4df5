"""Serve a trace's requests one after another, and count what is reused and why the rest is not.

Everything here is in the trace's units, so a block of 512 tokens is one id in the index. A last
block that is partly filled takes a whole block's room.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvcache._util.buffer import Buffer
from kvcache.core.settings import Settings
from kvcache.layers import Layer
from kvcache.policy import EVICTION
from kvcache.prefix.chain import HashChain
from kvcache.prefix.tree import PrefixTree
from kvcache.replay import index
from kvcache.replay.foresight import Foresight
from kvcache.replay.trace import Request, Trace
from kvcache.replay.with_model import ModelCache
from kvcache.reuse import Reason, Reuse

OPTIMAL = "optimal"
MISSES = ("new", "evicted", "window", "state", "last_token")


@dataclass(frozen=True)
class Run:
    eviction: str
    capacity: int | None
    prompt_tokens: int
    reused_tokens: int
    misses: dict[str, int]
    too_long: int
    """Requests beyond the capacity, of which only the beginning was cached."""


class Replay:
    """`layers` are those of a model with windows or state. `progress` is told each request."""

    def __init__(
        self,
        trace: Trace,
        layers: list[Layer] | None,
        checkpoints: int,
        progress: Callable[[], None],
    ) -> None:
        self._trace, self._layers, self._checkpoints = trace, layers, checkpoints
        self._progress = progress
        self._block = max(Settings.block_size // trace.unit, 1)
        self._everything = max(sum(len(request.ids) for request in trace.requests), 1)
        self._seen = list(trace.seen)  # for each request, how much of it came before

    @property
    def working_set(self) -> int:
        """The capacity at which nothing is evicted."""
        return (self._everything - sum(self._ideal())) * self._trace.unit

    def run(self, policy: str, capacity: int | None) -> Run:
        unit, requests = self._trace.unit, self._trace.requests
        room = self._everything if capacity is None else min(capacity // unit, self._everything)
        if self._layers and policy != OPTIMAL:
            results = list(self._with_model(self._layers, policy, room))
        elif room * unit >= self.working_set:
            results = [Reuse(seen, seen, Reason.PARTIAL) for seen in self._seen]
        else:
            results = list(self._by_index(policy, room))
        total = reused = too_long = 0
        misses = collections.Counter(dict.fromkeys(MISSES, 0))
        for request, served, ideal in zip(requests, results, self._ideal(), strict=True):
            seen = min(ideal * unit, request.length)
            possible = min(seen, max(request.length - 1, 0))
            matched, resumed = (
                min(units * unit, possible) for units in (served.matched, served.length)
            )
            total += request.length
            reused += resumed
            too_long += len(request.ids) > room
            misses["new"] += request.length - seen
            misses["last_token"] += seen - possible
            misses["evicted"] += possible - matched
            misses["window" if served.reason is Reason.WINDOW else "state"] += matched - resumed
        return Run(policy, capacity, total, reused, dict(misses), too_long)

    def _ideal(self) -> list[int]:
        if not self._seen:
            self._seen = [served.matched for served in self._by_index("lru", self._everything)]
        return self._seen

    def _by_index(self, policy: str, room: int) -> Iterator[Reuse]:
        requests = self._trace.requests
        if policy == OPTIMAL:
            tree = PrefixTree(None, Foresight(map(self._chain, reversed(requests))))
        else:
            tree = PrefixTree(None, EVICTION[policy]())
        for request in requests:
            yield index.serve(tree, self._chain(request), room)
            self._progress()

    def _with_model(self, layers: list[Layer], policy: str, room: int) -> Iterator[Reuse]:
        cache = ModelCache(layers, max(room, 1), self._trace.unit, self._checkpoints, policy)
        for request in self._trace.requests:
            yield cache.serve(request.ids[:room], -(-request.length // self._trace.unit))
            self._progress()

    def _chain(self, request: Request) -> HashChain:
        return HashChain(Buffer(request.ids), self._block, b"", [])
