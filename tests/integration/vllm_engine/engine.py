"""The loop of vLLM's engine: plan passes ahead, and hand their outputs back in order."""

import itertools
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from vllm import config as configs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus

import kvcache as kv
from docs import vllm_glue
from tests.integration.vllm_engine.worker import PAGE, Text, Worker

FULL, WINDOW, CHUNK = (
    kv.Attention(1, 8),
    kv.Attention(1, 8, window=40),
    kv.Attention(1, 8, chunk=48),
)
LONGEST = 4096

kv_cache_utils.init_none_hash(sha256)


@dataclass(frozen=True)
class Settings:
    layers: tuple = (FULL,)
    capacity: int = 64_000
    sequences: int = 8
    checkpoints: int = 32
    budget: int = 128
    """Tokens in a pass."""
    asynchronous: bool = True
    stages: int = 1
    drafts: int = 0
    lookahead: int = 0
    eagle: bool = False
    policy: str = "fcfs"
    seed: int = 0

    @property
    def depth(self):
        """Passes in flight."""
        return self.stages + self.asynchronous

    def cache(self, **changes):
        settings = {
            "tensors": "external",
            "page_size": PAGE,
            "sequences": self.sequences,
            "checkpoints": self.checkpoints,
            "max_batch": self.budget,
        }
        return kv.Cache(self.layers, self.capacity, **settings | changes)


def vllm_config(settings):
    """What a scheduler reads of a `VllmConfig`. A real one needs a model and a device."""
    cache_config = configs.CacheConfig(block_size=PAGE, enable_prefix_caching=True)
    cache_config.num_gpu_blocks = 1
    model = SimpleNamespace(max_model_len=LONGEST, runner_type="generate", multimodal_config=None)
    flags = ["uses_mrope", "is_encoder_decoder", "is_diffusion", "return_sampling_mask"]
    vars(model).update(dict.fromkeys([*flags, "supports_multimodal_inputs"], False))
    unused = ["lora", "kv_events", "ec_events", "kv_transfer", "ec_transfer", "speculative"]
    return SimpleNamespace(
        **{f"{name}_config": None for name in [*unused, "watermark"]},
        model_config=model,
        cache_config=cache_config,
        scheduler_config=configs.SchedulerConfig(
            max_model_len=LONGEST,
            is_encoder_decoder=False,
            max_num_seqs=settings.sequences,
            max_num_batched_tokens=settings.budget,
            async_scheduling=settings.asynchronous,
            policy=settings.policy,
            pp_microbatch_min_tokens=settings.budget // 2,
        ),
        parallel_config=SimpleNamespace(
            pipeline_parallel_size=settings.stages,
            data_parallel_size=1,
            data_parallel_index=0,
            decode_context_parallel_size=1,
            enable_fault_tolerance=False,
        ),
        observability_config=configs.ObservabilityConfig(),
        profiler_config=SimpleNamespace(profiler=None),
        aux_output_config=SimpleNamespace(enabled=False),
        ec_manager_config=SimpleNamespace(get_encoder_cache_manager_obj=lambda: None),
        is_mm_encoder_only=False,
        num_scheduled_spec_tokens=settings.drafts,
        num_lookahead_tokens=settings.lookahead,
        num_prefill_lookahead_tokens=int(settings.eagle),
        num_hash_lookahead_tokens=int(settings.eagle),
        max_concurrent_batches=settings.depth,
        max_in_flight_tokens=settings.depth * settings.budget,
    )


def kv_cache_config(layers, blocks):
    spec = AttentionSpec(block_size=PAGE, num_kv_heads=1, head_size=8, dtype=torch.float16)
    groups = [
        KVCacheGroup({str(number): spec}, vllm_glue.manager_config(layer), PAGE)
        for number, layer in enumerate(layers)
    ]
    config = KVCacheConfig(blocks, [], groups)
    config.needs_kv_cache_zeroing = True
    return config


