"""Files and stores for an engine with its own tensors."""

import itertools
import threading
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import kvcache as kv
from kvcache.storage import catalogue
from tests.storage.engine import UNWRITTEN, Engine
from tests.storage.test_folder import files
from tests.storage.test_store import new, once
from tests.support import FULL, MIXES, STATE, append, assert_cold, prefill, slow, tokens, window

LATENT = kv.Attention(1, 32, v_head_dim=16, latent=True)
HYBRID = [window(8), FULL, STATE]
SIZES = {"sequences": 2, "checkpoints": 4, "max_batch": 64}  # windows get a pool at any page size


def paged_once(place, prompt, layers, page_size, answer=()):
    with Engine(layers, page_size=page_size, store=place, **SIZES) as engine:
        reuse = engine.serve(prompt, answer)
    assert engine.cache.stats().store_errors == 0
    assert engine.threads <= {threading.get_ident()}
    return reuse


def assert_nothing_is_held(cache):
    cache.check()
    assert not any(pool.used for pool in cache.stats().pools)


@pytest.mark.parametrize(
    ("mix", "first", "second"),
    [
        ("full+window", 16, 7),
        ("parallel", 1, 16),
        *(slow(mix, 7, 96) for mix in MIXES),
    ],
)
def test_entries_pass_between_modes_and_page_sizes(tmp_path, mix, first, second):
    store, layers, turn = tmp_path, MIXES[mix], tokens(258)
    assert paged_once(store, turn, layers, first, [1, 2]).length == 0
    assert paged_once(store, turn, layers, second).from_store == 257
    assert once(store, [*turn, 1, 2, 3], layers, [4], capacity=4096, **SIZES).from_store == 260
    assert paged_once(store, [*turn, 1, 2, 3, 4, 5], layers, second).from_store == 262


def test_a_latent_layer_has_no_values(tmp_path):
    assert [paged_once(tmp_path, tokens(20), [LATENT], size).length for size in (4, 8)] == [0, 19]


@pytest.mark.parametrize(("page_size", "part_bytes"), [(16, 1 << 24), (7, 4096), (300, 1 << 14)])
def test_a_hit_goes_on_inside_a_page_that_another_sequence_writes_in(
    tmp_path, monkeypatch, page_size, part_bytes
):
    monkeypatch.setattr(catalogue, "PART_BYTES", part_bytes)
    once(tmp_path, prompt := tokens(290))
    with Engine([FULL], page_size=page_size, store=tmp_path) as engine:
        other = engine.append(engine.cache.begin(), [*prompt[:260], 1001])
        assert engine.serve(prompt) == kv.Reuse(289, 289, "complete", 29)
        engine.assert_cold(engine.append(other, [1002, 1003]))


@pytest.mark.parametrize("mix", MIXES)
def test_a_file_passes_between_modes_with_its_pin(tmp_path, mix):
    layers, file = MIXES[mix], tmp_path / "file"
    engine = Engine(layers, page_size=16, **SIZES)
    seq = engine.prefill(engine.cache.begin(tokens(30)))
    seq.checkpoint()
    engine.append(seq, tokens(25, 1)).save(file)

    own = new(None, layers, 4096, **SIZES)
    assert_cold(own, seq := own.load(file))
    append(own, seq, [7]).save(file)

    engine = Engine(layers, page_size=7, **SIZES)
    engine.assert_cold(engine.append(seq := engine.cache.load(file), [8]))
    assert (len(seq), engine.serve(tokens(30)).length) == (57, 29)
    seq.truncate(30)
    engine.assert_cold(engine.append(seq, [9]))
    engine.cache.check()


