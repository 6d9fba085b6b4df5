"""A store holds up only its caller, and what other threads do meanwhile spoils nothing."""

import _thread
import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

import kvcache as kv
from kvcache.prefix.chain import HashChain
from kvcache.storage import breaker, catalogue, folder, threads, writer
from kvcache.storage.offload import Offload
from tests.core.test_interruptions import interrupted_at
from tests.storage.engine import Engine
from tests.storage.test_store import new, once
from tests.storage.test_transfer import HYBRID, SIZES, assert_nothing_is_held
from tests.support import assert_cold, prefill, serve, slow, tokens

PATIENCE = 120  # seconds; only a test that fails waits for so long


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(breaker, "_GLANCE", PATIENCE)


def opened(place, capacity=4096):
    return new(place, HYBRID, capacity, store_timeout=PATIENCE, **SIZES)


def test_releases_that_come_together_share_their_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_GATHER_SECONDS", 100 * PATIENCE)  # `flush` must not wait for it
    calls, stock = [], folder.Folder.put
    monkeypatch.setattr(folder.Folder, "put", lambda *given: calls.append(1) or stock(*given))
    prompts = [tokens(40, seed) for seed in range(12)]
    with opened(tmp_path) as cache:
        for prompt in prompts:
            serve(cache, prompt)
        cache.flush()
        # The first goes alone, since the folder's room is not known yet. Each makes two calls.
        assert len(calls) == 4
        with opened(tmp_path) as other:
            for prompt in prompts:
                with other.begin(prompt) as seq:
                    assert seq.reuse.from_store == 39
                    assert_cold(other, prefill(other, seq))


@pytest.mark.parametrize(
    ("call", "method"), [("begin", "has"), ("begin", "get"), ("release", "has"), ("release", "put")]
)
def test_other_threads_go_on_while_one_waits_for_the_store(tmp_path, monkeypatch, call, method):
    monkeypatch.setattr(writer, "QUEUE_BYTES", 1000)  # so that a release waits for its writes
    with opened(tmp_path) as cache, ThreadPoolExecutor(2) as pool:
        serve(cache, tokens(260))
        cache.flush()
        if call == "begin":
            cache.clear()
        else:
            seq = prefill(cache, cache.begin(tokens(260) + tokens(9, 1)))
        entered, freed, stock = threading.Event(), threading.Event(), getattr(folder.Folder, method)

        def hanging_once(*arguments):
            if not entered.is_set():
                entered.set()
                freed.wait()
            return stock(*arguments)

        def other_request():
            with prefill(cache, cache.begin(tokens(20, 2))) as other:
                other.release(keep=False)
            cache.check()

        monkeypatch.setattr(folder.Folder, method, hanging_once)
        waiting = pool.submit(*[cache.begin, tokens(260)] if call == "begin" else [seq.release])
        try:
            assert entered.wait(PATIENCE)
            pool.submit(other_request).result(PATIENCE / 2)
            assert not waiting.done()
        finally:
            freed.set()
        assert call == "release" or len(waiting.result()) == 259
    assert cache.stats().store_errors == 0


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_no_call_asks_or_waits_for_the_store_inside_the_lock(tmp_path, monkeypatch):
    cache, held = opened(tmp_path), []

    def watch(owner, name):
        stock = getattr(owner, name)

        def watched(*arguments):
            held.append(cache._gate._lock._is_owned())
            return stock(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(threads, "start")  # every call to a backend, and the start of the writing thread
    watch(breaker.Call, "outcome")
    for name in ("queue", "end_release", "flush", "close"):
        watch(writer.Writer, name)
    serve(cache, tokens(40))
    cache.clear()
    assert serve(cache, tokens(40)).from_store == 39
    prefill(cache, cache.begin(tokens(40, 1)))  # dropped, and released by the next call
    live = prefill(cache, cache.begin(tokens(40, 2)))
    cache.close()
    assert (len(held) > 10, any(held), len(live)) == (True, False, 40)
    reused = [once(tmp_path, tokens(40, n), HYBRID, capacity=4096, **SIZES).length for n in (1, 2)]
    assert reused == [39, 39]


def test_requests_start_no_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", PATIENCE)
    with opened(tmp_path) as cache:
        serve(cache, tokens(20))
        ready = threading.Barrier(9)  # more threads than one caller keeps busy
        for _ in range(8):
            threads.start(ready.wait)
        ready.wait()
        cache.flush()
        started = []
        for owner, name in (_thread, "start_new_thread"), (threading.Thread, "start"):
            stock = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a, f=stock: started.append(a) or f(*a))
        for seed in [1, 2, 3] * 4:
            serve(cache, tokens(20, seed))
            cache.flush()
            cache.clear()
        assert cache.stats().store_tokens == 9 * 19
        assert started == []


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_writing_thread_ends_with_its_cache(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 2 * PATIENCE)
    before, cache = set(threading.enumerate()), opened(tmp_path)
    serve(cache, tokens(20))
    (thread,) = {t for t in threading.enumerate() if t.name == "kvcache-store"} - before
    if ending == "close":
        cache.close()
    else:
        del cache
    thread.join(PATIENCE)
    assert not thread.is_alive()


def evict_everything(engine):
    with engine.cache.begin() as seq, contextlib.suppress(kv.CacheFullError):
        for _ in range(20):
            engine.append(seq, [7] * 16).checkpoint()
        seq.release(keep=False)


def be_interrupted(engine):
    seq = engine.append(engine.cache.begin(), [7] * 16)
    with pytest.raises(MemoryError), interrupted_at(("array.py", "release"), MemoryError):
        seq.release()
    engine.serve([8] * 30)  # in the cells that the recovery took back


