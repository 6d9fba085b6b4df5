"""vLLM's prefix manager, from 0.17 to 0.31."""

import importlib.metadata
import inspect
import math
from unittest import mock

from kvcache import Attention

_version = importlib.metadata.version
with mock.patch("importlib.metadata.version", lambda n: "0.35.0" if n == "vllm" else _version(n)):
    from kvcache.conformance.adapters import vllm as pinned  # it refuses any other release
core, interface, torch = pinned.core, pinned.interface, pinned.torch


def _call(function, **arguments):
    """Call it with those of the arguments that it has in this release."""
    known = inspect.signature(function).parameters
    return function(**{name: value for name, value in arguments.items() if name in known})


def group(number, layer, block_size, drafts):
    return interface.KVCacheGroupSpec([f"layer {number}"], _spec(layer, block_size, drafts))


def _spec(layer, block_size, drafts):
    if not isinstance(layer, Attention):
        return interface.MambaSpec(
            block_size=block_size,
            shapes=((4,),),
            dtypes=(torch.float32,),
            mamba_cache_mode="align",
            num_speculative_blocks=drafts,
        )
    sizes = {"block_size": block_size, "num_kv_heads": 1, "head_size": layer.head_dim}
    kind = interface.SlidingWindowSpec if layer.window else interface.FullAttentionSpec
    return kind(**sizes, dtype=torch.float32, sliding_window=layer.window)


class Manager(core.KVCacheManager):
    def get_computed_blocks(self, request):
        """Older releases do not give the third value."""
        return (*super().get_computed_blocks(request), 0)[:3]

    def allocate_slots(self, request, count, hit=0, blocks=None, **options):
        """Older releases take a hit only together with new tokens."""
        if count:
            return super().allocate_slots(request, count, hit, blocks, **options)
        self.coordinator.allocate_new_computed_blocks(request.request_id, blocks.blocks, hit, 0)
        return blocks


class Vllm(pinned.Vllm):
    engine = f"vLLM {_version('vllm')}"

    def _new_manager(self, blocks):
        groups = [
            group(number, layer, size, self.setup.rewind)
            for number, (layer, size) in enumerate(zip(self.setup.layers, self.sizes, strict=True))
        ]
        config = _call(
            interface.KVCacheConfig,
            num_blocks=blocks,
            kv_cache_tensors=[],
            kv_cache_groups=groups,
            prefix_cache_retention_interval=self.setup.options["retention_interval"],
        )
        return _call(
            Manager,
            kv_cache_config=config,
            max_model_len=4096,
            scheduler_block_size=math.lcm(*self.sizes),
            hash_block_size=self.setup.block_size,
        )

    def _copy_blocks(self):
        if hasattr(self.manager, "take_kv_cache_block_copies"):
            super()._copy_blocks()
