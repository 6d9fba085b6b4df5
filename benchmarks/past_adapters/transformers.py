"""The block allocators of transformers' continuous batching, from 5.14 to 5.17."""

import numpy as np
import transformers
from transformers.generation.continuous_batching import cache_manager

from kvcache import Attention
from kvcache.conformance import Adapter, Refused, Setup

_FULL, _WINDOW = Attention(1, 8), Attention(1, 8, window=6)


class Allocators(Adapter):
    """It plays `PagedAttentionCache`, and keeps the rows where the allocators say."""

    setups = tuple(Setup(layers, 64) for layers in ([_FULL], [_WINDOW], [_FULL, _WINDOW]))
    engine = f"transformers {transformers.__version__}"
    empty_sequences = False

    def __init__(self, setup):
        super().__init__(setup)
        size = setup.block_size
        self.blocks = len(setup.layers) * setup.capacity // size
        self.manager = cache_manager.BlockManager(self.blocks, size, tp_on=False)
        self.sentinel = self.blocks * size  # the slot after it takes the writes that are not kept
        self.allocators = [
            cache_manager.SlidingAttentionCacheAllocator(
                number, size, layer.window, self.sentinel, self.sentinel + 1
            )
            if layer.window
            else cache_manager.FullAttentionCacheAllocator(number, size, allow_block_sharing=False)
            for number, layer in enumerate(setup.layers)
        ]
        self.rows = np.zeros((self.sentinel + 2, 2, 1, 8))
        self.lengths = {}

    def begin(self, seq):
        self.lengths[seq] = 0

    def step(self, feed):
        name, count, size = str(feed.seq), len(feed.tokens), self.setup.block_size
        new = -(-(feed.start + count) // size) - -(-feed.start // size)
        if new * len(self.allocators) > self.manager.num_free_blocks:
            raise Refused("no free blocks")
        for layer, allocator in enumerate(self.allocators):
            allocator.allocate_blocks(new, name, self.manager)
            slots = allocator.get_write_indices(name, feed.start, count)
            self.rows[slots] = np.stack([feed.k[layer], feed.v[layer]], axis=1)
        self.lengths[feed.seq] += count

    def release(self, seq):
        if self.lengths.pop(seq):
            for allocator in self.allocators:
                allocator.free_blocks(str(seq), self.manager)

    def read(self, seq, layer):
        rows = self.rows[self.allocators[layer].get_read_indices(str(seq), self.lengths[seq], 0)]
        return rows[:, 0], rows[:, 1]

    def used(self):
        return self.blocks - self.manager.num_free_blocks
