"""An engine for a cache with external tensors. A row is a hash of its whole prefix.

So every step can check that each token sees just the rows that a cold run would give it.
"""

import itertools

import numpy as np

import kvcache as kv
from tests.support import parts_of, visible


def hashes(tokens):
    """One for each prefix, the empty one first."""
    return list(itertools.accumulate(tokens, lambda h, t: hash((h, int(t))), initial=0))


class PagedEngine:
    def __init__(self, cache):
        self.cache, self.computed, self.tables = cache, 0, {}
        self.page_size = cache.page_size
        pools = cache.stats().pools
        self.arrays = {n: np.full(pool.size, -1) for pool in pools[::-1] for n in pool.layers}
        self.states = np.full((len(cache.layers), pools[-1].size), -1)

    def step(self, batch, abort=False):
        rows = [hashes([*seq.tokens, *new]) for seq, new in batch.items()]
        with self.cache.step(batch) as step:
            for number, layer in parts_of(self.cache.layers):
                if isinstance(layer, kv.Attention):
                    self._attend(step, number, layer, batch, rows)
                elif isinstance(layer, kv.Recurrent):
                    array = self.states[number]
                    for seq, own, *slots in zip(
                        batch, rows, *step.state_slots(number), strict=True
                    ):
                        assert (array[slots[0]] if slots[0] >= 0 else 0) == own[len(seq)]
                        array[slots[1]] = own[-1]
            self.computed += len(step.tokens)
            if abort:
                step.abort()

    def prefill(self, seq):
        for piece in seq.chunks():
            self.step({seq: piece})
        return seq

    def serve(self, prompt, answer=()):
        with self.prefill(self.cache.begin(prompt)) as seq:
            for token in answer:
                self.step({seq: [token]})
        self.cache.check()
        return seq.reuse

    def _attend(self, step, number, layer, batch, rows):
        table = self.tables[number] = step.table(number)
        array, size = self.arrays[number], self.page_size
        array[table.copies[:, 1]] = array[table.copies[:, 0]]
        array[table.slots] = [
            h for s, own in zip(batch, rows, strict=True) for h in own[len(s) + 1 :]
        ]
        for seq, own, pages in zip(batch, rows, table.pages, strict=True):
            cells, mine = (pages[:, None] * size + np.arange(size)).ravel(), step.rows(seq)
            keys, expected = [*seq.positions, *step.positions[mine]], np.array(own[1:])
            masks = visible(layer, step.positions[mine], keys)
            for (first, stop), mask in zip(table.visible.T[mine], masks, strict=True):
                assert np.array_equal(array[cells[first:stop]], expected[mask])
