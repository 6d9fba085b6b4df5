"""q4_0, q5_0, q4_1 and q5_1: 32 codes of 4 or 5 bits, on evenly spaced levels.

    _0:  d,      [fifth bits,] nibbles    value = (code - levels/2) × d
    _1:  d, min, [fifth bits,] nibbles    value = code × d + min

In a _0 format, `d` takes the sign that puts the block's largest value on the lowest level, which is
the one without a twin. Bit `j` of the 32 fifth bits belongs to value `j`.
"""

from collections.abc import Callable, Iterator

import numpy as np

from kvcache._util.arrays import Bytes, Floats
from kvcache.tensors.formats import blocks as b
from kvcache.tensors.kernels.simd import (
    F32,
    I8,
    I32,
    Pointer,
    Value,
    bits_of,
    constant,
    fma,
    maximum,
    minimum,
    where,
)
from kvcache.tensors.kernels.vector_math import join, look_up


class _Uniform(b.BlockFormat):
    def __init__(self, name: str, bits: int, header: int) -> None:
        self.name, self.bits, self.header = name, bits, header
        self.top = 2**bits - 1
        self.nbytes = header + 4 * bits

    def plain_pack(self, scaled: Floats) -> Bytes:
        codes = np.minimum(scaled.astype(np.uint8), self.top)
        fifths = [np.packbits(codes >> 4, axis=1, bitorder="little")] if self.bits == 5 else []
        return np.hstack([*fifths, b.plain_pack_nibbles(codes)])

    def plain_codes(self, blocks: Bytes) -> Floats:
        codes = b.plain_nibbles(blocks[:, -16:])
        if self.bits == 5:
            codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
        return codes.astype(np.float32)

    def pack(self, scaled: b.Block, packed: Pointer) -> None:
        codes = minimum(b.as_bytes([x.to(I32) for x in scaled]), self.top)
        if self.bits == 5:
            (packed + self.header).store((codes > 15).view(I32))
            codes &= 15
        (packed + self.nbytes - 16).store(b.pack_nibbles(codes))

    def wide_codes(self, packed: Pointer, lanes: int) -> Iterator[Value]:
        fifths = (packed + self.header).cast(I32)[0]
        for part, low in enumerate(b.nibbles(packed + self.nbytes - 16, lanes)):
            fifth = bits_of(fifths, part * lanes, lanes)
            yield where(fifth, low | 16, low) if self.bits == 5 else low

    def values(
        self, packed: Pointer, lanes: int, value: Callable[[Value], Value]
    ) -> Iterator[Value]:
        """The `value` of each code. With 16 lanes it is quicker to look them up in a table."""
        if lanes < 16:
            return map(value, self.wide_codes(packed, lanes))
        every = (list(range(first, first + lanes)) for first in range(0, self.top, lanes))
        table = join([value(constant(codes, I32)) for codes in every])
        return (look_up(table, codes) for codes in self.wide_codes(packed, lanes))


class Symmetric(_Uniform):
    def __init__(self, name: str, bits: int) -> None:
        super().__init__(name, bits, header=2)
        self.middle, self.code_bits = 2 ** (bits - 1), bits
        self.zero_point = self.middle if bits == 4 else 0
        self.limit = b.HALF_LIMIT * self.middle

    def plain_encode(self, blocks: Floats) -> Bytes:
        d = b.plain_signed_peak(blocks) / np.float32(-self.middle)
        scaled = b.plain_scaled(blocks, d, self.middle + 0.5)
        return np.hstack([b.plain_half_bytes(d), self.plain_pack(scaled)])

    def plain_decode(self, blocks: Bytes) -> Floats:
        return (self.plain_codes(blocks) - np.float32(self.middle)) * b.plain_half(blocks)

    def encode(self, blocks: b.Blocks, peaks: Value, packed: list[Pointer]) -> None:
        d = b.signed_peaks(blocks, peaks) / -float(self.middle)
        inverse, offset = b.reciprocal(d, self.middle + 0.5)
        b.store_halves(packed, d)
        for i, block in enumerate(blocks):
            self.pack([x * b.lane(inverse, i) + b.lane(offset, i) for x in block], packed[i])

    def decode(self, packed: Pointer, lanes: int) -> Iterator[Value]:
        d = b.load_half(packed, lanes)
        return self.values(packed, lanes, lambda codes: (codes - self.middle).to(F32) * d)

    def codes(self, row: Pointer, piece: Value) -> Value:
        packed = row + piece * self.nbytes
        nibbles = (packed + self.nbytes - 16).load(16)
        if self.bits == 4:
            return nibbles
        twice = join([nibbles, nibbles]).view(I32)
        low = (twice >> constant([0] * 4 + [4] * 4, I32)).view(I8) & 15
        words = (packed + self.header).cast(I32)[0].spread(8).view(I8)
        fifths = words.pick(place // 16 * 16 + place // 8 for place in range(32))  # its bit's byte
        bits = constant([1 << place % 8 for place in range(32)], I8)
        return low + where((fifths & bits).equals(0), constant(-self.middle, I8), 0)


class WithMinimum(_Uniform):
    limit = b.HALF_LIMIT  # any value may be its block's minimum, which is a float16

    def __init__(self, name: str, bits: int) -> None:
        super().__init__(name, bits, header=4)

    def plain_encode(self, blocks: Floats) -> Bytes:
        blocks = blocks + np.float32(0)  # -0 counts as 0
        low = blocks.min(axis=1, keepdims=True)
        d = (blocks.max(axis=1, keepdims=True) - low) / np.float32(self.top)
        codes = self.plain_pack(b.plain_scaled(blocks - low, d, 0.5))
        return np.hstack([b.plain_half_bytes(d), b.plain_half_bytes(low), codes])

    def plain_decode(self, blocks: Bytes) -> Floats:
        return self.plain_codes(blocks) * b.plain_half(blocks) + b.plain_half(blocks, 2)

    def encode(self, blocks: b.Blocks, peaks: Value, packed: list[Pointer]) -> None:
        low = b.per_block(minimum, blocks) + 0.0
        d = (b.per_block(maximum, blocks) + 0.0 - low) / float(self.top)
        inverse, _ = b.reciprocal(d)
        b.store_halves(packed, d)
        b.store_halves(packed, low, at=2)
        for i, block in enumerate(blocks):
            self.pack([(x - b.lane(low, i)) * b.lane(inverse, i) + 0.5 for x in block], packed[i])

    def decode(self, packed: Pointer, lanes: int) -> Iterator[Value]:
        d, low = b.load_half(packed, lanes), b.load_half(packed + 2, lanes)
        # The product is exact, so fusing it changes no bit.
        return self.values(packed, lanes, lambda codes: fma(codes.to(F32), d, low))