MEANWHILE = {
    "clear": lambda engine: engine.cache.clear(),
    "close": lambda engine: engine.cache.close(),
    "the same prompt": lambda engine: engine.serve(tokens(40)),
    "a prompt that parts": lambda engine: engine.serve([*tokens(40)[:22], 1001, 1002]),
    "eviction": evict_everything,
    "a recovery": be_interrupted,
}


@pytest.mark.parametrize("call", ["begin", "release"])
@pytest.mark.parametrize("meanwhile", MEANWHILE)
@pytest.mark.parametrize("stride", [9, slow(1)])
def test_anything_may_happen_between_two_passes_of_the_gate(
    tmp_path, monkeypatch, call, meanwhile, stride
):
    monkeypatch.setattr(catalogue, "PART_BYTES", 2048)
    sizes = {"sequences": 2, "checkpoints": 2, "max_batch": 16, "store_timeout": PATIENCE}

    def engine_on(place):
        return Engine(HYBRID, 288, store=place, **sizes)

    with engine_on(tmp_path / "full") as engine:
        assert len(engine.pools) == 3
        engine.serve(tokens(40))
    for when in itertools.count(min(stride, 4), stride):
        place = tmp_path / ("full" if call == "begin" else str(when))
        with engine_on(place) as engine:
            cache, passes = engine.cache, itertools.count()
            seq = engine.prefill(cache.begin(tokens(40))) if call == "release" else None

            def read(*arguments, stock=cache._gate.read, passes=passes, when=when, engine=engine):
                if next(passes) == when:
                    MEANWHILE[meanwhile](engine)
                return stock(*arguments)

            cache._gate.read = read
            try:
                seq = seq.release() if seq else cache.begin(tokens(40))
            except kv.InvalidInputError as error:
                assert meanwhile == "close"
                assert "is closed" in str(error)
            del cache._gate.read
            if seq:
                engine.assert_cold(engine.prefill(seq))
                seq.release(keep=False)
            assert_nothing_is_held(cache)
        with engine_on(place) as later:
            reused = later.serve(tokens(40)).length
            assert reused == 39 or (call == "release" and meanwhile != "close")
            assert later.cache.stats().store_errors == 0
        if next(passes) <= when:
            break
    assert when > 5


@pytest.mark.parametrize("when", range(4))
def test_a_release_on_another_thread_takes_nothing_from_a_close(tmp_path, monkeypatch, when):
    cache, passes = opened(tmp_path), itertools.count()
    seq = prefill(cache, cache.begin(tokens(40)))
    paused, closed, stock = threading.Event(), threading.Event(), Offload.run

    def run(*arguments):
        if threading.current_thread() is other:
            paused.set()
            closed.wait(PATIENCE)
        stock(*arguments)

    def read(*arguments, stock=cache._gate.read):
        if threading.current_thread() is not other and next(passes) == when:
            other.start()
            paused.wait(PATIENCE)
        return stock(*arguments)

    other = threading.Thread(target=lambda: (seq.release(), paused.set()))
    monkeypatch.setattr(Offload, "run", run)
    cache._gate.read = read
    cache.close()
    closed.set()
    other.join()
    assert once(tmp_path, tokens(40), HYBRID, capacity=4096, **SIZES).length == 39


def test_a_release_does_not_hash_in_the_chain_that_digests_uses(tmp_path, monkeypatch):
    """Two threads that extended one chain at once would spoil its digests."""
    unlocked, stock = [], HashChain._hash_blocks
    with opened(tmp_path) as cache:
        seq = prefill(cache, cache.begin(tokens(40)))

        def watched(chain, count):
            if not cache._gate._lock._is_owned():
                unlocked.append(chain)
            stock(chain, count)

        monkeypatch.setattr(HashChain, "_hash_blocks", watched)
        seq.release()
    assert unlocked
    assert seq._state.chain not in unlocked


def test_a_flush_stores_a_sequence_that_was_just_dropped(tmp_path):
    with opened(tmp_path) as cache:
        prefill(cache, cache.begin(tokens(40)))
        with pytest.warns(ResourceWarning, match="dropped"):
            cache.flush()
        assert once(tmp_path, tokens(40), HYBRID, capacity=4096, **SIZES).length == 39


@pytest.mark.parametrize("rounds", [4, slow(25)])
def test_threads_that_share_a_cache_and_its_store_get_right_rows(tmp_path, monkeypatch, rounds):
    monkeypatch.setattr(catalogue, "PART_BYTES", 2048)
    stepping, interval = threading.Lock(), sys.getswitchinterval()
    sizes = {"sequences": 4, "checkpoints": 2, "max_batch": 16, "store_timeout": PATIENCE}

    def client(seed):
        random = Random(seed)
        for _ in range(rounds):
            with cache.begin(tokens(40, random.randrange(6)) + [random.randrange(50)] * 3) as seq:
                assert_cold(cache, seq)
                with stepping:
                    prefill(cache, seq)
            random.choice([cache.clear, cache.check, cache.flush])()

    sys.setswitchinterval(1e-5)
    try:
        with new(tmp_path, HYBRID, 200, **sizes) as cache, ThreadPoolExecutor(4) as pool:
            list(pool.map(client, range(4)))
            assert_nothing_is_held(cache)
    finally:
        sys.setswitchinterval(interval)
    assert cache.stats().store_errors == 0
    for seed in range(6):
        once(tmp_path, tokens(40, seed), HYBRID, capacity=200, **sizes)
