"""A sequence opens in the layers that the planner now gives its model."""

from dataclasses import replace

import pytest

import kvcache as kv
from tests.support import FULL, prefill, snapshot, tokens

PLAIN = replace(FULL, rope=kv.Rope())


def save(layer, length, path):
    cache = kv.Cache([layer], 256, model_id="toy")
    seq = prefill(cache, cache.begin(tokens(length), checkpoint_at=[20]))
    seq.checkpoint()
    seq.save(path)
    return snapshot(cache, seq)


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (replace(PLAIN, window=64), PLAIN),
        (PLAIN, replace(PLAIN, window=64)),
        (replace(PLAIN, chunk=64), PLAIN),
        (PLAIN, replace(PLAIN, rope=None)),
        (PLAIN, replace(PLAIN, rope=kv.Rope(frequencies=[0.5] * 16))),
    ],
)
def test_a_difference_that_changes_no_row_is_none(tmp_path, then, now):
    before = save(then, 60, tmp_path / "then")
    cache = kv.Cache([now], 256, model_id="toy")
    assert snapshot(cache, cache.load(tmp_path / "then")) == before
    cache.check()


def test_a_window_that_hid_something_is_still_needed(tmp_path):
    save(windowed := replace(PLAIN, window=64), 65, path := tmp_path / "a")
    with pytest.raises(kv.InvalidInputError, match="window 64"):
        kv.Cache([PLAIN], 256, model_id="toy").load(path)
    assert len(kv.Cache([windowed], 256, model_id="toy").load(path)) == 65
