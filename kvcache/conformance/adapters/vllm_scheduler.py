"""vLLM's `Scheduler` and `AsyncScheduler` on its own manager, in the loop of its engine core."""

import collections
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from kvcache._util.extras import require
from kvcache.conformance.adapter import Refused, Setup
from kvcache.conformance.adapters import vllm, vllm_connectors
from kvcache.conformance.adapters.vllm_worker import Worker
from kvcache.conformance.schedulers.adapter import SchedulerAdapter
from kvcache.conformance.schedulers.oracle import Oracle
from kvcache.layers import Attention, Layer, Recurrent, recurrent_layers

configs, outputs, multimodal, encoder, synchronous, asynchronous = (
    require(f"vllm.{name}", "vllm")
    for name in (
        *("config", "v1.outputs", "multimodal.inputs", "v1.core.encoder_cache_manager"),
        *("v1.core.sched.scheduler", "v1.core.sched.async_scheduler"),
    )
)

FULL, WINDOW, MAMBA = Attention(1, 8), Attention(1, 8, window=7), Recurrent({"state": (4,)})


def setup_with(layers: Sequence[Layer], **options: Any) -> Setup:
    """Each layer is a KV cache group. The options, which are all off by default:

    - `overlap`: asynchronous scheduling; `stages`: of a pipeline; `policy`: "priority".
    - `chunk`: the most tokens of one prompt in a pass; `admit_early`: before all of it would fit.
    - `retention`: the interval at which windows and states are kept for reuse; None for all.
    - `drafts`: how many a step verifies; `lookahead`: how many more rows the drafter writes;
      `eagle`: its rows depend on the next token.
    - `block_sizes`: of the groups, which are then hashed in units of `hash_size`.
    - `connector`: "remote" or "offloading", with `held_back`, `offloading` and `on_failure`.
    """
    promises = [] if options.get("on_failure") == "fail" else ["room"]
    without = () if "connector" in options else ("fail",)
    return Setup(layers, 80, options=options, promises=promises, without=without)


_MODELS: list[list[Layer]] = [[FULL], [FULL, WINDOW], [FULL, MAMBA]]
_CROWDED = {"policy": "priority", "chunk": 8, "admit_early": True, "retention": None}
_EAGLE = {"drafts": 3, "lookahead": 3, "eagle": True}
_SCHEDULING: list[dict[str, Any]] = [
    {},
    {"overlap": True},
    {"drafts": 2, **_CROWDED},
    {"overlap": True, **_EAGLE},
    {"overlap": True, "stages": 2, **_CROWDED},
]
_REMOTE: dict[str, Any] = {"connector": "remote"}
_OFFLOADING: dict[str, Any] = {"connector": "offloading"}
_CHUNKS = {"offloading": {"blocks_per_chunk": 2, "offload_prompt_only": False}}


