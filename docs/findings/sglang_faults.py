"""Show each fault that is listed for SGLang, with SGLang alone.

The calls are those of its scheduler without overlap, and its own `PrefillAdder` cuts the chunks.
"""

from array import array
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder
from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.common import checkpoint_kv_cache, release_kv_cache
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

PAGE, CHUNKED_PREFILL_SIZE, SLOTS = 64, 256, 8192
MODEL = SimpleNamespace(
    is_encoder_decoder=False, vocab_size=1000, token_id_vocab_size=1000, hf_text_config=None
)


def hybrid_tree(arguments):
    shape = Mamba2StateShape.create_full_rank(
        tp_world_size=1, intermediate_size=1, state_size=4, conv_kernel=2
    )
    pool = HybridReqToTokenPool(
        size=4,
        mamba_size=32,
        mamba_spec_state_size=0,
        row_width=1024,
        device="cpu",
        enable_memory_saver=False,
        cache_params=Mamba2CacheParams(shape=shape, layers=[1]),
        mamba_layer_ids=[1],
        enable_mamba_extra_buffer=True,
        enable_overlap_schedule=False,
    )
    rows = MHATokenToKVPool(SLOTS, PAGE, torch.float32, 1, 8, 1, "cpu", False)
    allocator = PagedTokenToKVPoolAllocator(SLOTS, PAGE, torch.float32, "cpu", rows, False)
    allocator.state = pool.state
    params = registry.CacheInitParams(False, pool, allocator, PAGE, enable_mamba_extra_buffer=True)
    return registry.create_tree_cache(
        registry.TreeCacheBuildContext(
            arguments, params, False, True, False, False, None, MODEL, 1, 0, None
        )
    )


def request(tokens, answer):
    return Req(str(tokens), "", array("q", tokens), SamplingParams(max_new_tokens=answer))


def next_chunk(tree, req, running, mixed):
    """One pass of the scheduler, for one chunk of `req`."""
    pool, allocator = tree.req_to_token_pool, tree.token_to_kv_pool_allocator
    decodes = running.batch_size() if mixed else 0
    adder = PrefillAdder(PAGE, tree, allocator, running, 0.7, 16384, CHUNKED_PREFILL_SIZE, decodes)
    if req.kv.holds_kv:
        req.init_next_round_input()
        adder.add_chunked_req(req)
    else:
        req.init_next_round_input(tree)
        adder.add_one_req(req, has_chunked_req=False, truncation_align_size=None)
    assert adder.can_run_list == [req]
    batch = ScheduleBatch.init_new([req], pool, allocator, tree, MODEL, SpeculativeAlgorithm.NONE)
    batch.prepare_for_extend()
    if decodes:
        running.prepare_for_decode()
        batch.mix_with_running(running)
        running.reqs[0].output_ids.append(1)
    return batch


def hit_and_its_state(arguments, mixed):
    """How long a resent prompt's hit is, and how many tokens the state it gets has taken in."""
    tree, other = hybrid_tree(arguments), request(range(900, 910), 100)
    running = next_chunk(tree, other, ScheduleBatch(reqs=[]), mixed)
    other.output_ids.append(1)
    checkpoint_kv_cache(other, tree)

    first, taken_in = request(range(700), 1), {}
    while True:
        batch = next_chunk(tree, first, running, mixed)
        if batch.mamba_track_mask[0]:
            taken_in[int(batch.mamba_track_indices[0])] = first.kv.mamba_last_track_seqlen
        if first.extend_end == 700:
            break
        checkpoint_kv_cache(first, tree)
    first.output_ids.append(1)
    first.finished_reason = FINISH_LENGTH(1)
    release_kv_cache(first, tree, checkpoint=True)

    again = request(range(700), 1)
    again.init_next_round_input(tree)
    return again.prefix_len, taken_in[int(again.kv.mamba_cow_src_index)]


def a_mixed_chunk_files_a_mamba_state_under_a_shorter_prefix():
    """One decode leaves 255 tokens for a chunk, so the snapshots after it are off the pages."""
    with get_context().override_server_args(
        device="cpu",
        attention_backend="torch_native",
        page_size=PAGE,
        chunked_prefill_size=CHUNKED_PREFILL_SIZE,
        disable_overlap_schedule=True,
        mamba_radix_cache_strategy="extra_buffer",
        _mamba_cache_chunk_size=64,
    ) as arguments:
        assert hit_and_its_state(arguments, mixed=False) == (640, 640)
        return hit_and_its_state(arguments, mixed=True) == (576, 639)


with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):  # that needs a GPU
    for fault in (a_mixed_chunk_files_a_mamba_state_under_a_shorter_prefix,):
        print("present" if fault() else "absent ", fault.__name__)
