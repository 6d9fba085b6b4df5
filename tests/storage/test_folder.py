"""A store in a folder: its limit, its privacy, other processes, and every way it can fail."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

import kvcache as kv
from kvcache.storage import disk, folder, writer
from tests.storage.test_store import new, once
from tests.support import FULL, MIXES, serve, tokens

CHILD = """
import os, signal, sys, kvcache as kv
from tests.support import *
cache = kv.Cache(MIXES["everything"], 2048, model_id="toy", store=sys.argv[1])
"""


def child(code, store):
    return subprocess.Popen([sys.executable, "-c", CHILD + code, store])


def files(store):
    return sorted(path for path in store.rglob("*") if path.is_file())


def test_files_are_private_and_hold_no_text_of_the_user(tmp_path):
    secret = "../../a secret"
    once(tmp_path / "new", tokens(40), identity={"salt": secret}, model_id=secret)
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
    assert files(tmp_path)
    for path in files(tmp_path):
        assert re.fullmatch("new/v1/[0-9a-f]{64}", path.relative_to(tmp_path).as_posix())
        assert b"secret" not in path.read_bytes()
        assert b"secret".hex().encode() not in path.read_bytes()


def test_the_least_recently_used_goes_and_the_limit_holds(tmp_path):
    (mine := tmp_path / "notes.txt").write_text("mine")
    for seed in (0, 1, 0, 2, 0, 3, 0, 4):
        with new(tmp_path, store_limit=400_000) as cache:
            serve(cache, tokens(300, seed))
        assert sum(folder.footprint(path.stat().st_size) for path in files(tmp_path / "v1")) <= 4e5
    with new(tmp_path) as cache:
        assert [cache.begin(tokens(300, seed)).reuse.length for seed in (0, 4, 1)] == [299, 299, 0]
    assert mine.read_text() == "mine"


def test_of_a_prefix_beyond_the_limit_the_beginning_is_kept(tmp_path, caplog):
    with new(tmp_path, store_limit=300_000) as cache:
        serve(cache, tokens(1500))
    assert "too long for store_limit" in caplog.text
    assert once(tmp_path, tokens(1500)).length == 512


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap", "remove"])
def test_any_damaged_file_costs_at_most_a_miss_and_is_then_healed(tmp_path, damage, caplog):
    settings = {"layers": MIXES["everything"], "block_size": 128}
    once(good := tmp_path / "good", tokens(300), **settings)
    misses = 0
    for victim, other in zip(files(good), files(good)[1:] + files(good)[:1], strict=True):
        store = shutil.copytree(good, tmp_path / victim.name)
        path, data = store / "v1" / victim.name, bytearray(victim.read_bytes())
        data[len(data) // 2] ^= 1
        ways = {"flip": data, "cut": data[:-1], "swap": other.read_bytes()}
        path.unlink() if damage == "remove" else path.write_bytes(ways.get(damage, b""))
        caplog.clear()
        with new(store, **settings) as cache:
            missed = serve(cache, tokens(300)).length < 299
        misses += missed
        if missed and victim.stat().st_size > 32:
            assert cache.stats().store_errors
            assert "costs a miss" in caplog.text
        with new(store, **settings) as cache:
            assert serve(cache, tokens(300)).length == 299
    assert misses


def test_a_store_that_is_wiped_is_noticed_and_filled_again(tmp_path):
    with new(tmp_path / "s") as cache:
        serve(cache, tokens(300))
        cache.flush()
        cache.clear()
        shutil.rmtree(tmp_path / "s")
        assert serve(cache, tokens(300)).length == 0
        assert cache.stats().store_errors
    assert once(tmp_path / "s", tokens(300)).length == 299


def test_a_full_disk_fails_no_request(tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with new(tmp_path) as cache:
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", full)
            serve(cache, tokens(300))
            cache.flush()
        assert (cache.stats().store_errors, files(tmp_path)) == (1, [])
        assert "No space left" in caplog.text
        assert "No space left" in str(serve(cache, tokens(300, seed=1)))
        serve(cache, tokens(300))
    assert once(tmp_path, tokens(300)).length == 299


def test_a_miss_after_a_fault_names_the_store_and_not_the_capacity(tmp_path):
    once(tmp_path, tokens(300))
    for path in files(tmp_path):
        path.write_bytes(path.read_bytes()[:100])
    with new(tmp_path) as cache:
        missed, cold = serve(cache, tokens(300)), serve(cache, tokens(300, seed=1))
    assert missed == cold == kv.Reuse(0, 0, "cold")
    assert f"the store failed ({tmp_path}: an entry is cut short" in str(missed)
    assert "capacity" not in str(missed)
    assert "store" not in str(cold)


def test_a_disk_that_hangs_costs_a_miss_and_the_queue_stays_bounded(tmp_path, monkeypatch, caplog):
    once(tmp_path, tokens(300))
    freed = threading.Event()
    for method in ("has", "put"):
        monkeypatch.setattr(folder.Folder, method, lambda *arguments: freed.wait())
    with new(tmp_path, store_timeout=0.05) as cache:
        assert serve(cache, tokens(300)).length == 0
    assert "did not answer" in caplog.text
    monkeypatch.setattr(writer, "QUEUE_BYTES", 100_000)
    monkeypatch.setattr(writer, "transfer_time", lambda nbytes: 60)
    monkeypatch.setattr(folder.Folder, "has", lambda self, keys: [False] * len(keys))
    with new(tmp_path, store_timeout=0.2) as cache:
        serve(cache, tokens(1500))
        assert "too far behind" in caplog.text
        freed.set()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [1, 3, 7, 9])
def test_a_writer_killed_in_mid_write_leaves_a_store_that_works(tmp_path, victim):
    code = f"""
