"""Say how large a model's cache will be, or from a log how large it was."""

import argparse
import dataclasses
import functools
from typing import Any

import kvcache as kv
from kvcache._util.inputs import MAX_ID, integer
from kvcache.cli import options, output, plan_log, plan_report
from kvcache.cli.plan_engines import CONTEXTS, ENGINES, Engine, contexts_up_to
from kvcache.models.serving import ceil_div
from kvcache.models.sizes import longest_context
from kvcache.models.sources import any_architecture

_ENGINE_OPTIONS = tuple(dict.fromkeys(name for each in ENGINES.values() for name in each.OPTIONS))
_MODEL_OPTIONS = (
    *("model", "context", "sequences", "budget", "weights", "reserve", "engine", "plot"),
    *("draft_tokens", *_ENGINE_OPTIONS),
)
_COUNTS = (
    *("context", "sequences", "slots", "checkpoints", "draft_tokens", "tensor_parallel"),
    *("block_size", "max_num_batched_tokens", "ubatch_size"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, any_count = parser.add_argument, functools.partial(options.count, least=0)
    add("model", metavar="MODEL", nargs="?", help="a config.json, folder, hub name or GGUF file")
    add(
        "--context",
        type=options.count,
        metavar="N",
        help="the capacity in tokens; in vllm and sglang, one request's (default: the model's)",
    )
    options.add_cache_types(parser)
    add("--sequences", type=options.count, metavar="N", help="live sequences (default: 1)")
    add(
        "--checkpoints",
        type=any_count,
        metavar="N",
        help="kept checkpoints (default: 8; in llama.cpp, 32 a slot)",
    )
    add("--draft-tokens", type=any_count, metavar="N", help="tokens drafted in each step")
    add("--tensor-parallel", type=options.count, metavar="N", help="GPUs; sizes are then for each")
    add(
        "--budget",
        type=options.size,
        metavar="SIZE",
        help="one device's memory for weights and cache, such as 12GiB",
    )
    add(
        "--weights",
        type=options.size,
        metavar="SIZE",
        help="their size on all GPUs together (default: a GGUF file's)",
    )
    add(
        "--reserve", type=options.size, metavar="SIZE", help="the room to leave for compute buffers"
    )
    add(
        "--engine",
        type=str.lower,
        choices=list(ENGINES),
        help="whose sizes (default: kvcache)",
    )
    add("--plot", metavar="FILE", help="draw memory against context, as .png, .svg or .pdf")
    add("--log", metavar="FILE", help="read a server's log; - for standard input")

    add = parser.add_argument_group("with --engine llama.cpp").add_argument
    add("--slots", type=options.count, metavar="N", help="as its -np, so each has its own cache")
    add(
        "--kv-unified",
        action=argparse.BooleanOptionalAction,
        help="whether the slots share one cache (default: unless --slots is given)",
    )
    add("--ubatch-size", type=options.count, metavar="N", help="its micro-batch (default: 512)")
    add("--swa-full", action="store_true", default=None, help="keep windows as long as the context")
    add(
        "--cache-ram",
        type=_size_or_mebibytes,
        metavar="SIZE",
        help="its prompt cache (default: 8GiB)",
    )

    add = parser.add_argument_group("with --engine vllm or sglang").add_argument
    add(
        "--block-size",
        "--page-size",
        type=options.count,
        metavar="N",
        help="tokens in a block (default: the engine's)",
    )
    add(
        "--max-num-batched-tokens",
        type=options.count,
        metavar="N",
        help="vLLM's batch (default: 8,192)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.log is not None:
        if given := [name for name in _MODEL_OPTIONS if getattr(arguments, name) is not None]:
            name = "MODEL" if given[0] == "model" else _flag(given[0])
            raise kv.InvalidInputError(f"--log reports what was allocated, and takes no {name}")
        return plan_log.run(arguments)
    name = arguments.engine or "kvcache"
    _require_consistent(arguments, name)
    model = any_architecture(arguments.model)
    engine = ENGINES[name](model, arguments)
    context = arguments.context or model.context or CONTEXTS[0]
    chosen = engine.plan(engine.k, engine.v, context)
    formats = _working_formats(engine)
    sizers = {label: functools.partial(_nbytes, engine, *pair) for label, pair in formats.items()}

    result = {
        "model": arguments.model,
        "family": model.family,
        "assumed": model.assumed,
        "engine": name,
        "context": context,
        **_breakdown(engine, chosen),
        **engine.details(context),
        "notes": engine.notes(context),
    }
    if not (arguments.cache_type or arguments.cache_type_k or arguments.cache_type_v):
        contexts = contexts_up_to(context)
        result["table"] = {
            "contexts": contexts,
            "bytes": {label: list(map(at, contexts)) for label, at in sizers.items()},
        }
    if arguments.budget is not None:
        result["budget"] = _budget(arguments, engine, formats, context)
    if arguments.plot is not None:
        plan_report.plot(arguments.plot, result, sizers)
    if arguments.json:
        output.as_json(result)
    else:
        plan_report.show(result)
    return 0


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _size_or_mebibytes(text: str) -> int:
    """llama-server takes a bare number as MiB."""
    if text.strip() == "-1":
        raise argparse.ArgumentTypeError("for -1 (no limit), give the host's free memory")
    return options.size(f"{text}MiB" if text.strip().isdigit() else text)


def _require_consistent(arguments: argparse.Namespace, engine: str) -> None:
    if arguments.model is None:
        raise kv.InvalidInputError("give a MODEL, or --log FILE")
    for name in ("weights", "reserve"):
        if getattr(arguments, name) is not None and arguments.budget is None:
            raise kv.InvalidInputError(f"--{name} counts against a --budget; give that too")
    for name in _COUNTS:
        integer(_flag(name), getattr(arguments, name) or 0, 0, MAX_ID)
    for name in _ENGINE_OPTIONS:
        is_off = name == "exact_recent" and arguments.exact_recent == 0
        if not (getattr(arguments, name) is None or is_off or name in ENGINES[engine].OPTIONS):
            takers = " or ".join(n for n, each in ENGINES.items() if name in each.OPTIONS)
            raise kv.InvalidInputError(f"{_flag(name)} needs --engine {takers}")


def _nbytes(engine: Engine, k: str, v: str, context: int) -> int:
    return engine.plan(k, v, context).nbytes


def _working_formats(engine: Engine) -> dict[str, tuple[str, str]]:
    """Those of keys and of values, for each format that can work and for a chosen mix."""
    pairs = {name: (name, name) for name in engine.formats}
    if engine.k != engine.v:
        pairs[f"{engine.k}/{engine.v}"] = engine.k, engine.v
    working = {}
    for label, pair in pairs.items():
        try:
            engine.plan(*pair, 1)
        except kv.KVCacheError:  # it cannot take this head size, or this engine lacks it
            continue
        working[label] = pair
    return working


def _breakdown(engine: Engine, plan: kv.Plan) -> dict[str, Any]:
    growing = (
        pool.nbytes / (pool.size * getattr(pool, "tokens_per_row", 1))
        for pool in plan.pools
        if pool.kind is kv.PoolKind.FULL
    )
    return {
        "trained_context": engine.model.context,
        "layers": len(engine.model.layers),
        "sequences": engine.sequences,
        "tensor_parallel": engine.gpus,
        "draft_tokens": engine.drafts,
        "total_bytes": plan.nbytes,
        "checkpoint_bytes": plan.checkpoint_bytes,
        "bytes_per_token": round(sum(growing)),
        "pools": [
            {
                name: value
                for name, value in dataclasses.asdict(pool).items()
                if name not in ("used", "cached", "free")
            }
            for pool in plan.pools
        ],
    }


def _budget(
    arguments: argparse.Namespace, engine: Engine, formats: dict[str, tuple[str, str]], context: int
) -> dict[str, Any]:
    """The budget is one GPU's, which has an equal share of the weights."""
    weights = engine.model.weight_bytes if arguments.weights is None else arguments.weights
    if weights is not None:
        weights = ceil_div(weights, engine.gpus)
    reserve = arguments.reserve
    if reserve is None:
        reserve = engine.reserve(arguments.budget, counts_weights=weights is not None)
    room = arguments.budget - (weights or 0) - reserve

    def fit(k: str, v: str) -> dict[str, int]:
        spill = max(engine.needed(k, v, context) - room, 0)
        return {"spill_bytes": spill, **engine.capacity(k, v, room, context)}

    def longest(k: str, v: str) -> int | None:
        return longest_context(functools.partial(engine.needed, k, v), room)

    return {
        "budget_bytes": arguments.budget,
        "weight_bytes": weights,
        "reserve_bytes": reserve,
        "room_bytes": max(room, 0),
        **fit(engine.k, engine.v),
        "formats": {
            label: {"longest_context": longest(*pair), **fit(*pair)}
            for label, pair in formats.items()
        },
    }
