"""The cost of the index and of a step, with no tensors."""

import itertools
import time

import numpy as np

import kvcache as kv
from benchmarks.harness import Table, duration, in_turns, times
from kvcache.cells import CellArray, PositionIndex

FULL = kv.Attention(8, 128)


def _grown(layers, length, spare=0):
    cache = kv.Cache(layers, length + spare, tensors=False)
    seq = cache.begin(np.arange(length))
    for chunk in seq.chunks():
        cache.step({seq: chunk}).commit()
    return cache, seq


def _lookups(token_at, length):
    wanted = itertools.cycle(np.random.default_rng(0).integers(length, size=4096).tolist())
    return lambda: token_at(next(wanted))


def index() -> Table:
    table = Table(
        "Finding the token at a position",
        "`token_at` at random positions. The scan is one NumPy pass over the cells' owners and "
        "positions, as a cache without an ordered index must make.",
        ["what", "measured", "beside", "ratio"],
    )
    cells = CellArray(132_000)
    positions = PositionIndex(cells)
    positions.append(np.arange(cells.size))

    def scan(position):
        held = (cells.refs > 0) & (cells.positions <= position)
        return cells.tokens[np.where(held, cells.positions, -1).argmax()]

    small, middle, large = (_grown([FULL], n)[1] for n in (1000, cells.size, 1_000_000))
    for name, owner in (("`Sequence`", middle), ("`PositionIndex`", positions)):
        assert owner.token_at(77_777) == scan(77_777)
        ours, theirs = in_turns(_lookups(owner.token_at, cells.size), _lookups(scan, cells.size))
        table.add(
            f"{name} at 132,000, beside a scan",
            duration(ours),
            duration(theirs),
            times(theirs / ours),
        )
    long, short = in_turns(*(_lookups(seq.token_at, len(seq)) for seq in (large, small)))
    table.add(
        "at 1,000,000 tokens, beside 1,000",
        duration(long),
        duration(short),
        times(long / short),
    )
    return table


def step() -> Table:
    table = Table(
        "A decode step's bookkeeping",
        "Opening and committing a one-token step with `tensors=False` and prefix caching on. "
        "Each sample is 200 steps of a fresh fork, after its first.",
        ["layers", "at 1,000,000 tokens", "at 1,000", "ratio"],
    )
    hybrid = [FULL, kv.Attention(8, 128, window=512), kv.Recurrent({"state": (64, 64)})]
    for name, layers in (("full", [FULL]), ("full, window and recurrent", hybrid)):
        grown = [_grown(layers, length, 20_000) for length in (1_000_000, 1000)]
        samples = [[_decode(cache, seq, turn) for cache, seq in grown] for turn in range(25)]
        long, short = np.median(samples, axis=0)
        table.add(name, duration(long), duration(short), times(long / short))
    return table


def _decode(cache, parent, token, count=200):
    with parent.fork() as seq:
        cache.step({seq: [token]}).commit()
        started = time.perf_counter()
        for _ in range(count):
            cache.step({seq: [token]}).commit()
        return (time.perf_counter() - started) / count


def crowd() -> Table:
    table = Table(
        "Many prompts on one system prompt",
        "`begin` and `release` of a cached prompt: 500 shared tokens and 20 of its own.",
        ["cached prompts", "time", "beside 10 prompts"],
    )
    calls = []
    for count in (10, 20_000):
        cache = kv.Cache([FULL], 1 << 20, tensors=False)
        for ending in range(count):
            prompt = np.append(np.arange(500), np.full(20, 1000 + ending))
            with cache.begin(prompt) as seq:
                cache.step({seq: prompt[len(seq) :]}).commit()
        calls.append(lambda cache=cache, prompt=prompt: cache.begin(prompt).release())
    few, many = in_turns(*calls)
    table.add(10, duration(few), "")
    table.add(20_000, duration(many), times(many / few))
    return table
