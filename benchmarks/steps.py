"""The books of a decode step for a whole batch: beside vLLM's, and with a page table."""

import functools
import itertools
import statistics
import time

import kvcache as kv
from benchmarks.harness import Table, duration, times
from benchmarks.prefixes import Vllm

FULL, STATE = kv.Attention(8, 128), kv.Recurrent({"state": (64, 64)})
ROUNDS, STEPS = 15, 32  # steps in a round: two whole pages, so that each round does the same work


def _prompts(count, length, first=0):
    return [[number, *range(length - 1)] for number in range(first, first + count)]


def _decode(cache, live, table=False, commit=True):
    step = cache.step({seq: [7] for seq in live})
    if table:
        step.table(0)
    step.commit() if commit else step.abort()


def _prefilled(cache, prompts, table=False):
    live = [cache.begin(prompt) for prompt in prompts]
    for seq in live:
        for chunk in seq.chunks():
            with cache.step({seq: chunk}) as step:
                if table:
                    step.table(0)
    return live


def _mean_steps(*calls):
    """The median round's mean step, for calls that take turns. A mean counts the rare slow step."""
    rounds = [[] for _ in calls]
    for _, (call, own) in itertools.product(range(ROUNDS), zip(calls, rounds, strict=True)):
        started = time.perf_counter()
        for _ in range(STEPS):
            call()
        own.append((time.perf_counter() - started) / STEPS)
    return list(map(statistics.median, rounds))


def batches() -> Table:
    table = Table(
        "A decode step's bookkeeping for a batch",
        "One new token for each sequence of 1,024, with `tensors=False` and prefix caching on, "
        "beside vLLM's `KVCacheManager` with its hashing. In a full pool every new cell comes from "
        "evicting an old prompt. The hybrid model has a recurrent layer too.",
        ["batch", "pool", "kvcache", "vLLM", "as fast", "hybrid", "hybrid's time beside ours"],
    )
    for count, pool in itertools.product((1, 16, 64, 256), ("empty", "full")):
        capacity = max(2048 * count, 32_768)
        old = _prompts(capacity // 1024, 1024, first=count) if pool == "full" else []
        calls, vllm = [], Vllm(capacity)
        for layers in ([FULL], [FULL, STATE]):
            cache = kv.Cache(layers, capacity, sequences=count, tensors=False)
            for prompt in old:
                _prefilled(cache, [prompt])[0].release()
            calls.append(
                functools.partial(_decode, cache, _prefilled(cache, _prompts(count, 1024)))
            )
        for prompt in old:
            vllm.serve(prompt)
        requests = [vllm.admit(prompt)[0] for prompt in _prompts(count, 1024)]
        ours, hybrid, theirs = _mean_steps(*calls, functools.partial(vllm.decode, requests))
        beside_vllm = duration(theirs), times(theirs / ours)
        table.add(count, pool, duration(ours), *beside_vllm, duration(hybrid), times(hybrid / ours))
    return table


def tables() -> Table:
    table = Table(
        "A step with its table",
        'A decode step of sequences of 4,096 tokens, with `tensors="external"` and pages of 16. '
        "Such a step cannot commit without its table, so it is set beside the same step aborted, "
        "and beside one that commits with `tensors=False`.",
        ["batch", "with its table", "aborted without", "ratio", "`tensors=False`", "ratio"],
    )
    for count in (16, 256):
        paged = kv.Cache([FULL], 5000 * count, tensors="external", page_size=16)
        plain = kv.Cache([FULL], 5000 * count, tensors=False)
        live = _prefilled(paged, _prompts(count, 4096), table=True)
        with_table, *others = _mean_steps(
            functools.partial(_decode, paged, live, table=True),
            functools.partial(_decode, paged, live, commit=False),
            functools.partial(_decode, plain, _prefilled(plain, _prompts(count, 4096))),
        )
        cells = ((duration(other), times(with_table / other)) for other in others)
        table.add(count, duration(with_table), *itertools.chain(*cells))
    return table
