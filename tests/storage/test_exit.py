"""However a process with a store ends, it does end, and what it released is stored."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kvcache.storage import folder
from tests.storage.test_store import new, once
from tests.support import MIXES, prefill, serve, tokens

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
PRELUDE = """
import atexit, multiprocessing, sys, threading, time

def new():
    import kvcache as kv
    from kvcache.storage import record
    from tests.support import MIXES
    # Writes are slow, so that none is done by luck. This module's globals must not be kept alive.
    names = {"pack": record.pack, "sleep": time.sleep}
    record.pack = eval("lambda saved: sleep(0.03) or pack(saved)", names)
    return kv.Cache(MIXES["full+state"], 2048, model_id="toy", store=sys.argv[1])

def computed(cache):
    from tests.support import prefill, tokens
    return prefill(cache, cache.begin(tokens(600)))

def request(*unused):
    computed(new()).release()

def after_main(then):
    threading.main_thread().join()
    then()

def stream(cache):
    with computed(cache):
        yield

class Engine:
    def __init__(self):
        self.cache = new()
        self.seq = computed(self.cache)
    def __del__(self):
        self.cache.close()

def joined(target, daemon):
    thread = threading.Thread(target=target, daemon=daemon)
    thread.start()
    thread.join()

def in_child(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()

if __name__ == "__main__":
    """
ENDINGS = {
    "an unfinished generator": "left = stream(new()); next(left)",
    "a generator in a cycle": "left = [stream(new())]; left.append(left); next(left[0])",
    "__del__ closes": "engine = Engine()",
    "__del__ closes after earlier writes": "engine = Engine(); engine.cache.begin([1]).release()",
    "atexit, registered last": "atexit.register(computed(new()).release)",
    "atexit, registered first": "atexit.register(lambda: seq.release()); seq = computed(new())",
    "atexit imports kvcache": "atexit.register(request)",
    "atexit closes": "cache = new(); seq = computed(cache); atexit.register(cache.close)",
    "a thread outlives main": (
        "threading.Thread(target=after_main, args=[computed(new()).release]).start()"
    ),
    "atexit joins a daemon thread": (
        "seq, go = computed(new()), threading.Event(); "
        "thread = threading.Thread(target=lambda: (go.wait(), seq.release()), daemon=True); "
        "thread.start(); atexit.register(lambda: (go.set(), thread.join()))"
    ),
    "an uncaught exception": "left = stream(new()); next(left); 1 / 0",
    "a forked child": "in_child('fork', request)",
    "a spawned child": "in_child('spawn', request)",
    "a child with its parent's cache": (
        "cache = new(); cache.begin([1]).release(); "
        "in_child('fork', lambda: computed(cache).release())"
    ),
    "a pool that is terminated": "with multiprocessing.Pool(1) as pool: pool.map(request, [0])",
}


def assert_ends_and_stores(ending, place, tmp_path):
    (script := tmp_path / "program.py").write_text(PRELUDE + ENDINGS[ending])
    command = [sys.executable, script, place]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, env=ENVIRONMENT)
    assert ended.returncode == ("1 / 0" in ENDINGS[ending]), ended.stderr
    assert "kvcache" not in ended.stderr
    assert once(place, tokens(600), MIXES["full+state"]).length == 599


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_process_ends_and_what_it_released_is_stored(ending, tmp_path):
    assert_ends_and_stores(ending, tmp_path / "store", tmp_path)


@pytest.mark.parametrize("method", ["put", "has_room"])  # each runs on another kind of thread
def test_a_finaliser_may_close_the_cache_on_the_stores_own_thread(tmp_path, monkeypatch, method):
    cache, released, closed = new(tmp_path, store_timeout=600), threading.Event(), threading.Event()
    live, stock = prefill(cache, cache.begin(tokens(300, 1))), getattr(folder.Folder, method)

    def collecting(*arguments):
        if released.wait() and not closed.is_set():
            cache.close()
            closed.set()
        return stock(*arguments)

    monkeypatch.setattr(folder.Folder, method, collecting)
    serve(cache, tokens(300))
    released.set()
    assert closed.wait(60)
    cache.flush()
    assert [once(tmp_path, tokens(300, seed)).length for seed in (0, 1)] == [299, 299]
    live.release()


def test_a_finaliser_does_not_wait_for_a_daemon_thread_that_stopped_inside_the_cache():
    code = """
import operator, threading, kvcache as kv
class Owner:
    cache = kv.Cache([kv.Attention(1, 8)], 64, tensors=False)
    def __del__(self):
        self.cache.close()
owner, inside = Owner(), threading.Lock()
inside.acquire()
calls = map(operator.call, [inside.release, threading.Event().wait])
threading.Thread(target=Owner.cache._gate.read, args=[list, calls], daemon=True).start()
inside.acquire()
"""
    subprocess.run([sys.executable, "-c", code], timeout=60, check=True)
