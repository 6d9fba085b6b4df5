"""Each engine that `plan` knows: how it reads the options, and what it adds to a plan."""

import argparse
import dataclasses
import functools
from abc import ABC, abstractmethod
from typing import Any

import kvcache as kv
from kvcache._util.memory import describe
from kvcache.cli import options
from kvcache.core.settings import Settings
from kvcache.layers import recurrent_layers
from kvcache.models import llama_cpp, llama_server, sglang, vllm
from kvcache.models.fields import Architecture
from kvcache.models.serving import Deployment
from kvcache.models.shards import shard
from kvcache.models.sizes import plan_compressed
from kvcache.tensors.formats.table import FORMATS

CONTEXTS = (4096, 16_384, 65_536, 262_144)
_ENGINE_SPELLINGS = {
    **dict.fromkeys(["f16", "bf16", "float16", "bfloat16"], "f16"),
    **dict.fromkeys(["fp8", "fp8_e4m3", "fp8_e5m2"], "fp8"),
}


class Engine(ABC):
    """A model in an engine, as the options describe it. Sizes are for one GPU."""

    OPTIONS: tuple[str, ...]
    """Those that it takes, of the options that only some engines take."""
    formats: tuple[str, ...] = tuple(FORMATS)

    def __init__(self, model: Architecture, arguments: argparse.Namespace) -> None:
        self.model, self.arguments = model, arguments
        self.sequences: int = arguments.slots or arguments.sequences or 1
        self.gpus: int = arguments.tensor_parallel or 1
        self.drafts: int = arguments.draft_tokens or 0
        self.k, self.v = self._chosen_formats()

    @abstractmethod
    def plan(self, k: str, v: str, context: int) -> kv.Plan: ...

    def needed(self, k: str, v: str, context: int) -> int:
        """The memory that the engine must be given for that plan."""
        return self.plan(k, v, context).nbytes

    def reserve(self, budget: int, counts_weights: bool) -> int:
        """The room to leave for compute buffers, unless the user gives it."""
        return 0

    def capacity(self, k: str, v: str, room: int, context: int) -> dict[str, int]:
        """What a serving engine holds in that much memory."""
        return {}

    def details(self, context: int) -> dict[str, Any]:
        """Further keys of the result."""
        return {}

    def notes(self, context: int) -> list[str]:
        """What the plan assumes or leaves out."""
        if not self.drafts:
            return []
        if count := len(self.model.drafter):
            layers = "layer" if count == 1 else f"{count} layers"
            return [f"The rows of the model's own {layers} for drafting (MTP) are counted."]
        return ["The rows of MTP layers or of a draft model are not counted."]

    def _chosen_formats(self) -> tuple[str, str]:
        chosen = options.cache_types(self.arguments)
        return chosen.get("k", "f16"), chosen.get("v", "f16")


class Own(Engine):
    OPTIONS = ("tensor_parallel", "checkpoints", "exact_recent")

    def __init__(self, model: Architecture, arguments: argparse.Namespace) -> None:
        super().__init__(shard(model, arguments.tensor_parallel or 1), arguments)
        self._layers = (*self.model.layers, *(self.model.drafter if self.drafts else ()))
        has_states = bool(recurrent_layers(self._layers))
        self._draft_slots = self.sequences * self.drafts * has_states
        kept = Settings.checkpoints if arguments.checkpoints is None else arguments.checkpoints
        self._settings = {
            "sequences": self.sequences,
            "checkpoints": kept + self._draft_slots,
            "rewind": max(Settings.rewind, self.drafts),
            "exact_recent": arguments.exact_recent or 0,
        }

    def plan(self, k: str, v: str, context: int) -> kv.Plan:
        sized = functools.partial(kv.plan, self._layers, context, k=k, v=v, **self._settings)
        plan, added = sized(), plan_compressed(self.model.compressed, context, k)
        saved = plan.checkpoint_bytes
        if self._draft_slots:
            saved = plan.nbytes - sized(checkpoints=self._draft_slots).nbytes
        return kv.Plan(plan.nbytes + added.nbytes, plan.pools + added.pools, saved)

    def notes(self, context: int) -> list[str]:
        notes = super().notes(context)
        if self._draft_slots:
            total = self._settings["checkpoints"]
            notes.append(f"Each draft needs a slot for its state: give Cache checkpoints={total}.")
        if self.model.compressed:
            notes.append(
                "The recurrent pool includes the tokens that wait to be compressed. An engine "
                "stores the compressed rows itself: see docs/engine.md."
            )
        return notes


