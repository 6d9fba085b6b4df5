"""Show each fault that is listed for vLLM's scheduler, with vLLM alone. It needs no GPU."""

from types import SimpleNamespace

import torch
from vllm import config as configs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

BLOCK, WINDOW, NULL_BLOCK = 16, 128, 0
FULL = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
SLIDING = ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(sliding_window=WINDOW))


class Config(SimpleNamespace):
    """In place of those that need a model. What is not given is off."""

    def __getattr__(self, name):
        return None


def new_scheduler(managers, blocks, policy="fcfs", transfer=None):
    cache = configs.CacheConfig(block_size=BLOCK, enable_prefix_caching=True)
    cache.num_gpu_blocks = blocks
    kinds = "pipeline", "data", "tensor", "decode_context", "prefill_context"
    config = Config(
        model_config=Config(max_model_len=256, runner_type="generate"),
        cache_config=cache,
        scheduler_config=configs.SchedulerConfig(
            max_model_len=256, is_encoder_decoder=False, async_scheduling=True, policy=policy
        ),
        parallel_config=Config(**{f"{k}_parallel_size": 1 for k in kinds}, data_parallel_index=0),
        kv_transfer_config=transfer,
        observability_config=configs.ObservabilityConfig(),
        profiler_config=Config(),
        aux_output_config=Config(),
        ec_manager_config=Config(get_encoder_cache_manager_obj=lambda: None),
        num_scheduled_spec_tokens=0,
        num_lookahead_tokens=0,
        num_prefill_lookahead_tokens=0,
        num_hash_lookahead_tokens=0,
        num_reprefillable_tokens=0,
        max_concurrent_batches=2,
        max_in_flight_tokens=4096,
    )
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float16)
    groups = [KVCacheGroup({str(n): spec}, manager, BLOCK) for n, manager in enumerate(managers)]
    no_grammar = Config(accept_tokens=lambda request, tokens: True)
    return AsyncScheduler(config, KVCacheConfig(blocks, [], groups), no_grammar, BLOCK)


def submit(scheduler, name, prompt, priority=0, **extra_args):
    hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
    sampling = SamplingParams(max_tokens=8, extra_args=extra_args)
    scheduler.add_request(
        Request(name, prompt, sampling, None, priority=priority, block_hasher=hasher)
    )


def step(scheduler, transfers=None):
    """Plan a pass, and report it done. Each request that has computed all its tokens samples 7."""
    plan = scheduler.schedule()
    names = list(plan.num_scheduled_tokens)
    sampled = [[] if scheduler.requests[name].is_prefill_chunk else [7] for name in names]
    output = ModelRunnerOutput(names, sampled, kv_connector_output=transfers)
    scheduler.update_from_output(plan, output)
    return plan


def a_chunk_that_is_preempted_from_its_own_pass_is_reused():
    """With `--scheduling-policy priority` and a `--long-prefill-token-threshold`."""

    def reuses_more_than_was_computed(policy):
        scheduler, prompt = new_scheduler([FULL], 1 + 12, policy), list(range(1000, 1160))
        scheduler.scheduler_config.long_prefill_token_threshold = 32
        scheduler.adaptive_long_prefill_threshold = False
        submit(scheduler, "patient", prompt, priority=1)
        submit(scheduler, "short", [5])  # a prompt that is alone is not cut so small
        computed = step(scheduler).num_scheduled_tokens["patient"]
        for number in range(40):
            if number == 2:  # it wants a second block just as the last chunk has taken the rest
                submit(scheduler, "urgent", list(range(2000, 2000 + BLOCK)))
            plan = step(scheduler)
            for new in plan.scheduled_new_reqs:
                if new.req_id == "patient":
                    return new.num_computed_tokens > computed
            computed += plan.num_scheduled_tokens.get("patient", 0)
        return False

    return reuses_more_than_was_computed("priority") and not reuses_more_than_was_computed("fcfs")


def a_prompt_that_is_loaded_whole_attends_to_the_null_block():
    """The scheduler's side of `NixlConnector` opens no socket."""

    def reads_null_block(length):
        transfer = configs.KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_consumer")
        scheduler = new_scheduler([FULL, SLIDING], 64, transfer=transfer)
        remote = {"do_remote_prefill": True, "remote_block_ids": [[1], [2]], "remote_port": 0}
        remote |= {"remote_engine_id": "p", "remote_request_id": "r", "remote_host": "127.0.0.1"}
        submit(scheduler, "r", list(range(length)), kv_transfer_params=remote)
        step(scheduler, KVConnectorOutput(finished_recving={"r"}))
        (new,) = scheduler.schedule().scheduled_new_reqs
        assert new.num_computed_tokens == length - 1
        return new.block_ids[1][(length - WINDOW) // BLOCK] == NULL_BLOCK  # of the first row seen

    return [length for length in range(130, 170) if reads_null_block(length)] == [143, 159]


kv_cache_utils.init_none_hash(sha256)
for fault in (
    a_chunk_that_is_preempted_from_its_own_pass_is_reused,
    a_prompt_that_is_loaded_whole_attends_to_the_null_block,
):
    print("present" if fault() else "absent ", fault.__name__)
