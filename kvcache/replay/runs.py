"""Serve a trace's requests one after another, and count what is reused and why the rest is not.

Everything here is in the trace's units, so a block of 512 tokens is one id in the index. A last
block that is partly filled takes a whole block's room.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvcache._util.buffer import Buffer
from kvcache.core.layout import lay_out
from kvcache.core.settings import Settings
from kvcache.layers import Layer
from kvcache.prefix import eviction
from kvcache.prefix.chain import HashChain
from kvcache.prefix.node import PrefixCursor
from kvcache.prefix.policy import EvictionPolicy, FinishedRequest
from kvcache.prefix.tree import PrefixTree
from kvcache.replay.checkpointed import Checkpointed
from kvcache.replay.foresight import Foresight
from kvcache.replay.trace import Request, Trace
from kvcache.stats import PoolKind

OPTIMAL = "optimal"
MISSES = ("new", "evicted", "window", "state", "last_token")


class _Served(NamedTuple):
    matched: int
    resumed: int
    reason: str = "state"
    """Why it resumed less than matched, if it did."""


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
        self._seen: list[int] = []  # for each request, how much of it came before

    @property
    def working_set(self) -> int:
        """The capacity at which nothing is evicted."""
        return (self._everything - sum(self._ideal())) * self._trace.unit

    def run(self, policy: str, capacity: int | None) -> Run:
        unit, requests = self._trace.unit, self._trace.requests
        room = self._everything if capacity is None else min(capacity // unit, self._everything)
        if self._layers and policy != OPTIMAL:
            results = list(self._by_checkpoints(self._layers, policy, room))
            if room == self._everything:
                self._seen = self._seen or [served.matched for served in results]
        elif room * unit >= self.working_set:
            results = [_Served(seen, seen) for seen in self._seen]
        else:
            results = list(self._by_index(policy, room))
        total = reused = too_long = 0
        misses = collections.Counter(dict.fromkeys(MISSES, 0))
        for request, served, ideal in zip(requests, results, self._ideal(), strict=True):
            seen = min(ideal * unit, request.length)
            possible = min(seen, max(request.length - 1, 0))
            matched, resumed = (min(units * unit, possible) for units in served[:2])
            total += request.length
            reused += resumed
            too_long += len(request.ids) > room
            misses["new"] += request.length - seen
            misses["last_token"] += seen - possible
            misses["evicted"] += possible - matched
            misses[served.reason] += matched - resumed
        return Run(policy, capacity, total, reused, dict(misses), too_long)

    def _ideal(self) -> list[int]:
        if not self._seen:
            self._seen = [served.matched for served in self._by_index("lru", self._everything)]
        return self._seen

    def _by_index(self, policy: str, room: int) -> Iterator[_Served]:
        """With full attention only, the prefix tree is the whole story."""
        if policy == OPTIMAL:
            order: EvictionPolicy = Foresight(map(self._chain, reversed(self._trace.requests)))
        else:
            order = eviction.POLICIES[policy]()
        for _, match, _ in self._through(PrefixTree(None, lambda checkpoint: None, order), room):
            yield _Served(match.length, match.length)

    def _by_checkpoints(self, layers: list[Layer], policy: str, room: int) -> Iterator[_Served]:
        unit = self._trace.unit
        settings = Settings(room * unit, sequences=1, checkpoints=self._checkpoints)
        pools = lay_out(tuple(layers), settings, quantised=())
        bounded = [pool for pool in pools if pool.kind is not PoolKind.FULL]
        if not bounded:  # in so small a cache, the windows lie in the full pool
            yield from self._by_index(policy, room)
            return
        tree = PrefixTree(
            None,
            lambda checkpoint: kept.checkpoints.drop(checkpoint),
            eviction.POLICIES[policy](),
            checkpoints_hold=len(bounded) == len(pools),
        )
        kept: Checkpointed = Checkpointed(tree, bounded, settings, unit)
        for chain, match, end in self._through(tree, room):
            resumed = kept.serve(chain, match, end)
            yield _Served(match.length, resumed, "state" if kept.has_state else "window")

    def _through(
        self, tree: PrefixTree, room: int
    ) -> Iterator[tuple[HashChain, PrefixCursor, PrefixCursor]]:
        """Cache each request in turn. Gives its chain, how far it matched, and where it ends."""
        for chain in map(self._chain, self._trace.requests):
            length = min(len(chain.tokens), room)
            match = tree.match(chain, length, tree.start())
            end = tree.insert(chain, length, match)
            request = FinishedRequest(chain, length, match.length, length)
            tree.settle(end)
            tree.touch(end, tree.policy.stamps(request))
            yield chain, match, end
            if tree.size > room:
                tree.hold(end, None)
                eviction.bound(tree, room - length)
                tree.let_go(end)
            self._progress()

    def _chain(self, request: Request) -> HashChain:
        return HashChain(Buffer(request.ids), self._block, b"", [])
