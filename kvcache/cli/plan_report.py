"""Show a plan, as text or as a plot."""

from collections.abc import Callable, Mapping
from typing import Any

from kvcache._util.memory import describe
from kvcache.cli import output, plots


def show(plan: Mapping[str, Any]) -> None:
    count, trained = plan["sequences"], plan["trained_context"]
    output.say(f"{plan['model']}: {plan['family']}, {plan['layers']} layers")
    output.say(
        f"{plan['context']:,} tokens and {count:,} sequence{'s' * (count > 1)}, in {plan['engine']}"
    )
    if plan["assumed"]:
        output.say(
            f"{plan['family']} is not a known type. Its layers are assumed from its sizes, "
            "with no rope; check them against the model's code."
        )
    if count > 1 and not plan.get("server", {}).get("unified", True):
        output.say(f"Each slot has its own cache, for 1/{count:,} of those tokens.")
    if trained and plan["context"] > trained:
        output.say(f"That is more than the {trained:,} tokens that the model was trained for.")
    output.say()
    rows = [
        [pool["kind"], "/".join(pool["formats"]), len(pool["layers"]), pool["size"], *_sizes(pool)]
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
    if "budget" in plan:
        output.say()
        _show_budget(plan["budget"], plan["context"], trained)


def _sizes(pool: Mapping[str, Any]) -> list[str]:
    return [describe(pool["nbytes"] // pool["size"]), describe(pool["nbytes"])]


def _show_budget(budget: Mapping[str, Any], context: int, trained: int | None) -> None:
    def verdict(spill: int) -> str:
        return f"spills by {describe(spill)}" if spill else "fits"

    def longest(tokens: int | None) -> str:
        return "any" if tokens is None else f"{tokens:,}" if tokens else "none"

    weights = budget["weight_bytes"]
    less = (
        "with no weights counted (give --weights)"
        if weights is None
        else f"less {describe(weights)} of weights"
    )
    output.say(
        f"In {describe(budget['budget_bytes'])}, {less}, this cache "
        f"{verdict(budget['spill_bytes'])}."
    )
    output.say()
    rows = (
        [n, longest(f["longest_context"]), verdict(f["spill_bytes"])]
        for n, f in budget["formats"].items()
    )
    output.table(["format", "longest context", f"at {context:,}"], rows)
    output.say()
    limit = f" The model was trained for {trained:,} tokens." if trained else ""
    output.say(f"Leave room for the engine's compute buffers, which are not counted.{limit}")


def plot(path: str, plan: Mapping[str, Any], sizers: Mapping[str, Callable[[int], int]]) -> None:
    contexts = [max(plan["context"] * i // 64, 1) for i in range(65)]
    lines: dict[tuple[int, ...], list[str]] = {}  # formats of one size share a line
    for name, at in sizers.items():
        lines.setdefault(tuple(map(at, contexts)), []).append(name)
    with plots.axes_saved_to(path) as axes:
        for sizes, names in lines.items():
            axes.plot(contexts, [size / 2**30 for size in sizes], label=", ".join(names))
        if budget := plan.get("budget"):
            room = max(budget["budget_bytes"] - (budget["weight_bytes"] or 0), 0)
            axes.axhline(room / 2**30, color="black", linestyle="--", label="budget, less weights")
        axes.set_title(f"{output.plain(plan['model'])[-60:]} in {plan['engine']}", parse_math=False)
        axes.set(xlabel="context, tokens", ylabel="cache, GiB", xlim=(0, None), ylim=(0, None))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend()
