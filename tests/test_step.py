import numpy as np
import pytest

import kvcache as kv
from tests.support import (
    FULL,
    MIXES,
    STATE,
    append,
    assert_cold,
    attention,
    compute,
    normal,
    prefill,
    serve,
    snapshot,
    tokens,
    window,
)

ROW = np.ones((1, 1, 32))


def test_rows_follow_the_mapping_with_no_padding():
    cache = kv.Cache([FULL], 64)
    a, b = append(cache, cache.begin(), [1, 2]), cache.begin()
    batch = {b: [7, 8, 9], a: [3]}
    with cache.step(batch) as step:
        assert step.tokens.tolist() == [7, 8, 9, 3]
        assert step.positions.tolist() == [0, 1, 2, 2]
        assert (step.rows(b), step.rows(a)) == (slice(0, 3), slice(3, 4))
        assert step.prev_tokens(2).tolist() == [[-1, -1], [-1, 7], [7, 8], [1, 2]]
        assert (len(a), a.token_at(9), len(a.read(0)[0])) == (2, 2, 2)
        compute(cache, step, batch)
    assert_cold(cache, a)
    assert_cold(cache, b)


def test_an_image_repeats_a_position_and_keeps_its_order():
    cache = kv.Cache([FULL], 64)
    seq = cache.begin(range(100, 112), positions=[0, 1, 2, 3, 4, *[5] * 6, 8])
    assert_cold(cache, prefill(cache, seq))
    assert cache.stats().pools[0].used == 12
    assert seq.tokens.tolist() == list(range(100, 112))
    assert [seq.token_at(p) for p in (-1, 4, 5, 7, 8, 99)] == [-1, 104, 110, 110, 111, 111]
    with cache.step({seq: [0]}) as step:
        assert step.positions.tolist() == [9]
        assert step.prev_tokens(5).tolist() == [[104, 110, 110, 110, 111]]
        step.abort()


def test_read_gives_an_engine_what_attend_uses():
    cache = kv.Cache([window(4), kv.Shared(0)], 64)
    seq, q = append(cache, cache.begin(), tokens(6)), normal(3, 2, 32)
    with cache.step({seq: [1, 2, 3]}) as step:
        compute(cache, step, {seq: [1, 2, 3]})
        k, v, mask = step.read(1, seq)
        assert ["".join(".#"[int(x)] for x in row) for row in mask] == [
            "####..",
            ".####.",
            "..####",
        ]
        np.testing.assert_allclose(step.attend(1, q), attention(q, k, v, mask), atol=1e-5)


@pytest.mark.parametrize("mix", MIXES)
def test_a_step_that_raises_half_way_leaves_no_trace(mix):
    cache = kv.Cache(MIXES[mix], 4096)
    a, b = prefill(cache, cache.begin(tokens(30))), cache.begin(tokens(50, seed=1))
    before, batch = (
        (snapshot(cache, a, b), cache.stats()),
        {a: tokens(40), b: tokens(50, seed=1)[:9]},
    )
    with pytest.raises(ZeroDivisionError), cache.step(batch) as step:
        compute(cache, step, batch)
        cache.check()
        raise ZeroDivisionError
    assert (snapshot(cache, a, b), cache.stats()) == before
    assert serve(cache, tokens(30) + tokens(40)).matched == 30
    assert_cold(cache, prefill(cache, b))


def test_a_step_that_does_not_fit_evicts_nothing():
    cache = kv.Cache([FULL], 32)
    serve(cache, tokens(10, seed=1))
    a, b = append(cache, cache.begin(), tokens(20)), cache.begin()
    before = snapshot(cache, a, b), cache.stats()
    with pytest.raises(kv.CacheFullError, match=r"needs 13 cells.*20 of its 32.*capacity"):
        cache.step({a: [1] * 6, b: [2] * 7})
    assert (snapshot(cache, a, b), cache.stats()) == before
    assert serve(cache, tokens(10, seed=1)).length == 9


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda step, seq: step.state(1, seq), "layer 0 was never written"),
        (lambda step, seq: step.write(0, ROW, ROW), "layer 1 was never fetched"),
        (
            lambda step, seq: (step.write(0, ROW, ROW), step.state(1, seq)["sum"].fill(np.nan)),
            "NaN",
        ),
    ],
)
def test_an_incomplete_step_aborts(work, message):
    cache = kv.Cache([FULL, STATE], 8)
    seq = cache.begin()
    with pytest.raises(kv.InvalidInputError, match=message), cache.step({seq: [1]}) as step:
        work(step, seq)
    assert len(seq) == 0
    assert [pool.used + pool.cached for pool in cache.stats().pools] == [0, 0]


