"""Requests that share a long stored document cost what is new in them, and the document lasts."""

import collections
import shutil
import threading

import numpy as np
import pytest

import kvcache as kv
from kvcache.storage import catalogue, folder, offload, recency, threads, writer
from tests.storage.engine import Engine
from tests.storage.test_folder import files
from tests.storage.test_store import new
from tests.support import slow, tokens

FULL = kv.Attention(1, 2)
MODELS = {
    "full": [FULL],
    "window": [kv.Attention(1, 2, window=64), FULL],
    "hybrid": [kv.Recurrent({"sum": (2,)}), FULL],
}


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(recency, "KEYS_A_SECOND", 0)
    monkeypatch.setattr("kvcache.storage.breaker._GLANCE", 60)


def opened(place, model="full", **settings):
    return new(place, MODELS[model], 160_000, store_timeout=60, **settings)


def request(cache, prompt):
    with cache.begin(prompt) as seq:
        for chunk in seq.chunks():
            with cache.step({seq: chunk}) as step:
                for number, layer in enumerate(cache.layers):
                    if isinstance(layer, kv.Attention):
                        step.write(number, *np.ones((2, len(chunk), 1, 2)))
                    else:
                        step.state(number, seq)
    return seq.reuse.length


def stored_length(place, prompt, model="full"):
    with opened(place, model) as cache:
        seq = cache.begin(prompt)
        seq.release(keep=False)
    return seq.reuse.length


def pieces_by_age(place):
    """The files of the pieces, in the order of eviction."""
    paths = sorted(files(place), key=lambda path: path.stat().st_mtime_ns)
    return [path for path in paths if b'"kind":"piece"' in path.read_bytes()]


@pytest.fixture
def work(monkeypatch):
    """Counts the keys that are hashed, and those that each of the folder's methods is given."""
    counts = collections.Counter()

    def count(owner, name, size):
        stock = getattr(owner, name)

        def counted(self, first, *rest):
            counts[name] += size(first)
            return stock(self, first, *rest)

        monkeypatch.setattr(owner, name, counted)

    for name in ("has", "heads", "put", "touch"):
        count(folder.Folder, name, len)
    count(folder.Folder, "get", lambda key: 1)
    count(catalogue.Keys, "key", lambda role: 1)
    return counts


@pytest.mark.parametrize(
    ("model", "length"),
    [("full", 16_100), *(slow(model, n) for model in MODELS for n in (32_000, 128_100))],
)
def test_a_request_costs_the_same_however_long_the_document(tmp_path, work, model, length):
    document, count = tokens(length), length // 800
    with opened(tmp_path, model) as cache:
        for seed in (1, 2):
            request(cache, document + tokens(32, seed))
        cache.flush()
        work.clear()
        for seed in range(3, 3 + count):
            assert request(cache, document + tokens(32, seed)) >= length
            cache.flush()
        assert work["put"] / count < 25
        assert work.total() / count < 400  # the shortest document has 1,070 keys
    assert cache.stats().store_errors == 0
    assert stored_length(tmp_path, document + tokens(32, count), model) == length + 31


@pytest.mark.parametrize("reach", [{"window": 64}, {"chunk": 48}])
@pytest.mark.parametrize(("length", "answer"), [(100, 0), (95, 3), (110, 15)])
def test_close_checkpoints_share_an_entry_that_serves_as_both(
    tmp_path, monkeypatch, work, reach, length, answer
):
    layers, text = [kv.Attention(1, 2, **reach), FULL], tokens(length + answer)

    def checkpoints_and_reuse(place):
        with Engine(layers, store=place) as engine:
            for _ in range(2):
                work.clear()
                engine.serve(text[:length], text[length:])
                engine.cache.flush()
            assert not work["put"]
        reused = []
        for shared in range(length - 20, len(text) + 1):
            with Engine(layers, store=place) as engine:
                seq = engine.cache.begin([*text[:shared], 60_000])
                engine.assert_cold(seq)
                reused.append(seq.reuse.length)
                seq.release(keep=False)
        return sum(b'"kind":"checkpoint"' in path.read_bytes() for path in files(place)), reused

    together, reused = checkpoints_and_reuse(tmp_path / "together")
    monkeypatch.setattr(offload, "_nearly_same", lambda *_: False)
    apart, reused_apart = checkpoints_and_reuse(tmp_path / "apart")
    assert (together, apart) == (1, 2)
    assert np.greater_equal(reused, reused_apart).all()
    assert (reused[19], reused[-1]) == (length - 1, len(text))


