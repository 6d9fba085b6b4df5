import tracemalloc

import numpy as np
import pytest

import kvcache as kv
from kvcache.tensors.formats.table import FORMATS
from kvcache.tensors.kernels.attention import PackedRows
from tests.support import attention, normal, slow, visible
from tests.tensors.kernels.test_error_bound import allowed_error


def attend_in_steps(layer, heads, steps, positions=None, threads=1, **options):
    """Feed noise in steps of the given sizes; compare each with slow attention on stored rows."""
    total = sum(steps)
    cache = kv.Cache([layer], total, threads=threads, max_batch=max(steps))
    positions = np.arange(total) if positions is None else positions
    seq = cache.begin([0] * total, positions=positions)
    value_dim = layer.v_head_dim or layer.head_dim
    k = normal(total, layer.kv_heads, layer.head_dim, seed=1)
    v = normal(total, layer.kv_heads, value_dim, seed=2)
    keys = kv.dequantize(kv.quantize(k, layer.k or "f16"), layer.k or "f16")
    values, given = keys[..., -value_dim:], k[..., -value_dim:] if layer.latent else v
    if not layer.latent:
        values = kv.dequantize(kv.quantize(v, layer.v or "f16"), layer.v or "f16")
    outputs = []
    for count in steps:
        new, q = slice(len(seq), len(seq) + count), 2 * normal(count, heads, layer.head_dim)
        with cache.step({seq: [0] * count}) as step:
            step.write(0, k[new], None if layer.latent else v[new])
            outputs.append(step.attend(0, q, **options))
        mask = visible(layer, positions[new], positions[: new.stop])
        expected = attention(q, keys[: new.stop], values[: new.stop], mask, **options)
        unrounded = attention(q, k[: new.stop], given[: new.stop], mask, **options)
        is_float = {layer.k, layer.v} <= {None, "f32", "f16", "bf16", "fp8"}
        bound = 2e-5 if is_float else allowed_error(expected, unrounded)
        assert np.abs(outputs[-1] - expected).max() <= bound
    return np.concatenate(outputs)


@pytest.mark.parametrize(
    "name", [n if n in ("f16", "q8_0", "q4_0", "tq4") else slow(n) for n in FORMATS]
)
def test_each_format_is_attended_as_stored(name):
    attend_in_steps(kv.Attention(2, 64, k=name, v=name), 8, [1, 2, 130, 1, 397, 1])


def test_keys_and_values_may_differ_in_format_and_size():
    attend_in_steps(kv.Attention(2, 96, v_head_dim=32, k="q8_0", v="q4_0"), 4, [70, 1, 3])
    attend_in_steps(kv.Attention(2, 96, v_head_dim=64, k="tq3", v="tq4"), 4, [520, 1, 3])


@pytest.mark.parametrize("dim", [5, 40, slow(1), slow(72), slow(257)])
def test_float_formats_take_any_head_size(dim):
    attend_in_steps(kv.Attention(1, dim, k="f16", v="f32"), 2, [3, 100, 1])


@pytest.mark.parametrize("group", [1, 2, 3, 5, 6, 7, 8, 9, 16])
def test_any_number_of_query_heads_share_a_kv_head(group):
    attend_in_steps(kv.Attention(2, 32), 2 * group, [1, 1, 1, 61, 1, 1, 5])


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.5},
        {"scale": 0.0},
        {"softcap": 1.5},
        {"softcap": 1e6},
        {"sinks": [-3.0, 0.0, 4.0, 200.0]},
        {"softcap": 5.0, "sinks": [1.0, 2.0, 3.0, 4.0], "scale": -0.2},
    ],
    ids=str,
)
def test_scale_soft_cap_and_sinks(options):
    attend_in_steps(kv.Attention(2, 32), 4, [1, 150, 1, 2], **options)


@pytest.mark.parametrize(
    "rule", [{"window": 1}, {"window": 100}, {"chunk": 7}, {"chunk": 128}], ids=str
)
@pytest.mark.parametrize("strides", [[1], [0, 1, 1, 9]], ids=["text", "repeats and gaps"])
def test_windows_and_chunks_mask_by_position(rule, strides):
    steps = [1, 300, 1, 4, 140, 1]
    positions = np.cumsum(np.random.default_rng(0).choice(strides, sum(steps)))
    attend_in_steps(kv.Attention(2, 32, **rule), 4, steps, positions)


@pytest.mark.parametrize(
    ("name", "value_dim"), [("f16", 61), ("q8_0", 64), ("q8_0", 48), ("tq4", 64)]
)
def test_a_latent_value_is_the_end_of_its_key(name, value_dim):
    layer = kv.Attention(1, 96, v_head_dim=value_dim, latent=True, k=name)
    attend_in_steps(layer, 4, [520 if value_dim == 48 else 40, 1])


@pytest.mark.slow
def test_threads_change_no_bit_of_a_long_context():
    runs = [attend_in_steps(kv.Attention(2, 64), 8, [1100] * 4 + [2, 1], threads=n) for n in (1, 3)]
    assert runs[0].tobytes() == runs[1].tobytes()


