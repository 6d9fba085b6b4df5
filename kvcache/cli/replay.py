"""Run a trace of requests through the prefix cache: its hit rate, and why it misses."""

import argparse
import dataclasses
import functools
import itertools
import math
from typing import Any

import kvcache as kv
from kvcache._util.memory import describe
from kvcache.cli import options, output, plots, replay_breaks
from kvcache.core.settings import EVICTIONS
from kvcache.replay import trace as traces
from kvcache.replay.chats.logs import Log
from kvcache.replay.runs import OPTIMAL, Replay, Run

_CHECKPOINTS = 8
_MEANINGS = {
    "new": "never sent before",
    "evicted": "sent before, and evicted; a larger capacity would help",
    "window": "cached, but no checkpoint had the window's rows (see --checkpoints)",
    "state": "cached, but no checkpoint had the state there (see --checkpoints)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "trace",
        metavar="TRACE",
        help="chat requests, text, token ids or hash_ids; - for standard input",
    )
    add(
        "--capacity",
        type=options.count,
        action="append",
        metavar="N",
        help="in tokens; may be repeated (default: unlimited)",
    )
    add(
        "--block-size",
        type=options.count,
        metavar="N",
        help="the tokens for each of the hash_ids (default: what the trace says or implies)",
    )
    add(
        "--eviction",
        choices=[*EVICTIONS, OPTIMAL],
        type=str.lower,
        action="append",
        help="may be repeated; optimal knows the future (default: lru)",
    )
    add(
        "--model",
        help="a config, folder, hub name or GGUF file: its tokenizer, windows, state and bytes",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template, instead of the model's own")
    add(
        "--checkpoints",
        type=functools.partial(options.count, least=0),
        metavar="N",
        help=f"for a window or hybrid model (default: {_CHECKPOINTS})",
    )
    options.add_cache_types(parser)
    add("--plot", metavar="FILE", help="draw hit rate against capacity, as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot is not None:
        plots.check(arguments.plot)
    layers, settings = _model(arguments)
    with output.progress("Reading requests") as advance:
        read = traces.read(arguments.trace, arguments.block_size, advance)
    if isinstance(read, Log):
        traffic = replay_breaks.traffic(read, arguments)
        trace, notes = traffic.trace, replay_breaks.notes(read, traffic)
    else:
        traffic, trace, notes = None, read, []
    if trace.inferred:
        output.note(f"The trace's lengths imply blocks of {trace.unit:,} tokens.")
    if (least := min(arguments.capacity or [trace.unit])) < trace.unit:
        raise kv.InvalidInputError(
            f"--capacity is in tokens, and {least:,} is less than one block of {trace.unit:,}"
        )
    policies, capacities = arguments.eviction or ["lru"], arguments.capacity or [None]
    forgets = layers and any(p.kind != "full" for p in kv.plan(layers, 2**62, **settings).pools)

    with output.progress("Replaying requests") as advance:
        done = itertools.count(1)

        def tick() -> None:
            advance(next(done), len(trace.requests) * (1 + len(policies) * len(capacities)))

        replay = Replay(trace, layers if forgets else None, settings["checkpoints"], tick)
        if arguments.plot is not None and not arguments.capacity:
            capacities = _spread(replay.working_set, trace.unit)
        done_runs = [replay.run(p, c) for c in capacities for p in policies]
    runs = list(map(dataclasses.asdict, done_runs))
    for each in runs:
        capacity = each["capacity"] or max(replay.working_set, 1)
        each["hit_rate"] = each["reused_tokens"] / (each["prompt_tokens"] or 1)
        each["nbytes"] = kv.plan(layers, capacity, **settings).nbytes if layers else None
    result = {"requests": len(trace.requests), "working_set": replay.working_set, "runs": runs}
    unit = "characters" if traffic and layers is None else "tokens"
    result |= {"unit": unit, "breaks": [], "mended_hit_rate": None, "notes": notes}
    if traffic:
        largest = max(done_runs, key=lambda each: each.capacity or math.inf)
        with output.counter("Pricing breaks") as tick:

            def again(mended: traces.Trace) -> Run:
                replay = Replay(mended, layers if forgets else None, settings["checkpoints"], tick)
                return replay.run(largest.eviction, largest.capacity)

            breaks, result["mended_hit_rate"] = traffic.breaks(again, largest, tick)
        result["breaks"] = list(map(dataclasses.asdict, breaks))
    if arguments.json:
        output.as_json(result)
    else:
        _show(result, bool(forgets) and OPTIMAL in policies)
        if traffic:
            replay_breaks.show(result)
    if arguments.plot is not None:
        _plot(arguments.plot, runs, replay.working_set, unit)
    return 0


def _model(arguments: argparse.Namespace) -> tuple[list[Any] | None, dict[str, Any]]:
    settings, checkpoints = options.cache_types(arguments), arguments.checkpoints
    if arguments.exact_recent:
        raise kv.UnsupportedError("replay does not simulate --exact-recent")
    if arguments.model is None and (checkpoints is not None or "k" in settings or "v" in settings):
        raise kv.InvalidInputError("--checkpoints and the cache types need a --model")
    if arguments.model is None and arguments.chat_template is not None:
        raise kv.InvalidInputError("--chat-template needs a --model, for its tokenizer")
    settings |= {
        "sequences": 1,
        "checkpoints": _CHECKPOINTS if checkpoints is None else checkpoints,
    }
    return None if arguments.model is None else kv.layers_from_config(arguments.model), settings


def _spread(working_set: int, unit: int) -> list[int | None]:
    """Powers of two up to what the trace can fill, and then no limit."""
    top = working_set.bit_length()
    return [*(2**power for power in range(max(top - 8, 0), top) if 2**power >= unit), None]


def _show(result: dict[str, Any], optimum_is_a_bound: bool) -> None:
    runs, unit = result["runs"], result["unit"]
    total = runs[0]["prompt_tokens"]
    output.say(
        f"Requests: {result['requests']:,}. Prompt {unit}: {total:,}. "
        f"Capacity to hold them all: {result['working_set']:,}."
    )
    sized = ["memory"] * (runs[0]["nbytes"] is not None)
    reasons = [name for name in _MEANINGS if any(each["misses"][name] for each in runs)]

    def names(each: dict[str, Any]) -> list[object]:
        return [each["eviction"], each["capacity"] or "unlimited"]

    def row(each: dict[str, Any]) -> list[object]:
        memory = [describe(each["nbytes"]) for _ in sized]
        return [*names(each), *memory, each["reused_tokens"], f"{each['hit_rate']:.1%}"]

    output.say()
    output.table(["eviction", "capacity", *sized, f"reused {unit}", "hit rate"], map(row, runs))
    if reasons:
        output.say()
        output.say(f"Misses by reason, as shares of all prompt {unit}:")
        output.say()
        shares = ([*names(e), *(f"{e['misses'][n] / total:.1%}" for n in reasons)] for e in runs)
        output.table(["eviction", "capacity", *reasons], shares)
        output.say()
    for name in reasons:
        output.say(f"{name}: {_MEANINGS[name]}", "  ")
    for capacity, count in {e["capacity"]: e["too_long"] for e in runs if e["too_long"]}.items():
        output.say(f"Requests longer than {capacity:,} {unit}, cached only in part: {count:,}.")
    if optimum_is_a_bound:
        output.say("optimal leaves out windows and state, so it is an upper bound.")


def _plot(path: str, runs: list[dict[str, Any]], working_set: int, unit: str) -> None:
    with plots.axes_saved_to(path) as axes:
        for policy, marker in zip(dict.fromkeys(e["eviction"] for e in runs), "os^", strict=False):
            own = (each for each in runs if each["eviction"] == policy)
            points = sorted((e["capacity"] or working_set or 1, 100 * e["hit_rate"]) for e in own)
            axes.plot(*zip(*points, strict=True), marker=marker, label=policy)
        axes.set(xscale="log", xlabel=f"capacity, {unit}", ylabel=f"prompt {unit} reused, %")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
