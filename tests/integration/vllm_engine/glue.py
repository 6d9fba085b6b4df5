"""vLLM's schedulers on docs/vllm_glue.py, as a target for the oracle."""

import torch
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup

import kvcache as kv
from docs import vllm_glue
from kvcache.conformance.adapters.vllm_scheduler import FULL, WINDOW, VllmScheduler, setup_with

CHUNK = kv.Attention(1, 8, chunk=12)
EAGLE = {"drafts": 3, "lookahead": 3, "eagle": True}


def kv_cache_config(layers, blocks, page_size):
    spec = AttentionSpec(block_size=page_size, num_kv_heads=1, head_size=8, dtype=torch.float16)
    groups = [
        KVCacheGroup({str(number): spec}, vllm_glue.manager_config(layer), page_size)
        for number, layer in enumerate(layers)
    ]
    config = KVCacheConfig(blocks, [], groups)
    config.needs_kv_cache_zeroing = True
    return config


class Glue(VllmScheduler):
    setups = tuple(
        setup_with(layers, **scheduling)
        for layers in ([FULL], [FULL, WINDOW], [WINDOW], [CHUNK, FULL], [WINDOW, FULL, WINDOW])
        for scheduling in (
            {},
            EAGLE,
            {"overlap": True, "drafts": 3, "lookahead": 3, "policy": "priority", "chunk": 8},
            {"overlap": True, "stages": 2, **EAGLE},
        )
    )
    streams, may_fail = ("compute",), ()
    engine = "the kvcache glue for vLLM"

    def __init__(self, setup, oracle, cache=None):
        self.cache = cache or kv.Cache(
            setup.layers,
            setup.capacity,
            tensors="external",
            page_size=setup.block_size,
            sequences=setup.sequences,
            checkpoints=setup.checkpoints,
            max_batch=setup.max_batch,
        )
        super().__init__(setup, oracle)

    def kv_cache_config(self):
        size = self.setup.block_size
        return kv_cache_config(self.setup.layers, vllm_glue.blocks_needed(self.cache, size), size)

    def scheduler_class(self):
        return vllm_glue.adapt(super().scheduler_class(), self.cache, self.setup.block_size)

    def used(self):
        return sum(pool.used for pool in self.cache.stats().pools) + len(self.scheduler.requests)

    def audit(self):
        self.cache.check()