def test_the_result_does_not_depend_on_cells_or_on_other_sequences():
    k, q, results = normal(150, 2, 32), normal(150, 4, 32, seed=1), []
    for crowded in (False, True):
        cache = kv.Cache([kv.Attention(2, 32)], 300)
        other, seq, out = cache.begin(), cache.begin(), []
        for rows in [slice(i, i + 1) for i in range(100)] + [slice(100, 150)]:
            count, copies = rows.stop - rows.start, 1 + crowded
            with cache.step(_batch(other, seq, count, crowded)) as step:
                step.write(0, *[np.concatenate([k[rows]] * copies)] * 2)
                out.append(step.attend(0, np.concatenate([q[rows]] * copies))[step.rows(seq)])
        results.append(np.concatenate(out).tobytes())
    assert results[0] == results[1]


def _batch(other, seq, count, crowded):
    return {each: [0] * count for each in ([other, seq] if crowded else [seq])}


def test_prefill_memory_does_not_grow_with_the_context():
    peaks = []
    for context in (1000, 1000, 30_000):
        cache = kv.Cache([kv.Attention(2, 32)], context + 64, threads=1)
        seq = cache.begin()
        with cache.step({seq: [0] * context}) as step:
            step.write(0, *normal(2, context, 2, 32))
        with cache.step({seq: [0] * 64}) as step:
            step.write(0, *normal(2, 64, 2, 32))
            tracemalloc.start()
            step.attend(0, normal(64, 4, 32))
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("bad, name", [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "inf")])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"sinks": [0.0, 0.0]}])
def test_a_query_that_is_not_finite_is_named_even_where_the_output_would_be(
    count, bad, name, options
):
    cache = kv.Cache([kv.Attention(2, 32)], 256)
    rows = np.ones((3 + count, 2, 32), np.float32)
    queries = rows.copy()
    queries[-1, -1, -1] = bad
    with cache.step({cache.begin(): range(3), cache.begin(): range(count)}) as step:
        step.write(0, rows, rows)
        with pytest.raises(kv.InvalidInputError, match=rf"q has {name}.* \[{2 + count}, 1, 31\]"):
            step.attend(0, queries, **options)
        assert np.allclose(step.attend(0, rows), 1)


@pytest.mark.parametrize("count", [1, 20])
def test_scores_that_overflow_are_refused_not_returned_as_nan(count):
    cache = kv.Cache([kv.Attention(2, 32)], 32, k="f32")
    with cache.step({cache.begin(): [0] * count}) as step:
        step.write(0, np.full((count, 2, 32), 1e30), np.ones((count, 2, 32)))
        with pytest.raises(kv.InvalidInputError, match="overflowed"):
            step.attend(0, np.full((count, 4, 32), 1e30))


@pytest.mark.parametrize(
    ("layer", "heads"),
    [
        (kv.Attention(2, 64, k="q8_0", v="q4_0"), 8),
        slow(kv.Attention(1, 40, window=1500), 7),
        slow(kv.Attention(1, 256), 1),
        slow(kv.Attention(1, 128, k="f32", v="f32"), 4),
    ],
)
def test_sequences_that_share_a_prefix_get_the_bits_that_each_gets_alone(layer, heads):
    cache, shape = (
        kv.Cache([layer], 4000, sequences=24, max_batch=2200),
        (layer.kv_heads, layer.head_dim),
    )
    with cache.step({(parent := cache.begin()): [0] * 2200}) as step:
        step.write(0, *normal(2, 2200, *shape))
    forks = [parent.fork() for _ in range(20)]
    with cache.step({forks[0]: [1] * 3}) as step:
        step.write(0, *normal(2, 3, *shape))
    counts = [1] * 19 + [30]
    k, q = normal(49, *shape, seed=1), normal(49, heads, layer.head_dim, seed=2)

    def attended(batch, rows):
        with cache.step(batch) as step:
            step.write(0, k[rows], k[rows])
            out = step.attend(0, q[rows], softcap=20.0)
            step.abort()
        return out.tobytes()

    batch = {seq: [2] * count for seq, count in zip(forks, counts, strict=True)}
    alone = (attended({s: t}, slice(at, at + len(t))) for at, (s, t) in enumerate(batch.items()))
    assert attended(batch, slice(None)) == b"".join(alone)


def test_a_batch_of_short_sequences_takes_one_kernel_call(monkeypatch):
    calls, kernel = [], PackedRows.kernel
    monkeypatch.setattr(PackedRows, "kernel", lambda *given: calls.append(1) or kernel(*given))
    cache = kv.Cache([kv.Attention(2, 32)], 64)
    with cache.step({cache.begin(): [0] for _ in range(64)}) as step:
        step.write(0, *normal(2, 64, 2, 32))
        step.attend(0, normal(64, 4, 32))
    assert len(calls) == 1
