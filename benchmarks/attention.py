"""Attention through `Step.attend`, beside ggml, ik_llama.cpp and torch."""

import contextlib
import functools
import tracemalloc

import numpy as np

import kvcache as kv
from benchmarks import ggml
from benchmarks.harness import Table, duration, in_turns, normal, peer, times
from benchmarks.processors import on_each
from kvcache.tensors.formats.table import FORMATS

COMMON_FORMATS = ("f16", "q8_0", "q4_0")
OTHER_FORMATS = [name for name in FORMATS if name != "f16"]
LLAMA, QWEN, UNGROUPED = (32, 8, 128), (28, 4, 128), (8, 8, 128)  # query heads, KV heads, size
SHORT, MEDIUM, LONG = 4096, 16_384, 65_536


def attender(name, k, v, q, threads=1):
    """A call that attends with `q`, in a step that has written the last of the rows `k` and `v`."""
    cache = kv.Cache([kv.Attention(*k.shape[1:])], len(k), k=name, v=name, threads=threads)
    seq, old = cache.begin(), len(k) - len(q)
    with cache.step({seq: np.zeros(old, int)}) as step:
        step.write(0, k[:old], v[:old])
    step = cache.step({seq: [0] * len(q)})
    step.write(0, k[old:], v[old:])
    return functools.partial(step.attend, 0, q)


def _inputs(shape, tokens):
    """Keys, values and one token's queries."""
    heads, kv_heads, dim = shape
    return *normal(2, tokens, kv_heads, dim), normal(1, heads, dim)


def _label(shape):
    return "{}/{} × {}".format(*shape)


def _beside_ggml(name, k, v, q, ik=False):
    ours = attender(name, k, v, q)
    packed = (kv.quantize(x, name).swapaxes(0, 1) for x in (k, v))
    with contextlib.closing(ggml.FlashAttention(name, q[0], *packed, ik)) as theirs:
        np.testing.assert_allclose(ours()[0], theirs(), atol=2e-2)  # ggml sums f16 values in f16
        return in_turns(ours, theirs)


def _common_formats(cases, ik):
    """For each shape and context, our time and the peer's in each of the common formats."""
    measured = {}
    for case in cases:
        given = _inputs(*case)
        measured[case] = [_beside_ggml(name, *given, ik) for name in COMMON_FORMATS]
    return measured


def _cells(pairs):
    return [f"{duration(ours)}, {times(theirs / ours)}" for ours, theirs in pairs]


def _beside_ik():
    cases = [(LLAMA, MEDIUM), (LLAMA, LONG), (QWEN, MEDIUM), (UNGROUPED, MEDIUM)]
    return _common_formats(cases, ik=True)


def fastest() -> Table:
    table = Table(
        "Decode attention beside ik_llama.cpp",
        "One query token on one thread, beside the fastest CPU attention that we know of, on the "
        "same bytes. For a quantised cache it rounds queries to 8 bits, and we to 16 or more. "
        "Heads are query/KV × size. Each cell is our time, and how many times as fast that is.",
        ["both built for", "heads", "tokens", *COMMON_FORMATS],
    )
    for instructions, measured in on_each(_beside_ik).items():
        for (shape, tokens), pairs in measured.items():
            table.add(instructions, _label(shape), tokens, *_cells(pairs))
    return table


def decode() -> Table:
    table = Table(
        "Decode attention beside llama.cpp",
        "The same, beside ggml's flash attention, for other contexts and head sizes.",
        ["heads", "tokens", *COMMON_FORMATS],
    )
    others = (16, 4, 64), (16, 4, 256), (4, 4, 256)
    cases = [(LLAMA, SHORT), *((shape, MEDIUM) for shape in others)]
    for (shape, tokens), pairs in _common_formats(cases, ik=False).items():
        table.add(_label(shape), tokens, *_cells(pairs))
    return table


def _beside_f16():
    """How many times as fast as f16 each format is, by the heads."""
    ratios = {}
    for shape in (LLAMA, QWEN):
        given = _inputs(shape, MEDIUM)
        f16 = attender("f16", *given)
        pairs = (in_turns(f16, attender(name, *given), seconds=0.5) for name in OTHER_FORMATS)
        ratios[shape] = [base / ours for base, ours in pairs]
    return ratios


def formats() -> Table:
    columns = {
        f"{instructions}, {heads}/{kv_heads}": ratios
        for instructions, measured in on_each(_beside_f16).items()
        for (heads, kv_heads, _), ratios in measured.items()
    }
    table = Table(
        "Decode attention in every format",
        "How many times as fast as our f16 each is, with heads of 128 and 16,384 tokens on one "
        "thread.",
        ["format", *columns],
    )
    for name, *ratios in zip(OTHER_FORMATS, *columns.values(), strict=True):
        table.add(name, *map(times, ratios))
    return table


def threads() -> Table:
    torch = peer("torch")
    table = Table(
        "Two threads",
        "Decode attention on 65,536 tokens. The run checks that the bits are the same, and that "
        "torch's thread count is untouched.",
        ["heads", "format", "two", "one", "ratio"],
    )
    before = torch.get_num_threads()
    for (heads, kv_heads, dim), name in (LLAMA, "f16"), ((8, 1, 256), "q4_0"):
        (k, v), q = normal(2, 65_536, kv_heads, dim), normal(1, heads, dim)
        calls = [attender(name, k, v, q, threads) for threads in (2, 1)]
        assert calls[0]().tobytes() == calls[1]().tobytes()
        two, one = in_turns(*calls)
        table.add(
            f"{heads}/{kv_heads} × {dim}",
            name,
            duration(two),
            duration(one),
            times(one / two),
        )
    assert torch.get_num_threads() == before
    return table


def prefill() -> Table:
    torch = peer("torch")
    table = Table(
        "Prefill attention",
        "512 queries on 4,096 keys on one thread, beside torch's float32 SDPA with the same causal "
        "mask. Memory is the peak that one call allocates, its output included.",
        ["heads", "format", "kvcache", "torch", "ratio", "memory", "at 16,384 keys"],
    )
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    mask = torch.ones(512, 4096, dtype=torch.bool).tril(4096 - 512)
    for (heads, kv_heads, dim), name in (LLAMA, "f32"), ((16, 4, 64), "q8_0"):
        (k, v), q = normal(2, 16_384, kv_heads, dim), normal(512, heads, dim)
        short, long = attender(name, k[:4096], v[:4096], q), attender(name, k, v, q)
        tensors = (torch.tensor(x[:4096]).transpose(0, 1).contiguous()[None] for x in (q, k, v))
        sdpa = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, *tensors, mask, enable_gqa=True
        )
        a, b = in_turns(short, sdpa, least=3)
        shape = f"{heads}/{kv_heads} × {dim}"
        table.add(shape, name, duration(a), duration(b), times(b / a), _peak(short), _peak(long))
    torch.set_num_threads(before)
    return table


def _peak(call) -> str:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 2**20:.1f} MiB"
