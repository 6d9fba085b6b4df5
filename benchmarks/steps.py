"""The books of a decode step for a whole batch, beside vLLM's."""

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


def _reserve_and_commit(cache, live, has_state):
    """With a state, the engine updates one reserved slot in place, and hands none over."""
    states = int(has_state)
    for seq in live:
        seq.reserve(1, states=states)
    cache.commit({seq: [7] for seq in live})


def _committed(cache, prompt, has_state):
    seq = cache.begin(prompt)
    for chunk in seq.chunks():
        seq.reserve(len(chunk), states=int(has_state))
        cache.commit({seq: chunk}, states={seq: seq.slots()[1][0]} if has_state else None)
    return seq


def _mean_steps(*calls):
    """The median round's mean step, for calls that take turns. A mean counts the rare slow step."""
    rounds = [[] for _ in calls]
    for _, (call, own) in itertools.product(range(ROUNDS), zip(calls, rounds, strict=True)):
        started = time.perf_counter()
        for _ in range(STEPS):
            call()
        own.append((time.perf_counter() - started) / STEPS)
    return list(map(statistics.median, rounds))


def _paged_decode(layers, capacity, old, prompts, events=False):
    """A call that makes a decode step, in a cache that has served the `old` prompts."""
    paged = {"tensors": "external", "page_size": 16}
    cache = kv.Cache(layers, capacity, sequences=len(prompts), events=events, **paged)
    has_state = STATE in layers
    for prompt in old:
        _committed(cache, prompt, has_state).release()
    live = [_committed(cache, prompt, has_state) for prompt in prompts]
    steps = itertools.count(1)

    def decode():
        _reserve_and_commit(cache, live, has_state)
        if events:
            cache.take_events()
        if not next(steps) % STEPS:
            cache.peek()  # so that each round pays for publishing its tokens

    return decode


def _vllm_decode(capacity, old, prompts):
    vllm = Vllm(capacity)
    for prompt in old:
        vllm.serve(prompt)
    return functools.partial(vllm.decode, [vllm.admit(prompt)[0] for prompt in prompts])


def _work(count, pool):
    """A capacity, the old prompts that fill it, and the prompts of a batch."""
    capacity = max(2048 * count, 32_768)
    old = _prompts(capacity // 1024, 1024, first=count) if pool == "full" else []
    return capacity, old, _prompts(count, 1024)


def _cost_of_events(*work):
    on, off = _mean_steps(*(_paged_decode([FULL], *work, events=e) for e in (True, False)))
    return on / off


def batches(counts=(1, 16, 256)) -> Table:
    table = Table(
        "A decode step's bookkeeping",
        "One new token for each sequence of 1,024, by `reserve` and `commit` with pages of 16, "
        "beside vLLM's `KVCacheManager` with its hashing. Neither builds a table. In a full pool "
        "every new page comes from evicting an old prompt. kvcache offers an answer's tokens for "
        f"reuse when a prompt is next looked up, which is timed here after every {STEPS} steps. "
        "The last two columns are the time over kvcache's own: with a recurrent layer too, and "
        "with a `take_events` after every step (the median of 5 runs).",
        ["batch", "pool", "kvcache", "as fast as vLLM", "hybrid", "events"],
    )
    for count, pool in itertools.product(counts, ("empty", "full")):
        work = _work(count, pool)
        ours, theirs, hybrid = _mean_steps(
            _paged_decode([FULL], *work), _vllm_decode(*work), _paged_decode([FULL, STATE], *work)
        )
        events = statistics.median(_cost_of_events(*work) for _ in range(5))
        ratios = theirs / ours, hybrid / ours, events
        table.add(count, pool, duration(ours), *map(times, ratios))
    return table