class LlamaCpp(Engine):
    OPTIONS = ("checkpoints", "slots", "kv_unified", "ubatch_size", "swa_full", "cache_ram")

    def __init__(self, model: Architecture, arguments: argparse.Namespace) -> None:
        super().__init__(model, arguments)
        if arguments.slots and arguments.sequences:
            raise kv.InvalidInputError("--slots and --sequences both count the slots; give one")
        self._server = llama_cpp.Server(
            not arguments.slots if arguments.kv_unified is None else arguments.kv_unified,
            arguments.ubatch_size or llama_cpp.Server.ubatch_size,
            bool(arguments.swa_full),
            self.drafts,
        )
        given = {name: getattr(arguments, name) for name in ("checkpoints", "cache_ram")}
        self._host = llama_server.Host(**{n: x for n, x in given.items() if x is not None})

    def plan(self, k: str, v: str, context: int, slots: int | None = None) -> kv.Plan:
        slots = slots or self.sequences
        return llama_cpp.plan_llama_cpp(
            self.model, context, self._server, k=k, v=v, sequences=slots
        )

    def reserve(self, budget: int, counts_weights: bool) -> int:
        """Compute buffers grow with the micro-batch. 1 GiB is the margin of llama.cpp's `--fit`."""
        return max(self._server.ubatch_size, 1024) << 20

    def details(self, context: int) -> dict[str, Any]:
        saved, host = llama_server.SavedStates(self.model, self._server, self.k, self.v), self._host
        longest = max(context // (1 if self._server.unified else self.sequences), 1)
        each = saved.checkpoint_bytes(longest)
        most = host.checkpoints if each else 0

        def conversation(tokens: int) -> dict[str, int]:
            least = saved.conversation_bytes(tokens, min(most, llama_server.FIRST_TURN_CHECKPOINTS))
            full = saved.conversation_bytes(tokens, most)
            return {
                "tokens": tokens,
                "first_turn_bytes": least,
                "first_turn_warm": host.cache_ram // max(least, 1),
                "most_bytes": full,
                "least_warm": host.cache_ram // max(full, 1),
            }

        return {
            "server": dataclasses.asdict(self._server),
            "host": {
                "checkpoints": most,
                "checkpoint_bytes": each,
                "all_checkpoints_bytes": self.sequences * most * each,
                "cache_ram_bytes": host.cache_ram,
                "conversations": list(map(conversation, contexts_up_to(longest))),
            },
        }

    def notes(self, context: int) -> list[str]:
        notes, usual = super().notes(context), llama_server.DEFAULT_SLOTS
        if self.drafts and recurrent_layers(self.model.layers):
            notes.append(
                f"Each slot keeps {self.drafts + 1} states, as with MTP, EAGLE-3 or DFlash."
                if llama_cpp.keeps_draft_states(self.model)
                else "For this type llama.cpp keeps no drafts' states, and restores a checkpoint."
            )
        if self.sequences < usual and not self.arguments.slots:
            more = self.plan(self.k, self.v, context, usual).nbytes
            more -= self.plan(self.k, self.v, context).nbytes
            cost = f"take {describe(more)} more" if more > 0 else "take no more"
            notes.append(
                f"This assumes {self.sequences} slot{'s' * (self.sequences > 1)}. llama-server has "
                f"{usual} by default, which {cost}: give --sequences {usual}."
            )
        return notes


class Serving(Engine):
    """vLLM or SGLang. The context is the length of one request."""

    formats = ("f16", "fp8")
    PLANNER: type[vllm.Vllm] | type[sglang.Sglang]

    def __init__(self, model: Architecture, arguments: argparse.Namespace) -> None:
        super().__init__(model, arguments)
        self.deployment = Deployment(
            gpus=self.gpus,
            draft_tokens=self.drafts,
            block_size=arguments.block_size,
            requests=self.sequences,
            max_batch=arguments.max_num_batched_tokens or Deployment.max_batch,
        )
        self._planner = functools.cache(
            lambda name: self.PLANNER(
                model, dataclasses.replace(self.deployment, fp8=name == "fp8")
            )
        )

    def plan(self, k: str, v: str, context: int) -> kv.Plan:
        return self._planner(k).plan(context)

    def needed(self, k: str, v: str, context: int) -> int:
        return self._planner(k).needed(context)

    def reserve(self, budget: int, counts_weights: bool) -> int:
        """A tenth of a GPU. Without weights the budget is the cache's own, as in a log."""
        return budget // 10 if counts_weights else 0

    def capacity(self, k: str, v: str, room: int, context: int) -> dict[str, int]:
        return self._planner(k).capacity(room, context)._asdict()

    def details(self, context: int) -> dict[str, Any]:
        return {"block_size": self._planner(self.k).block_size}

    def notes(self, context: int) -> list[str]:
        notes = super().notes(context)
        if self.PLANNER.default_format(self.model) == "fp8":
            notes.append("For this model the engine's default format is fp8.")
        return notes

    def _chosen_formats(self) -> tuple[str, str]:
        arguments = self.arguments
        both = arguments.cache_type
        if both is not None:
            self._format(both)  # a typing mistake is an error even where -k and -v override it
        k, v = (self._format(x or both) for x in (arguments.cache_type_k, arguments.cache_type_v))
        if k != v:
            raise kv.UnsupportedError(
                f"{arguments.engine} has one format for keys and values; give --cache-type"
            )
        return k, v

    def _format(self, given: str | None) -> str:
        is_default = given is None or given.lower() == "auto"
        name = self.PLANNER.default_format(self.model) if is_default else str(given)
        if name.lower() not in _ENGINE_SPELLINGS:
            raise kv.UnsupportedError(
                f"{self.arguments.engine} is planned in f16 (or bf16) and fp8, not in {name!r}"
                + ", which the model's quantization_config asks for; give --cache-type" * is_default
            )
        return _ENGINE_SPELLINGS[name.lower()]


class Vllm(Serving):
    OPTIONS = ("tensor_parallel", "block_size", "max_num_batched_tokens")
    PLANNER = vllm.Vllm

    def notes(self, context: int) -> list[str]:
        kinds = {pool.kind for pool in self.plan(self.k, self.v, context).pools}
        size = self.details(context)["block_size"]
        notes = [f"This is vLLM 0.35 on an H100, with blocks of {size:,} tokens and one spare."]
        if {kv.PoolKind.RECURRENT, kv.PoolKind.FULL} <= kinds:
            notes[0] += " A block must be as large as a state, which is padded to fill it."
        if kinds & {kv.PoolKind.WINDOW, kv.PoolKind.CHUNK}:
            notes.append(
                f"vLLM counts two batches of {self.deployment.max_batch:,} tokens into each window "
                "(see --max-num-batched-tokens). Requests that are past their prompt hold less."
            )
        if self.model.family == "deepseek_v4":
            notes.append("The windows in f32 hold the tokens that wait for their compressed row.")
        return notes + super().notes(context)


class Sglang(Serving):
    OPTIONS = ("tensor_parallel", "block_size")
    PLANNER = sglang.Sglang

    def notes(self, context: int) -> list[str]:
        kinds = {pool.kind for pool in self.plan(self.k, self.v, context).pools}
        planner = sglang.Sglang(self.model, self.deployment)
        notes = [f"This is SGLang 1.0 on an H100, with a page size of {planner.block_size:,}."]
        if kv.PoolKind.WINDOW in kinds:
            notes[0] += f" The window pool has {planner.window_ratio} of the full pool's cells."
        if kv.PoolKind.RECURRENT in kinds:
            notes[0] += f" States get {planner.state_ratio} of the memory that rows get."
        if self.drafts:
            notes.append(
                f"With drafts it runs at most {sglang.MOST_DRAFTING} requests at once, unless its "
                "--max-running-requests (here --sequences) is raised."
            )
        return notes + super().notes(context)


ENGINES: dict[str, type[Engine]] = {
    "kvcache": Own,
    "llama.cpp": LlamaCpp,
    "vllm": Vllm,
    "sglang": Sglang,
}


def contexts_up_to(context: int) -> list[int]:
    return [*(each for each in CONTEXTS if each < context), context]
