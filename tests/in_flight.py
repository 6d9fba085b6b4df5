"""An engine that reserves and commits. A row or a state is a hash of its whole prefix."""

import numpy as np

import kvcache as kv
from tests.paged import hashes
from tests.support import visible

GARBAGE = -1


class Flight:
    def __init__(self, cache):
        self.cache, self.pools = cache, cache.stats().pools
        self.arrays = [np.full(pool.size, GARBAGE) for pool in self.pools]
        self.states = int(self.pools[-1].kind == "recurrent")

    def reserve(self, seq, count):
        """Make the copies, and spoil every reserved cell, as a rejected draft would."""
        copies = seq.reserve(count, states=self.states)
        for pool, array, pairs in zip(self.pools, self.arrays, copies, strict=True):
            array[pairs[:, 1]] = array[pairs[:, 0]]
            if pool.kind == "recurrent":
                array[seq.slots()[1]] = GARBAGE
            elif seq.reserved:
                reserved = range(len(seq), len(seq) + seq.reserved)
                array[self.cache.table(pool.layers[0], {seq: reserved}).slots] = GARBAGE

    def run(self, seq, new):
        """One pass, which checks all that it reads, and its commit."""
        self.reserve(seq, len(new))
        start, rows, states = len(seq), np.array(hashes([*seq.tokens, *new])), {}
        for pool, array in zip(self.pools, self.arrays, strict=True):
            if pool.kind == "recurrent":
                source, (slot, *_) = seq.slots()
                assert (array[source] if source >= 0 else 0) == rows[start]
                array[slot], states = rows[-1], {seq: slot}
            else:
                self._attend(pool.layers[0], array, seq, range(start, start + len(new)), rows[1:])
        self.cache.commit({seq: new}, states=states)
        return seq

    def serve(self, prompt):
        with self.cache.begin(prompt) as seq:
            for piece in seq.chunks():
                self.run(seq, piece)
        return seq.reuse

    def _attend(self, number, array, seq, indices, rows):
        table, layer = self.cache.table(number, {seq: indices}), self.cache.layers[number]
        size = self.cache.page_size
        array[table.slots] = rows[indices.start :]
        cells = (table.pages[0, :, None] * size + np.arange(size)).ravel()
        layer = layer.attention if isinstance(layer, kv.Parallel) else layer
        masks = visible(layer, indices, range(indices.stop))
        for (first, stop), mask in zip(table.visible.T, masks, strict=True):
            assert np.array_equal(array[cells[first:stop]], rows[mask])
