"""Work is counted in lines of the package that are run, and in memory. Never in time."""

import contextlib
import sys
import tracemalloc
from random import Random

import pytest

import kvcache as kv
from kvcache.prefix import node, tree
from tests import crowds
from tests.paged import PagedEngine
from tests.support import FULL, MIXES, append, assert_cold, serve, slow, tokens

PACKAGE = kv.__path__[0]


def lines(call, repeats=20):
    """The most that any one call runs."""
    counts = []

    def count(frame, event, argument):
        counts[-1] += 1
        return count

    sys.settrace(lambda frame, *_: count if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        for _ in range(repeats):
            counts.append(0)
            call()
    finally:
        sys.settrace(None)
    return max(counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scene",
    [
        crowds.begin_on_a_hybrid,
        crowds.begin_on_a_window,
        crowds.requests_that_evict,
        crowds.truncate_to_a_pin,
        crowds.release_with_no_full_layer,
        crowds.begin_after_drafts,
        crowds.begin_after_dead_beams,
    ],
)
def test_a_call_does_no_more_work_in_a_larger_crowd(scene):
    few, many = (max(lines(scene(size + extra)) for extra in (0, 13)) for size in (100, 600))
    assert many < 1.5 * few


def test_a_late_turn_of_a_chat_costs_adaptive_eviction_no_more_than_an_early_one():
    early, late = (crowds.turn_of_a_chat(turns) for turns in (100, 400))
    assert lines(late) < 1.5 * lines(early)


def test_an_edit_with_only_a_window_makes_no_array_as_long_as_the_sequence():
    slide = crowds.remove_and_shift(200_000)
    tracemalloc.start()
    try:
        slide()
        assert tracemalloc.get_traced_memory()[1] < 50_000
    finally:
        tracemalloc.stop()


def test_straightening_keeps_what_requests_ended_in_and_what_sequences_hold():
    cache = kv.Cache([FULL], 4096)
    seq = append(cache, cache.begin(), tokens(10))
    finished, beams = [], []
    for number in range(100):
        if number % 10 == 0:
            finished.append([*seq.tokens, 2000, number])
            serve(cache, finished[-1])
            beams.append(append(cache, seq.fork(), [3000, number]))
        append(cache, seq, [number, 1001, 1002]).truncate(len(seq) - 2)
        cache.check()
    assert cache.stats().pools[0].cached < 100  # of 200 rejected tokens, and 20 others
    for prompt in [*finished, *(beam.tokens for beam in beams), seq.tokens]:
        with cache.begin([*prompt, 0]) as again:
            assert len(again) == len(prompt)
            assert_cold(cache, again)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("page_size", "eviction"), [(1, "lru"), (4, "adaptive")])
@pytest.mark.parametrize("steps", [150, slow(1000)])
def test_straightening_among_anything_else(mix, page_size, eviction, steps, monkeypatch):
    monkeypatch.setattr(tree, "_LONG_PATH", 2)
    monkeypatch.setattr(node, "_FEW_CHILDREN", 2)
    sizes = {"sequences": 3, "checkpoints": 2, "rewind": 2, "max_batch": 8, "block_size": 2}
    cache = kv.Cache(
        MIXES[mix], 200, tensors="external", page_size=page_size, eviction=eviction, **sizes
    )
    random, engine, live, past = Random(mix), PagedEngine(cache), [], [[]]

    def some():
        return random.choices(range(3), k=random.randint(1, 4))

    for _ in range(steps):
        if not live or (len(live) < 3 and random.random() < 0.3):
            live.append(cache.begin([*random.choice(past[-6:])[: random.randrange(60)], *some()]))
        seq, chance = random.choice(live), random.random()
        with contextlib.suppress(kv.CacheFullError, kv.RewindError):
            if chance < 0.55:
                engine.step({seq: next(seq.chunks(), some())})
            elif chance < 0.7:
                seq.truncate(max(len(seq) - random.randrange(4), 0))
            elif chance < 0.77:
                seq.checkpoint()
            elif chance < 0.83 and len(live) < 4:
                live.append(seq.fork())
            elif chance < 0.995:
                past.append(seq.tokens.tolist())
                live.remove(seq)
                seq.release(keep=chance < 0.93)
            else:
                cache.clear()
        cache.check()
    assert cache.stats().reused_tokens
