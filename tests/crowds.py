"""Calls whose cost must not grow with the crowd around them, or with their own history.

Each function takes a size, prepares a cache, and returns the call to measure.
"""

import itertools

import numpy as np

import kvcache as kv
from tests.support import FULL, STATE, simulate, window

SYSTEM = list(range(200))


def _step(cache, seq, tokens):
    cache.step({seq: tokens}).commit()


def _live(cache, number):
    seq = cache.begin([*SYSTEM, *[1000 + number] * 4])
    for piece in seq.chunks():
        _step(cache, seq, piece)
    return seq


def _crowded(layers, count, **settings):
    capacity = len(SYSTEM) * 3 + 5 * count + 4096
    cache = kv.Cache(layers, capacity, sequences=count + 1, tensors=False, **settings)
    return cache, [_live(cache, number) for number in range(count)], itertools.count(count)


def begin_on_a_hybrid(count, layers=(FULL, STATE)):
    cache, live, numbers = _crowded(layers, count)
    return lambda: live.append(cache.begin([*SYSTEM, 1000 + next(numbers), 0]))


def begin_on_a_window(count):
    return begin_on_a_hybrid(count, [window(256)])


def requests_that_evict(count):
    cache, live, numbers = _crowded([FULL, STATE], count)

    def request():
        assert live
        simulate(cache, [1000 + next(numbers)] * 500)

    for _ in range(20):
        request()
    return request


def truncate_to_a_pin(count):
    cache, live, _ = _crowded([FULL, STATE], count, checkpoints=count)
    for seq in live:
        seq.checkpoint()
        _step(cache, seq, [1])
    waiting = iter(live)
    return lambda: next(waiting).truncate(len(SYSTEM) + 4)


def release_with_no_full_layer(count):
    cache = kv.Cache([STATE], 64, sequences=count + 1, tensors=False)
    live = [_live(cache, number) for number in range(count)]
    return lambda: live.pop().release()


def turn_of_a_chat(turns, eviction="adaptive"):
    cache = kv.Cache([FULL], 1 << 18, eviction=eviction, tensors=False)
    text, lengths = np.arange(1 << 17), itertools.count(100, 100)
    for _ in range(turns):
        simulate(cache, text[: next(lengths)])
    return lambda: simulate(cache, text[: next(lengths)])


def begin_after_drafts(rounds, are_forks=False):
    """The sequence has 20,000 tokens, of which the last were drafted five at a time."""
    cache = kv.Cache([FULL], 1 << 16, tensors=False)
    seq = cache.begin()
    _step(cache, seq, np.arange(20_001 - 2 * rounds))
    for number in range(rounds):
        draft = [number, number, 50_000, 50_001, 50_002]
        if are_forks:
            with seq.fork() as beam:
                _step(cache, beam, draft)
                beam.release(keep=False)
            _step(cache, seq, draft[:2])
        else:
            _step(cache, seq, draft)
            seq.truncate(len(seq) - 3)
    return lambda: cache.begin(seq.tokens).release()


def begin_after_dead_beams(rounds):
    return begin_after_drafts(rounds, are_forks=True)


def remove_and_shift(length):
    cache = kv.Cache([window(64)], 64, max_batch=4096, tensors=False)
    seq = cache.begin(np.arange(length))
    for piece in seq.chunks():
        _step(cache, seq, piece)

    def slide():
        seq.remove(4, 6)
        seq.shift(6, None, -2)

    slide()
    return slide
