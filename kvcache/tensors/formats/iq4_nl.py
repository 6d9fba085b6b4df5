"""iq4_nl: a float16 scale and 32 codes of 4 bits, on levels that crowd near zero. 4.5 bits a value.

The codes are chosen with the scale that puts the block's largest value on the lowest level. Then
the scale is fitted to them by least squares, weighted by each value's square.
"""

from collections.abc import Iterator

import numpy as np

from kvcache._util.arrays import Bytes, Floats
from kvcache.tensors.formats import blocks as b
from kvcache.tensors.kernels.simd import Pointer, Value, where
from kvcache.tensors.kernels.vector_math import zero

LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_NEGLIGIBLE = 1e-15  # a block that is all below this is stored as zero bytes


class IQ4_NL(b.BlockFormat):
    name, nbytes, limit = "iq4_nl", 18, b.HALF_LIMIT * 100  # the fit can raise the scale a little
    code_bits, nibble_levels = 4, LEVELS

    def plain_encode(self, blocks: Floats) -> Bytes:
        peak = b.plain_signed_peak(blocks)
        codes = b.plain_nearest(LEVELS, b.plain_scaled(blocks, peak / np.float32(LEVELS[0])))
        levels = np.array(LEVELS, np.float32)[codes]
        weighted = blocks * blocks * levels
        above, below = (
            np.cumsum(weighted * x, axis=1)[:, -1:] for x in (blocks, levels)
        )  # in order
        d = np.divide(above, below, out=np.zeros_like(above), where=below > 0)
        packed = np.hstack([b.plain_half_bytes(d), b.plain_pack_nibbles(codes)])
        return np.where(np.abs(peak) < np.float32(_NEGLIGIBLE), np.uint8(0), packed)

    def plain_decode(self, blocks: Bytes) -> Floats:
        return np.array(LEVELS, np.float32)[b.plain_nibbles(blocks[:, 2:])] * b.plain_half(blocks)

    def encode(self, blocks: b.Blocks, peaks: Value, packed: list[Pointer]) -> None:
        inverse, _ = b.reciprocal(b.signed_peaks(blocks, peaks) / float(LEVELS[0]))
        real, levels = peaks >= _NEGLIGIBLE, []
        for i, block in enumerate(blocks):
            codes = [
                where(b.lane(real, i), b.nearest(LEVELS, x * b.lane(inverse, i)), 0) for x in block
            ]
            (packed[i] + 2).store(b.pack_nibbles(b.as_bytes(codes)))
            levels.append(list(b.scaled_levels(LEVELS, zero() + 1.0, packed[i] + 2)))
        above = below = zero()
        for x, level in zip(b.by_place(blocks), b.by_place(levels), strict=True):
            weighted = x * x * level
            above, below = above + weighted * x, below + weighted * level
        b.store_halves(packed, where(real & (below > 0.0), above / below, 0.0))

    def decode(self, packed: Pointer, lanes: int) -> Iterator[Value]:
        return b.scaled_levels(LEVELS, b.load_half(packed, lanes), packed + 2)

    def codes(self, row: Pointer, piece: Value) -> Value:
        return (row + piece * self.nbytes + 2).load(16)
