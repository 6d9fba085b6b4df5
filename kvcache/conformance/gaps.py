"""What a run of the oracle did not look at, and why."""

import collections

from kvcache.conformance import targets
from kvcache.conformance.adapter import PROMISES


def gaps(
    description: targets.Description,
    left_out: frozenset[str],
    tally: collections.Counter[tuple[str, str]],
) -> dict[str, list[str]]:
    """For each reason, what it kept from being checked."""
    used = description.features - left_out
    made = {promise for setup in description.setups for promise in setup.promises}
    made |= {"block_reuse"} if "reuse" in made else set()
    possible = ("begin", "step", *filter(used.__contains__, targets.OPERATIONS))
    reuses = "prompt" in used

    def lacking(names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name not in description.features]

    return {
        "the adapter has no such operation": lacking(targets.OPERATIONS),
        "begin does not take it": lacking(targets.IDENTITY),
        "the adapter does not show it": [
            *(name for name in targets.VIEWS if name not in {*description.views, "cold"}),
            *(name for name in ("attention", "logits") if not tally[name, "done"]),
        ],
        "left out": sorted(left_out),
        "never succeeded": [
            *(name for name in possible if not tally[name, "done"]),
            *(["prefix reuse"] if reuses and not tally["hit", "done"] else []),
        ],
        "never happened, since no prefix that had been reused was later missed": (
            ["eviction"] if reuses and not tally["eviction", "done"] else []
        ),
        "no sequence grew so long": [] if tally["long", "done"] else ["lengths above 256"],
        "not promised": [promise for promise in PROMISES if promise not in made],
    }
