"""`Sequence.save` and `Cache.load`."""

import json
import os
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import kvcache as kv
from kvcache.storage import record
from tests.support import (
    FULL,
    MIXES,
    STATE,
    append,
    assert_cold,
    prefill,
    serve,
    snapshot,
    tokens,
    window,
)


def new(layers=(STATE, FULL), capacity=1024, **settings):
    return kv.Cache(layers, capacity, **{"model_id": "toy"} | settings)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sequence.safetensors"


def saved(path, count=20, *arguments, **settings):
    cache = new(*arguments, **settings)
    prefill(cache, cache.begin(tokens(count))).save(path)
    return path


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("formats", [{}, {"k": "q8_0", "v": "tq4", "exact_recent": 4}])
def test_a_loaded_sequence_has_the_same_bytes_and_goes_on_alike(path, mix, formats):
    first, second = new(MIXES[mix], **formats), new(MIXES[mix], 2048, block_size=5, **formats)
    seq = prefill(first, first.begin(tokens(70)))
    seq.save(path)
    twin = second.load(path)
    for more in (tokens(1), tokens(30)):
        assert snapshot(second, twin) == snapshot(first, seq)
        append(first, seq, more), append(second, twin, more)
    twin.release()
    second.check()
    assert second.begin(tokens(70)).reuse.length == 69


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["full+state", "full+window", "state"])
def test_a_checkpoint_is_reused_in_a_new_process(path, mix):
    cache = new(MIXES[mix], rewind=0)
    seq = prefill(cache, cache.begin(tokens(100), checkpoint_at=[64]))
    seq.save(path)
    code = f"""
import sys, kvcache as kv
from tests.support import *
cache = kv.Cache(MIXES[{mix!r}], 1024, model_id="toy", rewind=0)
cache.load(sys.argv[1]).release()
print(serve(cache, tokens(100)[:80] + [1001, 1002]).length)
"""
    assert subprocess.check_output([sys.executable, "-c", code, path]).strip() == b"64"


@pytest.mark.parametrize("caching", [True, False])
def test_a_pin_comes_back(path, caching):
    cache, other = new(prefix_caching=caching), new(prefix_caching=caching)
    seq = append(cache, cache.begin(), tokens(64))
    seq.checkpoint()
    append(cache, seq, tokens(36)).save(path)
    twin = other.load(path)
    assert other.begin([*tokens(64), *tokens(16), 1001]).reuse.length == 64 * caching
    twin.truncate(64)
    assert_cold(other, twin)
    other.check()


def test_identity_and_the_prompt_left_come_back(path):
    identity = {"salt": "s", "adapter": 3, "media": [(4, 12, "cat")]}
    identity["positions"] = [*range(4), *[4] * 8, *range(8, 26)]
    cache, other = new([FULL]), new([FULL])
    seq = append(cache, cache.begin(tokens(30), **identity), tokens(30)[:3])
    seq.save(path)
    twin = other.load(path)
    assert [c.tolist() for c in twin.chunks(8)] == [c.tolist() for c in seq.chunks(8)]
    assert prefill(other, twin).positions.tolist() == identity["positions"]
    changes = [{}, {"salt": "t"}, {"adapter": None}, {"media": [(4, 12, "dog")]}]
    reused = [other.begin(tokens(30), **identity | change).reuse.length for change in changes]
    assert reused == [29, 0, 0, 4]


def test_edited_rows_come_back_moved_and_stay_private(path):
    cache, other = new([FULL]), new([FULL])
    seq = prefill(cache, cache.begin(tokens(20)))
    seq.remove(5, 8)
    seq.shift(8, None, -3)
    seq.save(path)
    twin = other.load(path)
    assert snapshot(other, twin) == snapshot(cache, seq)
    assert other.begin([*twin.tokens, 0]).reuse.length == 5


def test_scattered_free_cells_will_do(path):
    cache = new([FULL], 8, prefix_caching=False)
    holders = [append(cache, cache.begin(), [token]) for token in range(8)]
    for seq in holders[::2]:
        seq.release()
    before = snapshot(cache, *holders[1::2])
    assert_cold(cache, cache.load(saved(path, 4, [FULL])))
    assert snapshot(cache, *holders[1::2]) == before


@pytest.mark.parametrize("mix", MIXES)
def test_an_empty_sequence(path, mix):
    cache = new(MIXES[mix])
    seq = cache.load(saved(path, 0, MIXES[mix]))
    assert len(seq) == 0
    assert_cold(cache, append(cache, seq, tokens(3)))


def test_rows_are_saved_packed_in_the_format_that_was_asked_for(path):
    cache = new([FULL], k="q4_0", v="q4_0")
    rows = np.linspace(-1, 1, 96, dtype=np.float32).reshape(3, 1, 32)
    with cache.step({(seq := cache.begin()): [1, 2, 3]}) as step:
        step.write(0, rows, rows)
    seq.save(path)
    assert cache.stats().pools[0].formats == ("q4_0",)
    tensors = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(tensors["rows.0.keys"], kv.quantize(rows, "q4_0"))
    assert tensors["rows.0.keys"].shape == (3, 1, 18)


