"""Costs that must stay flat as a cache fills with sequences, prompts and tokens."""

import itertools
import statistics
import time

import numpy as np

import kvcache as kv
from benchmarks.harness import Table, duration, times
from tests import crowds

FULL = kv.Attention(8, 128)
EVERY_KIND = [FULL, kv.Attention(8, 128, window=512), kv.Recurrent({"state": (64, 64)})]


def _grown(layers, length):
    cache = kv.Cache(layers, length + 20_000, tensors=False)
    seq = cache.begin(np.arange(length))
    for chunk in seq.chunks():
        cache.step({seq: chunk}).commit()
    return cache, seq


def _token_at(length):
    seq = _grown([FULL], length)[1]
    wanted = itertools.cycle(np.random.default_rng(0).integers(length, size=4096).tolist())
    return lambda: [seq.token_at(next(wanted)) for _ in range(100)]


def _decode_step(length):
    cache, seq = _grown(EVERY_KIND, length)
    return lambda: cache.step({seq: [7]}).commit()


def _begin_among_prompts(count):
    cache = kv.Cache([FULL], 1 << 20, tensors=False)
    for ending in range(count):
        prompt = np.append(np.arange(500), np.full(20, 1000 + ending))
        with cache.begin(prompt) as seq:
            cache.step({seq: prompt[len(seq) :]}).commit()
    return lambda: cache.begin(prompt).release()


LIVE, TOKENS = ("live sequences", 100, 10_000), ("tokens", 10_000, 1_000_000)
ROWS = [
    ("100 calls of `token_at`", _token_at, *TOKENS),
    ("a hybrid's decode step", _decode_step, *TOKENS),
    ("`remove` and `shift`", crowds.remove_and_shift, *TOKENS),
    ("a resend", _begin_among_prompts, "cached prompts", 10, 20_000),
    ("a long resend", crowds.begin_after_drafts, "rejected drafts", 0, 10_000),
    ("a hybrid's `begin`", crowds.begin_on_a_hybrid, *LIVE),
    ("a request that evicts", crowds.requests_that_evict, *LIVE),
    ("`release` with no full layer", crowds.release_with_no_full_layer, *LIVE),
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
        "and the cached prompts share a system prompt.",
        ["call", "scenes", "small", "large over small"],
    )
    for name, scene, what, few, many in ROWS:
        small, large = _medians(scene(few), scene(many))
        table.add(name, f"{few:,} and {many:,} {what}", duration(small), times(large / small))
    return table
