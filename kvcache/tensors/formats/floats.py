"""f32, f16, bf16 and fp8: one value a block, so any head size works."""

import functools
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from kvcache._util.arrays import Bytes, Floats
from kvcache.tensors.formats.base import Format
from kvcache.tensors.kernels.simd import F32, I8, I16, I32, Kind, Pointer, Value, maximum, where
from kvcache.tensors.kernels.vector_math import (
    PIECE,
    from_half,
    load_floats,
    store_floats,
    stream_floats,
    to_half,
)


class _FloatFormat(Format):
    width: int
    stored: Kind
    exact = True

    @abstractmethod
    def narrow(self, x: Value) -> Value: ...

    @abstractmethod
    def widen(self, stored: Value) -> Value: ...

    def block(self, dim: int) -> tuple[int, int]:
        return 1, self.width

    def batch(self, size: int) -> int:
        return PIECE

    def write(self, source: Pointer, size: int, count: int, packed: Pointer) -> Value:
        vectors = list(stream_floats(source, count))
        store_floats(packed.cast(self.stored), map(self.narrow, vectors), count)
        return functools.reduce(maximum, (abs(x).view(I32) for x in vectors))

    def read(self, row: Pointer, dim: int, piece: Value, count: int, lanes: int) -> Iterator[Value]:
        return map(self.widen, load_floats(row.cast(self.stored) + piece * PIECE, count, lanes))


class Float32(_FloatFormat):
    name, width, stored, limit = "f32", 4, F32, float("inf")

    def plain_encode(self, blocks: Floats) -> Bytes:
        return blocks.view(np.uint8)

    def plain_decode(self, blocks: Bytes) -> Floats:
        return blocks.view(np.float32)

    def narrow(self, x: Value) -> Value:
        return x

    def widen(self, stored: Value) -> Value:
        return stored


class Float16(_FloatFormat):
    name, width, stored, limit = "f16", 2, I16, 65520.0

    def plain_encode(self, blocks: Floats) -> Bytes:
        return blocks.astype(np.float16).view(np.uint8)

    def plain_decode(self, blocks: Bytes) -> Floats:
        return blocks.view(np.float16).astype(np.float32)

    def narrow(self, x: Value) -> Value:
        return to_half(x)

    def widen(self, stored: Value) -> Value:
        return from_half(stored)


class BFloat16(_FloatFormat):
    """The top half of a float32, rounded to the nearest with ties to even."""

    name, width, stored, limit = "bf16", 2, I16, (2 - 2**-8) * 2.0**127

    def plain_encode(self, blocks: Floats) -> Bytes:
        bits = blocks.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)

    def plain_decode(self, blocks: Bytes) -> Floats:
        return (blocks.view(np.uint16).astype(np.uint32) << 16).view(np.float32)

    def narrow(self, x: Value) -> Value:
        bits = x.view(I32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)

    def widen(self, stored: Value) -> Value:
        return (stored.to(I32, signed=False) << 16).view(F32)


class Float8(_FloatFormat):
    """E4M3 with no scale, as torch's `float8_e4m3fn`: a sign, 4 bits of exponent, 3 of mantissa.

    Its greatest value is 448, and it has no infinity. All ones after the sign mean NaN.
    """

    name, width, stored, limit = "fp8", 1, I8, 464.0
    exact = False

    def plain_encode(self, blocks: Floats) -> Bytes:
        exponent = np.frexp(np.maximum(np.abs(blocks), 2.0**-6))[1] - 1
        eighths = np.rint(np.abs(blocks) * 2.0 ** (3 - exponent))  # with the leading 1, if any
        return np.asarray(np.signbit(blocks) * 128 + (exponent + 6) * 8 + eighths, np.uint8)

    def plain_decode(self, blocks: Bytes) -> Floats:
        code = blocks.astype(np.int32) & 127
        exponent = np.maximum(code // 8, 1) - 7
        values = np.where(code == 127, np.nan, (code - (exponent + 6) * 8) * 2.0 ** (exponent - 3))
        return np.where(blocks >= 128, -values, values).astype(np.float32)

    def narrow(self, x: Value) -> Value:
        bits = abs(x).view(I32)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (abs(x) + 2.0**14).view(I32) - (141 << 23)  # the addition does the rounding
        return (where(bits < 121 << 23, subnormal, normal) | (x.view(I32) >> 24 & 128)).to(I8)

    def widen(self, stored: Value) -> Value:
        """With a zero before its exponent, it is the top of a float16 that is 256 times smaller."""
        half = (stored.to(I16) << 7) & ~0x4000
        not_a_number = ((half & 0x3F80) + 0x80) & 0x4000  # all ones carry into that zero
        return from_half(half | not_a_number) * 256.0
