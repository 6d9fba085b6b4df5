"""However often and however tokens move, each key is rounded once."""

import tracemalloc
from random import Random

import numpy as np
import pytest

import kvcache as kv
from kvcache.tensors.formats.table import FORMATS
from tests.support import ROPE, attention, normal, rotated, slow, visible


class Stream:
    """A sequence of one layer, beside the unrotated rows that it should have."""

    def __init__(self, layer=None, capacity=256, **settings):
        self.layer = layer or kv.Attention(2, 64, rope=ROPE)
        self.cache = kv.Cache([self.layer], capacity, model_id="toy", **settings)
        self.seq, self.count = self.cache.begin(), 0
        self.k = self.v = np.empty((0, self.layer.kv_heads, self.layer.head_dim))

    def add(self, count):
        """Returns the new tokens' queries and attention."""
        self.count += 1
        k, v = normal(2, count, *self.k.shape[1:], seed=self.count)
        q = normal(count, 4, self.layer.head_dim, seed=self.count + 10_000)
        self.k, self.v = np.concatenate([self.k, k]), np.concatenate([self.v, v])
        with self.cache.step({self.seq: [0] * count}) as step:
            step.write(0, rotated(k, step.positions, self.layer.rope), v)
            return q, step.attend(0, q)

    def assert_attends(self, count, tolerance):
        (q, out), positions = self.add(count), self.seq.positions
        mask = visible(self.layer, positions[-count:], positions)
        np.testing.assert_allclose(out, attention(q, self.keys(), self.v, mask), atol=tolerance)

    def keys(self):
        return rotated(self.k, self.seq.positions, self.layer.rope)

    def close_up(self, at):
        """Remove the token at a position, and move the later ones down."""
        gone = self.seq.positions == at
        self.k, self.v = self.k[~gone], self.v[~gone]
        self.seq.remove(at, at + 1)
        self.seq.shift(at + 1, None, -1)

    def reload(self, file):
        self.seq.save(file)
        self.seq.release()
        self.seq = self.cache.load(file)

    def assert_rounded_once(self, name):
        exact = self.keys()
        once = kv.dequantize(kv.quantize(exact, name), name)
        errors = [np.linalg.norm(each - exact) for each in (self.seq.read(0)[0], once)]
        assert errors[0] <= 1.2 * errors[1] + 3e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("pattern", ["sinks", "anywhere"])
@pytest.mark.parametrize(
    ("name", "shifts"), [("q4_0", 100), *(slow(name, 1024) for name in FORMATS)]
)
def test_a_stream_of_shifts_leaves_keys_as_if_packed_once(name, shifts, pattern, tmp_path):
    stream, random = Stream(k=name), Random(0)
    stream.add(256)
    for number in range(shifts):
        stream.close_up(4 if pattern == "sinks" else random.randrange(255))
        stream.add(1)
        if number % 40 == 0:
            stream.reload(tmp_path / "file")
    stream.assert_rounded_once(name)
    stream.cache.check()


def test_shifts_back_and_forth_and_divisions_add_no_error():
    stream = Stream(k="q8_0")
    stream.add(200)
    for number in range(100):
        stream.seq.shift(0, None, 1_000_003)
        stream.seq.shift(0, None, -1_000_000)
        stream.seq.divide(0, None, 1 + (number % 25 == 0))
    stream.assert_rounded_once("q8_0")


@pytest.mark.parametrize(
    ("layer", "settings", "tolerance"),
    [
        (kv.Attention(2, 64, rope=ROPE), {"k": "f32", "v": "f32"}, 1e-5),
        (
            kv.Attention(2, 64, window=300, rope=kv.Rope(dims=16, interleaved=True)),
            {"k": "f32", "v": "f32", "rewind": 2000},
            1e-5,
        ),
        slow(kv.Attention(2, 64, rope=ROPE), {"k": "rq8_0", "v": "q8_0", "exact_recent": 70}, 0.01),
    ],
)
def test_attention_sees_long_and_short_runs_where_they_are_now(layer, settings, tolerance):
    stream, random = Stream(layer, 4096, max_batch=2048, **settings), Random(0)
    stream.add(1600)
    for at in [*range(1500, 0, -80), *(random.randrange(1400) for _ in range(5))]:
        stream.close_up(at)
        stream.assert_attends(random.choice([1, 1, 2, 9]), tolerance)
    stream.seq.divide(0, 100, 2)
    stream.assert_attends(70, tolerance)


@pytest.mark.parametrize("count", [1, 8])
def test_a_moved_neighbour_in_the_batch_changes_no_bit(count):
    stream = Stream(capacity=1024)
    stream.add(300)
    sequences = [stream.seq, stream.seq.fork(), stream.seq.fork()]
    sequences[1].shift(4, None, 3)
    sequences[2].shift(100, None, 7)
    q, k, v = normal(3, count, 2, 64)

    def attended(batch):
        step = stream.cache.step({seq: [0] * count for seq in batch})
        step.write(0, *(np.tile(each, (len(batch), 1, 1)) for each in (k, v)))
        out, keys = step.attend(0, np.tile(q, (len(batch), 1, 1))), step.read(0, batch[-1])[0]
        step.abort()
        np.testing.assert_array_equal(keys[:300], batch[-1].read(0)[0])
        return out

    alone = np.concatenate([attended([seq]) for seq in sequences])
    np.testing.assert_array_equal(attended(sequences), alone)


def test_a_shift_takes_no_cell_and_makes_no_array_as_long_as_the_sequence():
    cache = kv.Cache([kv.Attention(1, 2, rope=ROPE)], 200_000)
    seq = cache.begin()
    with cache.step({seq: np.arange(200_000)}) as step:
        step.write(0, *np.ones((2, 200_000, 1, 2)))
    fork = seq.fork()
    tracemalloc.start()
    try:
        fork.remove(4, 5)
        fork.shift(5, None, -1)
        assert tracemalloc.get_traced_memory()[1] < 50_000
    finally:
        tracemalloc.stop()
    assert fork.positions[-1] == 199_998