class Engine:
    """Runs on `cache`, or without one on vLLM's own manager, with as many blocks."""

    def __init__(self, settings, cache=None, config=None):
        self.settings, self.cache = settings, cache
        blocks = vllm_glue.blocks_needed(cache or settings.cache(), PAGE)
        scheduler_class = AsyncScheduler if settings.asynchronous else Scheduler
        if cache:
            scheduler_class = vllm_glue.adapt(scheduler_class, cache, PAGE)
        no_grammar = SimpleNamespace(
            accept_tokens=lambda request, tokens: True,
            trim_spec_tokens=lambda request, tokens: tokens,
        )
        layout, config = kv_cache_config(settings.layers, blocks), config or vllm_config(settings)
        self.scheduler = scheduler_class(config, layout, no_grammar, PAGE, collect_stats=True)
        self.scheduler.max_num_encoder_input_tokens = LONGEST
        self.scheduler.encoder_cache_manager = EncoderCacheManager(LONGEST)
        self._salts, self._numbers, self._in_flight = {}, itertools.count(), deque()
        self.worker = Worker(settings, blocks, self._salts)
        self.counts, self.unfinished = self.worker.counts, []
        self._allocated = set()  # the requests that have blocks for the pass being planned
        self._watch_preemptions()

    def submit(self, prompt, length, sampling=None, **options):
        number = next(self._numbers)
        request = Request(
            str(number),
            list(prompt),
            SamplingParams(max_tokens=length, ignore_eos=True, **sampling or {}),
            None,
            arrival_time=number,
            block_hasher=kv_cache_utils.get_request_block_hasher(PAGE, sha256),
            **options,
        )
        self.scheduler.add_request(request)
        self._salts[request.request_id] = request.cache_salt
        self.unfinished.append(request)
        return request

    def cancel(self, request):
        self.counts["cancels in flight"] += request.num_in_flight_tokens > 0
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """Plan a pass, and collect the oldest if it is due. Returns the requests that ended."""
        self._allocated.clear()
        plan = self.scheduler.schedule()
        self.counts["passes"] += 1
        assert self.counts["passes"] < 10_000, "the scheduler is stuck"
        self._in_flight.append((plan, self.worker.run(plan)))
        busy = sum(bool(each.num_scheduled_tokens) for each, _ in self._in_flight)
        self.counts["full pipelines"] += busy == self.settings.depth
        if len(self._in_flight) == self.settings.depth:
            plan, output = self._in_flight.popleft()
            self.scheduler.update_from_output(plan, output)
            if self.settings.drafts and not self.settings.asynchronous:
                drafts = [list(self.worker.slots[name].drafts) for name in output.req_ids]
                self.scheduler.update_draft_token_ids(DraftTokenIds(output.req_ids, drafts))
        ended = [request for request in self.unfinished if request.is_finished()]
        for request in ended:
            self.unfinished.remove(request)
            self._judge(request)
        return ended

    def finish(self):
        while self.unfinished:
            self.step()

    def hit(self, prompt, **options):
        """Serve a request to its end, and return how many of its tokens were reused."""
        request = self.submit(prompt, 4, **options)
        self.finish()
        return self.worker.hits[request.request_id]

    def _judge(self, request):
        answer = list(request.output_token_ids)
        is_cancelled = request.status == RequestStatus.FINISHED_ABORTED
        text = Text(request, request.prompt_token_ids, request.cache_salt)
        length = len(answer) if is_cancelled else request.max_tokens
        self.counts["answers"] += 1
        self.counts["wrong answers"] += answer != text.cold_answer(self.settings.layers, length)

    def _watch_preemptions(self):
        """Count them, and those of requests that had been given blocks for the same pass."""
        scheduler, manager = self.scheduler, self.scheduler.kv_cache_manager
        allocate, preempt = manager.allocate_slots, scheduler._preempt_request

        def allocate_slots(request, *args, **kwargs):
            if (blocks := allocate(request, *args, **kwargs)) is not None:
                self._allocated.add(request)
            return blocks

        def preempt_request(request, *args, **kwargs):
            self.counts["preemptions"] += 1
            self.counts["preemptions in flight"] += request.num_in_flight_tokens > 0
            self.counts["preemptions from the same pass"] += request in self._allocated
            preempt(request, *args, **kwargs)

        manager.allocate_slots, scheduler._preempt_request = allocate_slots, preempt_request
