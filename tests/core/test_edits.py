import numpy as np
import pytest

import kvcache as kv
from tests.support import (
    FULL,
    MIXES,
    STATE,
    append,
    assert_cold,
    normal,
    prefill,
    rotated,
    rows_of,
    serve,
    snapshot,
    tokens,
    window,
)


def started(layers=(FULL,), count=8, capacity=256, **settings):
    cache = kv.Cache(layers, capacity, **{"k": "f32", "v": "f32"} | settings)
    return cache, prefill(cache, cache.begin(tokens(count)))


def assert_moved(seq, layer, kept, positions, count):
    """The layer shows the original rows `kept`, with keys as if they had been at `positions`."""
    raw, values = rows_of(tokens(count), count, FULL)
    k, v = seq.read(layer)
    np.testing.assert_allclose(k, rotated(raw[kept], positions), atol=1e-5)
    np.testing.assert_array_equal(v, values[kept])


@pytest.mark.parametrize("mix", ["full", "window", "full+window"])
@pytest.mark.parametrize("name", ["f32", "q8_0", "tq4"])
def test_editing_a_fork_leaves_its_parent_unchanged_to_the_byte(mix, name):
    cache, parent = started(MIXES[mix], k=name, v=name, sequences=2, checkpoints=1, max_batch=8)
    before, fork = snapshot(cache, parent), parent.fork()
    fork.remove(2, 4)
    fork.shift(4, None, -2)
    assert snapshot(cache, parent) == before
    assert fork.positions.tolist() == [0, 1, 2, 3, 4, 5]
    assert fork.tokens.tolist() == np.delete(tokens(8), [2, 3]).tolist()
    cache.check()


def test_a_full_cache_shifts_and_goes_on():
    cache, seq = started(count=64, capacity=64)
    seq.remove(2, 4)
    seq.shift(4, None, -2)
    assert_moved(seq, 0, [0, 1, *range(4, 64)], range(62), 64)
    append(cache, seq, [1, 2])
    assert seq.positions.tolist() == list(range(64))
    seq.release()
    assert serve(cache, tokens(64)).length == 2


def test_the_cached_prefix_outlives_a_shift():
    cache, seq = started(count=20)
    seq.remove(2, 4)
    seq.shift(4, None, -2)
    seq.release()
    assert serve(cache, tokens(20)).length == 19


def test_a_full_cache_appends_after_a_removal_alone():
    cache, seq = started(count=64, capacity=64)
    seq.remove(2, 4)
    append(cache, seq, [1, 2])
    assert seq.positions.tolist() == [0, 1, *range(4, 66)]
    cache.check()


@pytest.mark.parametrize(
    "rope",
    [
        kv.Rope(),
        kv.Rope(1e6, dims=8, interleaved=True),
        kv.Rope(dims=0),
        kv.Rope(frequencies=[0.5, 0.01]),
    ],
)
def test_two_shifts_give_the_key_of_the_final_position(rope):
    cache, raw = kv.Cache([kv.Attention(2, 32, rope=rope)], 4, k="f32"), normal(1, 2, 32)
    seq = cache.begin([7], positions=[10])
    with cache.step({seq: [7]}) as step:
        step.write(0, rotated(raw, [10], rope), raw)
    seq.shift(0, None, -2)
    seq.shift(0, None, -3)
    assert seq.positions.tolist() == [5]
    np.testing.assert_allclose(seq.read(0)[0], rotated(raw, [5], rope), atol=1e-6)


def test_quantised_keys_move_and_nothing_else_is_touched():
    layer = kv.Attention(2, 96, rope=kv.Rope(dims=48))
    _, seq = started([layer], 12, k="q8_0", v="q8_0")
    kept = [0, 1, 2, *range(5, 12)]
    old_k, old_v = (half[kept] for half in seq.read(0))
    seq.remove(3, 5)
    seq.shift(5, None, -2)
    k, v = seq.read(0)
    assert v.tobytes() == old_v.tobytes()
    assert k[:3].tobytes() == old_k[:3].tobytes()
    assert k[..., 64:].tobytes() == old_k[..., 64:].tobytes()
    np.testing.assert_allclose(k[3:], rotated(old_k[3:], [-2] * 7, layer.rope), atol=1e-6)


def test_moving_a_latent_key_keeps_its_value():
    layer = kv.Attention(1, 96, v_head_dim=64, latent=True, rope=kv.Rope(dims=32))
    _, seq = started([layer])
    old_k, old_v = seq.read(0)
    seq.shift(0, None, 3)
    np.testing.assert_allclose(seq.read(0)[0], rotated(old_k, [3] * 8, layer.rope), atol=1e-5)
    np.testing.assert_array_equal(seq.read(0)[1], old_v)


def test_divide_makes_ties_in_the_order_of_writing():
    cache, seq = started()
    seq.divide(0, None, 2)
    assert_moved(seq, 0, range(8), [0, 0, 1, 1, 2, 2, 3, 3], 8)
    assert seq.token_at(1) == tokens(8)[3]
    assert append(cache, seq, [5]).positions[-1] == 4


def test_nothing_from_the_first_edited_token_on_is_reused():
    cache, seq = started()
    seq.remove(2, 4)
    seq.shift(4, None, -2)
    edited = append(cache, seq, [1, 2, 3]).tokens
    assert serve(cache, edited).length == 2
    seq.release()
    cache.clear()
    assert serve(cache, edited).length == 0


def test_truncating_an_edit_away_makes_the_sequence_reusable_again():
    cache, seq = started()
    seq.shift(4, None, 10)
    seq.truncate(4)
    append(cache, seq, [1, 2, 3]).release()
    assert serve(cache, [*tokens(8)[:4], 1, 2, 3, 4]).length == 7


