import platform

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import kvcache as kv
from kvcache.tensors.formats.table import FORMATS
from tests.support import normal, slow

GGML = [
    "f32",
    "f16",
    "bf16",
    "q8_0",
    "q5_1",
    "q5_0",
    "q4_1",
    "q4_0",
]  # those that gguf can quantise


def ggml_bytes(x, name):
    with np.errstate(all="ignore"):
        return gguf.quantize(x, gguf.GGMLQuantizationType[name.upper()]).view(np.uint8)


def assert_ggmls_bytes(x, name):
    packed, expected = kv.quantize(x, name), ggml_bytes(x, name)
    np.testing.assert_array_equal(plain_bytes(x, name), packed)
    if name.startswith("q") and platform.machine() not in ("x86_64", "AMD64"):
        # Where a scale's inverse overflows, gguf casts infinity to a code, and ARM casts otherwise
        # than x86. No such code matters, as the scale is stored as 0.
        blocks = x.reshape(-1, 32)
        packed, expected = (each.reshape(len(blocks), -1) for each in (packed, expected))
        spread = np.ptp(blocks, axis=1) if name.endswith("_1") else np.abs(blocks).max(axis=1)
        defined = (spread == 0) | (spread > 4e-37)  # 127 over the largest float32
        packed, expected = packed[defined], expected[defined]
    np.testing.assert_array_equal(packed, expected)


def plain_bytes(x, name):
    blocks = x.reshape(-1, FORMATS[name].blocking(x.shape[-1])[0])
    return FORMATS[name].plain_encode(blocks).reshape(*x.shape[:-1], -1)


def awkward_rows():
    """Every scale from subnormal up, and values that sit on the edge between two codes."""
    scales = 10.0 ** np.linspace(-44, 4, 97)[:, None]
    halves = np.random.default_rng(1).integers(-254, 255, (64, 96)) / 2
    halves[:, ::32] = 127
    ties = np.random.default_rng(2).integers(-16, 17, (64, 96)) / 2
    flat = np.full((3, 96), [[0], [3], [-3]])
    return np.vstack([normal(97, 96) * scales, halves, ties, flat]).astype(np.float32) + 0


@pytest.mark.parametrize("name", GGML)
def test_both_halves_give_ggmls_bytes(name):
    assert_ggmls_bytes(awkward_rows(), name)


@pytest.mark.parametrize("name", GGML)
@given(
    x=arrays(
        np.float32,
        st.tuples(st.integers(1, 5), st.just(64)),
        elements=st.floats(-6e4, 6e4, width=32),
    )
)
def test_any_row_gives_ggmls_bytes(name, x):
    np.testing.assert_array_equal(kv.quantize(x, name), plain_bytes(x, name))
    x = x + 0  # gguf and ggml's C disagree on the sign of the scale of a block of -0
    assert_ggmls_bytes(x, name)


@pytest.mark.parametrize("name", ["iq4_nl", "rq4_0", *map(slow, ["tq4", "tq3", "rq8_0", "rq5_0"])])
@given(x=arrays(np.float32, (9, 96), elements=st.floats(-5e3, 5e3, width=32)))
def test_the_halves_agree_where_gguf_has_no_quantiser(name, x):
    for rows in (x, awkward_rows()[:90], awkward_rows()[97:]):
        packed = kv.quantize(rows, name)
        np.testing.assert_array_equal(packed, plain_bytes(rows, name))
        plain = FORMATS[name].plain_decode(packed.reshape(-1, FORMATS[name].blocking(96)[1]))
        np.testing.assert_array_equal(kv.dequantize(packed, name).ravel(), plain.ravel())


@pytest.mark.parametrize("name", [*GGML, "iq4_nl"])
def test_both_halves_decode_as_ggml_does(name):
    packed = kv.quantize(awkward_rows(), name)
    expected = gguf.dequantize(packed, gguf.GGMLQuantizationType[name.upper()])
    blocks = packed.reshape(-1, FORMATS[name].blocking(96)[1])
    assert kv.dequantize(packed, name).tobytes() == expected.tobytes()
    assert FORMATS[name].plain_decode(blocks).tobytes() == expected.tobytes()


def test_every_float16_survives_and_every_midpoint_rounds_to_even():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    exact = np.concatenate([halves, -halves])
    assert kv.dequantize(exact.view(np.uint8), "f16").tobytes() == exact.astype("f4").tobytes()
    middles = (halves[1:].astype("f4") + halves[:-1]) / 2
    x = np.concatenate([middles, np.nextafter(middles, 0), np.nextafter(middles, 1e9), -middles])
    assert kv.quantize(x, "f16").tobytes() == x.astype(np.float16).tobytes()


