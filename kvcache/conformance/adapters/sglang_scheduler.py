"""SGLang's scheduler in its overlap loop, with full, sliding-window and Mamba models.

A pass runs as it is launched, and only its tokens are in flight until the scheduler waits for them.
"""

import contextlib
import itertools
from array import array
from types import SimpleNamespace
from typing import Any

from kvcache._util.extras import require
from kvcache.conformance.adapter import Setup
from kvcache.conformance.adapters import sglang_server
from kvcache.conformance.adapters.sglang import (
    _CHUNK,
    _FULL,
    _MAMBA,
    _SPAN,
    _WINDOW,
    Sglang,
    sampling,
    spare_slots,
    torch,
)
from kvcache.conformance.adapters.sglang_server import messages
from kvcache.conformance.schedulers.adapter import SchedulerAdapter
from kvcache.conformance.schedulers.model import Chunk
from kvcache.conformance.schedulers.oracle import Oracle
from kvcache.layers import Layer

_logits = require("sglang.srt.layers.logits_processor", "sglang")

_VOCABULARY = 256
_CONFIG: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 8),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 1),
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "num_hidden_layers": 1,
    "vocab_size": _VOCABULARY,
    "eos_token_id": None,
}
_WINDOW_CONFIG = _CONFIG | {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention", "sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": _SPAN - 1,  # SGLang counts only the past
}
_MAMBA_CONFIG = _CONFIG | {
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "mamba_chunk_size": _CHUNK,
}


def _setup(layers: list[Layer], page: int, **server_arguments: Any) -> Setup:
    by_priority = server_arguments.get("enable_priority_scheduling")
    return Setup(
        layers,
        96,
        block_size=page,
        checkpoint_interval=8,
        vocabulary=_VOCABULARY,
        options=server_arguments,
        without=[] if by_priority else ["priority"],
    )


