"""Show a plan, as text or as a plot."""

from collections.abc import Callable, Mapping
from typing import Any

from kvcache._util.memory import describe
from kvcache.cli import output, plots


def show(plan: Mapping[str, Any]) -> None:
    count, trained = plan["sequences"], plan["trained_context"]
    output.say(f"{plan['model']}: {plan['family']}, {plan['layers']} layers")
    is_serving = "block_size" in plan  # vLLM or SGLang, where the context is one request's
    load = f"{plan['context']:,} tokens and {_counted(count, 'sequence')}"
    if is_serving:
        load = f"{_counted(count, 'request')} of {plan['context']:,} tokens"
    gpus = plan["tensor_parallel"]
    output.say(f"{load}, in {plan['engine']}" + f", on each of {gpus:,} GPUs" * (gpus > 1))
    if plan["assumed"]:
        output.say(
            f"{plan['family']} is not a known type. Its layers are assumed from its sizes, "
            "with no rope; check them against the model's code."
        )
    caches = 1 if plan.get("server", {}).get("unified", True) else count
    if caches > 1:
        output.say(f"Each slot has its own cache, for 1/{count:,} of those tokens.")
    if trained and plan["context"] // caches > trained:
        output.say(f"That is more than the {trained:,} tokens that the model was trained for.")
    for note in plan["notes"]:
        output.say(note)
    output.say()
    rows = [
        [_kind(pool), "/".join(pool["formats"]), len(pool["layers"]), pool["size"], *_sizes(pool)]
        for pool in plan["pools"]
    ]
    output.table(["pool", "format", "layers", "cells or slots", "each", "size"], rows, left=2)
    output.say()
    share = plan["checkpoint_bytes"]
    apart = f", of which {describe(share)} is for checkpoints (see --checkpoints)" if share else ""
    output.say(f"Total: {describe(plan['total_bytes'])} ({plan['total_bytes']:,} bytes){apart}.")
    if each := plan["bytes_per_token"]:
        where = " in the layers that keep all tokens" * (len(plan["pools"]) > 1)
        output.say(f"Each token of context takes {describe(each)}{where}.")
    if table := plan.get("table"):
        output.say()
        header = ["format", *(f"{context:,}" for context in table["contexts"])]
        output.table(header, ([name, *map(describe, row)] for name, row in table["bytes"].items()))
    if "host" in plan:
        output.say()
        _show_host(plan["host"], count)
    if "budget" in plan:
        output.say()
        _show_budget(plan)
    elif is_serving:
        output.say()
        output.say(
            "The engine takes all the memory that it is given. To see what that holds, give "
            "--budget and --weights."
        )


def _sizes(pool: Mapping[str, Any]) -> list[str]:
    return [describe(pool["nbytes"] // pool["size"]), describe(pool["nbytes"])]


def _kind(pool: Mapping[str, Any]) -> str:
    tokens = pool.get("tokens_per_row")
    return f"compressed {tokens}:1" if tokens else str(pool["kind"])


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _show_host(host: Mapping[str, Any], slots: int) -> None:
    most = host["checkpoints"]
    if most:
        total = describe(host["all_checkpoints_bytes"])
        output.say(
            f"In the host's memory, each slot also keeps up to {_counted(most, 'checkpoint')} of "
            f"{describe(host['checkpoint_bytes'])}: {total} for {_counted(slots, 'slot')} (see "
            "--checkpoints)."
        )
    elif not host["checkpoint_bytes"]:
        output.say("The slots need no checkpoints, since all their rows can be rewound.")
    if not host["cache_ram_bytes"]:
        output.say("With no --cache-ram, only the conversations in slots stay warm.")
        return
    output.say(
        f"A conversation that leaves its slot stays warm in {describe(host['cache_ram_bytes'])} of "
        "the host's memory (see --cache-ram). Its size there is:"
    )
    output.say()
    header = ["tokens", "after one turn", "how many fit", "with all checkpoints", "how many fit"]
    rows = [
        [
            each["tokens"],
            *(describe(each["first_turn_bytes"]), each["first_turn_warm"]),
            *(describe(each["most_bytes"]), each["least_warm"]),
        ]
        for each in host["conversations"]
    ]
    if not most:
        header, rows = ["tokens", "size", "how many fit"], [row[:3] for row in rows]
    output.table(header, rows, left=0)


def _show_budget(plan: Mapping[str, Any]) -> None:
    def verdict(spill: int) -> str:
        return f"spills by {describe(spill)}" if spill else "fits"

    def amount(nbytes: int) -> str:
        return describe(nbytes) if nbytes else "nothing"

    def longest(tokens: int | None) -> str:
        return "any" if tokens is None else f"{tokens:,}" if tokens else "none"

    budget, context, trained = plan["budget"], plan["context"], plan["trained_context"]
    weights, reserve = budget["weight_bytes"], budget["reserve_bytes"]
    each = " on each GPU" * (plan["tensor_parallel"] > 1)
    taken = (
        "no weights are counted (give --weights)"
        if weights is None
        else f"weights take {describe(weights)}"
    )
    output.say(
        f"Of {describe(budget['budget_bytes'])}{each}, {taken}, and {amount(reserve)} is kept for "
        f"compute buffers (see --reserve). That leaves {amount(budget['room_bytes'])}, so this "
        f"cache {verdict(budget['spill_bytes'])}."
    )
    counts = ["tokens", "requests"] if "requests" in budget else []
    if counts:
        output.say(
            f"The engine counts that as {budget['tokens']:,} tokens, and has room for "
            f"{_counted(budget['requests'], 'request')} of {context:,} tokens at once."
        )
    output.say()
    rows = (
        [name, longest(f["longest_context"]), verdict(f["spill_bytes"]), *(f[x] for x in counts)]
        for name, f in budget["formats"].items()
    )
    output.table(["format", "longest context", f"at {context:,}", *counts], rows)
    if trained:
        output.say()
        output.say(f"The model was trained for {trained:,} tokens.")


def plot(path: str, plan: Mapping[str, Any], sizers: Mapping[str, Callable[[int], int]]) -> None:
    contexts = [max(plan["context"] * i // 64, 1) for i in range(65)]
    lines: dict[tuple[int, ...], list[str]] = {}  # formats of one size share a line
    for name, at in sizers.items():
        lines.setdefault(tuple(map(at, contexts)), []).append(name)
    with plots.axes_saved_to(path) as axes:
        for sizes, names in lines.items():
            axes.plot(contexts, [size / 2**30 for size in sizes], label=", ".join(names))
        if budget := plan.get("budget"):
            room = budget["room_bytes"] / 2**30
            axes.axhline(room, color="black", linestyle="--", label="room for it")
        axes.set_title(f"{output.plain(plan['model'])[-60:]} in {plan['engine']}", parse_math=False)
        axes.set(xlabel="context, tokens", ylabel="cache, GiB", xlim=(0, None), ylim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend()
