import sys
from pathlib import Path

import pytest

import kvcache as kv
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
    tokens,
    window,
)


def test_bytes_and_formats_are_reported_exactly():
    layers = [
        kv.Attention(4, 128),
        kv.Attention(2, 64, v_head_dim=32, k="f32"),
        kv.Attention(1, 96, v_head_dim=64, latent=True),
        kv.Shared(0),
        None,
    ]
    for tensors in (True, False):
        stats = kv.Cache(layers, 100, k="q8_0", v="Q4_0", tensors=tensors).stats()
        assert stats.nbytes == 100 * (4 * (136 + 72) + 2 * (256 + 18) + 102)
        assert stats.pools == (
            kv.PoolStats("full", (0, 1, 2), ("q8_0", "q4_0", "f32"), 100, 0, 0, 100, stats.nbytes),
        )


def test_pools_are_sized_by_their_settings():
    layers = [window(8), FULL, kv.Attention(1, 32, chunk=20), STATE, window(8), window(300)]
    stats = kv.Cache(layers, 1000, sequences=2, checkpoints=3, rewind=4, max_batch=10).stats()
    assert [(pool.kind, pool.layers, pool.size) for pool in stats.pools] == [
        ("full", (1, 5), 1000),
        ("window", (0, 4), 5 * 12 + 10),
        ("chunk", (2,), 5 * 24 + 10),
        ("recurrent", (3,), 7),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_touched_only_when_used():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    layers = [kv.Attention(8, 128)] * 8
    small = kv.Cache(layers, 1)
    append(small, small.begin(), [1])
    before = resident()
    cache = kv.Cache(layers, 32_768)
    append(cache, cache.begin(), [1])
    assert resident() - before < cache.stats().nbytes / 50


@pytest.mark.parametrize("dim", [72, 80])
@pytest.mark.parametrize("half", ["k", "v"])
def test_a_head_size_that_a_format_cannot_take_names_those_that_can(dim, half):
    with pytest.raises(kv.InvalidInputError, match=f"layer 1 have {dim}.*f32, f16, bf16"):
        kv.Cache([FULL, kv.Attention(2, dim)], 8, **{half: "q8_0"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kv.Cache([FULL], 0), "capacity"),
        (lambda: kv.Cache([FULL], 8.5), "capacity"),
        (lambda: kv.Cache([FULL], 10**13), "this machine has"),
        (lambda: kv.Cache([FULL], 10**15, tensors=False), "this machine has"),
        (lambda: kv.Cache([STATE], 8, v="int4"), "unknown format"),
        (lambda: kv.Cache([kv.Attention(1, 32, k="")], 8), "unknown format"),
        (lambda: kv.Cache([FULL], 8, eviction="fifo"), "eviction"),
        (lambda: kv.Cache([FULL], 8, prefix_caching="no"), "True or False"),
        (lambda: kv.Cache([FULL], 8, model_id=7), "model_id must be a string"),
        (lambda: kv.Cache([FULL], 8, threads=0), "threads"),
        (lambda: kv.Cache([], 8), "one entry for each layer"),
        (lambda: kv.Cache(FULL, 8), "one entry for each layer"),
        (lambda: kv.Cache(["full"], 8), "layer 0 must be"),
        (lambda: kv.Cache([STATE, kv.Shared(0)], 8), "not an Attention"),
        (lambda: kv.Attention(0, 32), "kv_heads"),
        (lambda: kv.Attention(1, 32, window=0), "window"),
        (lambda: kv.Attention(1, 32, window=4, chunk=4), "not both"),
        (lambda: kv.Attention(1, 32, rope=kv.Rope(dims=64)), "cannot rotate"),
        (lambda: kv.Attention(1, 32, latent=True, v_head_dim=64), "cannot exceed"),
        (lambda: kv.Attention(1, 32, latent=True, v="q8_0"), "only keys"),
        (lambda: kv.Rope(dims=3), "even"),
        (lambda: kv.Rope(-1), "theta"),
        (lambda: kv.Rope(dims=8, frequencies=[1.0]), "one frequency a pair"),
        (lambda: kv.Recurrent({}), "shapes"),
        (lambda: kv.Recurrent({"a": (1,) * 70}), "axes"),
        (lambda: kv.Recurrent({"a": (0,)}), "at least 1"),
    ],
)
def test_bad_settings_are_refused_by_name(make, message):
    with pytest.raises(kv.InvalidInputError, match=message):
        make()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": [0, 1]}, "3 tokens but 2 positions"),
        ({"positions": [0, 2, 1]}, "never decrease"),
        ({"media": [(0, 4, b"x")]}, "nothing beyond"),
        ({"media": [(0, 2, b"x"), (1, 3, b"y")]}, "overlap"),
        ({"media": (0, 2, b"x")}, "list of"),
        ({"media": [(0, 2, None)]}, "digest"),
        ({"salt": 1.5}, "salt"),
        ({"checkpoint_at": [-1]}, "checkpoint_at"),
    ],
)
def test_a_bad_prompt_is_refused_and_not_counted(options, message):
    cache = kv.Cache([FULL], 8)
    with pytest.raises(kv.InvalidInputError, match=message):
        cache.begin([1, 2, 3], **options)
    assert cache.stats().prompt_tokens == 0


