"""Attention for many sequences in one step."""

import functools

import numpy as np

import kvcache as kv
from benchmarks.attention import COMMON_FORMATS, attender
from benchmarks.harness import Table, duration, in_turns, normal, peer, times


def short() -> Table:
    torch = peer("torch")
    table = Table(
        "Many short sequences",
        "One layer of a decode step of 64 sequences of 38 tokens, in f16 on one thread. Beside it, "
        "torch stores the new rows in dense float32 tensors and runs SDPA. A step's first layer "
        "also finds the cells, which its other layers then share. The last column has that too, "
        "and the opening and aborting of the step.",
        ["heads", "`write` and `attend`", "torch", "as fast", "a whole step of one layer"],
    )
    before, count, length = torch.get_num_threads(), 64, 38
    torch.set_num_threads(1)
    for heads, kv_heads, dim in ((4, 2, 64), (32, 8, 128)):
        old, new = normal(2, count * (length - 1), kv_heads, dim), normal(2, count, kv_heads, dim)
        q = normal(count, heads, dim)
        dense = torch.zeros(2, count, kv_heads, length, dim)
        dense[..., :-1, :] = torch.tensor(old).view(2, count, -1, kv_heads, dim).transpose(2, 3)
        theirs = functools.partial(_sdpa, torch, dense, torch.tensor(new), torch.tensor(q))
        (cache, batch), other = (_prefilled(old, count) for _ in range(2))
        ours = functools.partial(_layer, cache.step(batch), new, q)
        np.testing.assert_allclose(ours(), theirs()[:, :, 0], atol=5e-3)
        a, b, whole = in_turns(ours, theirs, functools.partial(_step, *other, new, q))
        shape = f"{heads}/{kv_heads} × {dim}"
        table.add(shape, duration(a), duration(b), times(b / a), duration(whole))
    torch.set_num_threads(before)
    return table


def _prefilled(rows, count):
    """A cache in which `count` sequences have the `rows`, and the batch of their next step."""
    _, tokens, *shape = rows.shape
    cache = kv.Cache([kv.Attention(*shape)], tokens + count, threads=1)
    live = [cache.begin() for _ in range(count)]
    with cache.step({seq: [n] * (tokens // count) for n, seq in enumerate(live)}) as step:
        step.write(0, *rows)
    return cache, {seq: [0] for seq in live}


def _layer(step, rows, q):
    step.write(0, *rows)
    return step.attend(0, q)


def _step(cache, batch, rows, q):
    _layer(step := cache.step(batch), rows, q)
    step.abort()


def _sdpa(torch, dense, new, q):
    dense[..., -1, :] = new
    return torch.nn.functional.scaled_dot_product_attention(q[:, :, None], *dense, enable_gqa=True)


def shared() -> Table:
    table = Table(
        "Sequences that share a prefix",
        "Decode attention (32/8 heads of 128, one thread) of 16 forks of 8,192 tokens in one step, "
        "beside 16 times one of them. The run checks that the bits are the same.",
        ["format", "together", "one by one", "as fast"],
    )
    (k, v), q = normal(2, 8193, 8, 128), normal(16, 32, 128)
    for name in COMMON_FORMATS:
        cache = kv.Cache([kv.Attention(8, 128)], len(k) + 16, k=name, v=name, threads=1)
        with cache.step({(parent := cache.begin()): [0] * 8192}) as step:
            step.write(0, k[:-1], v[:-1])
        step = cache.step({parent.fork(): [0] for _ in range(16)})
        step.write(0, k[[-1] * 16], v[[-1] * 16])
        together, alone = functools.partial(step.attend, 0, q), attender(name, k, v, q[:1])
        assert together()[:1].tobytes() == alone().tobytes()
        a, b = in_turns(together, alone)
        table.add(name, duration(a), duration(16 * b), times(16 * b / a))
    return table
