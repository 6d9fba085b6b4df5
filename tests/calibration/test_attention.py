"""Calibrated rows in the kernels: what is read back is what attention sees, and it is closer."""

import numpy as np
import pytest

import kvcache as kv
from tests.calibration.heads import GROUP, LAYER, error, feed, make, qkv
from tests.support import STATE, attention, normal, slow

ROPES = {
    "whole": kv.Rope(),
    "interleaved": kv.Rope(interleaved=True),
    "partial": kv.Rope(500, dims=16),
    "scaled": kv.Rope(frequencies=np.geomspace(2, 1e-6, 24), interleaved=True),
    "none": kv.Rope(dims=0),
}


def converse(cache, group=GROUP, **options):
    seq = cache.begin()
    for count in (1, 1, 2, 130, 1, 3):
        feed(cache, {seq: [0] * count}, group, **options)
    return seq


@pytest.mark.parametrize("name", ROPES)
def test_attention_is_on_the_rows_that_are_read_back(name):
    converse(make([kv.Attention(2, 64, rope=ROPES[name])]))


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("start", [0, 5000, 2**31 - 300])
def test_it_cuts_the_error_far_beyond_its_samples(name, start):
    layers, positions = [kv.Attention(2, 64, rope=ROPES[name])], np.arange(200) + start
    assert error(make(layers), positions) < error(make(layers, calibration=None), positions) / 3


@pytest.mark.parametrize("name", [slow("tq3"), slow("q4_0")])
def test_other_formats_gain_too(name):
    converse(make(format=name))
    plain = make(format=name, calibration=None)
    assert error(make(format=name), range(200)) < error(plain, range(200)) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "v_dim", "format", "group"),
    [(160, 32, "tq4", 1), (21, 5, "fp8", 7)],
)
def test_other_sizes_of_head_and_group(dim, v_dim, format, group):
    layer = kv.Attention(1, dim, v_head_dim=v_dim, rope=kv.Rope(dims=dim // 2 * 2))
    converse(make([layer], format), group)


@pytest.mark.slow
@pytest.mark.parametrize(("half", "at"), [("k", 0), ("v", 1)])
def test_a_float_half_is_left_alone(half, at):
    ours, plain = (converse(make(**{half: "f16"}, **more)) for more in ({}, {"calibration": None}))
    assert (ours.read(0)[at] == plain.read(0)[at]).all()


def test_a_soft_cap_a_scale_and_sinks_see_the_whole_score():
    converse(make(), scale=0.3, softcap=5.0, sinks=normal(2 * GROUP))


def test_windows_chunks_states_and_a_rope_for_each_layer():
    window = kv.Attention(2, 64, window=20, rope=ROPES["partial"])
    chunk = kv.Attention(2, 64, chunk=33, rope=ROPES["none"])
    converse(make([window, STATE, kv.Parallel(LAYER, STATE), None, chunk]))


def test_positions_may_repeat_and_skip():
    positions = np.sort([0, 0, 0, *np.random.default_rng(0).integers(300, size=150), 10**6])
    cache = make()
    seq = cache.begin([0] * len(positions), positions=positions)
    for count in (2, 100, 1, 50, 1):
        feed(cache, {seq: [0] * count})


def test_removing_tokens_leaves_the_others_as_they_were():
    seq = converse(cache := make())
    before = seq.read(0)
    seq.remove(40, 90)
    seq.remove(0, 3)
    for old, new in zip(before, seq.read(0), strict=True):
        assert (old[seq.positions] == new).all()
    feed(cache, {seq: [0]})
    feed(cache, {seq: [0] * 9})


def test_forks_that_decode_together_get_the_bits_that_each_gets_alone():
    cache = make()
    feed(cache, {(seq := cache.begin()): [0] * 1100}, check=False)
    alone = feed(cache, {seq.fork(): [1]})
    together = feed(cache, {cache.begin(): [5] * 6} | {seq.fork(): [n] for n in (2, 3, 4)})
    assert (together[6:] == alone).all()


def test_the_stored_rows_do_not_depend_on_the_chunks():
    _, k, v = qkv(LAYER, range(90))

    def stored(*edges):
        seq = (cache := make()).begin()
        for part in np.split(np.arange(90), edges):
            with cache.step({seq: part}) as step:
                step.write(0, k[part], v[part])
        return np.array(seq.read(0))

    assert (stored() == stored(1, 2, 65, 89)).all()
    assert np.linalg.norm(stored() - [k, v]) < 0.04 * np.linalg.norm([k, v])


def test_each_query_sees_its_recent_rows_at_f16_and_the_rest_calibrated():
    q, k, v = qkv(LAYER, range(40))
    caches, outputs = (make(), make(exact_recent=8)), []
    older, recent = (cache.begin() for cache in caches)
    for part in np.split(np.arange(40), [3, 8, 9, 10, 38, 39]):
        for cache, seq in zip(caches, (older, recent), strict=True):
            with cache.step({seq: part}) as step:
                step.write(0, k[part], v[part])
                out = step.attend(0, q[part])
        outputs.append(out)
    exact = [half.astype(np.float32).astype(np.float16) for half in (k, v)]
    both = [np.concatenate(pair) for pair in zip(older.read(0), exact, strict=True)]
    age = np.arange(40)[:, None] - np.arange(40)
    expected = attention(q, *both, np.hstack([age >= 8, (age >= 0) & (age < 8)]))
    np.testing.assert_allclose(np.concatenate(outputs), expected, atol=2e-3)
    for ours, calibrated_half, f16 in zip(recent.read(0), older.read(0), exact, strict=True):
        assert (ours[:33] == calibrated_half[:33]).all()
        assert (ours[33:] == f16[33:]).all()


def test_rounding_steers_clear_of_the_queries():
    """Keys are plain noise here, so means and scales have nothing to gain."""
    layer, axes = kv.Attention(1, 64, rope=kv.Rope(dims=0)), normal(4, 64, seed=9)

    def sample(seed):
        q, k, v = normal(3, 256, 1, 64, seed=seed)
        return q[..., :4] @ axes / 2, k, v

    calibration = kv.Calibration.from_samples([layer], [(0, *sample(0))])
    q, k, v = sample(1)
    errors = []
    for each in (calibration, None):
        cache = kv.Cache([layer], 256, k="tq4", v="tq4", calibration=each)
        with cache.step({(seq := cache.begin()): range(256)}) as step:
            step.write(0, k, v)
        errors.append(np.linalg.norm(q[:, 0] @ (seq.read(0)[0] - k)[:, 0].T))
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(("bad", "message"), [(np.nan, "NaN"), (np.inf, "infin"), (1e7, "holds")])
def test_rows_that_cannot_be_stored_are_refused(bad, message):
    cache, (_, k, v) = make(), qkv(LAYER, range(3))
    k[1, 1, 5] = bad
    with pytest.raises(kv.InvalidInputError, match=message):
        cache.step({cache.begin(): range(3)}).write(0, k, v)


def test_a_row_that_is_just_the_mean_is_stored_exactly():
    q, k, v = qkv(LAYER, [0])
    cache = make()
    with cache.step({cache.begin(): [0]}) as step:
        step.write(0, k, v)
        np.testing.assert_allclose(step.attend(0, q), v.repeat(GROUP, axis=1), atol=1e-6)


@pytest.mark.parametrize("edit", ["shift", "divide"])
def test_moving_keys_is_refused_and_changes_nothing(edit):
    seq = converse(make())
    with pytest.raises(kv.UnsupportedError, match=f"{edit} would move keys"):
        getattr(seq, edit)(5, None, 2)
    assert seq.positions.tolist() == list(range(len(seq)))
