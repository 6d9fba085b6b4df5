"""What a store gives a new cache. `test_redis` runs these on real servers too."""

import numpy as np
import pytest

import kvcache as kv
from tests.support import FULL, MIXES, STATE, append, prefill, serve, snapshot, tokens, window


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def new(store, layers=(FULL,), capacity=2048, **settings):
    return kv.Cache(layers, capacity, **{"model_id": "toy", "store": store} | settings)


def once(store, prompt, layers=(FULL,), answer=(), identity=None, **settings):
    """One request in a cache of its own, as a new process would have. No store is too slow."""
    with new(store, layers, **{"store_timeout": 60} | settings) as cache:
        reuse = serve(cache, prompt, answer, **identity or {})
    assert cache.stats().store_errors == 0
    return reuse


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("length", [2, 17, 256, 257, 600])
def test_a_resent_prompt_and_the_next_turn_are_exact(store, mix, length):
    prompt, answer = tokens(length), tokens(30, 1)
    assert once(store, prompt, MIXES[mix], answer).length == 0
    once(store, [*prompt[:-2], 1001, 1002, 1003], MIXES[mix])  # takes over the last block's link
    reuse = once(store, prompt, MIXES[mix], tokens(20, 2))
    assert reuse == kv.Reuse(length - 1, length - 1, kv.Reason.COMPLETE, length - 1)
    assert "from the store" in str(reuse)
    assert once(store, [*prompt, *answer, 7, 7], MIXES[mix]).length == length + 30


def test_stored_rows_have_the_same_bytes(store):
    seen, formats = [], {"k": "q4_0", "v": "tq3", "exact_recent": 8}
    for reused in (0, 299):
        with new(store, MIXES["everything"], **formats) as cache:
            seq = prefill(cache, cache.begin(tokens(300)))  # `close` releases it
            seen.append(snapshot(cache, seq))
            assert cache.stats().store_tokens == reused
    assert seen[0] == seen[1]


@pytest.mark.slow
@pytest.mark.parametrize("layers", [*MIXES.values(), [window(200), FULL], [window(200)]])
@pytest.mark.parametrize("block", [16, 7])
def test_any_prompt_gets_within_a_block_of_what_memory_would_give(store, layers, block):
    settings = {"block_size": block, "checkpoint_interval": 96, "checkpoints": 64}
    memory, rng = kv.Cache(layers, 16_384, **settings), np.random.default_rng(0)
    prompts = [tokens(150), tokens(530, 1)]
    for seed in range(2, 12):
        base = prompts[rng.integers(len(prompts))]
        prompts.append(base[: rng.integers(len(base))] + tokens(20, seed))
    for prompt in prompts:
        expected = serve(memory, prompt, [5, 6])
        found = once(store, prompt, layers, [5, 6], capacity=16_384, **settings)
        assert expected.matched - block < found.matched <= expected.matched
        assert expected.length - block < found.length


def test_a_stored_checkpoint_is_exact_and_a_miss_leaves_one(store):
    def parting_at(length, ending):
        return once(store, tokens(400)[:length] + [ending] * 9, [STATE, FULL])

    once(store, tokens(400), [STATE, FULL], identity={"checkpoint_at": [101]})
    assert parting_at(300, 1001) == kv.Reuse(101, 300, kv.Reason.STATE, 101)
    assert parting_at(300, 1002).length == 300


def test_the_match_goes_on_from_memory_into_the_store(store):
    with new(store) as cache:
        serve(cache, tokens(600)[:100])
        cache.flush()
        once(store, tokens(600))
        reuse = serve(cache, tokens(600))
        assert (reuse.length, reuse.from_store, cache.stats().store_tokens) == (599, 499, 499)
        assert serve(cache, tokens(600)).from_store == 0


@pytest.mark.parametrize("mix", ["full", "everything"])
def test_what_memory_evicts_comes_back_without_a_flush(store, mix):
    with new(store, MIXES[mix], 300, checkpoints=2, max_batch=32) as cache:
        reused = [serve(cache, tokens(290, seed)).length for seed in (1, 2, 3, 1, 2)]
    assert reused == [0, 0, 0, 289, 289]


def test_a_hit_takes_only_the_room_that_live_sequences_leave(store):
    once(store, tokens(600))
    with new(store, capacity=500) as cache:
        live = prefill(cache, cache.begin(tokens(200, 1)))
        before = snapshot(cache, live)
        assert cache.begin(tokens(600)).reuse.length == 300
        assert snapshot(cache, live) == before
        cache.check()


def test_identity_and_settings_keep_entries_apart(store):
    image = {"salt": "x", "media": [(4, 12, "cat")]}
    once(store, tokens(40), identity=image)
    for change, reused in (
        ({}, 39),
        ({"salt": "y"}, 0),
        ({"salt": None, "adapter": "x"}, 0),
        ({"media": [(4, 12, "bat")]}, 0),
        ({"positions": [*range(20), *range(30, 50)]}, 20),
    ):
        assert once(store, tokens(40), identity=image | change).length == reused
    for change in (
        {"model_id": "other"},
        {"k": "f32"},
        {"layers": [FULL, FULL]},
        {"layers": [kv.Attention(1, 32, rope=kv.Rope(7.0))]},
    ):
        assert once(store, tokens(40), identity=image, **change).length == 0


def test_edited_and_dead_sequences_store_nothing_stale(store):
    with new(store) as cache:
        with prefill(cache, cache.begin(tokens(60))) as seq:
            seq.remove(20, 25)
            seq.shift(25, None, -5)
            edited = append(cache, seq, [1]).tokens.tolist()
        prefill(cache, cache.begin(tokens(40, 1))).release(keep=False)
    assert once(store, edited).length == 20
    assert once(store, tokens(40, 1)).length == 0


@pytest.mark.parametrize("block", [16, 64])
def test_a_prompt_whose_last_tokens_changed_resumes_behind_its_window(store, block):
    layers, settings = [window(32), FULL], {"capacity": 16_384, "block_size": block}
    once(store, tokens(300), layers, **settings)
    once(store, [*tokens(300)[:280], *[1001] * 20], layers, **settings)
    with new(store, layers, **settings) as cache:
        for length in range(283, 300):
            with cache.begin(tokens(300)[:length] + [2000] * 30) as seq:
                assert seq.reuse.length == length
                seq.release(keep=False)
            cache.clear()