@pytest.mark.slow
def test_a_flipped_byte_or_a_cut_anywhere_is_refused_and_changes_nothing(path):
    data, cache = saved(path, 3).read_bytes(), new()
    seq = prefill(cache, cache.begin(tokens(9, 1)))
    before = snapshot(cache, seq), cache.stats()
    for at in range(len(data)):
        flips = (data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for bit in (1, 0x20, 0xFF))
        for damaged in (*flips, data[:at]):
            path.write_bytes(damaged)
            with pytest.raises(kv.CorruptDataError, match=r"sequence\.safetensors"):
                cache.load(path)
    assert (snapshot(cache, seq), cache.stats()) == before
    assert serve(cache, tokens(3)).length == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_id": "other"}, "model_id 'toy', and this cache has 'other'"),
        ({"k": "q8_0"}, "layer 1's k format 'f16', and this cache has 'q8_0'"),
        ({"v": "q8_0", "exact_recent": 4}, "v format"),
        ({"layers": [STATE, window(8)]}, "layer 1's window None"),
        ({"layers": [STATE, kv.Attention(1, 32, rope=kv.Rope(5.0))]}, "rope"),
        ({"layers": [FULL, STATE]}, "layer 0's kind 'recurrent'"),
        ({"layers": [STATE, FULL, FULL]}, "layer count of 2"),
        ({"model_id": None}, "give the Cache a model_id"),
        ({"tensors": False}, "tensors=False"),
        ({"capacity": 19}, "raise capacity"),
    ],
)
def test_another_cache_refuses_by_name(path, change, message):
    with pytest.raises(kv.KVCacheError, match=message):
        new(**change).load(saved(path))


def test_a_newer_version_is_refused_by_name(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(record, "VERSION", "4")
        saved(path)
    with pytest.raises(kv.UnsupportedError, match=r"format version 4.*upgrade"):
        new().load(path)


def test_a_refused_load_evicts_nothing(path):
    cache = new([FULL], 24)
    live = prefill(cache, cache.begin(tokens(8, 1)))
    serve(cache, tokens(8, 2))
    before = cache.stats()
    with pytest.raises(kv.CacheFullError):
        cache.load(saved(path, 20, [FULL]))
    assert (cache.stats(), len(live)) == (before, 8)


def test_window_layers_move_between_their_own_pool_and_the_full_one(path):
    layers = [window(8), FULL, STATE]
    roomy = new(layers, 4096)
    seq = roomy.load(saved(path, 60, layers, 64))  # where the window has no pool of its own
    assert_cold(roomy, seq)
    assert serve(roomy, tokens(60)).length == 59
    seq.save(path)
    with pytest.raises(kv.UnsupportedError, match="raise capacity"):
        new(layers, 64).load(path)


def test_a_header_that_claims_huge_sizes_is_refused_before_anything_is_allocated(path):
    tensor = {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}
    header = json.dumps({"__metadata__": {"format": "kvcache"}, "tokens": tensor}).encode()
    cache = new()
    for start in (struct.pack("<Q", 2**62), struct.pack("<Q", len(header)) + header):
        path.write_bytes(start)
        os.truncate(path, 1 << 30)
        tracemalloc.start()
        with pytest.raises(kv.CorruptDataError):
            cache.load(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20


@pytest.mark.parametrize(
    "change",
    [
        *({name: value} for name in ("length", "pin", "edited") for value in (10**15, -1, "x")),
        *({name: 7} for name in ("marks", "media", "checkpoints", "scope", "due", "signature")),
        {"positions": np.arange(20)[::-1].copy()},
        {"tokens": np.zeros(3, np.int64)},
        {"rows.1.keys": np.zeros((19, 1, 64), np.uint8)},
        {"rows.0.state.0": np.zeros((1, 3), np.float32)},
    ],
)
def test_nonsense_with_a_good_checksum_is_refused(path, change):
    good = record.unpack(saved(path).read_bytes(), "sequence")
    (name,) = change
    (good.tensors if name in good.tensors else good.fields).update(change)
    path.write_bytes(record.pack(good))
    cache = new()
    with pytest.raises(kv.CorruptDataError, match="malformed"):
        cache.load(path)
    assert cache.stats() == new().stats()


def test_a_failed_save_leaves_the_older_file_and_nothing_else(path, monkeypatch):
    before = saved(path).read_bytes()

    def full(handle):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(kv.InvalidInputError, match="No space left"):
        saved(path, 30)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)
    assert path.stat().st_mode & 0o077 == 0


def test_bad_paths_and_other_files_are_named(tmp_path):
    cache = new()
    safetensors.numpy.save_file({"w": np.zeros(3)}, weights := tmp_path / "weights")
    for given, message in (
        (tmp_path / "absent", "No such file"),
        (tmp_path, "not a file"),
        (weights, "not one that kvcache saved"),
        (3, "must be a path"),
    ):
        with pytest.raises(kv.KVCacheError, match=message):
            cache.load(given)
    for given, message in ((tmp_path, "folder"), (tmp_path / "a" / "b", "No such file")):
        with pytest.raises(kv.InvalidInputError, match=message):
            cache.begin().save(given)


def test_any_text_may_name_a_model_or_a_state(path):
    name = '"checksum":"\ud800\0é/../'
    cache = new([kv.Recurrent({name: (2,), "": ()})], model_id=name)
    with cache.step({(seq := cache.begin()): [1]}) as step:
        step.state(0, seq)[name] = [3, 4]
    seq.save(path)
    assert cache.load(path).state(0)[name].tolist() == [3, 4]


@pytest.mark.parametrize("length", [6, 70])
def test_a_prompt_that_is_still_to_be_computed_comes_back_with_its_cuts(tmp_path, length):
    cache = kv.Cache(MIXES["full+state"], 256, max_batch=4, model_id="toy")
    seq = cache.begin(tokens(length))
    seq.save(tmp_path / "saved")
    assert list(map(len, cache.load(tmp_path / "saved").chunks())) == list(map(len, seq.chunks()))