def test_other_sequences_begin_fork_and_end_during_a_step():
    cache = kv.Cache(MIXES["everything"], 4096)
    seq, other = (prefill(cache, cache.begin(tokens(20, seed))) for seed in (0, 1))
    with cache.step({seq: [5, 6]}) as step:
        compute(cache, step, {seq: [5, 6]})
        late, fork = cache.begin([*tokens(20), 5, 6, 7]), other.fork()
        other.release()
        cache.check()
    assert late.reuse.length == 20
    for each in (seq, prefill(cache, late), fork):
        assert_cold(cache, each)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, step, seq: step.write(0, ROW[0], ROW), r"k must have shape \[1 tokens"),
        (lambda c, step, seq: step.write(0, ROW, ROW[..., :8]), "v must have shape"),
        (lambda c, step, seq: step.write(0, ROW), "needs values"),
        (lambda c, step, seq: step.write(0, 2 * ROW, ROW * np.nan), "v has NaN"),
        (lambda c, step, seq: step.write(0, ROW * 1e5, 2 * ROW), "f16 holds only"),
        (lambda c, step, seq: step.write(-1, ROW, ROW), "at least 0"),
        (lambda c, step, seq: step.write(4, ROW, ROW), "at most 3"),
        (lambda c, step, seq: step.write(1, ROW, ROW), "is recurrent"),
        (lambda c, step, seq: step.write(2, ROW, ROW), "shares the rows of layer 0"),
        (lambda c, step, seq: step.attend(3, ROW), "caches nothing"),
        (lambda c, step, seq: step.attend(0, ROW[:, :0]), "q must have shape"),
        (lambda c, step, seq: step.attend(0, np.ones((2, 1, 32))), "q must have shape"),
        (lambda c, step, seq: step.attend(0, ROW * np.inf), "q has infinity"),
        (lambda c, step, seq: step.attend(0, ROW, sinks=[1, 2]), "sinks must have shape"),
        (lambda c, step, seq: step.attend(0, ROW, softcap=0), "softcap"),
        (lambda c, step, seq: step.attend(0, ROW, scale=np.nan), "scale"),
        (lambda c, step, seq: step.state(0, seq), "not recurrent"),
        (lambda c, step, seq: step.state(1, seq)["conv"], "no state 'conv'"),
        (lambda c, step, seq: step.state(1, c.begin()), "not in this step"),
        (lambda c, step, seq: c.step({c.begin(): [1]}), "another step is open"),
        (lambda c, step, seq: seq.truncate(0), "in the open step"),
        (lambda c, step, seq: seq.fork(), "in the open step"),
        (lambda c, step, seq: seq.release(), "in the open step"),
        (lambda c, step, seq: seq.checkpoint(), "in the open step"),
        (lambda c, step, seq: seq.shift(0, None, 1), "in the open step"),
    ],
)
def test_a_bad_call_loses_nothing_of_the_open_step(call, message):
    cache = kv.Cache([FULL, STATE, kv.Shared(0), None], 8)
    seq = cache.begin()
    with cache.step({seq: [1]}) as step:
        step.write(0, ROW, ROW)
        step.state(1, seq)["sum"] = [3, 4]
        with pytest.raises(kv.InvalidInputError, match=message):
            call(cache, step, seq)
    np.testing.assert_array_equal(seq.read(0), [ROW, ROW])
    assert seq.state(1)["sum"].tolist() == [3, 4]
    cache.check()


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ([-1], "from 0 to"),
        ([2**31], "from 0 to"),
        (np.array([2**63], np.uint64), "from 0 to"),
        ([1, 2**70], "64 bits"),
        (range(2**40), "from 0 to"),
        ([1, 1.5], "whole numbers"),
        ([np.nan], "whole numbers"),
        ([True], "must be numbers"),
        ("12", "must be numbers"),
        (1, "flat list"),
        ([[1]], "flat list"),
        ([], "at least one token"),
        ([1, 3], "token 1 of the prompt is 2, not 3"),
    ],
)
def test_bad_tokens_are_refused(new, message):
    cache = kv.Cache([FULL], 8)
    with pytest.raises(kv.InvalidInputError, match=message):
        cache.step({cache.begin([1, 2]): new})
    assert cache.stats().pools[0].used == 0


@pytest.mark.parametrize(
    "new",
    [(1, 2), range(1, 3), np.uint8([1, 2]), np.float16([1, 2]), np.array([1, 0, 2], ">i4")[::2]],
)
def test_tokens_come_in_any_container(new):
    cache = kv.Cache([FULL], 8, tensors=False)
    seq = cache.begin(new)
    cache.step({seq: new}).commit()
    assert seq.tokens.tolist() == [1, 2]


def test_released_and_foreign_sequences_are_refused():
    cache, other = kv.Cache([FULL], 8), kv.Cache([FULL], 8)
    with cache.begin() as released:
        released.release()
    for seq, message in (
        (released, "released"),
        (other.begin(), "another cache"),
        (0, "a Sequence"),
    ):
        with pytest.raises(kv.InvalidInputError, match=message):
            cache.step({seq: [1]})


def test_attending_before_writing_or_after_the_end_is_refused():
    cache = kv.Cache([FULL, STATE], 8)
    seq = cache.begin()
    with cache.step({seq: [1]}) as step:
        with pytest.raises(kv.InvalidInputError, match="write it first"):
            step.attend(0, ROW)
        step.write(0, ROW, ROW)
        state = step.state(1, seq)
    later = cache.step({seq: [2]})
    with pytest.raises(kv.InvalidInputError, match="has ended"):
        step.write(0, ROW, ROW)
    with pytest.raises(ValueError, match="read-only"):
        state["sum"][0] = 1
    step.abort()
    later.write(0, ROW, ROW)


def test_an_error_is_not_hidden_by_a_step_left_open():
    cache = kv.Cache([FULL], 8)
    with pytest.raises(ZeroDivisionError), cache.begin() as seq:
        cache.step({seq: [1]})
        raise ZeroDivisionError
    assert cache.stats().pools[0].free == 8


def test_without_tensors_nothing_is_written():
    cache = kv.Cache([FULL], 8, tensors=False)
    with (
        cache.step({cache.begin(): [1]}) as step,
        pytest.raises(kv.UnsupportedError, match="tensors"),
    ):
        step.write(0, ROW, ROW)


def test_a_steps_positions_stay_as_they_were_after_it():
    cache = kv.Cache([FULL], 64, tensors=False)
    seq = cache.begin([1, 2, 3], positions=[4, 4, 9])
    (step := cache.step({seq: [1, 2, 3]})).commit()
    seq.truncate(1)
    seq.shift(0, None, 10)
    assert step.positions.tolist() == [4, 4, 9]
