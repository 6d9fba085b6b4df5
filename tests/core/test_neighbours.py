"""Threads, other processes, and steps and sequences that their callers forget."""

import copy
import os
import pickle
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest

import kvcache as kv
from kvcache.cells import CellArray, PositionIndex
from kvcache.tensors.kernels import attention
from tests.support import (
    FULL,
    MIXES,
    STATE,
    append,
    assert_cold,
    books,
    compute,
    prefill,
    serve,
    simulate,
    slow,
    tokens,
)
from tests.tensors.kernels.test_compiler import python


def patiently(call):
    while True:
        try:
            return call()
        except kv.InvalidInputError as refusal:
            assert "another step is open" in str(refusal)
            time.sleep(0)


@pytest.mark.parametrize("mix", ["full", "full+window", "full+state"])
@pytest.mark.parametrize("requests", [6, slow(120)])
def test_four_threads_serve_requests_on_one_cache(mix, requests, tmp_path):
    sizes = {"sequences": 8, "checkpoints": 4, "max_batch": 16, "rewind": 2}
    cache = kv.Cache(MIXES[mix], 256, model_id="toy", store=tmp_path, store_timeout=60, **sizes)

    def client(seed):
        random = Random(seed)
        for _ in range(requests):
            prompt = tokens(10) + tokens(random.randrange(1, 20), random.randrange(1, 30))
            assert cache.peek(prompt).length < len(prompt)
            with cache.begin(prompt) as seq:
                seq.catch_up()
                patiently(lambda: prefill(cache, seq))
                with seq.fork() as draft:
                    draft.checkpoint()
                    patiently(lambda: append(cache, draft, [1, 2])).truncate(len(prompt))
                    assert_cold(cache, draft)
                assert_cold(cache, seq)
            random.choice([cache.check, cache.flush, cache.stats, cache.picture, cache.clear])()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with cache, ThreadPoolExecutor(4) as threads:
            list(threads.map(client, range(4)))
            cache.check()
            assert cache.stats().reused_tokens
            assert not any(pool.used for pool in cache.stats().pools)
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def long_attention(monkeypatch):
    """Attention that waits, once it has begun, until it is told to go on."""
    begun, go_on, stock = threading.Event(), threading.Event(), attention.run_together

    def waiting(*arguments):
        begun.set()
        assert go_on.wait(60)
        stock(*arguments)

    monkeypatch.setattr(attention, "run_together", waiting)
    return begun, go_on


@pytest.mark.parametrize("aborted", [False, True])
def test_long_attention_holds_up_no_other_thread(long_attention, aborted):
    (begun, go_on), cache = long_attention, kv.Cache([FULL], 64)
    serve(cache, tokens(20))
    step = cache.step({(seq := cache.begin()): [1]})
    compute(cache, step, {seq: [1]})
    with ThreadPoolExecutor(1) as worker:
        result = worker.submit(step.attend, 0, np.ones((1, 1, 32)))
        assert begun.wait(60)
        assert cache.peek(tokens(20)).length == len(cache.begin(tokens(20))) == 19
        if aborted:
            step.abort()
        go_on.set()
    assert ("has ended" in str(result.exception())) if aborted else result.result().any()


@pytest.mark.slow
def test_long_attention_works_in_a_thread_after_the_main_one_has_returned():
    code = """
import threading, numpy as np, kvcache as kv
def late():
    threading.main_thread().join()
    cache = kv.Cache([kv.Attention(1, 32)], 512, threads=2)
    with cache.step({cache.begin(): range(512)}) as step:
        step.write(0, *np.ones((2, 512, 1, 32)))
        print(step.attend(0, np.ones((512, 1, 32))).mean())
threading.Thread(target=late).start()
"""
    assert python("-c", code) == "1.0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_does_not_wait_for_a_thread_that_it_lacks(monkeypatch):
    cache, inside, go_on = kv.Cache([FULL], 64, tensors=False), threading.Event(), threading.Event()
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as worker:
        patch.setattr("kvcache.core.manager.Manager.clear", lambda _: (inside.set(), go_on.wait()))
        worker.submit(cache.clear)
        inside.wait()
        with warnings.catch_warnings(action="ignore"):
            if not (child := os.fork()):
                os._exit(len(cache.begin([1])))
        go_on.set()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda cache, seq: append(cache, seq, [2]),
        lambda cache, seq: cache.fits({seq: 1}),
        lambda cache, seq: seq.truncate(0),
        lambda cache, seq: seq.release(),
    ],
)
def test_a_dropped_step_is_aborted_when_it_is_in_the_way(call):
    cache = kv.Cache([FULL, STATE], 8)
    seq = cache.begin()
    state = cache.step({seq: [1]}).state(1, seq)
    with pytest.warns(ResourceWarning, match="step was dropped"):
        call(cache, seq)
    assert seq.tokens.tolist() in ([], [2])
    with pytest.raises(ValueError, match="read-only"):
        state["sum"][0] = 1  # its slot may be another's by now
    cache.check()


