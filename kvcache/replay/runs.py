"""Serve a trace's requests one after another, and count what is reused and why the rest is not.

Everything here is in the trace's units, so a block of 512 tokens is one id in the index. A last
block that is partly filled takes a whole block's room.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvcache._util.buffer import Buffer
from kvcache.cache import Cache
from kvcache.core.settings import Settings
from kvcache.layers import Attention, Layer
from kvcache.prefix import eviction
from kvcache.prefix.chain import HashChain
from kvcache.prefix.policy import EvictionPolicy, FinishedRequest
from kvcache.prefix.tree import PrefixTree
from kvcache.replay.foresight import Foresight
from kvcache.replay.trace import Request, Trace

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
        self._unlimited = list(self._by_index("lru", self._everything))
        new = self._everything - sum(served.matched for served in self._unlimited)
        self.working_set = new * trace.unit
        """The capacity at which nothing is evicted."""

    def run(self, policy: str, capacity: int | None) -> Run:
        unit, requests = self._trace.unit, self._trace.requests
        room = self._everything if capacity is None else min(capacity // unit, self._everything)
        if self._layers and policy != OPTIMAL:
            results = self._by_cache(self._layers, policy, room)
        elif room * unit >= self.working_set:
            results = iter(self._unlimited)
        else:
            results = self._by_index(policy, room)
        reused, misses = 0, collections.Counter(dict.fromkeys(MISSES, 0))
        for request, served, ideal in zip(requests, results, self._unlimited, strict=True):
            seen = min(ideal.matched * unit, request.length)
            possible = min(seen, max(request.length - 1, 0))
            matched, resumed = (min(units * unit, possible) for units in served[:2])
            reused += resumed
            misses["new"] += request.length - seen
            misses["last_token"] += seen - possible
            misses["evicted"] += possible - matched
            misses[served.reason] += matched - resumed
        total, too_long = sum(r.length for r in requests), sum(len(r.ids) > room for r in requests)
        return Run(policy, capacity, total, reused, dict(misses), too_long)

    def _by_index(self, policy: str, room: int) -> Iterator[_Served]:
        """With full attention only, the prefix tree is the whole story."""
        requests = self._trace.requests
        if policy == OPTIMAL:
            order: EvictionPolicy = Foresight(map(self._chain, reversed(requests)))
        else:
            order = eviction.POLICIES[policy]()
        tree = PrefixTree(None, lambda checkpoint: None, order)
        for chain in map(self._chain, requests):
            length = min(len(chain.tokens), room)
            cursor = tree.match(chain, length, tree.start())
            matched = cursor.length
            cursor = tree.insert(chain, length, cursor)
            tree.touch(cursor, chain, order.stamps(FinishedRequest(chain, length, matched, length)))
            if tree.size > room:
                eviction.bound(tree, room - length, [cursor])
            self._progress()
            yield _Served(matched, matched)

    def _by_cache(self, layers: list[Layer], policy: str, room: int) -> Iterator[_Served]:
        """A window keeps one token more than it needs, so a block must be more than one token."""
        unit = self._trace.unit
        size = min(unit, 2)

        def scaled(tokens: int) -> int:
            return -(-tokens // unit) * size

        def in_scale(layer: Layer) -> Layer:
            if not isinstance(layer, Attention):
                return layer
            window, chunk = layer.window, layer.chunk
            return replace(
                layer, window=window and scaled(window - 1) + 1, chunk=chunk and scaled(chunk)
            )

        cache = Cache(
            map(in_scale, layers),
            room * size,
            tensors=False,
            eviction=policy,
            sequences=1,
            checkpoints=self._checkpoints,
            block_size=self._block * size,
            rewind=Settings.rewind // unit * size,
            checkpoint_interval=scaled(Settings.checkpoint_interval or 1),
        )
        for request in self._trace.requests:
            ids = np.repeat(request.ids[:room], size)
            # One more token for the cache to hold back. A next turn has all but the last block.
            prompt, due = (ids, []) if unit == 1 else (np.append(ids, 0), [max(len(ids) - size, 0)])
            with cache.begin(prompt, checkpoint_at=due) as seq:
                while len(seq) < len(ids):
                    cache.step({seq: next(seq.chunks())}).commit()
            self._progress()
            reason = "window" if seq.reuse.reason == "window" else "state"
            yield _Served(seq.reuse.matched // size, seq.reuse.length // size, reason)

    def _chain(self, request: Request) -> HashChain:
        return HashChain(Buffer(request.ids), self._block, b"", [])
