"""Entries that are too large for one value. `test_redis` runs some of these on real servers too."""

import tracemalloc

import numpy as np
import pytest

import kvcache as kv
from kvcache.layers import recurrent_layers
from kvcache.storage import catalogue, writer
from tests.storage.test_folder import files
from tests.storage.test_store import new, once, store  # noqa: F401 (a fixture)
from tests.support import FULL, MIXES, STATE, serve, tokens, window

GEMMA_2_9B = [kv.Attention(8, 256, window=4096), kv.Attention(8, 256)] * 21


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(catalogue, "PART_BYTES", 2048)


@pytest.mark.parametrize("layers", [*MIXES.values(), [window(100), FULL], [STATE] * 300 + [FULL]])
def test_entries_in_parts_give_what_whole_ones_do(store, layers, small_parts):  # noqa: F811
    prompt, answer = tokens(300), [5, 6]
    prompts = prompt, prompt, [*prompt, *answer, 7], [*prompt[:-4], 1001]
    reused = [once(store, each, layers, answer, capacity=4096).length for each in prompts]
    assert reused[:3] == [0, 299, 302]
    assert reused[3] >= (0 if recurrent_layers(layers) else 288)


def test_checkpoints_near_each_other_share_their_parts(tmp_path, small_parts):
    once(tmp_path, tokens(400), [window(256)], [5, 6], checkpoint_interval=None, rewind=0)
    rows = [path for path in files(tmp_path) if b'"kind":"part"' in path.read_bytes()]
    assert len(rows) <= 256 // 16 + 5  # 16 rows fit in a part; three checkpoints


@pytest.mark.parametrize("damage", ["flip", "remove"])
def test_a_lost_part_costs_a_miss_and_is_written_again(tmp_path, damage, monkeypatch):
    monkeypatch.setattr(catalogue, "PART_BYTES", 16_384)
    settings = {"layers": [window(200), FULL, STATE], "capacity": 4096, "block_size": 256}
    once(tmp_path, tokens(260), **settings)
    parts = [path for path in files(tmp_path) if b'"kind":"part"' in path.read_bytes()]
    misses = 0
    for path in parts:
        path.unlink() if damage == "remove" else path.write_bytes(path.read_bytes()[:-1] + b"?")
        with new(tmp_path, **settings) as cache:
            missed = serve(cache, tokens(260)).length < 259
        assert cache.stats().store_errors >= missed
        assert once(tmp_path, tokens(260), **settings).length == 259
        misses += missed
    assert misses >= 4


def test_a_prefix_many_times_the_queue_is_stored_whole_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "PART_BYTES", 1 << 18)
    monkeypatch.setattr(writer, "QUEUE_BYTES", 1 << 20)
    layers = [kv.Attention(8, 128, window=2048), kv.Attention(8, 128)] * 2  # 16 KiB a token
    assert through_the_store(tmp_path, layers, 1500, store_timeout=60) < 6 << 20


@pytest.mark.slow
def test_a_window_model_of_real_size_hits_with_the_stores_defaults(store):  # noqa: F811
    assert through_the_store(store, GEMMA_2_9B, 3400) < 450 << 20


def through_the_store(place, layers, count, **settings):
    """Store a prompt and find it in a new cache. Return the most memory that either half took."""
    shape, peaks = (layers[0].kv_heads, layers[0].head_dim), []

    def rows(indices, layer):
        return (indices[:, None, None] + np.full(shape, layer)) % 2000

    def measured(call):
        tracemalloc.start()
        try:
            return call()
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    def new_cache():  # the windows get a pool of their own, and it all fits a test machine
        return new(place, layers, 20_000, sequences=1, checkpoints=3, **settings)

    with new_cache() as cache:
        seq = cache.begin(tokens(count))
        for chunk in seq.chunks():
            with cache.step({seq: chunk}) as step:
                for layer in range(len(layers)):
                    step.write(layer, *[rows(step.positions, layer)] * 2)
        measured(lambda: (seq.release(), cache.flush()))
        assert (len(cache.stats().pools), cache.stats().store_errors) == (2, 0)
    with new_cache() as cache:
        seq = measured(lambda: cache.begin(tokens(count)))
        assert (seq.reuse.from_store, cache.stats().store_errors) == (count - 1, 0)
        for layer in range(len(layers)):
            assert np.array_equal(seq.read(layer)[1], rows(np.arange(count - 1), layer))
        seq.release(keep=False)
    return max(peaks)