def test_reserved_cells_and_pending_copies_are_never_read(tmp_path):
    with Engine(HYBRID, page_size=16, store=tmp_path / "store", **SIZES) as engine:
        twin = engine.prefill(engine.cache.begin(tokens(21))).fork()
        assert any(map(len, twin.reserve(30, states=2)))  # no pass makes these copies
        twin.save(tmp_path / "file")
        twin.release()
        assert engine.cache.stats().store_errors == 0
    own = new(None, HYBRID, 4096, **SIZES)
    assert_cold(own, seq := own.load(tmp_path / "file"))
    assert (len(seq), seq.reserved) == (21, 0)
    assert paged_once(tmp_path / "store", [*tokens(21), 5], HYBRID, 4).length == 21


def test_a_sequence_whose_state_is_still_the_engines_is_not_saved(tmp_path):
    engine = Engine([STATE])
    (seq := engine.cache.begin()).reserve(2, states=1)
    engine.cache.commit({seq: [1, 2]})
    with pytest.raises(kv.InvalidInputError, match="hand one over"):
        seq.save(tmp_path / "file")


def test_keys_that_were_moved_are_not_given_to_an_engine(tmp_path):
    own = new(None)
    (seq := prefill(own, own.begin(tokens(20)))).shift(10, None, 5)
    seq.save(tmp_path / "file")
    with pytest.raises(kv.UnsupportedError, match="moved by shift"):
        Engine([FULL]).cache.load(tmp_path / "file")


def test_what_an_engine_does_with_the_arrays_afterwards_changes_no_entry(tmp_path, monkeypatch):
    go, stock = threading.Event(), kv.storage.record.pack
    monkeypatch.setattr(kv.storage.record, "pack", lambda saved: go.wait() and stock(saved))
    with Engine(HYBRID, store=tmp_path, store_timeout=60, **SIZES) as engine:
        engine.serve(tokens(40))
        engine.cache.clear()
        for n in engine.states:
            engine.states[n][:] = np.nan
        assert engine.serve(tokens(40)).from_store == 39  # from the queue
        go.set()
    assert paged_once(tmp_path, tokens(40), HYBRID, 4).length == 39


def raising(*arguments):
    raise RuntimeError("the device is lost")


WRONG_RESULTS = {
    "raises": ("read", raising, "raised RuntimeError.*device is lost"),
    "a refusal": ("read", lambda rows: kv.Attention(0, 0), "raised InvalidInputError"),
    "floats": ("read", lambda r: (r[0].view(np.float16), r[1]), "k as float16 .* must be uint8"),
    "too few": ("read", lambda r: (r[0], r[1][1:]), r"v as uint8 \[.*must be uint8"),
    "heads first": ("read", lambda r: [x.swapaxes(0, 1) for x in r], r"k as uint8 \[1, "),
    "no values": ("read", lambda r: (r[0], None), "v as object"),
    "no pair": ("read", lambda r: None, "must return a pair"),
    "no state": ("read_state", lambda state: {}, r"mapping of \['sum'\]"),
    "float64": ("read_state", lambda s: {"sum": s["sum"].astype(float)}, "must be float32"),
    "with a slot": ("read_state", lambda s: {"sum": s["sum"][None]}, r"must be float32 \[2\]"),
}


@pytest.mark.parametrize("wrong", WRONG_RESULTS)
def test_a_read_that_goes_wrong_is_a_clear_error_or_a_miss(tmp_path, wrong, caplog):
    method, spoil, message = WRONG_RESULTS[wrong]
    with Engine(HYBRID, store=tmp_path / "store", **SIZES) as engine:
        stock = getattr(engine, method)
        setattr(engine, method, lambda *arguments: spoil(stock(*arguments)))
        with engine.prefill(engine.cache.begin(tokens(20))) as seq:
            with pytest.raises(kv.InvalidInputError, match=f"transfer.{method} for .*{message}"):
                seq.save(tmp_path / "file")
            engine.assert_cold(seq)
        engine.cache.flush()
        assert (engine.cache.stats().store_errors, (tmp_path / "file").exists()) == (1, False)
        assert f"transfer.{method} for layer" in caplog.text
        assert not any(b'"kind":"checkpoint"' in path.read_bytes() for path in files(tmp_path))
        delattr(engine, method)
        assert engine.serve(tokens(20)).length == 19
    assert paged_once(tmp_path / "store", tokens(20), HYBRID, 4).length == 19


