"""Show each fault that is listed for vLLM's prefix manager, with vLLM alone."""

import torch
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request, RequestStatus

BLOCK = 16


def new_manager():
    spec = interface.AttentionSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32
    )
    kind = interface.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    group = interface.KVCacheGroup({"layer": spec}, kind, BLOCK)
    init_none_hash(sha256)
    return KVCacheManager(interface.KVCacheConfig(32, [], [group]), 4096, BLOCK, BLOCK)


def reused(manager, lora):
    """Run one prompt of 40 tokens, and return the length of its hit."""
    hasher = get_request_block_hasher(BLOCK, sha256)
    request = Request(
        "r", list(range(40)), SamplingParams(), None, lora_request=lora, block_hasher=hasher
    )
    manager.new_step_starts()
    blocks, hit, _ = manager.get_computed_blocks(request)
    manager.allocate_slots(request, 40 - hit, hit, blocks)
    request.num_computed_tokens, request.status = 40, RequestStatus.FINISHED_STOPPED
    manager.free(request)
    return hit


def an_adapter_reloaded_from_its_path_reuses_the_old_rows():
    """`/v1/load_lora_adapter` makes these requests, and tells the manager nothing else."""
    manager = new_manager()
    assert reused(manager, LoRARequest("tuned", 1, "/adapters/a")) == 0
    assert reused(manager, LoRARequest("tuned", 1, "/adapters/b", load_inplace=True)) == 0
    return reused(manager, LoRARequest("tuned", 1, "/adapters/b", load_inplace=True)) > 0


for fault in (an_adapter_reloaded_from_its_path_reuses_the_old_rows,):
    print("present" if fault() else "absent ", fault.__name__)