class _Model(torch.nn.Module):  # type: ignore[misc]
    """The adapter gives each instance its `forward`."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.config = config


class SglangScheduler(SchedulerAdapter):
    setups = (
        _setup([_FULL], 1),
        _setup([_FULL], 4, enable_mixed_chunk=True),
        _setup([_FULL], 4, enable_priority_scheduling=True),
        _setup([_FULL, _WINDOW], 1),
        _setup([_FULL, _WINDOW], 4, enable_mixed_chunk=True),
        _setup([_MAMBA, _FULL], 4, mamba_radix_cache_strategy="extra_buffer"),
        _setup([_MAMBA, _FULL], 1, mamba_radix_cache_strategy="extra_buffer_lazy"),
        _setup(
            [_MAMBA, _FULL], 4, mamba_radix_cache_strategy="extra_buffer", enable_mixed_chunk=True
        ),
    )
    streams = ("readback",)
    not_driven = (
        "HiCache",
        "disaggregation",
        "attention backends",
        "races between a GPU's streams",
    )
    examples = 64
    engine = f"{Sglang.engine}, scheduler with overlap"

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        super().__init__(setup, oracle)
        config, settings = _CONFIG, dict(setup.options)
        if _WINDOW in setup.layers:
            config, settings["swa_full_tokens_ratio"] = _WINDOW_CONFIG, 0.75
        if _MAMBA in setup.layers:
            config, settings["max_mamba_cache_size"] = _MAMBA_CONFIG, 5 * setup.sequences
        self.server = contextlib.ExitStack()
        self.scheduler = self.server.enter_context(
            sglang_server.running(
                _Model,
                config,
                page_size=setup.block_size,
                max_total_tokens=setup.capacity,
                context_length=setup.capacity,
                chunked_prefill_size=setup.max_batch,
                max_running_requests=setup.sequences,
                mamba_track_interval=setup.checkpoint_interval,
                schedule_conservativeness=0.1,  # so that it admits too many, and retracts
                schedule_low_priority_values_first=True,
                priority_scheduling_preemption_threshold=0,
                **settings,
            )
        )
        self.pool = self.scheduler.req_to_token_pool
        self.allocator = self.scheduler.token_to_kv_pool_allocator
        self.all_slots = spare_slots(self.scheduler.tree_cache, self.setup.layers)
        self.serials = itertools.count(1)
        self.scheduler.tp_worker.model_runner.model.forward = self._forward
        self.scheduler._copy_result_to_cpu = self._read_back

    def submit(
        self,
        request: int,
        prompt: list[int],
        max_tokens: int,
        salt: str | None = None,
        priority: int = 0,
        stop_token: int | None = None,
    ) -> None:
        stops = None if stop_token is None else [stop_token]
        params = sampling.SamplingParams(
            max_new_tokens=max_tokens, temperature=0, stop_token_ids=stops
        )
        params.normalize(None)
        unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
        self.scheduler.inbox.append(
            messages.TokenizedGenerateReqInput(
                rid=_name(request),
                input_ids=array("q", prompt),
                sampling_params=params,
                cache_salt=salt,
                priority=None if "priority" in self.setup.without else priority,
                stream=True,
                return_logprob=False,
                logprob_start_len=-1,
                top_logprobs_num=0,
                **dict.fromkeys(unused),
            )
        )

    def cancel(self, request: int) -> None:
        self.scheduler.inbox.append(messages.AbortReq(rid=_name(request)))

    def reload_weights(self, adapter: str | None) -> None:
        """As a trainer does it: pause and retract, flush the cache, and continue."""
        self.scheduler.inbox.append(messages.PauseGenerationReqInput(mode="retract"))
        self.tick()
        if not self.scheduler.flush_cache(empty_cache=False):
            raise RuntimeError("the paused scheduler would not flush its cache")
        self.scheduler.inbox.append(messages.ContinueGenerationReqInput())

    def tick(self) -> None:
        self.scheduler.run_one_turn()
        outputs, self.scheduler.outbox = self.scheduler.outbox, []
        for output in outputs:
            if isinstance(output, messages.AbortReq):
                self.oracle.reply(int(output.rid), [], error=str(output.finished_reason))
                continue
            edges = itertools.pairwise(output.output_ids_offsets)
            for name, end, edge in zip(output.rids, output.finished_reasons, edges, strict=True):
                error = str(end) if end and end["type"] == "abort" else None
                self.oracle.reply(int(name), output.output_ids_flat[slice(*edge)], bool(end), error)

    def used(self) -> int:
        spare = spare_slots(self.scheduler.tree_cache, self.setup.layers)
        return sum(abs(a - b) for a, b in zip(self.all_slots, spare, strict=True))

    def audit(self) -> None:
        self.scheduler.tree_cache.sanity_check()

    def close(self) -> None:
        self.server.close()

    def _forward(self, input_ids: Any, positions: Any, batch: Any, **_: Any) -> Any:
        counts = [1] * batch.batch_size
        if batch.forward_mode.is_extend():
            counts = batch.extend_seq_lens.tolist()
        chunks = []
        for n, edge in enumerate(itertools.pairwise([0, *itertools.accumulate(counts)])):
            new = slice(*edge)
            slots = self.pool.req_to_token[batch.req_pool_indices[n], : batch.seq_lens[n]]
            chunks.append(
                Chunk(
                    int(batch.rids[n]),
                    int(positions[new.start]),
                    input_ids[new].tolist(),
                    self._cells(slots),
                    writes=self._cells(batch.out_cache_loc[new]),
                    states=self._states(batch, n, counts[n]) if _MAMBA in self.setup.layers else {},
                )
            )
        tokens = torch.tensor([sample.tokens[0] for sample in self.oracle.forward(chunks)])
        logits = torch.nn.functional.one_hot(tokens, _VOCABULARY).float()
        return _logits.LogitsProcessorOutput(next_token_logits=logits)

    def _cells(self, slots: Any) -> dict[int, list[tuple[int, int]]]:
        """Tables name the slots of full layers. Window layers have a pool of their own."""
        by_layer = {self.setup.layers.index(_FULL): slots}
        if _WINDOW in self.setup.layers:
            translated = self.allocator.translate_loc_from_full_to_swa(slots)
            by_layer[self.setup.layers.index(_WINDOW)] = translated
        return {n: [(n, slot) for slot in each.tolist()] for n, each in by_layer.items()}

    def _states(self, batch: Any, n: int, count: int) -> dict[int, Any]:
        """A state is a serial number in SGLang's tensor, so its own copies and clears move it."""
        states = self.pool.mamba_pool.mamba_cache.temporal.numpy()[0, :, 0, 0, 0]
        slot = int(self.pool.get_mamba_indices(batch.req_pool_indices[n]))
        start = int(batch.seq_lens[n]) - count
        before, written = int(states[slot]) or None, {count: next(self.serials)}
        states[slot] = written[count]
        if batch.mamba_track_mask is not None and batch.mamba_track_mask[n]:
            tracked = count
            if batch.forward_mode.is_extend():
                # A length on a chunk's edge means the last state; any other, the edge before it.
                length = int(batch.mamba_track_seqlens[n]) - start
                tracked = length - length % _CHUNK if length % _CHUNK else count
            serial = written.setdefault(tracked, next(self.serials))
            states[int(batch.mamba_track_indices[n])] = serial
        return {self.setup.layers.index(_MAMBA): (before, written)}

    def _read_back(self, result: Any, batch: object) -> None:
        sampled = result.next_token_ids
        result.next_token_ids = on_host = torch.full_like(sampled, -1)
        task = self.oracle.launch(lambda: on_host.copy_(sampled), "readback")
        result.copy_done = SimpleNamespace(synchronize=task.wait, query=task.done)


def _name(request: int) -> str:
    """An abort takes every request whose name starts with its own, so all have one length."""
    return f"{request:09}"
