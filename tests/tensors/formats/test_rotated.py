import gguf
import numpy as np
import pytest

import kvcache as kv
from tests.support import normal


def hadamard(size):
    signs = np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2
    return np.where(signs, -1, 1) / size**0.5


@pytest.mark.parametrize(
    ("name", "dim", "size"), [("rq8_0", 64, 64), ("rq5_0", 96, 32), ("rq4_0", 384, 128)]
)
def test_the_bytes_are_ggmls_of_the_rotated_row(name, dim, size):
    x, kind = normal(200, dim), gguf.GGMLQuantizationType[name[1:].upper()]
    turned = (x.reshape(-1, size) @ hadamard(size)).reshape(x.shape).astype(np.float32)
    packed = kv.quantize(x, name)
    assert np.mean(packed == gguf.quantize(turned, kind)) > 0.999  # sums round differently
    back = gguf.dequantize(packed, kind).reshape(-1, size) @ hadamard(size)
    np.testing.assert_allclose(kv.dequantize(packed, name), back.reshape(x.shape), atol=1e-5)


def test_the_rotation_lowers_the_error_of_rows_with_large_channels():
    x = normal(500, 64)
    x[:, ::32] += 12
    plain, rotated = (
        np.square(kv.dequantize(kv.quantize(x, name), name) - x).mean()
        for name in ("q4_0", "rq4_0")
    )
    assert rotated < plain / 2


def test_a_row_that_overflows_only_once_it_is_rotated_is_refused():
    with pytest.raises(kv.InvalidInputError, match="rq4_0 holds only those below 524160"):
        kv.quantize(np.full(64, 1e5), "rq4_0")
