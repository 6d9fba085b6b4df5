import pytest

import kvcache as kv
from tests.support import (
    FULL,
    MIXES,
    STATE,
    append,
    assert_cold,
    books,
    prefill,
    serve,
    simulate,
    snapshot,
    tokens,
    window,
)


@pytest.mark.parametrize("block_size", [1, 16, 1000])
@pytest.mark.parametrize("shared", [1, 15, 16, 17, 39])
def test_reuse_is_to_the_token(block_size, shared):
    cache = kv.Cache([FULL], 256, block_size=block_size)
    serve(cache, tokens(40))
    assert serve(cache, [*tokens(40)[:shared], 1000, 1001]) == kv.Reuse(shared, shared, "partial")
    assert serve(cache, tokens(40)) == kv.Reuse(39, 39, "complete")
    assert (cache.stats().prompt_tokens, cache.stats().reused_tokens) == (82 + shared, 39 + shared)


@pytest.mark.parametrize("mix", MIXES)
def test_the_next_turn_reuses_the_prompt_and_its_answer(mix):
    cache = kv.Cache(MIXES[mix], 4096)
    serve(cache, tokens(40), tokens(50, seed=1))
    assert serve(cache, tokens(40) + tokens(50, seed=1) + [1, 2]).length == 90


@pytest.mark.parametrize("mix", MIXES)
def test_what_a_step_commits_is_matched_at_once(mix):
    cache = kv.Cache(MIXES[mix], 4096, checkpoints=0)
    live = append(cache, cache.begin(tokens(50)), tokens(50)[:21])
    before = snapshot(cache, live)
    assert serve(cache, tokens(50)).length == 21
    assert snapshot(cache, live) == before


@pytest.mark.parametrize("mix", MIXES)
def test_without_prefix_caching_nothing_is_kept(mix):
    cache = kv.Cache(MIXES[mix], 4096, prefix_caching=False)
    serve(cache, tokens(40))
    reuse = serve(cache, tokens(40))
    assert reuse == kv.Reuse(0, 0, "disabled")
    assert "prefix_caching" in str(reuse)
    assert all(pool.free == pool.size for pool in cache.stats().pools)


def test_shared_tokens_are_counted_once():
    cache = kv.Cache([FULL], 256)
    for ending in (1000, 1001):
        serve(cache, tokens(32) + [ending] * 16)
    assert cache.stats().pools[0].cached == 64


@pytest.mark.parametrize("mix", MIXES)
def test_a_prefix_computed_twice_is_kept_once(mix):
    cached = []
    for at_once in (False, True):
        cache, live = kv.Cache(MIXES[mix], 4096), []
        if at_once:
            live = [cache.begin(tokens(40)) for _ in range(2)]
        for ending in range(2):
            seq = prefill(cache, live[ending] if at_once else cache.begin(tokens(40)))
            append(cache, seq, [ending]).release()
        cache.check()
        cached.append([pool.cached for pool in cache.stats().pools])
    assert cached[0] == cached[1]


def test_the_first_committed_rows_stay_cached_and_a_live_sequence_keeps_its_own():
    cache = kv.Cache([FULL], 64)
    first, second = cache.begin([1, 2]), cache.begin([1, 2])
    for seq, value in ((first, 1), (second, 2)):
        with cache.step({seq: [1]}) as step:
            step.write(0, *[[[[value] * 32]]] * 2)
    first.release()
    assert (cache.begin([1, 2]).read(0)[0].max(), second.read(0)[0].max()) == (1, 2)


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    cache = kv.Cache([FULL], 64)
    a, b = tokens(30, seed=1), tokens(30, seed=2)
    for prompt in (a, b, a, tokens(14, seed=3)):
        serve(cache, prompt)
    assert cache.stats().evictions == 10
    assert [cache.begin([*prompt, 0]).reuse.length for prompt in (a, b)] == [30, 20]


def test_a_shared_beginning_outlives_its_endings():
    cache = kv.Cache([FULL], 64)
    for ending in range(1000, 1020):
        reuse = serve(cache, tokens(30) + [ending] * 20)
    assert reuse.length == 30


