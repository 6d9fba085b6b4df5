"""Show a plan, as text or as a plot."""

from collections.abc import Callable, Mapping
from typing import Any

from kvcache._util.memory import describe
from kvcache.cli import output, plots


def show(plan: Mapping[str, Any]) -> None:
    count, trained = plan["sequences"], plan["trained_context"]
    output.say(f"{plan['model']}: {plan['family']}, {plan['layers']} layers")
    load = f"{plan['context']:,} tokens and {_counted(count, 'sequence')}"
    if "block_size" in plan:
        load = f"{_counted(count, 'request')} of {plan['context']:,} tokens"
    gpus = plan["tensor_parallel"]
    output.say(f"{load}, in {plan['engine']}" + f", on each of {gpus:,} GPUs" * (gpus > 1))
    if plan["assumed"]:
        output.say(
            f"{plan['family']} is not a known type. Its layers are assumed from its sizes, "
            "with no rope; check them against the model's code."
        )
    if count > 1 and not plan.get("server", {}).get("unified", True):
        output.say(f"Each slot has its own cache, for 1/{count:,} of those tokens.")
    if trained and plan["context"] > trained:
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
    output.say(f"Each token of context takes {describe(plan['bytes_per_token'])}.")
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
    if not host["cache_ram_bytes"]:
        output.say("With no --cache-ram, only the conversations in slots stay warm.")
        return
    output.say(
        f"With {describe(host['cache_ram_bytes'])} of the host's memory as --cache-ram, so many "
        "conversations stay warm outside the slots:"
    )
    output.say()
    header = ["tokens", "after one turn", "warm", "with all checkpoints", "warm"]
    rows = [
        [
            each["tokens"],
            *(describe(each["first_turn_bytes"]), each["first_turn_warm"]),
            *(describe(each["most_bytes"]), each["least_warm"]),
        ]
        for each in host["conversations"]
    ]
    if not most:
        header, rows = ["tokens", "each", "warm"], [row[:3] for row in rows]
    output.table(header, rows, left=0)


def _show_budget(plan: Mapping[str, Any]) -> None:
    def verdict(spill: int) -> str:
        return f"spills by {describe(spill)}" if spill else "fits"

    def longest(tokens: int | None) -> str:
        return "any" if tokens is None else f"{tokens:,}" if tokens else "none"

    budget, context, trained = plan["budget"], plan["context"], plan["trained_context"]
    weights, reserve = budget["weight_bytes"], budget["reserve_bytes"]
    each = " on each GPU" * (plan["tensor_parallel"] > 1)
    less = (
        "with no weights counted (give --weights)"
        if weights is None
        else f"less {describe(weights)} of weights"
    )
    left = f"and with {describe(reserve) if reserve else 'nothing'} left for compute buffers"
    output.say(
        f"In {describe(budget['budget_bytes'])}{each}, {less}, {left} (see --reserve), this cache "
        f"{verdict(budget['spill_bytes'])}."
    )
    counts = ["tokens", "requests"] if "requests" in budget else []
    if counts:
        output.say(
            f"That memory holds {budget['tokens']:,} tokens as the engine counts them, and "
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
            room = budget["budget_bytes"] - (budget["weight_bytes"] or 0) - budget["reserve_bytes"]
            axes.axhline(max(room, 0) / 2**30, color="black", linestyle="--", label="room for it")
        axes.set_title(f"{output.plain(plan['model'])[-60:]} in {plan['engine']}", parse_math=False)
        axes.set(xlabel="context, tokens", ylabel="cache, GiB", xlim=(0, None), ylim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend()