@pytest.mark.parametrize(
    ("layers", "call"),
    [
        ([FULL], lambda cache, seq: append(cache, seq, tokens(16))),
        ([FULL], lambda cache, seq: cache.fits({seq: 16}) or pytest.fail("it does not fit")),
        ([STATE], lambda cache, seq: seq.checkpoint()),
    ],
)
def test_a_dropped_sequence_is_never_in_the_way(layers, call):
    cache = kv.Cache(layers, 16, checkpoints=1)
    seq = cache.begin()
    append(cache, cache.begin(), [1, 2, 3]).checkpoint()
    with pytest.warns(ResourceWarning, match="released 1 dropped"):
        call(cache, seq)
    cache.check()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_dropped_sequences_give_way_before_what_is_cached():
    cache = kv.Cache([FULL], 1000, tensors=False)
    held = [cache.begin() for _ in range(9)]
    cache.step({seq: tokens(100, seed) for seed, seq in enumerate(held)}).commit()
    del held
    prompts = [[1000 + number] * 60 for number in range(3)]
    assert [simulate(cache, each).length for each in prompts * 2] == [0] * 3 + [59] * 3


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_sequences_that_are_dropped_before_their_first_step_do_not_pile_up():
    cache = kv.Cache([FULL], 1000, tensors=False)
    for _ in range(200):
        cache.begin(range(500))
    assert len(books(cache).live) == 1


def test_a_forked_process_is_not_held_up_by_another_threads_step():
    cache = kv.Cache([FULL, STATE], 64)
    seq = prefill(cache, cache.begin(tokens(10)))
    with ThreadPoolExecutor(1) as worker:
        step = worker.submit(cache.step, {seq: [1]}).result()
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                assert_cold(cache, append(cache, seq, [2]))
                os._exit(serve(cache, tokens(10)).length != 9)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    compute(cache, step, {seq: [1]})
    step.commit()


def test_what_is_still_held_is_never_reclaimed():
    cache = kv.Cache([FULL], 8)
    pieces = append(cache, cache.begin(tokens(6)), tokens(4)).chunks()
    with cache.step({cache.begin(): [1, 2]}) as step:
        step.write(0, *np.ones((2, 2, 1, 32)))
        with pytest.raises(kv.InvalidInputError, match="another step is open"):
            cache.step({cache.begin(): [1]})
    with pytest.warns(ResourceWarning), pytest.raises(kv.CacheFullError, match="hold 4 of its 8"):
        cache.step({cache.begin(): [1] * 5})
    assert next(pieces).tolist() == tokens(6)[4:5]


def test_a_warning_that_is_an_error_loses_nothing():
    cache = kv.Cache([FULL], 8)
    seq = append(cache, cache.begin(), [1])
    cache.step({seq: [2]})
    with warnings.catch_warnings(action="error"), pytest.raises(ResourceWarning):
        cache.step({seq: [3]})
    assert_cold(cache, append(cache, seq, [3]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_copying_is_refused_with_the_way_out(duplicate):
    cache = kv.Cache([FULL], 8)
    seq = cache.begin()
    for thing in (cache, seq, cache.step({seq: [1]}), PositionIndex(CellArray(4))):
        with pytest.raises(kv.UnsupportedError, match="cannot be copied or pickled; "):
            duplicate(thing)
