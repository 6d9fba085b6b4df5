import numpy as np
import pytest

import kvcache as kv
from tests.support import (
    FULL,
    append,
    attention,
    normal,
    prefill,
    rows_of,
    simulate,
    slow,
    stored,
    tokens,
    visible,
)


def as_stored(x, name):
    return kv.dequantize(kv.quantize(x, name), name)


@pytest.mark.parametrize(
    "layer",
    [
        kv.Attention(2, 32, k="q4_0", v="q4_0"),
        kv.Attention(2, 32, k="tq4", v="tq3", window=20),
        slow(kv.Attention(2, 32, k="f32", v="q4_0", window=3)),
        slow(kv.Attention(2, 32, k="q8_0", v="tq4", chunk=16)),
        slow(kv.Attention(1, 96, k="q8_0", latent=True, v_head_dim=48)),
        slow(kv.Attention(1, 96, k="tq4", latent=True, v_head_dim=64)),
    ],
)
@pytest.mark.parametrize(
    "steps", [[1] * 40, [40], [7, 2, 30, 1]], ids=["decode", "whole", "chunks"]
)
def test_each_query_sees_its_own_last_rows_exactly_in_any_chunking(layer, steps):
    recent, positions = 8, np.cumsum(np.arange(40) % 5 != 1)
    (k, v), q = normal(2, 40, layer.kv_heads, layer.head_dim), normal(40, 4, layer.head_dim, seed=1)
    cache = kv.Cache([layer], 64, exact_recent=recent)
    seq, out = cache.begin([0] * 40, positions=positions), []
    for count in steps:
        new = slice(len(seq), len(seq) + count)
        with cache.step({seq: [0] * count}) as step:
            step.write(0, k[new], None if layer.latent else v[new])
            out.extend(step.attend(0, q[new], sinks=[0, 1, 2, 3]))
    for t in range(40):
        exact = (np.arange(t + 1) > t - recent)[:, None, None]
        keys, values = (
            np.where(exact, x if name == "f32" else stored(x, "f16"), as_stored(x, name))
            for x, name in ((k[: t + 1], layer.k), (v[: t + 1], layer.v or layer.k))
        )
        values = keys[..., -layer.v_head_dim :] if layer.latent else values
        mask = visible(layer, positions[t : t + 1], positions[: t + 1])
        np.testing.assert_allclose(
            out[t], attention(q[t : t + 1], keys, values, mask, sinks=range(4))[0], atol=2e-5
        )


def test_its_bytes_show_in_a_window_pool_of_the_quantised_layers():
    layers = [FULL, kv.Attention(1, 32, k="f16", v="f16")]
    _, exact = kv.Cache(layers, 100, k="tq4", v="tq4", exact_recent=32).stats().pools
    cells = 12 * (32 + 16) + 512
    assert exact == kv.PoolStats("window", (0,), ("f16",), cells, 0, 0, cells, cells * 128)


def test_a_sequence_reads_what_its_next_token_sees_and_a_step_cannot():
    cache = kv.Cache([FULL], 64, k="q4_0", v="q4_0", exact_recent=4)
    seq, (_, v) = prefill(cache, cache.begin(tokens(10))), rows_of(tokens(10), 10, FULL)
    np.testing.assert_array_equal(seq.read(0)[1], [*stored(v[:7], "q4_0"), *stored(v[7:], "f16")])
    with cache.step({seq: [1]}) as step:
        step.write(0, v[:1], v[:1])
        with pytest.raises(kv.UnsupportedError, match="exact_recent"):
            step.read(0, seq)


def test_reuse_and_truncation_obey_its_window():
    cache = kv.Cache([FULL], 4096, k="q8_0", exact_recent=8, rewind=2, tensors=False)
    simulate(cache, tokens(100), tokens(50))
    assert simulate(cache, [*tokens(50), 1000]) == kv.Reuse(0, 50, "window")
    seq = cache.begin(tokens(100))
    assert seq.reuse.length == 99
    seq.truncate(97)
    with pytest.raises(kv.RewindError):
        seq.truncate(80)


def test_a_value_that_f16_cannot_hold_changes_neither_copy():
    cache = kv.Cache([FULL], 8, k="q8_0", v="q8_0", exact_recent=1)
    seq, row = append(cache, cache.begin(), [1]), np.full((1, 1, 32), 127)
    with cache.step({seq: [2]}) as step:
        step.write(0, row, row)
        with pytest.raises(kv.InvalidInputError, match="f16 holds only"):
            step.write(0, row * 1000, row)
    np.testing.assert_array_equal(seq.read(0)[0][1:], row)