def test_every_fp8_survives_and_every_midpoint_rounds_to_even():
    codes = np.arange(127, dtype=np.uint8)
    normals = [
        (8 + mantissa) * 2.0 ** (power - 3) for power in range(-6, 9) for mantissa in range(8)
    ]
    values = np.array([*np.arange(8) / 512, *normals[:-1]], np.float32)  # the last would be NaN
    middles = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, np.nextafter(middles, 0), middles, np.nextafter(middles, 1e9)])
    expected = np.concatenate([codes, codes[:-1], codes[1:] & ~np.uint8(1), codes[1:]])
    for sign, bit in (1, 0), (-1, 128):
        for encode in kv.quantize, plain_bytes:
            np.testing.assert_array_equal(encode(sign * x, "fp8"), expected | bit)
        packed = np.arange(128, dtype=np.uint8) | bit
        for decoded in kv.dequantize(packed, "fp8"), FORMATS["fp8"].plain_decode(packed):
            assert decoded[:-1].tobytes() == (sign * values).tobytes()
            assert np.isnan(decoded[-1])


def test_fp8_refuses_what_would_not_round_to_its_greatest_value():
    assert kv.dequantize(kv.quantize([463.9, -463.9], "fp8"), "fp8").tolist() == [448, -448]
    with pytest.raises(kv.InvalidInputError, match="fp8 holds only those below 464"):
        kv.quantize([1, -465], "fp8")


@pytest.mark.parametrize("name", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("dim", [1, 7, 33, 72])
def test_float_formats_take_any_length(name, dim):
    x = normal(3, dim)
    np.testing.assert_array_equal(kv.quantize(x, name), ggml_bytes(x, name))
    np.testing.assert_allclose(kv.dequantize(kv.quantize(x, name), name), x, rtol=2**-8)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("poison", "word"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e39, "too large")]
)
@pytest.mark.parametrize("row", [0, 8])
def test_what_is_not_finite_is_refused_by_place(name, poison, word, row):
    x = np.ones((9, 64))
    x[row, 45] = poison
    with pytest.raises(kv.InvalidInputError, match=rf"{word}.*\[{row}, 45\]"):
        kv.quantize(x, name)


@pytest.mark.parametrize("name", [name for name in [*GGML, "iq4_nl"] if name != "f32"])
def test_a_format_holds_all_below_its_limit_and_refuses_the_rest(name):
    x = np.zeros(32, np.float32)
    x[3] = np.nextafter(np.float32(FORMATS[name].limit), np.float32(0))
    for row in (x, -x):
        np.testing.assert_allclose(
            kv.dequantize(kv.quantize(row, name), name), row, atol=x[3] / 100
        )
    x[3] = FORMATS[name].limit
    with pytest.raises(kv.InvalidInputError, match=f"{name} holds only"):
        kv.quantize(x, name)


def test_lists_other_dtypes_and_strided_arrays_work():
    x = np.arange(128).reshape(4, 32)
    expected = ggml_bytes(x.astype(np.float32), "q8_0")
    unaligned = np.frombuffer(b"\0" + x.astype("f4").tobytes(), "f4", offset=1).reshape(4, 32)
    for same in (
        x.tolist(),
        x.astype("f2"),
        x.astype(">f4"),
        np.asfortranarray(x, "f4"),
        unaligned,
    ):
        np.testing.assert_array_equal(kv.quantize(same, "Q8_0"), expected)
    assert kv.quantize(np.zeros((0, 32)), "q8_0").shape == (0, 34)


def test_out_is_filled_even_if_strided_or_the_input_itself():
    x = normal(4, 32)
    expected = ggml_bytes(x, "q8_0")
    for out in (np.empty((4, 34), np.uint8), np.empty((4, 68), np.uint8)[:, ::2]):
        assert kv.quantize(x, "q8_0", out=out) is out
        np.testing.assert_array_equal(out, expected)
    halves = x.astype(np.float16)
    overlapping = x.ravel().view(np.uint8)[: halves.nbytes].reshape(4, 64)
    overlapping[...] = halves.view(np.uint8)
    np.testing.assert_array_equal(kv.dequantize(overlapping, "f16", out=x), halves)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kv.quantize(np.ones(32), "q3"), "unknown format 'q3'.*q8_0"),
        (lambda: kv.quantize(np.ones(40), "q8_0"), "multiple of 32.*f32, f16, bf16"),
        (lambda: kv.quantize(1.0, "f16"), "last axis"),
        (lambda: kv.quantize(["a"], "f16"), "must be numbers"),
        (lambda: kv.quantize([[1], [1, 2]], "f16"), "cannot be read"),
        (lambda: kv.quantize(np.ones(32), "q8_0", out=np.empty(33, np.uint8)), r"shape \(34,\)"),
        (lambda: kv.dequantize(np.zeros(35, np.uint8), "q8_0"), "not a whole row"),
        (lambda: kv.dequantize(np.zeros(34), "q8_0"), "rows of bytes"),
        (lambda: kv.dequantize([256, 0], "f16"), "rows of bytes"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(kv.InvalidInputError, match=message):
        call()


@pytest.mark.parametrize("offset", [0, 1])
def test_an_output_too_large_for_the_processors_caches_is_the_same(offset):
    halves = np.resize(normal(1001).astype(np.float16), 2**23 + 5)
    out = np.empty(len(halves) + offset, np.float32)[offset:]
    np.testing.assert_array_equal(kv.dequantize(halves.view(np.uint8), "f16", out=out), halves)
