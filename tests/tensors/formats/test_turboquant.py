import hashlib

import numpy as np
import pytest

import kvcache as kv
from kvcache.tensors.formats.rotation import plain_rotate
from tests.support import normal

LLOYD_MAX_ERROR = {"tq4": 0.0095, "tq3": 0.0345}


def error(x, name):
    back = kv.dequantize(kv.quantize(x, name), name)
    return np.square(back - x).sum(axis=1) / np.square(x).sum(axis=1)


def test_a_row_of_128_takes_66_or_50_bytes():
    assert [kv.quantize(np.ones(128), name).size for name in ("tq4", "tq3")] == [66, 50]


@pytest.mark.parametrize("name", LLOYD_MAX_ERROR)
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_the_error_is_lloyd_maxs_whatever_the_rows_look_like(name, dim):
    outliers = normal(500, dim) * np.where(np.arange(dim) % 61 == 3, 20, 1)
    assert error(normal(2000, dim), name).mean() == pytest.approx(LLOYD_MAX_ERROR[name], rel=0.07)
    for awkward in (outliers, np.ones((1, dim)), np.eye(dim)):
        assert error(awkward, name).mean() < 2 * LLOYD_MAX_ERROR[name]


@pytest.mark.parametrize("name", LLOYD_MAX_ERROR)
def test_a_row_keeps_its_length(name):
    x = normal(50, 128) * np.geomspace(1e-3, 1e3, 50)[:, None]
    x[0] = 0
    back = kv.dequantize(kv.quantize(x, name), name)
    np.testing.assert_allclose(np.linalg.norm(back, axis=1), np.linalg.norm(x, axis=1), rtol=1e-3)


@pytest.mark.parametrize("value", [1e4, 1e30])
def test_a_row_too_long_for_its_float16_norm_is_refused(value):
    with pytest.raises(kv.InvalidInputError, match="tq4 holds only"):
        kv.quantize(np.full(128, value), "tq4")


@pytest.mark.parametrize("dim", [32, 96, 160, 576])
def test_the_rotation_is_one(dim):
    matrix = plain_rotate(np.eye(dim, dtype=np.float32))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(dim), atol=1e-5)
    np.testing.assert_allclose(plain_rotate(matrix, back=True), np.eye(dim), atol=1e-5)


def test_the_bytes_never_change():
    """Stored rows must decode alike in every release, so the signs and levels are pinned here."""
    rows = [np.arange(4 * dim).reshape(4, dim) ** 2 % 61 - 30 for dim in (96, 128, 256)]
    packed = b"".join(kv.quantize(x, name).tobytes() for x in rows for name in ("tq4", "tq3"))
    assert hashlib.sha256(packed).hexdigest()[:16] == "c6744b3698c28be0"
