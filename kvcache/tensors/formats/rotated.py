"""rq8_0, rq5_0 and rq4_0: a ggml format's blocks, of a row that a Hadamard transform has rotated.

A key often has a few channels that are far larger than the rest, and those would set their block's
scale. The rotation shares them out. llama.cpp's cache does the same to keys whose size is a
multiple of 64, and to values whose size is an odd multiple.
"""

import functools
from collections.abc import Iterator

from kvcache._util.arrays import Bytes, Floats
from kvcache.tensors.formats import rotation
from kvcache.tensors.formats.base import Format
from kvcache.tensors.formats.blocks import BlockFormat
from kvcache.tensors.kernels.simd import I32, LANES, Pointer, Value, maximum, temporary
from kvcache.tensors.kernels.vector_math import PIECE, store_floats, stream_floats


class Rotated(Format):
    """The rotation mixes the inner format's blocks, so here a whole row is one block."""

    rotated = True
    needs = f"a head size that is a multiple of 32, up to {rotation.MAX_DIM}"

    def __init__(self, inner: BlockFormat) -> None:
        self.name, self.limit, self._inner = f"r{inner.name}", inner.limit, inner
        self.code_bits, self.zero_point = inner.code_bits, inner.zero_point
        self.nibble_levels = inner.nibble_levels

    def block(self, dim: int) -> tuple[int, int] | None:
        return None if dim % PIECE or dim > rotation.MAX_DIM else (dim, self._inner.row_bytes(dim))

    def dim_of(self, row_bytes: int) -> int:
        dim = self._inner.dim_of(row_bytes)
        return dim if dim <= rotation.MAX_DIM else 0

    def batch(self, size: int) -> int:
        return 1

    def plain_encode(self, blocks: Floats) -> Bytes:
        turned = rotation.plain_hadamard(blocks).reshape(-1, PIECE)
        return self._inner.plain_encode(turned).reshape(len(blocks), -1)

    def plain_decode(self, blocks: Bytes) -> Floats:
        turned = self._inner.plain_decode(blocks.reshape(-1, self._inner.nbytes))
        return rotation.plain_hadamard(turned.reshape(len(blocks), -1))

    def write(self, source: Pointer, size: int, count: int, packed: Pointer) -> Value:
        given, turned, inner = list(stream_floats(source, size)), temporary(size), self._inner
        store_floats(turned, iter(self.rotate(given)), size)
        peaks, blocks = [abs(x).view(I32) for x in given], size // PIECE
        for at in range(0, blocks, LANES):
            place = packed + at * inner.nbytes
            peaks.append(inner.write(turned + at * PIECE, PIECE, min(blocks - at, LANES), place))
        return functools.reduce(maximum, peaks)

    def read(self, row: Pointer, dim: int, piece: Value, count: int, lanes: int) -> Iterator[Value]:
        return self._inner.read(row, dim, piece, count, lanes)

    def codes(self, row: Pointer, piece: Value) -> Value:
        return self._inner.codes(row, piece)

    def stored_scale(self, row: Pointer, piece: Value) -> Value:
        return self._inner.stored_scale(row, piece)

    def rotate(self, vectors: list[Value], back: bool = False) -> list[Value]:
        return rotation.hadamard(vectors)  # it is its own inverse