def fail_once(engine, number):
    """The transfer's call of that number raises, and a write leaves rubbish. Returns the calls."""
    calls = []

    def failing(method, layer, cells, *rest):
        calls.append(method)
        if len(calls) - 1 != number:
            return getattr(Engine, method)(engine, layer, cells, *rest)
        if method == "write":
            engine.rows[layer][0][cells] = UNWRITTEN
        return raising()

    for method in ("read", "write", "read_state", "write_state"):
        setattr(engine, method, lambda *arguments, method=method: failing(method, *arguments))
    return calls


@pytest.mark.parametrize("call", ["begin", "load"])
def test_a_transfer_that_raises_at_any_call_leaves_no_wrong_row_and_no_leak(tmp_path, call):
    prompt, file = tokens(30), tmp_path / "file"
    with new(tmp_path / "store", HYBRID, 4096, **SIZES) as own:
        (seq := prefill(own, own.begin(prompt))).checkpoint()
        seq.save(file)
    for number in itertools.count():
        with Engine(HYBRID, store=tmp_path / "store", **SIZES) as engine:
            other = engine.append(engine.cache.begin(), prompt[:6])  # its page must be copied
            calls = fail_once(engine, number)
            try:
                seq = engine.cache.begin(prompt) if call == "begin" else engine.cache.load(file)
            except kv.InvalidInputError as error:
                assert call == "load"
                assert str(error).startswith("transfer.write")
            else:
                engine.assert_cold(seq)
                assert ("device is lost" in str(seq.reuse)) == (len(seq) < 29)
                seq.release(keep=False)
            if len(calls) <= number:
                assert len(seq) >= 29
                break
            engine.assert_cold(other)
            other.release(keep=False)
            assert_nothing_is_held(engine.cache)
            assert engine.serve(prompt).length == 29
    assert number >= 5


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"tensors": True, "page_size": 1}, kv.InvalidInputError, "transfer is for an engine"),
        ({"transfer": print}, kv.InvalidInputError, "lacks read, write, read_state, write_state"),
        (
            {"transfer": SimpleNamespace(read=id, write=id)},
            kv.InvalidInputError,
            "lacks read_state",
        ),
        ({"transfer": None, "store": "x"}, kv.UnsupportedError, "without a transfer, a store"),
    ],
)
def test_a_transfer_that_cannot_work_is_refused_at_construction(settings, error, message):
    with pytest.raises(error, match=message):
        Engine(HYBRID, **settings)


@pytest.mark.parametrize(
    ("mix", "page_size"),
    [("full+window", 8), slow("everything", 5), slow("parallel", 32), slow("chunk", 5)],
)
def test_a_crowded_cache_on_a_store_gives_only_right_rows(tmp_path, monkeypatch, mix, page_size):
    monkeypatch.setattr(catalogue, "PART_BYTES", 4096)
    random, prompts, live = Random(0), [tokens(70, seed) for seed in range(4)], []
    sizes = {"sequences": 2, "checkpoints": 2, "max_batch": 16, "checkpoint_interval": 20}
    with Engine(MIXES[mix], 224, page_size, store=tmp_path, **sizes) as engine:
        for seed in range(40):
            base = random.choice(prompts)[: random.choice([70, 70, random.randrange(70)])]
            prompts.append(prompt := base + tokens(random.randrange(1, 9), seed))
            live.append(seq := engine.cache.begin(prompt))
            engine.assert_cold(seq)
            engine.prefill(seq)
            if len(live) == 2:
                engine.assert_cold(seq := live.pop(random.randrange(2)))
                seq.release()
            if seed % 8 == 7:
                engine.cache.clear()
            engine.cache.check()
        assert engine.cache.stats().store_tokens > 100
        assert engine.cache.stats().store_errors == 0
