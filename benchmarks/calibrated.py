"""What a calibration costs in time."""

import functools

import numpy as np

import kvcache as kv
from benchmarks.harness import Table, duration, in_turns, normal, times

SHAPES = [(32, 8, 128), (9, 3, 64)]
CONTEXTS = (2048, 16_384)


def calibrated(shapes=SHAPES, contexts=CONTEXTS, formats=("tq4", "tq3")) -> Table:
    table = Table(
        "Calibrated attention",
        "`Step.attend` for one token on one thread, and `Step.write` of that token. Each cell is "
        "the calibrated time, and its ratio to the same format's without a calibration.",
        [
            "heads",
            "tokens",
            *(f"{name} {call}" for name in formats for call in ("attend", "write")),
        ],
    )
    for heads, kv_heads, dim in shapes:
        layers = [kv.Attention(kv_heads, dim, rope=kv.Rope())]
        (k, v), q = normal(2, max(contexts), kv_heads, dim), normal(128, heads, dim)
        calibration = kv.Calibration.from_samples(layers, [(0, q, k[:128], v[:128])])
        for tokens in contexts:
            cells = []
            for name in formats:
                cache = functools.partial(kv.Cache, layers, tokens, k=name, v=name, threads=1)
                caches = cache(calibration=calibration), cache()
                for pair in zip(*(_calls(each, q[:1], k, v) for each in caches), strict=True):
                    ours, plain = in_turns(*pair, seconds=0.3)
                    cells.append(f"{duration(ours)}, {times(ours / plain)}")
            table.add(f"{heads}/{kv_heads} × {dim}", tokens, *cells)
    return table


def _calls(cache, q, k, v):
    """Attending and writing, in a step that fills the cache's last cell."""
    seq, old = cache.begin(), cache.capacity - 1
    with cache.step({seq: np.zeros(old, int)}) as step:
        step.write(0, k[:old], v[:old])
    step = cache.step({seq: [0]})
    write = functools.partial(step.write, 0, k[old : old + 1], v[old : old + 1])
    write()
    return functools.partial(step.attend, 0, q), write
