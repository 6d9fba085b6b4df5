import pytest

import kvcache as kv
from tests.support import (
    FULL,
    MIXES,
    STATE,
    append,
    assert_cold,
    chunk,
    prefill,
    serve,
    simulate,
    snapshot,
    tokens,
    window,
)


@pytest.mark.parametrize("how", ["checkpoint_at", "pinned and live", "pinned and released"])
def test_attention_resumes_where_the_state_does(how):
    cache = kv.Cache([FULL, STATE], 4096)
    seq = cache.begin(tokens(150), checkpoint_at=[100] if how == "checkpoint_at" else [])
    append(cache, seq, tokens(150)[:100])
    if how != "checkpoint_at":
        seq.checkpoint()
    prefill(cache, seq)
    if how != "pinned and live":
        seq.release()
    assert serve(cache, [*tokens(150)[:120], 1000, 1001]) == kv.Reuse(100, 120, "state")


def test_the_reused_length_is_not_the_least_of_each_layers_best():
    cache = kv.Cache([chunk(16), window(4)], 64, rewind=0, tensors=False)
    simulate(cache, tokens(100), checkpoint_at=[20])
    # The chunk layer could start afresh at 48, and the window has 20: they agree only on 20.
    assert simulate(cache, [*tokens(100)[:50], 1000, 1001]).length == 20


def test_truncating_a_state_without_a_checkpoint_is_refused():
    cache = kv.Cache([FULL, STATE], 64)
    seq = append(cache, cache.begin(), tokens(10))
    before = snapshot(cache, seq), cache.stats()
    with pytest.raises(kv.RewindError, match="recurrent") as refusal:
        seq.truncate(6)
    assert (snapshot(cache, seq), cache.stats(), refusal.value.nearest) == (*before, 0)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("length", [1, 2, 40])
def test_truncating_to_nothing_starts_afresh(mix, length):
    cache = kv.Cache(MIXES[mix], 4096)
    seq = append(cache, cache.begin(), tokens(length))
    seq.truncate(0)
    assert not any(pool.used for pool in cache.stats().pools)
    assert_cold(cache, append(cache, seq, [1, 2]))


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_pin_outlasts_any_traffic_and_any_number_of_returns(mix, prefix_caching):
    cache = kv.Cache(MIXES[mix], 700, checkpoints=1, max_batch=64, prefix_caching=prefix_caching)
    seq = append(cache, cache.begin(), tokens(30))
    seq.checkpoint()
    for turn in range(1, 4):
        append(cache, seq, tokens(60, turn))
        serve(cache, tokens(400, turn))
        seq.truncate(30)
        assert_cold(cache, seq)


def test_pins_count_against_checkpoints():
    cache = kv.Cache([STATE], 64, checkpoints=1)
    first, second = (append(cache, cache.begin(), [n]) for n in range(2))
    first.checkpoint()
    first.checkpoint()
    with pytest.raises(kv.CacheFullError, match="pinned"):
        second.checkpoint()
    first.truncate(0)
    second.checkpoint()
    with pytest.raises(kv.CacheFullError, match="pinned"):
        first.checkpoint()


def test_a_long_prompt_thins_its_checkpoints_and_keeps_them_spread():
    cache = kv.Cache([FULL, STATE], 131_072, checkpoint_interval=128, tensors=False)
    prompt = tokens(54_000)
    simulate(cache, prompt)
    cache.check()
    assert cache.stats().checkpoints == cache.stats().pools[1].size
    reached = [cache.begin([*prompt[:n], 1000]).reuse.length for n in range(9000, 54_000, 3000)]
    assert all(
        n - length <= 8192 for n, length in zip(range(9000, 54_000, 3000), reached, strict=True)
    )
    assert simulate(cache, prompt).length == 53_999


def test_a_hit_whose_first_step_does_not_fit_loses_no_slot():
    cache = kv.Cache([FULL, STATE], 32)
    serve(cache, tokens(20))
    with cache.begin(tokens(20) + tokens(30)) as seq:
        assert seq.reuse.length == 20
        with pytest.raises(kv.CacheFullError):
            cache.step({seq: tokens(30)})
    cache.clear()
    assert all(pool.free == pool.size for pool in cache.stats().pools)


def test_more_sequences_than_promised_run_while_there_is_room():
    cache = kv.Cache([STATE], 64, sequences=1, checkpoints=3)
    serve(cache, tokens(10))
    live = [append(cache, cache.begin(), [n]) for n in range(5)]
    with pytest.raises(kv.CacheFullError, match=r"slots.*sequences"):
        append(cache, live[0], [1])
    for seq in live:
        assert_cold(cache, seq)