rename, count = os.replace, iter(range(1, 1000))
def dying(source, target):
    if next(count) == {victim}:
        os.truncate(source, os.path.getsize(source) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    rename(source, target)
os.replace = dying
serve(cache, tokens(600))
"""
    assert child(code, tmp_path).wait() == -signal.SIGKILL
    (left,) = tmp_path.glob(f"v1/.*{disk.UNFINISHED}")
    os.utime(left, (0, 0))
    assert once(tmp_path, tokens(600), MIXES["everything"]).length < 599
    assert once(tmp_path, tokens(600), MIXES["everything"]).length == 599
    assert not left.exists()


@pytest.mark.slow
def test_two_processes_share_a_store_and_finish_their_writes_unasked(tmp_path):
    code = "for seed in {}: serve(cache, tokens(300) + tokens(40, seed), [1, 2]); cache.clear()"
    children = [child(code.format(seeds), tmp_path) for seeds in (range(8), range(11, 3, -1))]
    assert [each.wait() for each in children] == [0, 0]
    for seed in range(12):
        assert once(tmp_path, tokens(300) + tokens(40, seed), MIXES["everything"]).length == 339


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_id": None}, "model_id"),
        ({"store": __file__}, "cannot open the store"),
        ({"store": ""}, "must be a path"),
        ({"store": True}, "must be a path"),
        ({"store": "s3://user:secret@bucket"}, "not 's3://bucket'"),
        ({"store": None, "store_limit": 5}, "need a store"),
        ({"store_limit": 0}, "at least 1"),
        ({"prefix_caching": False}, "prefix_caching=False"),
        ({"checkpoints": 0, "layers": MIXES["state"]}, "checkpoints=0"),
        ({"tensors": False}, "tensors=False"),
    ],
)
def test_a_store_that_cannot_work_is_refused_at_construction(tmp_path, settings, message):
    with pytest.raises(kv.KVCacheError, match=message):
        new(**{"store": tmp_path, "layers": [FULL]} | settings)


def test_a_release_writes_again_what_has_gone_since(tmp_path, monkeypatch):
    monkeypatch.setattr("kvcache.storage.breaker._GLANCE", 60)
    with new(tmp_path / "s") as cache:
        serve(cache, tokens(600))
        cache.flush()
        shutil.rmtree(tmp_path / "s")
        assert serve(cache, tokens(600)).length == 599
    assert once(tmp_path / "s", tokens(600)).length == 599


@pytest.mark.slow
def test_a_slow_listing_is_not_a_fault(tmp_path, monkeypatch):
    stock = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: time.sleep(1.5) or stock(path))
    once(tmp_path, tokens(300), store_timeout=1)
    assert once(tmp_path, tokens(300)).length == 299