def test_a_window_shifts_though_its_old_rows_are_gone():
    cache, seq = started([window(8)], 100, rewind=0)
    seq.remove(4, 50)
    seq.shift(50, None, -46)
    assert_moved(seq, 0, range(93, 100), range(47, 54), 100)
    cache.check()


def test_a_pin_follows_its_tokens_through_an_edit():
    cache, seq = started([window(8)], 40, rewind=0, prefix_caching=False)
    seq.checkpoint()
    append(cache, seq, [0] * 30)
    seq.remove(0, 10)
    seq.shift(10, None, -10)
    for _ in range(2):
        seq.truncate(30)
        assert_moved(seq, 0, range(33, 40), range(23, 30), 40)
        append(cache, seq, [0] * 30)
    cache.check()


@pytest.mark.parametrize(
    ("layers", "edit", "error", "message"),
    [
        ([FULL], lambda s: s.shift(50, None, -5), kv.InvalidInputError, "reorder"),
        ([FULL], lambda s: s.shift(0, 10, 5), kv.InvalidInputError, "reorder"),
        ([FULL], lambda s: s.divide(50, None, 2), kv.InvalidInputError, "reorder"),
        ([FULL], lambda s: s.divide(3, None, 2), kv.InvalidInputError, "reorder"),
        ([FULL], lambda s: s.shift(50, None, -2), kv.InvalidInputError, "reorder"),
        ([FULL], lambda s: s.shift(0, None, -1), kv.InvalidInputError, "position -1"),
        ([FULL], lambda s: s.divide(0, None, 0), kv.InvalidInputError, "divisor"),
        ([FULL], lambda s: s.remove(5, 2), kv.InvalidInputError, "stop"),
        ([FULL], lambda s: s.shift(0, None, 1.5), kv.InvalidInputError, "delta"),
        ([FULL, STATE], lambda s: s.remove(2, 4), kv.UnsupportedError, "recurrent"),
        (
            [FULL, kv.Attention(1, 32)],
            lambda s: s.shift(0, None, 1),
            kv.UnsupportedError,
            "1.*no rope",
        ),
        ([window(8)], lambda s: s.remove(50), kv.RewindError, "evicted"),
        ([window(8)], lambda s: s.divide(0, None, 10), kv.RewindError, "evicted"),
    ],
)
def test_a_refused_edit_changes_nothing(layers, edit, error, message):
    cache, seq = started(layers, 100)
    before = snapshot(cache, seq), cache.stats()
    with pytest.raises(error, match=message):
        edit(seq)
    assert (snapshot(cache, seq), cache.stats()) == before
    cache.check()


def test_a_key_at_the_formats_limit_can_move():
    cache = kv.Cache([FULL], 4)
    seq, key = cache.begin(), np.full((1, 1, 32), 60_000)
    with cache.step({seq: [1]}) as step:
        step.write(0, key, key)
    seq.shift(0, None, 1)
    np.testing.assert_allclose(seq.read(0)[0], rotated(key, [1]), atol=0.1)


def test_an_unfinished_prompt_cannot_be_edited():
    cache = kv.Cache([FULL], 16)
    seq = append(cache, cache.begin([1, 2, 3, 4]), [1, 2])
    with pytest.raises(kv.InvalidInputError, match="prompt remain"):
        seq.remove(0, 1)
    assert_cold(cache, prefill(cache, seq))


@pytest.mark.parametrize("capacity", range(10, 17))
def test_a_sequence_that_computed_a_cached_prefix_again_can_shift_in_any_room(capacity):
    cache = kv.Cache([FULL], capacity, k="f32", v="f32")
    first, second = cache.begin(), cache.begin()
    append(cache, first, tokens(6)[:4]).release()
    append(cache, second, tokens(6)).shift(0, None, 1)
    assert_moved(second, 0, range(6), range(1, 7), 6)
    cache.check()


def test_removing_the_tail_can_use_a_pin():
    cache, seq = started([window(4)], 10, rewind=0, prefix_caching=False)
    seq.checkpoint()
    append(cache, seq, [0] * 10).remove(10)
    assert_moved(seq, 0, range(7, 10), range(7, 10), 10)


@pytest.mark.parametrize(
    "edit",
    [lambda s: s.remove(3, 3), lambda s: s.shift(3, None, 0), lambda s: s.divide(3, None, 1)],
    ids=["remove", "shift", "divide"],
)
def test_an_edit_that_changes_nothing_costs_no_reuse(edit):
    cache, seq = started()
    edit(seq)
    append(cache, seq, [1, 2]).release()
    assert serve(cache, [*tokens(8), 1, 2, 3]).length == 10


def test_a_removal_that_would_leave_a_pin_without_its_window_is_refused():
    cache, seq = started([window(8)], 40, rewind=0, prefix_caching=False)
    seq.checkpoint()
    append(cache, seq, [0] * 30)
    with pytest.raises(kv.RewindError, match="at the pinned checkpoint"):
        seq.remove(35, 40)
    seq.truncate(40)
    assert_cold(cache, seq)


@pytest.mark.parametrize(
    "change", [lambda s: s.remove(1, 2), lambda s: s.truncate(1)], ids=["remove", "truncate"]
)
def test_a_sequence_in_an_open_step_cannot_be_changed(change):
    cache = kv.Cache([FULL], 8, tensors=False)
    cache.step({(seq := cache.begin()): [1, 2, 3]}).commit()
    with cache.step({seq: [4]}), pytest.raises(kv.InvalidInputError, match="in the open step"):
        change(seq)
    assert seq.tokens.tolist() == [1, 2, 3, 4]
