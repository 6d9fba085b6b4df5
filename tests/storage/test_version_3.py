"""The file in `version_3/`, whose tokens have moved, must open in every release.

Never write it again. Token `i` had the key `i + 1` in every value, rotated for position `i`. Then
the tokens at positions 2 and 3 were removed, the later ones shifted by -2, and one more added.
"""

from pathlib import Path

import numpy as np

import kvcache as kv
from tests.support import FULL, rotated

KEPT = [0, 1, 4, 5, 6, 7, 8]


def test_the_file_opens_whole():
    cache = kv.Cache([FULL], 16, model_id="version 3")
    seq = cache.load(Path(__file__).parent / "version_3" / "sequence.safetensors")
    assert (seq.tokens.tolist(), seq.positions.tolist()) == (KEPT, list(range(7)))
    rows = np.ones((7, 1, 32)) * np.add(KEPT, 1)[:, None, None]
    np.testing.assert_allclose(seq.read(0), [rotated(rows, range(7)), rows], atol=0.01)
    assert cache.peek([*KEPT, 0]).length == 2
    cache.check()
