"""A stand-in model whose every row depends on its whole prefix, and attention done the slow way."""

import functools
import zlib

import gguf
import numpy as np
import pytest

import kvcache as kv
from kvcache.layers import attention_layers, recurrent_layers

ROPE = kv.Rope()
FULL = kv.Attention(1, 32, rope=ROPE)
STATE = kv.Recurrent({"sum": (2,)})


def slow(*values):
    """A case of a parametrised test that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def window(size):
    return kv.Attention(1, 32, window=size, rope=ROPE)


def chunk(size):
    return kv.Attention(1, 32, chunk=size, rope=ROPE)


MIXES = {
    "full": [FULL],
    "window": [window(8)],
    "chunk": [chunk(8)],
    "state": [STATE],
    "full+window": [window(8), FULL],
    "full+state": [STATE, FULL],
    "parallel": [kv.Parallel(window(8), STATE), kv.Parallel(FULL, STATE), kv.Shared(1)],
    "everything": [window(8), FULL, chunk(12), STATE, window(5), kv.Shared(0), None],
}


def books(cache):
    """The cache's manager, for the few tests of what no public call shows."""
    return cache._gate.read(lambda: cache._books)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1000, size=count).tolist()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


_row = functools.lru_cache(4096)(normal)


def stored(x, format):
    """What ggml's own NumPy code makes of `x`."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    return gguf.dequantize(gguf.quantize(np.ascontiguousarray(x, np.float32), kind), kind)


def rotated(x, positions, rope=ROPE):
    """RoPE on [tokens, heads, dim]: each pair of values is turned as a complex number."""
    out = np.array(x, np.float64)
    dims = x.shape[-1] if rope.dims is None else rope.dims
    pair = np.arange(dims // 2)
    speeds = np.array(rope.frequencies) if rope.frequencies else rope.theta ** (-2 * pair / dims)
    i, j = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + dims // 2)
    angles = np.asarray(positions)[:, None, None] * speeds
    turned = (out[..., i] + 1j * out[..., j]) * np.exp(1j * angles)
    out[..., i], out[..., j] = turned.real, turned.imag
    return out


def visible(layer, query_positions, key_positions):
    """The mask for queries that are the last of the keys."""
    q, k = np.asarray(query_positions)[:, None], np.asarray(key_positions)
    mask = np.tri(len(q), len(k), len(k) - len(q), dtype=bool)
    if layer.window:
        mask &= q - k < layer.window
    if layer.chunk:
        mask &= k >= q // layer.chunk * layer.chunk
    return mask


def attention(q, k, v, mask, scale=None, softcap=None, sinks=None):
    group = q.shape[1] // k.shape[1]
    q, k, v = q.astype(float), np.repeat(k, group, axis=1), np.repeat(v, group, axis=1)
    scores = q.swapaxes(0, 1) @ k.transpose(1, 2, 0)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    scores = np.where(mask, scores, -np.inf)
    peak = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        total += np.exp(np.asarray(sinks)[:, None, None] - peak)
    return (weights / total @ v.swapaxes(0, 1)).swapaxes(0, 1)


def rows_of(history, count, layer):
    """Unrotated keys and values for the last `count` tokens: noise seeded by each one's prefix."""
    history = np.asarray(history, np.int64)
    seeds = [zlib.crc32(history[: i + 1]) for i in range(len(history) - count, len(history))]
    size = layer.head_dim + (layer.v_head_dim or layer.head_dim)
    both = np.reshape(
        [_row(layer.kv_heads, size, seed=s) for s in seeds], (-1, layer.kv_heads, size)
    )
    return both[..., : layer.head_dim], both[..., layer.head_dim :]


def state_after(new, state=(0, 0)):
    """A running hash, and a count."""
    digest, count = map(int, state)
    for token in new:
        digest = (digest * 31 + int(token) + 1) % 1_000_003
    return [digest, count + len(new)]


def parts_of(layers):
    """Each layer's number with its attention, and with its recurrent part."""
    return [*attention_layers(layers).items(), *recurrent_layers(layers).items()]


def compute(cache, step, batch):
    """Do a step's work in every layer."""
    for number, layer in parts_of(cache.layers):
        if isinstance(layer, kv.Attention):
            parts = [rows_of([*s.tokens, *new], len(new), layer) for s, new in batch.items()]
            k, v = (np.concatenate(half) for half in zip(*parts, strict=True))
            k = rotated(k, step.positions, layer.rope) if layer.rope else k
            step.write(number, k, None if layer.latent else v)
        elif isinstance(layer, kv.Recurrent):
            for seq, new in batch.items():
                state = step.state(number, seq)["sum"]
                state[...] = state_after(new, state)


def append(cache, seq, new):
    with cache.step({seq: new}) as step:
        compute(cache, step, {seq: new})
    return seq


def prefill(cache, seq):
    for piece in seq.chunks():
        append(cache, seq, piece)
    return seq


def serve(cache, prompt, answer=(), **identity):
    """One whole request, checked against a cold run. Returns its `reuse`."""
    with cache.begin(prompt, **identity) as seq:
        assert_cold(cache, seq)
        prefill(cache, seq)
        for token in answer:
            append(cache, seq, [token])
        assert_cold(cache, seq)
    cache.check()
    return seq.reuse


def simulate(cache, prompt, answer=(), **identity):
    """`serve`, for a cache without tensors."""
    with cache.begin(prompt, **identity) as seq:
        for piece in seq.chunks():
            cache.step({seq: piece}).commit()
        for token in answer:
            cache.step({seq: [token]}).commit()
    return seq.reuse


def assert_cold(cache, seq):
    """An unedited sequence holds what computing it from nothing gives, to within f16."""
    for number, layer in parts_of(cache.layers):
        if isinstance(layer, kv.Recurrent):
            assert seq.state(number)["sum"].tolist() == state_after(seq.tokens)
        elif isinstance(layer, kv.Attention):
            k, v = seq.read(number)
            if not layer.window and not layer.chunk:
                assert len(k) == len(seq)
            elif seq.positions.tolist() == list(range(len(seq))):
                assert len(k) == visible(layer, [len(seq)], range(len(seq) + 1)).sum() - 1
            raw, values = rows_of(seq.tokens, len(k), layer)
            keys = rotated(raw, seq.positions[len(seq) - len(k) :], layer.rope)
            np.testing.assert_allclose(k, keys, atol=4e-3)
            np.testing.assert_allclose(v, values, atol=4e-3)


def snapshot(cache, *sequences):
    """All that a caller can see of some sequences, to the byte."""
    seen = []
    for seq in sequences:
        seen += [seq.tokens.tolist(), seq.positions.tolist()]
        for number, layer in parts_of(cache.layers):
            if isinstance(layer, kv.Attention):
                seen += [half.tobytes() for half in seq.read(number)]
            elif isinstance(layer, kv.Recurrent):
                seen += [array.tobytes() for array in seq.state(number).values()]
    return seen