def test_a_live_sequence_can_use_every_cell_whatever_is_cached():
    cache = kv.Cache([FULL, STATE], 64)
    first, second = cache.begin(tokens(30)), cache.begin(tokens(30))
    prefill(cache, first)
    prefill(cache, second)
    first.release()
    assert_cold(cache, append(cache, second, tokens(34)))
    cache.check()
    assert cache.begin(tokens(30)).reuse.length == 29  # the duplicate went, and not the checkpoint


def test_a_release_never_displaces_its_own_prompts_checkpoint():
    cache = kv.Cache([STATE], 256, checkpoints=1, checkpoint_interval=16)
    assert [serve(cache, tokens(20), tokens(40, run)).length for run in range(3)] == [0, 19, 19]


def test_periodic_checkpoints_go_before_an_older_prompts():
    cache = kv.Cache([STATE], 4096, checkpoints=5, checkpoint_interval=16)
    serve(cache, tokens(10, seed=1))
    serve(cache, tokens(500))
    assert serve(cache, tokens(10, seed=1)).length == 9


def test_a_dead_beam_adds_no_checkpoint():
    cache = kv.Cache([STATE], 64)
    append(cache, cache.begin(), [1, 2, 3]).release(keep=False)
    assert serve(cache, [1, 2, 3, 4]) == kv.Reuse(0, 3, "state")


@pytest.mark.parametrize("layers", [[FULL], [window(4)], [STATE]], ids=["full", "window", "state"])
def test_the_index_stays_bounded(layers):
    cache = kv.Cache(layers, 100, checkpoints=2, tensors=False)
    for request in range(300):
        simulate(cache, tokens(10) + tokens(20, request + 1), [1], salt=request % 3)
    tree = books(cache).prefixes.tree
    assert (
        len(list(tree.root.subtree())) <= tree.size <= 100 + cache.stats().checkpoints * 31 < 2500
    )
    cache.check()


def test_a_periodic_checkpoint_displaces_no_other_kind():
    cache = kv.Cache([STATE], 4096, checkpoints=2, checkpoint_interval=16)
    serve(cache, tokens(10, seed=1))
    append(cache, cache.begin(), tokens(16))
    assert cache.begin(tokens(10, seed=1)).reuse.length == 9


def test_a_prompts_checkpoint_is_spared_after_a_return_to_it():
    cache = kv.Cache([STATE], 256, checkpoints=1)
    with prefill(cache, cache.begin(tokens(20))) as seq:
        seq.truncate(19)
        append(cache, seq, [1, 2])
    assert cache.begin(tokens(20)).reuse.length == 19


def test_sequences_that_grow_in_turns_in_a_full_cache_still_get_stretches():
    cache = kv.Cache([FULL], 32_768, tensors=False)
    for number in range(8):
        simulate(cache, [number] * 4096)
    live = [cache.begin(salt=number) for number in range(8)]
    for _ in range(1000):
        cache.step({seq: [0] for seq in live}).commit()
    cache.check()
    for sequence in books(cache).live:
        (table,) = sequence.index.tables.values()
        assert (table.pages[1:] != table.pages[:-1] + 1).sum() < 100
    assert cache.stats().evictions <= 8000 + 1024


def test_without_a_full_layer_the_tokens_forgotten_are_counted_as_evicted():
    cache = kv.Cache([STATE], 100, checkpoints=0, tensors=False)
    for first in range(5):
        simulate(cache, [first] * 50)
    known = sum(cache.peek([first] * 51).matched for first in range(5))
    assert (known, cache.stats().evictions) == (100, 150)


def test_checkpoints_are_capped_and_counted_as_evicted_except_by_a_clear():
    cache = kv.Cache([FULL, window(64)], 4096, checkpoints=1, sequences=1, tensors=False)
    for first in range(200):
        cache.step({(seq := cache.begin()): [first]}).commit()
        seq.release()
    most = 64 * (1 + 2 * 1)  # as docs/reuse.md says
    assert (cache.stats().checkpoints, cache.stats().checkpoint_evictions) == (most, 200 - most)
    cache.clear()
    assert (cache.stats().checkpoints, cache.stats().checkpoint_evictions) == (0, 200 - most)


def test_a_pin_takes_no_room_where_every_length_can_be_resumed():
    cache = kv.Cache([FULL], 64, checkpoints=0)
    prefill(cache, cache.begin(tokens(8))).checkpoint()
    assert cache.stats().checkpoints == 0