@pytest.mark.parametrize("mix", MIXES)
def test_clear_drops_what_is_cached_and_spares_the_living(mix):
    cache = kv.Cache(MIXES[mix], 4096)
    serve(cache, tokens(40))
    seq = prefill(cache, cache.begin(tokens(40, seed=1)))
    cache.clear()
    assert not any(pool.cached for pool in cache.stats().pools)
    assert serve(cache, tokens(40)).reason == "cold"
    assert_cold(cache, append(cache, seq, [1]))


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("keep", [False, True])
def test_no_row_from_before_a_clear_is_ever_offered_or_stored(mix, keep, tmp_path):
    with kv.Cache(MIXES[mix], 4096, model_id="toy", store=tmp_path / "store") as cache:
        seq, stepping = append(cache, cache.begin(tokens(40)), tokens(20)), cache.begin(tokens(40))
        stepping.truncate(0)
        seq.checkpoint()
        early_fork = seq.fork()
        with cache.step({stepping: tokens(10)}) as step:
            compute(cache, step, {stepping: tokens(10)})
            cache.clear()
        seq.save(tmp_path / "file")
        sequences = [stepping, seq, early_fork, seq.fork(), cache.load(tmp_path / "file")]
        for each in sequences:
            assert each.catch_up() == 0
            assert_cold(cache, append(cache, prefill(cache, each), [1]))
        seq.truncate(20)
        for each in sequences:
            assert cache.peek(tokens(40)).matched == 0
            each.release(keep)
        cache.check()
        assert not any(pool.cached for pool in cache.stats().pools)
        assert serve(cache, tokens(40)).matched == 0


def test_what_is_computed_wholly_after_a_clear_is_reused():
    cache = kv.Cache([FULL], 256)
    waiting, emptied = cache.begin(tokens(20)), prefill(cache, cache.begin(tokens(20, seed=1)))
    cache.clear()
    prefill(cache, waiting)
    emptied.truncate(0)
    append(cache, emptied, tokens(20, seed=1))
    assert [serve(cache, tokens(20, seed)).length for seed in (0, 1)] == [19, 19]


def test_closing_releases_everything():
    with kv.Cache(MIXES["everything"], 4096) as cache:
        seq = prefill(cache, cache.begin(tokens(10)))
        cache.step({seq: [1]})
    assert all(pool.free == pool.size for pool in cache.stats().pools)
    with pytest.raises(kv.InvalidInputError, match="closed"):
        cache.begin()
    with pytest.raises(kv.InvalidInputError, match="released"):
        seq.read(0)


def test_check_finds_a_leaked_cell():
    cache = kv.Cache([FULL], 8)
    books(cache).pools[0].allocate(1)
    with pytest.raises(kv.CorruptDataError, match="live owners"):
        cache.check()


def test_closing_aborts_the_open_step():
    cache = kv.Cache([FULL], 8, tensors=False)
    step = cache.step({cache.begin(): [1]})
    cache.close()
    with pytest.raises(kv.InvalidInputError):
        step.commit()
