"""q8_0: a float16 scale and 32 signed bytes. 8.5 bits a value."""

from collections.abc import Iterator

import numpy as np

from kvcache._util.arrays import Bytes, Floats
from kvcache.tensors.formats import blocks as b
from kvcache.tensors.kernels.simd import F32, I32, Pointer, Value, constant
from kvcache.tensors.kernels.vector_math import PIECE, copysign

_JUST_UNDER_HALF = 0.49999997  # adding 0.5 itself would round 0.49999997 up to 1


class Q8_0(b.BlockFormat):
    name, nbytes, limit = "q8_0", 34, b.HALF_LIMIT * 127
    code_bits = 8

    def plain_encode(self, blocks: Floats) -> Bytes:
        d = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
        scaled = b.plain_scaled(blocks, d).astype(np.float64)
        codes = np.trunc(scaled + np.copysign(0.5, scaled))  # halves go away from zero
        return np.hstack([b.plain_half_bytes(d), codes.astype(np.int8).view(np.uint8)])

    def plain_decode(self, blocks: Bytes) -> Floats:
        return blocks[:, 2:].view(np.int8).astype(np.float32) * b.plain_half(blocks)

    def encode(self, blocks: b.Blocks, peaks: Value, packed: list[Pointer]) -> None:
        d = peaks / 127.0
        inverse, _ = b.reciprocal(d)
        b.store_halves(packed, d)
        for i, block in enumerate(blocks):
            scaled = [x * b.lane(inverse, i) for x in block]
            codes = [(x + copysign(constant(_JUST_UNDER_HALF), x)).to(I32) for x in scaled]
            (packed[i] + 2).store(b.as_bytes(codes))

    def decode(self, packed: Pointer, lanes: int) -> Iterator[Value]:
        d = b.load_half(packed, lanes)
        for at in range(0, PIECE, lanes):
            yield (packed + 2 + at).load(lanes).to(F32) * d

    def codes(self, row: Pointer, piece: Value) -> Value:
        return (row + piece * self.nbytes + 2).load(PIECE)
