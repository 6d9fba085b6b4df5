"""The file and the store in `version_1/` must open in every release. Never write them again."""

import shutil
from pathlib import Path

import numpy as np

import kvcache as kv

FOLDER = Path(__file__).parent / "version_1"
LAYERS = [
    kv.Attention(1, 32, rope=kv.Rope(), k="q8_0", v="q4_0"),
    kv.Attention(1, 4, window=8, rope=kv.Rope(100.0, dims=2, interleaved=True)),
    kv.Recurrent({"sum": (2,), "count": (1,)}),
    kv.Shared(1),
    None,
]
SETTINGS = {"model_id": "version 1", "block_size": 64, "exact_recent": 2, "rewind": 1}
PROMPT = [token * 7 % 100 for token in range(270)]
IDENTITY = {"salt": "tenant", "adapter": 2, "media": [(3, 6, b"image")], "checkpoint_at": [100]}
IDENTITY["positions"] = [0, 1, 2, 3, 3, 3, *range(6, 270)]


def row(tokens, size):
    """Constant rows of a power of two, which each of these formats holds to within a thousandth."""
    return np.ones((len(tokens), 1, size)) * 2.0 ** (np.array(tokens) % 5)[:, None, None]


def compute(cache, seq, tokens):
    with cache.step({seq: tokens}) as step:
        for layer, size in ((0, 32), (1, 4)):
            step.write(layer, row(tokens, size), -row(tokens, size))
        step.state(2, seq)["sum"] += sum(tokens)
        step.state(2, seq)["count"] += len(tokens)


def assert_whole(seq, length):
    assert seq.tokens.tolist() == PROMPT[:length]
    assert seq.positions.tolist() == IDENTITY["positions"][:length]
    for layer, expected in ((0, row(PROMPT[:length], 32)), (1, row(PROMPT[:length][-7:], 4))):
        np.testing.assert_allclose(seq.read(layer), [expected, -expected], rtol=1e-3)
    state = {name: each.tolist() for name, each in seq.state(2).items()}
    assert state == {"sum": [sum(PROMPT[:length])] * 2, "count": [length]}


def test_the_file_opens_whole():
    cache = kv.Cache(LAYERS, 4096, **SETTINGS)
    seq = cache.load(FOLDER / "sequence.safetensors")
    assert_whole(seq, 120)
    assert np.concatenate(list(seq.chunks())).tolist() == PROMPT[120:]
    assert_whole(cache.begin(PROMPT[:105] + [0] * 165, **IDENTITY), 100)
    seq.truncate(110)  # its pin
    assert_whole(seq, 110)
    cache.check()


def test_the_store_opens_whole(tmp_path):
    store = shutil.copytree(FOLDER / "store", tmp_path / "store")
    with kv.Cache(LAYERS, 4096, store=store, **SETTINGS) as cache:
        assert_whole(cache.begin(PROMPT[:105] + [0] * 165, **IDENTITY), 100)
        assert_whole(cache.begin(PROMPT, **IDENTITY), 269)
        assert cache.stats().store_errors == 0
