"""Say how large a model's cache will be, or from a log how large it was."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import kvcache as kv
from kvcache._util.inputs import MAX_ID, integer
from kvcache.cli import options, output, plan_log, plan_report
from kvcache.models.fields import Architecture
from kvcache.models.llama_cpp import Server, plan_llama_cpp
from kvcache.models.sizes import longest_context
from kvcache.models.sources import architecture
from kvcache.tensors.formats.table import FORMATS

_CONTEXTS = (4096, 16_384, 65_536, 262_144)
_SERVER_OPTIONS = ("slots", "kv_unified", "ubatch_size", "swa_full")
_MODEL_OPTIONS = (
    "model",
    "context",
    "sequences",
    "checkpoints",
    "budget",
    "weights",
    "engine",
    "plot",
    "exact_recent",
    *_SERVER_OPTIONS,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, any_count = parser.add_argument, functools.partial(options.count, least=0)
    add("model", metavar="MODEL", nargs="?", help="a config.json, folder, hub name or GGUF file")
    add(
        "--context",
        type=options.count,
        metavar="N",
        help="the capacity in tokens (default: the model's)",
    )
    options.add_cache_types(parser)
    add("--sequences", type=options.count, metavar="N", help="live sequences (default: 1)")
    add("--checkpoints", type=any_count, metavar="N", help="kept checkpoints (default: 8)")
    add(
        "--budget",
        type=options.size,
        metavar="SIZE",
        help="the memory for weights and cache, such as 12GiB",
    )
    add("--weights", type=options.size, metavar="SIZE", help="their size (default: a GGUF file's)")
    add(
        "--engine",
        type=str.lower,
        choices=["kvcache", "llama.cpp"],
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


def run(arguments: argparse.Namespace) -> int:
    if arguments.log is not None:
        given = [n for n in _MODEL_OPTIONS if getattr(arguments, n) is not None]
        if given:
            name = "MODEL" if given[0] == "model" else f"--{given[0].replace('_', '-')}"
            raise kv.InvalidInputError(f"--log reports what was allocated, and takes no {name}")
        return plan_log.run(arguments)
    if arguments.model is None:
        raise kv.InvalidInputError("give a MODEL, or --log FILE")
    if arguments.weights is not None and arguments.budget is None:
        raise kv.InvalidInputError("--weights counts against a --budget; give that too")

    server = _server(arguments)
    sequences = arguments.slots or arguments.sequences or 1
    settings = options.cache_types(arguments) | {"sequences": sequences}
    if arguments.checkpoints is not None:
        settings["checkpoints"] = arguments.checkpoints
    for name in ("context", "sequences", "slots"):
        integer(f"--{name}", getattr(arguments, name) or 1, 1, MAX_ID)
    model = architecture(arguments.model)
    engine = arguments.engine or "kvcache"
    planner = (
        functools.partial(plan_llama_cpp, model, server=server)
        if server
        else functools.partial(kv.plan, model.layers)
    )
    context = arguments.context or model.context or _CONTEXTS[0]
    chosen = planner(context, **settings)
    sizers = _sizers(planner, settings)

    result = {
        "model": arguments.model,
        "family": model.family,
        "assumed": model.assumed,
        "engine": engine,
        "context": context,
    }
    if server:
        result["server"] = dataclasses.asdict(server)
    result |= _breakdown(model, chosen, settings["sequences"])
    if not {"k", "v"} & set(settings):
        contexts = [*(n for n in _CONTEXTS if n < context), context]
        result["table"] = {
            "contexts": contexts,
            "bytes": {n: list(map(at, contexts)) for n, at in sizers.items()},
        }
    if arguments.budget is not None:
        weights = model.weight_bytes if arguments.weights is None else arguments.weights
        result["budget"] = _budget(arguments.budget, weights, sizers, chosen.nbytes, context)
    if arguments.plot is not None:
        plan_report.plot(arguments.plot, result, sizers)
    if arguments.json:
        output.as_json(result)
    else:
        plan_report.show(result)
    return 0


def _server(arguments: argparse.Namespace) -> Server | None:
    if arguments.engine != "llama.cpp":
        if given := [name for name in _SERVER_OPTIONS if getattr(arguments, name) is not None]:
            raise kv.InvalidInputError(f"--{given[0].replace('_', '-')} needs --engine llama.cpp")
        return None
    if arguments.slots and arguments.sequences:
        raise kv.InvalidInputError("--slots and --sequences both count the slots; give one")
    unified = not arguments.slots if arguments.kv_unified is None else arguments.kv_unified
    return Server(unified, arguments.ubatch_size or Server.ubatch_size, bool(arguments.swa_full))


def _sizers(
    planner: Callable[..., kv.Plan], settings: dict[str, Any]
) -> dict[str, Callable[[int], int]]:
    """Bytes as a function of the context, for each format that can work and for a chosen mix."""
    k, v = settings.get("k", "f16"), settings.get("v", "f16")
    pairs = {name: (name, name) for name in FORMATS} | ({f"{k}/{v}": (k, v)} if k != v else {})

    def nbytes(k: str, v: str, context: int) -> int:
        return planner(context, **settings | {"k": k, "v": v}).nbytes

    sizers: dict[str, Callable[[int], int]] = {}
    for name, (k, v) in pairs.items():
        sizer = functools.partial(nbytes, k, v)
        try:
            sizer(1)
        except kv.KVCacheError:  # it cannot take this head size, or this engine lacks it
            continue
        sizers[name] = sizer
    return sizers


def _breakdown(model: Architecture, plan: kv.Plan, sequences: int) -> dict[str, Any]:
    growing = (pool.nbytes // pool.size for pool in plan.pools if pool.kind is kv.PoolKind.FULL)
    return {
        "trained_context": model.context,
        "layers": len(model.layers),
        "sequences": sequences,
        "total_bytes": plan.nbytes,
        "checkpoint_bytes": plan.checkpoint_bytes,
        "bytes_per_token": sum(growing),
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
    budget: int,
    weights: int | None,
    sizers: dict[str, Callable[[int], int]],
    chosen: int,
    context: int,
) -> dict[str, Any]:
    room = budget - (weights or 0)
    return {
        "budget_bytes": budget,
        "weight_bytes": weights,
        "spill_bytes": max(chosen - room, 0),
        "formats": {
            name: {
                "longest_context": longest_context(at, room),
                "spill_bytes": max(at(context) - room, 0),
            }
            for name, at in sizers.items()
        },
    }