def test_a_resend_is_not_left_to_a_close_checkpoint_that_was_stored_with_fewer_rows(tmp_path):
    layers, text = [kv.Attention(1, 2, window=32), FULL], tokens(150)
    with Engine(layers, store=tmp_path) as engine:
        with engine.cache.begin(text[:70]) as seq:
            engine.prefill(seq)
            for token in [*text[70:110], *[60_000] * 15]:
                engine.append(seq, [token])
            seq.truncate(110)  # which uses up the rows that its window had to spare
        engine.serve(text[:106], text[106:])
    with Engine(layers, store=tmp_path) as engine:
        assert engine.serve(text[:106]).length == 105


def test_touches_never_crowd_out_new_rows(tmp_path, monkeypatch):
    document = tokens(8192)
    with opened(tmp_path) as cache:
        request(cache, document)
        cache.flush()
        monkeypatch.setattr(writer, "QUEUE_BYTES", 30_000)  # less than the document's keys take
        monkeypatch.setattr(writer.time, "sleep", lambda _: pytest.fail("a release had to wait"))
        for seed in range(1, 11):
            request(cache, document + tokens(32, seed))
    assert cache.stats().store_errors == 0
    assert len(pieces_by_age(tmp_path)) == 32 + 10


@pytest.mark.parametrize("ending", ["close", "time"])
def test_the_document_is_evicted_after_its_ends_and_from_its_end(tmp_path, monkeypatch, ending):
    document = tokens(8192)
    with opened(tmp_path) as cache:
        request(cache, document)
        cache.flush()
        own = pieces_by_age(tmp_path)
        for seed in range(1, 4):
            request(cache, document + tokens(32, seed))
        if ending == "close":
            cache.close()
        else:
            monkeypatch.setattr(recency, "KEYS_A_SECOND", 1e12)
            monkeypatch.setattr(threads, "_IDLE_SECONDS", 0)
            for thread in threading.enumerate():
                if thread.name == "kvcache-store":
                    thread.join()
        assert pieces_by_age(tmp_path)[3:] == own
    own[0].unlink()
    assert stored_length(tmp_path, document) == 8192 - 256


def test_a_full_store_evicts_the_ends_and_keeps_the_document(tmp_path):
    document = tokens(4096)
    with opened(tmp_path, store_limit=1_700_000) as cache:
        for seed in range(1, 60):
            request(cache, document + tokens(32, seed))
    assert stored_length(tmp_path, document + tokens(32, 59)) == 4096 + 31
    assert stored_length(tmp_path, document + tokens(32, 1)) == 4096


@pytest.mark.parametrize(
    ("gone", "releases"), [("all", 1), ("the end", 1), ("the first", 3), ("the links", 1)]
)
@pytest.mark.parametrize("model", ["full", slow("window"), slow("hybrid")])
def test_what_has_vanished_of_the_document_is_written_again(tmp_path, model, gone, releases):
    document = tokens(8192)
    with opened(tmp_path, model) as cache:
        request(cache, document)
        cache.flush()
        pieces = pieces_by_age(tmp_path)
        links = [path for path in files(tmp_path) if path.stat().st_size == 32]
        if gone == "all":
            shutil.rmtree(tmp_path)
        for path in {"the end": pieces[:1], "the first": pieces[-1:], "the links": links}.get(
            gone, ()
        ):
            path.unlink()
        for seed in range(1, 1 + releases):
            request(cache, document + tokens(32, seed))
    assert stored_length(tmp_path, document + tokens(32, releases), model) == 8192 + 31
    assert model != "full" or stored_length(tmp_path, [*document[:1008], 1001]) == 1008
