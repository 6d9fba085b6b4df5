"""`kvcache.spec`, the slow and obvious cache, under an engine with paged arrays."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import kvcache as kv
from kvcache import spec
from kvcache._util.arrays import Array
from kvcache.conformance.adapter import Adapter, Feed, Refused, Setup
from kvcache.conformance.adapters.external import paged_setups
from kvcache.conformance.adapters.paged import PagedArrays
from kvcache.layers import attention_layers, recurrent_layers


def _setups() -> Iterator[Setup]:
    """It has no edits, and so neither guards them nor lacks room for them."""
    for setup in paged_setups():
        roomy = ["room", "reuse"] if "reuse" in setup.promises else []
        yield replace(setup, promises=["rewind", *roomy])


def _pool(setup: Setup, window: int | None, chunk: int | None) -> spec.Pool:
    size = setup.options.get("page_size", 1)
    if limit := window or chunk:
        # Each sequence has a window and may pin one, and one more is kept for a resend.
        held = (2 * setup.sequences + 1) * (-(-(limit + setup.rewind) // size) + 1)
        pages = held + -(-setup.max_batch // size) + 1
    else:
        pages = -(-setup.options.get("capacity", setup.capacity) // size)
    return spec.Pool(pages * size, size, window, chunk, setup.rewind)


class SpecCache(Adapter):
    setups = tuple(_setups())
    examples = len(setups)
    engine = f"kvcache.spec {kv.__version__}"
    enlarged_capacity = 320  # it has no buffers that grow, and its searches are slow

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._arrays = PagedArrays(setup.layers, setup.options.get("page_size", 1))
        rules = {n: (each.window, each.chunk) for n, each in attention_layers(setup.layers).items()}
        by_rule = {rule: _pool(setup, *rule) for rule in rules.values()}
        self._pools = {layer: by_rule[rule] for layer, rule in rules.items()}
        pools = list(by_rule.values())
        for layer, pool in self._pools.items():
            self._arrays.add_pool([layer], pool.size, is_state=False)
        if recurrent := recurrent_layers(setup.layers):
            pools.append(spec.StatePool(2 * setup.sequences + 2))  # and one for a pass to write
            self._arrays.add_pool(recurrent, pools[-1].size, is_state=True)
        self._cache = spec.Cache(pools)
        self._live: dict[int, spec.Sequence] = {}
        self._version = 0  # of the weights. The salt has it, as this cache cannot be cleared

    def begin(
        self, seq: int, prompt: list[int], salt: str | None = None, adapter: str | None = None
    ) -> int:
        self._live[seq] = self._cache.begin(prompt, salt=(salt, adapter, self._version))
        return len(self._live[seq])

    def step(self, feed: Feed) -> None:
        self._pass(feed, len(feed.tokens))

    def speculate(self, feed: Feed, accepted: int) -> None:
        self._pass(feed, accepted)
        self.truncate(feed.seq, feed.start + accepted)  # gives the rejected drafts' cells back

    def fork(self, seq: int, new: int) -> None:
        self._live[new] = self._live[seq].fork()

    def truncate(self, seq: int, length: int) -> None:
        try:
            self._live[seq].truncate(length)
        except spec.RewindError as error:
            raise Refused(str(error), error.nearest) from None

    def checkpoint(self, seq: int) -> None:
        self._live[seq].checkpoint()

    def release(self, seq: int) -> None:
        self._live.pop(seq).release()

    def reload_weights(self, adapter: str | None) -> None:
        self._version += 1

    def read(self, seq: int, layer: int) -> tuple[Array, Array]:
        sequence, source = self._live[seq], self._arrays.source(layer)
        pool, rows, length = self._pools[source], self._arrays.rows[source], len(sequence)
        cells = self._arrays.cells(*sequence.pages(pool), pool.first_visible(length), length)
        return rows["k"][cells], rows["v"][cells]

    def state(self, seq: int, layer: int) -> dict[str, Array]:
        return self._arrays.state(layer, self._live[seq].slots()[0])

    def length(self, seq: int) -> int:
        return len(self._live[seq])

    def used(self) -> int:
        return sum(len(self._cache.used(pool)) for pool in self._cache.pools)

    def _pass(self, feed: Feed, accepted: int) -> None:
        seq, count, arrays = self._live[feed.seq], len(feed.tokens), self._arrays
        try:
            copies = dict(zip(self._cache.pools, seq.reserve(count, states=1), strict=True))
        except spec.CacheFullError as error:
            raise Refused(str(error)) from None
        for layer, pool in self._pools.items():
            arrays.copy(layer, np.array(copies[pool], np.int64).reshape(-1, 2))
            arrays.write(layer, arrays.cells(*seq.pages(pool), len(seq), len(seq) + count), [feed])
        source, slots = seq.slots()
        for layer in arrays.states:
            arrays.advance(layer, feed.part(0, accepted), source, slots[0])
        self._cache.commit({seq: feed.tokens[:accepted]}, states={seq: slots[0]} if slots else None)
