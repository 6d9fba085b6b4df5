"""`peek`, `fits`, the fields of a refusal, and `catch_up`."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcache as kv
from tests.paged import PagedEngine
from tests.support import (
    FULL,
    MIXES,
    STATE,
    append,
    assert_cold,
    prefill,
    serve,
    simulate,
    tokens,
    window,
)


@pytest.mark.parametrize("mix", MIXES)
def test_peek_says_what_begin_would_reuse_and_changes_nothing(mix):
    cache = kv.Cache(MIXES[mix], 4096, tensors=False)
    identity = {"salt": "a", "adapter": 1, "media": [(2, 5, "x")], "positions": range(1, 101)}
    simulate(cache, tokens(100), tokens(30), **identity)
    for prompt in (tokens(100), tokens(50) + [1000] * 50, [1000] * 100):
        before = cache.stats(), str(cache.picture())
        peeked = cache.peek(prompt, **identity)
        assert cache.peek(prompt).matched == 0
        assert (cache.stats(), str(cache.picture())) == before
        assert cache.begin(prompt, **identity).reuse == peeked


@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize("layers", [[FULL], [FULL, STATE]])
def test_peek_saves_no_prompt_from_eviction(eviction, layers):
    def after(looks):
        cache = kv.Cache(layers, 64, tensors=False, eviction=eviction, checkpoints=4)
        prompts = [tokens(30, seed) for seed in range(3)]
        for prompt in prompts:
            simulate(cache, prompt)
            for _ in range(looks):
                cache.peek(prompts[0])
        return [cache.peek(prompt).length for prompt in prompts]

    assert after(looks=3) == after(looks=0)
    assert after(looks=3)[1:] == [29, 29]


def test_peek_asks_no_store(tmp_path):
    for _ in range(2):
        with kv.Cache([FULL], 64, model_id="model", store=tmp_path) as cache:
            assert cache.peek(tokens(20)) == kv.Reuse(0, 0, "cold")
            reuse = serve(cache, tokens(20))
    assert reuse.from_store == 19


@pytest.mark.parametrize(
    ("layers", "batch", "expected"),
    [
        ([FULL], [9, 4], ("full", 13, 12)),
        ([window(4)], [9, 4], ("window", 13, 12)),
        ([STATE], [1, 1], ("recurrent", 2, 1)),
    ],
)
def test_fits_agrees_with_step_and_a_refusal_says_what_is_short(layers, batch, expected):
    sizes = {"sequences": 1, "checkpoints": 0, "rewind": 0, "max_batch": 12}
    cache = kv.Cache(layers, 16, tensors=False, **sizes)
    a, b = cache.begin(), cache.begin()
    cache.step({a: range(4)}).commit()
    before = cache.stats()
    assert cache.fits({a: 12}) is True
    assert cache.fits({a: batch[0], b: batch[1]}) is False
    assert cache.stats() == before
    with pytest.raises(kv.CacheFullError) as refusal:
        cache.step({a: [0] * batch[0], b: [0] * batch[1]})
    error = refusal.value
    assert (error.pool, error.needed, error.available) == expected
    assert isinstance(error.pool, kv.PoolKind)
    cache.step({a: [0] * 12}).commit()


def test_a_refused_pin_is_short_of_no_pool():
    with pytest.raises(kv.CacheFullError) as refusal:
        kv.Cache([STATE], 8, checkpoints=0).begin().checkpoint()
    assert (refusal.value.pool, refusal.value.needed, refusal.value.available) == (None,) * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache, seq: cache.fits({}), "mapping"),
        (lambda cache, seq: cache.fits([seq]), "mapping"),
        (lambda cache, seq: cache.fits({seq: 0}), "at least 1"),
        (lambda cache, seq: cache.fits({seq: [1]}), "must be an integer"),
        (lambda cache, seq: cache.fits({kv.Cache([FULL], 8).begin(): 1}), "another cache"),
        (lambda cache, seq: seq.release() or cache.fits({seq: 1}), "released"),
        (lambda cache, seq: (cache.step({seq: [1]}), cache.fits({seq: 1})), "step is open"),
        (lambda cache, seq: cache.peek([-1]), "from 0 to"),
        (lambda cache, seq: cache.peek([1], salt=1.5), "salt"),
        (lambda cache, seq: cache.close() or cache.peek([1]), "closed"),
        (lambda cache, seq: seq.release() or seq.catch_up(), "released"),
        (lambda cache, seq: (cache.step({seq: [1]}), seq.catch_up()), "in the open step"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    cache = kv.Cache([FULL], 8)
    with pytest.raises(kv.InvalidInputError, match=message):
        call(cache, cache.begin())


@pytest.mark.parametrize("mix", MIXES)
def test_only_catch_up_moves_a_sequence_on(mix):
    cache = kv.Cache(MIXES[mix], 4096)
    first, second = cache.begin(tokens(60)), cache.begin(tokens(60))
    pieces = second.chunks(10)
    append(cache, second, next(pieces))
    prefill(cache, first)
    assert (len(second), second.reuse.length) == (10, 0)
    assert (second.catch_up(), second.catch_up()) == (49, 0)
    assert (len(second), second.reuse) == (59, kv.Reuse(49, 59, "complete"))
    assert cache.stats().reused_tokens == 49
    assert "had computed the others" in str(second.reuse)
    assert [piece.tolist() for piece in pieces] == [tokens(60)[59:]]
    assert_cold(cache, prefill(cache, second))
    cache.check()


def test_forks_that_catch_up_keep_the_hit_rate_below_one():
    cache = kv.Cache([FULL], 256)
    seq = cache.begin(tokens(100))
    forks = [seq.fork() for _ in range(3)]
    prefill(cache, seq)
    assert [fork.catch_up() for fork in forks] == [99] * 3
    assert (cache.stats().reused_tokens, cache.stats().prompt_tokens) == (297, 397)


def test_a_sequence_gains_nothing_from_itself_or_from_another_identity():
    cache = kv.Cache([FULL], 256)
    seq = append(cache, cache.begin(tokens(40)), tokens(20))
    prefill(cache, cache.begin(tokens(40), salt="other"))
    assert (seq.catch_up(), seq.reuse) == (0, kv.Reuse(0, 0, "cold"))


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("in_turns", [False, True])
@pytest.mark.parametrize(
    ("layers", "times"), [([FULL], 1), ([FULL, STATE], 2), ([FULL, window(64)], 2)]
)
def test_64_requests_begun_together_compute_their_prefix_once(layers, times, in_turns, page_size):
    cache = kv.Cache(layers, 32_768, sequences=64, tensors="external", page_size=page_size)
    engine = PagedEngine(cache)
    waiting = [cache.begin([*tokens(1000), *[1000 + n] * 20]) for n in range(64)]
    while waiting:
        seq = waiting.pop(0)
        seq.catch_up()
        engine.step({seq: next(seq.chunks())})
        if len(seq) < 1020:
            waiting.insert(len(waiting) * in_turns, seq)
    assert 1000 <= engine.computed - 64 * 20 <= 1000 * times
    assert cache.stats().reused_tokens + engine.computed == 64 * 1020
    cache.check()


@pytest.mark.slow
@given(st.sampled_from(list(MIXES)), st.sampled_from([1, 4]), st.randoms(use_true_random=True))
def test_catching_up_among_anything_else_gives_a_cold_runs_rows(mix, page_size, random):
    sizes = {"sequences": 3, "checkpoints": 2, "rewind": 2, "max_batch": 8}
    capacity = random.choice([64, 1024])
    cache = kv.Cache(MIXES[mix], capacity, tensors="external", page_size=page_size, **sizes)
    engine, live = PagedEngine(cache), []
    for _ in range(80):
        if len(live) < 4:
            ending = random.choices([0, 1], k=random.randrange(6))
            live.append(cache.begin(tokens(random.choice([9, 22, 30])) + ending))
        seq, chance = random.choice(live), random.random()
        before = len(seq), seq.reuse.length
        with contextlib.suppress(kv.CacheFullError, kv.RewindError):
            if chance < 0.3:
                gained = seq.catch_up()
                assert (len(seq), seq.reuse.length) == (before[0] + gained, before[1] + gained)
            elif chance < 0.8:
                engine.step({seq: next(seq.chunks(random.randint(1, 8)), [0])}, chance < 0.35)
            elif chance < 0.9:
                live.remove(seq)
                seq.release()
            elif chance < 0.98:
                seq.checkpoint() if chance < 0.94 else seq.truncate(len(seq) // 2)
            else:
                cache.clear()
    cache.check()
