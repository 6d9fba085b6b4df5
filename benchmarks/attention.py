"""Attention through `Step.attend`, beside ggml."""

import contextlib
import functools

import numpy as np

import kvcache as kv
from benchmarks import ggml
from benchmarks.harness import Table, against, duration, in_turns


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def open_step(name, k, v, queries=1, threads=1):
    """A step that has written the last `queries` of the rows `k` and `v`."""
    cache = kv.Cache([kv.Attention(*k.shape[1:])], len(k), k=name, v=name, threads=threads)
    seq = cache.begin()
    with cache.step({seq: np.zeros(len(k) - queries, int)}) as step:
        step.write(0, k[:-queries], v[:-queries])
    step = cache.step({seq: [0] * queries})
    step.write(0, k[-queries:], v[-queries:])
    return step


def decode() -> Table:
    table = Table(
        "Decode attention",
        "One query token on one thread, beside ggml's flash attention on the same bytes.",
        ["heads", "tokens", "format", "kvcache", "ggml", "ratio", "target"],
    )
    (k, v), q = normal(2, 16_384, 8, 128), normal(1, 32, 128)
    ours = functools.partial(open_step("q8_0", k, v).attend, 0, q)
    packed = (kv.quantize(x, "q8_0").swapaxes(0, 1) for x in (k, v))
    with contextlib.closing(ggml.FlashAttention("q8_0", q[0], *packed)) as theirs:
        np.testing.assert_allclose(ours()[0], theirs(), atol=5e-3)
        a, b = in_turns(ours, theirs)
    table.add("32/8 × 128", 16_384, "q8_0", duration(a), duration(b), *against(b / a, 2))
    return table
