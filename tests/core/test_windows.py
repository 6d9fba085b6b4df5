import numpy as np
import pytest

import kvcache as kv
from tests.support import (
    FULL,
    append,
    assert_cold,
    chunk,
    compute,
    prefill,
    rows_of,
    serve,
    simulate,
    snapshot,
    tokens,
    window,
)


def indices_seen(cache, seq, layer, token):
    """Append a token, and say which tokens of the sequence it sees, going by their values."""
    _, values = rows_of([*seq.tokens, token], len(seq) + 1, FULL)
    with cache.step({seq: [token]}) as step:
        compute(cache, step, {seq: [token]})
        _, v, mask = step.read(layer, seq)
    return [int(np.abs(values - row).sum(axis=(1, 2)).argmin()) for row in v[mask[0]]]


@pytest.mark.parametrize(
    ("settings", "cells"), [({}, 12_992), ({"sequences": 1, "checkpoints": 2}, 3632)]
)
def test_a_long_prompt_resent_after_its_answer_is_a_hit_in_window_sized_memory(settings, cells):
    cache = kv.Cache([window(1024), FULL], 131_072, tensors=False, **settings)
    for run in range(3):
        reuse = simulate(cache, tokens(10_429), tokens(500, seed=run + 1))
        assert reuse.length == (10_428 if run else 0)
    assert cache.stats().pools[1].size == cells
    cache.check()


def test_the_window_includes_the_token_itself():
    cache = kv.Cache([window(8)], 64)
    seq = append(cache, append(cache, cache.begin(), tokens(6)), [1])
    assert indices_seen(cache, seq, 0, 2) == list(range(8))
    assert indices_seen(cache, seq, 0, 3) == list(range(1, 9))


def test_a_chunk_starts_afresh_at_its_edge():
    cache = kv.Cache([chunk(4)], 64)
    seq = append(cache, cache.begin(), tokens(7))
    assert indices_seen(cache, seq, 0, 1) == [4, 5, 6, 7]
    assert indices_seen(cache, seq, 0, 2) == [8]


@pytest.mark.parametrize("capacity", [64, 4096], ids=["in the full pool", "in its own"])
def test_a_rejected_draft_brings_the_window_back(capacity):
    cache = kv.Cache([window(8), FULL], capacity)
    seq = append(cache, append(cache, cache.begin(), tokens(10)), [1, 2, 3, 4])
    seq.truncate(11)
    assert_cold(cache, seq)
    assert indices_seen(cache, seq, 0, 9) == list(range(4, 12))


def test_truncating_behind_the_window_is_refused_with_the_nearest_length():
    cache = kv.Cache([window(8)], 64, rewind=0, max_batch=4, checkpoints=0)
    seq = prefill(cache, cache.begin(tokens(100)))
    before = snapshot(cache, seq)
    with pytest.raises(kv.RewindError, match="evicted") as refusal:
        seq.truncate(50)
    assert (refusal.value.nearest, snapshot(cache, seq)) == (0, before)


@pytest.mark.parametrize(("layer", "nearest"), [(window(8), 40), (chunk(16), 48)])
def test_the_nearest_length_is_the_greatest_that_works(layer, nearest):
    cache = kv.Cache([layer, FULL], 4096, rewind=2)
    seq = prefill(cache, cache.begin(tokens(100), checkpoint_at=[40]))
    with pytest.raises(kv.RewindError) as refusal:
        seq.truncate(50)
    assert refusal.value.nearest == nearest
    seq.truncate(nearest)
    assert_cold(cache, append(cache, seq, [1]))


def test_a_shared_prefix_behind_the_window_misses_once_and_then_hits():
    cache = kv.Cache([window(8), FULL], 4096)
    reuses = [serve(cache, tokens(200) + [ending] * 100) for ending in range(3)]
    assert reuses[1:] == [kv.Reuse(0, 200, "window"), kv.Reuse(200, 200, "partial")]
    assert "checkpoint_at=[200]" in str(reuses[1])


def test_a_small_edit_at_the_end_of_a_prompt_resumes_within_rewind():
    cache = kv.Cache([window(8), FULL], 4096, rewind=16)
    serve(cache, tokens(100), tokens(60))
    assert serve(cache, [*tokens(100)[:83], 1000, 1001]).length == 83


def test_a_full_and_a_window_layer_both_take_q8_0():
    cache = kv.Cache([window(8), FULL], 4096, k="q8_0", v="q8_0")
    seq = prefill(cache, cache.begin(tokens(50)))
    assert [pool.formats for pool in cache.stats().pools] == [("q8_0",), ("q8_0",)]
    assert seq.read(0)[1].tobytes() == seq.read(1)[1][-7:].tobytes()
    np.testing.assert_allclose(seq.read(1)[1], rows_of(tokens(50), 50, FULL)[1], atol=0.02)


def test_window_layers_alone_run_past_capacity_in_fixed_memory():
    cache = kv.Cache([window(8), window(20)], 16, sequences=1, checkpoints=1, max_batch=8)
    assert serve(cache, tokens(1000), [1, 2, 3]).length == 0
    assert serve(cache, tokens(1000)).length == 999


def test_token_at_covers_tokens_that_the_window_has_evicted():
    cache = kv.Cache([window(4)], 16, rewind=0)
    seq = prefill(cache, cache.begin(range(100, 200)))
    assert (seq.token_at(3), cache.stats().pools[0].used) == (103, 4)


@pytest.mark.parametrize("layer", [window(8), chunk(8)])
def test_the_promised_sequences_checkpoints_and_batch_always_fit(layer):
    cache = kv.Cache([layer], 8, sequences=3, checkpoints=3, max_batch=12, rewind=3, tensors=False)
    live = [cache.begin(salt=n) for n in range(3)]
    for turn in range(60):
        cache.step({seq: [turn] * (1 + turn % 4) for seq in live}).commit()
        cache.step({live[turn % 3]: [0] * 12}).commit()
        if turn % 7 == 0:
            live[turn % 3].checkpoint()
        cache.check()
    assert cache.stats().checkpoints >= 3
