"""Decode attention on quantised rows rounds queries and weights. This is how much that may cost."""

import numpy as np
import pytest

import kvcache as kv
from tests.support import attention, normal, slow


def allowed_error(on_stored_rows, on_given_rows):
    """A hundredth of the format's own error, or 1e-4 of the largest output if that is more."""
    own = np.abs(on_stored_rows - on_given_rows).max()
    return max(own / 100, 1e-4 * np.abs(on_stored_rows).max())


def plain(k, v, q):
    pass


def flat(k, v, q):
    q *= 0.01


def peaked(k, v, q):
    q *= 6


def outliers_in_keys(k, v, q):
    k[..., 3] += 200
    k[..., -5] *= 30


def outliers_in_queries(k, v, q):
    q[..., 7] *= 50


def outliers_apart(k, v, q, size=300):
    """The queries' large channel meets small keys, so the format's error does not grow."""
    q[..., 7], k[..., 7], k[..., 3] = size, k[..., 7] / size, k[..., 3] * 20


def mild_outliers_apart(k, v, q):
    q *= 2
    outliers_apart(k, v, q, 30)


def outliers_in_values(k, v, q):
    v[..., 5] += 50


def sink(k, v, q, keys=slice(1)):
    """The other weights are each just under half a unit of the sink's, and their values agree."""
    q *= 0.05
    q[..., 0], k[..., 0], k[keys, :, 0] = np.sqrt(q.shape[-1]), 0, 11.3
    v += 10


def sink_with_no_value(k, v, q):
    sink(k, v, q)
    v[0] *= 1e-3


def sink_in_every_tile(k, v, q):
    sink(k, v, q, slice(5, None, 64))


def sinks_in_every_tile(k, v, q):
    sink(k, v, q, slice(5, None, 16))


def values_of_all_sizes(k, v, q):
    v *= np.logspace(-4, 3, 7, dtype=np.float32)[np.arange(len(v)) % 7, None, None]


def zeros(k, v, q):
    k[::2], v[:65], q[:, 0] = 0, 0, 0


def huge_queries_on_tiny_keys(k, v, q):
    q *= 1e4
    k *= 1e-4


CASES = [
    *(plain, flat, peaked, outliers_in_keys, outliers_in_queries, outliers_apart),
    *(outliers_in_values, sink, sink_with_no_value, sink_in_every_tile, values_of_all_sizes),
    *(mild_outliers_apart, sinks_in_every_tile, zeros, huge_queries_on_tiny_keys),
]


def share_of_bound(case, layer, heads, tokens, seed=0):
    k, v = normal(2, tokens, layer.kv_heads, layer.head_dim, seed=seed).copy()
    q = normal(1, heads, layer.head_dim, seed=seed + 1).copy()
    case(k, v, q)
    cache = kv.Cache([layer], tokens, max_batch=tokens, threads=1)
    with cache.step({(seq := cache.begin()): [0] * (tokens - 1)}) as step:
        step.write(0, k[:-1], v[:-1])
    with cache.step({seq: [0]}) as step:
        step.write(0, k[-1:], v[-1:])
        out = step.attend(0, q)
    stored = (kv.dequantize(kv.quantize(x, name), name) for x, name in ((k, layer.k), (v, layer.v)))
    expected = attention(q, *stored, True)
    return np.abs(out - expected).max() / allowed_error(expected, attention(q, k, v, True))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("k", "v"),
    [
        *[(name, name) for name in ("q8_0", "q4_0", "tq4")],
        *[slow(name, name) for name in ("rq8_0", "q5_0")],
        *(slow("q8_0", "f16"), slow("f16", "q8_0")),
    ],
)
def test_rounding_adds_at_most_a_hundredth_to_the_formats_error(k, v, case):
    assert share_of_bound(case, kv.Attention(2, 64, k=k, v=v), 8, 1100) <= 1


@pytest.mark.parametrize("case", [plain, peaked, outliers_apart, sink])
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_rows_that_are_stored_exactly_keep_the_bound_of_floats(name, case):
    def rounded_first(k, v, q):
        case(k, v, q)
        k[:], v[:] = (kv.dequantize(kv.quantize(x, name), name) for x in (k, v))

    assert share_of_bound(rounded_first, kv.Attention(2, 64, k=name, v=name), 8, 1100) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("case", [plain, peaked, sink, sink_in_every_tile])
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_a_long_context_keeps_the_bound(name, case):
    assert share_of_bound(case, kv.Attention(2, 64, k=name, v=name), 8, 20_000) <= 1


@pytest.mark.parametrize(
    ("heads", "dim"), [(1, 32), (7, 96), slow(2, 256), slow(3, 160), slow(6, 576)]
)
def test_any_team_and_head_size_keeps_the_bound(heads, dim):
    layer = kv.Attention(1, dim, k="q8_0", v="q4_0")
    for case in (plain, outliers_apart, sink):
        assert share_of_bound(case, layer, heads, 523) <= 1
