"""q4_0: a float16 scale and 32 codes of 4 bits, for -8 to 7. 4.5 bits a value.

The scale takes the sign that puts the block's largest value on -8, the one level without a twin.
"""

from collections.abc import Iterator

import numpy as np

from kvcache.arrays import Bytes, Floats
from kvcache.formats import blocks as b
from kvcache.kernels.simd import F32, I32, Pointer, Value, minimum


class Q4_0(b.BlockFormat):
    name, nbytes, limit = "q4_0", 18, 65520.0 * 8

    def plain_encode(self, blocks: Floats) -> Bytes:
        d = b.plain_signed_peak(blocks) / np.float32(-8)
        codes = np.minimum(b.plain_scaled(blocks, d, 8.5).astype(np.uint8), 15)
        return np.hstack([b.plain_half_bytes(d), b.plain_pack_nibbles(codes)])

    def plain_decode(self, blocks: Bytes) -> Floats:
        return (b.plain_nibbles(blocks[:, 2:]).astype(np.float32) - 8) * b.plain_half(blocks)

    def encode(self, blocks: list[b.Block], peaks: Value, packed: list[Pointer]) -> None:
        d = b.signed_peaks(blocks, peaks) / -8.0
        inverse, offset = b.reciprocal(d, 8.5)
        b.store_halves(packed, d)
        for i, block in enumerate(blocks):
            codes = [(x * b.lane(inverse, i) + b.lane(offset, i)).to(I32) for x in block]
            (packed[i] + 2).store(b.pack_nibbles(minimum(b.as_bytes(codes), 15)))

    def decode(self, packed: Pointer) -> Iterator[Value]:
        d = b.load_half(packed)
        for codes in b.nibbles(packed + 2):
            yield (codes - 8).to(F32) * d
