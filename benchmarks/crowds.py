"""Costs that must stay flat as a cache fills with sequences, turns and tokens."""

import statistics
import time

from benchmarks.harness import Table, duration, times
from tests import crowds

LIVE = "live sequences", 100, 10_000
ROWS = [
    ("`begin` on a hybrid model", crowds.begin_on_a_hybrid, *LIVE),
    ("`begin` on a window model", crowds.begin_on_a_window, *LIVE),
    ("a request of 500 tokens that evicts", crowds.requests_that_evict, *LIVE),
    ("`truncate` to a pin", crowds.truncate_to_a_pin, *LIVE),
    ("`release` with no full layer", crowds.release_with_no_full_layer, *LIVE),
    ("a resend of 20,000 tokens", crowds.begin_after_drafts, "rejected drafts", 0, 10_000),
    ("the same", crowds.begin_after_dead_beams, "dead beams", 0, 10_000),
    ("`remove` and `shift`, window of 64", crowds.remove_and_shift, "tokens", 10_000, 1_000_000),
]


def _medians(*calls, count=60):
    samples = [[] for _ in calls]
    for _ in range(count):
        for call, own in zip(calls, samples, strict=True):
            started = time.perf_counter()
            call()
            own.append(time.perf_counter() - started)
    return map(statistics.median, samples)


def growth() -> Table:
    table = Table(
        "Costs in a busy cache",
        "Each call in a small scene and in a large one, with `tensors=False`. The live sequences "
        "share a system prompt.",
        ["call", "beside, or after", "small", "large", "ratio"],
    )
    for name, scene, what, few, many in ROWS:
        small, large = _medians(scene(few), scene(many))
        sizes = f"{few:,} and {many:,} {what}"
        table.add(name, sizes, duration(small), duration(large), times(large / small))
    lru, adaptive = _medians(*(crowds.turn_of_a_chat(1000, each) for each in ("lru", "adaptive")))
    cells = duration(lru), duration(adaptive), times(adaptive / lru)
    table.add("turn 1,000 of a chat", "LRU and adaptive eviction", *cells)
    return table