class VllmScheduler(SchedulerAdapter):
    setups = (
        *(setup_with(layers, **scheduling) for layers in _MODELS for scheduling in _SCHEDULING),
        setup_with([FULL, WINDOW], overlap=True, block_sizes=(8, 4)),
        setup_with([FULL, MAMBA], overlap=True, block_sizes=(8, 8), hash_size=4),
        *(
            setup_with(layers, **scheduling, **connector)
            for layers, connector in (
                ([FULL], _REMOTE),
                ([FULL, WINDOW], _REMOTE | {"held_back": 1}),
                ([FULL], _OFFLOADING),
                ([FULL, WINDOW], _OFFLOADING),
            )
            for scheduling in (_SCHEDULING[0], _SCHEDULING[1], _SCHEDULING[3] | _CROWDED)
        ),
        setup_with([FULL, WINDOW], **_REMOTE),
        setup_with([FULL], overlap=True, **_REMOTE, on_failure="fail"),
        setup_with([FULL, WINDOW], overlap=True, **_CROWDED, **_OFFLOADING, **_CHUNKS),
        setup_with([FULL, MAMBA], overlap=True, **_OFFLOADING),
    )
    streams = "compute", "load", "store"
    may_fail = "load", "store"
    not_driven = "its model runner", "structured output", "the sending side of a remote prefill"
    examples = 10 * len(setups)
    engine = f"{vllm.Vllm.engine}'s scheduler"

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        super().__init__(setup, oracle)
        self.options = options = setup.options
        self.worker = Worker(setup, oracle)
        self.depth = options.get("stages", 1) + options.get("overlap", False)
        self.hash_size = options.get("hash_size", math.gcd(*self.worker.sizes))
        vllm.utils.init_none_hash(sha256 := vllm.hashing.get_hash_fn_by_name("sha256"))
        self.hasher = self.build_hasher(sha256)
        config, layout = self.vllm_config(), self.kv_cache_config()
        self.scheduler = self.build_scheduler(config, layout)
        # Without a real model, it would have no room for images.
        self.scheduler.max_num_encoder_input_tokens = setup.capacity
        self.scheduler.encoder_cache_manager = encoder.EncoderCacheManager(setup.capacity)
        self.connector: Any = None
        if options.get("connector") == "remote":
            self.connector = vllm_connectors.RemotePrefill(oracle, self.worker)
        elif options.get("connector") == "offloading":
            self.connector = vllm_connectors.Offloading(oracle, self.worker, config, layout)
        self.in_flight: collections.deque[tuple[Any, Any, Any]] = collections.deque()
        self.must_collect = False
        self.lora_ids: dict[str, int] = {}
        self.lora_versions: collections.Counter[str] = collections.Counter()

    # Building it

    def vllm_config(self) -> Any:
        """What a scheduler reads of a `VllmConfig`. A real one needs a model and a device."""
        setup, options = self.setup, self.options
        longest, drafts = setup.capacity * 2 // 3 + 9, options.get("drafts", 0)
        eagle = int(options.get("eagle", False))
        cache = configs.CacheConfig(block_size=self.worker.sizes[0], enable_prefix_caching=True)
        cache.num_gpu_blocks, cache.prefix_match_unit = 1, options.get("hash_size")
        cache.prefix_cache_retention_interval = options.get("retention", 0)
        scheduling = configs.SchedulerConfig(
            max_model_len=longest,
            is_encoder_decoder=False,
            max_num_seqs=setup.sequences,
            max_num_batched_tokens=setup.max_batch,
            async_scheduling=options.get("overlap", False),
            policy=options.get("policy", "fcfs"),
            long_prefill_token_threshold=options.get("chunk", 0),
            scheduler_reserve_full_isl=not options.get("admit_early"),
        )
        scheduling.pp_microbatch_min_tokens = setup.max_batch // 2
        kinds = ("data", "tensor", "decode_context", "prefill_context")
        return _Unset(
            model_config=_Unset(max_model_len=longest, runner_type="generate", model="oracle"),
            cache_config=cache,
            scheduler_config=scheduling,
            parallel_config=_Unset(
                **{f"{kind}_parallel_size": 1 for kind in kinds},
                world_size=1,
                local_world_size=1,
                pipeline_parallel_size=options.get("stages", 1),
                data_parallel_index=0,
                rank=0,
            ),
            lora_config=_Unset(max_loras=setup.adapters),
            kv_transfer_config=vllm_connectors.transfer_config(setup)
            if "connector" in options
            else None,
            observability_config=configs.ObservabilityConfig(),
            profiler_config=_Unset(),
            aux_output_config=_Unset(),
            ec_manager_config=_Unset(get_encoder_cache_manager_obj=lambda: None),
            num_scheduled_spec_tokens=drafts,
            num_lookahead_tokens=options.get("lookahead", 0),
            num_prefill_lookahead_tokens=eagle,
            num_hash_lookahead_tokens=eagle,
            max_concurrent_batches=self.depth,
            max_in_flight_tokens=self.depth * setup.max_batch,
        )

    def kv_cache_config(self) -> Any:
        """The longest request fits alone, and two seldom fit together."""
        setup, drafts = self.setup, self.options.get("drafts", 0)
        pairs = list(enumerate(zip(setup.layers, self.worker.sizes, strict=True)))
        groups = [vllm.group(number, layer, size, drafts) for number, (layer, size) in pairs]
        shares = [1 if layer == FULL else 0.5 if layer == MAMBA else 0.7 for layer in setup.layers]
        blocks = sum(int(shares[number] * setup.capacity / size) for number, (_, size) in pairs)
        layout = vllm.interface.KVCacheConfig(1 + blocks, [], groups)
        layout.prefix_cache_retention_interval = self.options.get("retention", 0)
        layout.needs_kv_cache_zeroing = bool(recurrent_layers(setup.layers))
        return layout

    def build_hasher(self, hash_function: Any) -> Any:
        lookahead = int(self.options.get("eagle", False))
        return vllm.utils.get_request_block_hasher(self.hash_size, hash_function, lookahead)

    def scheduler_class(self) -> Any:
        is_async = self.options.get("overlap")
        return asynchronous.AsyncScheduler if is_async else synchronous.Scheduler

    def build_scheduler(self, config: Any, layout: Any, **more: Any) -> Any:
        no_grammar = SimpleNamespace(
            accept_tokens=lambda request, tokens: True,
            trim_spec_tokens=lambda request, tokens: tokens,
        )
        block_size = math.lcm(*self.worker.sizes)
        return self.scheduler_class()(
            config, layout, no_grammar, block_size, self.hash_size, **more
        )

    # Running it

    def submit(
        self,
        request: int,
        prompt: list[int],
        max_tokens: int,
        salt: str | None = None,
        adapter: str | None = None,
        media: Any = (),
        priority: int = 0,
        stop_token: int | None = None,
    ) -> None:
        stops = [] if stop_token is None else [stop_token]
        images = [
            multimodal.MultiModalFeatureSpec(  # a real digest settles the span's length
                data=None,
                modality="image",
                identifier=f"{digest}/{stop - start}",
                mm_position=multimodal.PlaceholderRange(start, stop - start),
            )
            for start, stop, digest in media
        ]
        self.scheduler.add_request(
            vllm.requests.Request(
                str(request),
                prompt,
                vllm.sampling.SamplingParams(max_tokens=max_tokens, stop_token_ids=stops),
                None,
                arrival_time=request,
                mm_features=images,
                lora_request=adapter and self._lora(adapter),
                cache_salt=salt,
                priority=priority,
                block_hasher=self.hasher,
            )
        )

    def _lora(self, name: str) -> Any:
        """New weights come from a new path, as vLLM's server asks."""
        number = self.lora_ids.setdefault(name, len(self.lora_ids) + 1)
        return vllm.lora.LoRARequest(name, number, f"/{name}/{self.lora_versions[name]}")

    def cancel(self, request: int) -> None:
        self.scheduler.finish_requests(str(request), vllm.requests.RequestStatus.FINISHED_ABORTED)

    def tick(self) -> None:
        """Half of `EngineCore.step_with_batch_queue`, since aborts come in between the halves."""
        if self.must_collect or not self.should_schedule():
            self.collect()
        else:
            self.launch(self.scheduler.schedule())

    def launch(self, plan: Any) -> None:
        if self.connector:
            self.connector.before_forward(plan)
        task = self.oracle.launch(lambda: self.worker.run(plan))
        self.in_flight.append((plan, task, self.connector and self.connector.after_forward(plan)))
        self.must_collect = len(self.in_flight) == self.depth

    def should_schedule(self) -> bool:
        return bool(self.scheduler.should_schedule())

    def collect(self) -> None:
        self.must_collect = False
        if not self.in_flight:
            return
        plan, task, transfers = self.in_flight.popleft()
        names = list(plan.num_scheduled_tokens)
        sampled = [list(tokens) for tokens in task.result()] if names else []
        output = self.runner_output(names, sampled, transfers)
        for batch in self.scheduler.update_from_output(plan, output).values():
            for each in batch.outputs:
                error = "it failed" if str(each.finish_reason) == "error" else None
                self.oracle.reply(int(each.request_id), each.new_token_ids, each.finished, error)
        if self.options.get("drafts") and not self.options.get("overlap"):
            drafts = [list(self.worker.slots[name].drafts) for name in names]
            self.scheduler.update_draft_token_ids(outputs.DraftTokenIds(names, drafts))

    def runner_output(self, names: list[str], sampled: list[list[int]], transfers: Any) -> Any:
        return outputs.ModelRunnerOutput(
            req_ids=names, sampled_token_ids=sampled, kv_connector_output=transfers
        )

    def reload_weights(self, adapter: str | None) -> None:
        """For the model, as a pause that keeps the requests and clears the caches."""
        if adapter:
            self.lora_versions[adapter] += 1
            return
        while self.in_flight:
            self.collect()
        self.oracle.synchronize()
        try:
            self.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        except RuntimeError as error:  # while a transfer holds blocks
            raise Refused(str(error)) from error

    def used(self) -> int:
        pool = self.scheduler.kv_cache_manager.block_pool
        blocks = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
        return int(blocks + len(self.scheduler.requests) + len(self.in_flight))


class _Unset(SimpleNamespace):
    """A config in which whatever is not given is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)
