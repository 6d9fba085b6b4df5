"""tq4 and tq3: TurboQuant. A whole row is one block: a float16 norm, then a code for each value.

The row is rotated (see `rotation`), and each coordinate takes the nearest Lloyd-Max level for a
normal distribution. Rounding changes the row's length, so the stored norm is corrected to make the
decoded row as long as the original. Attention works on rotated rows and never rotates one back.
"""

import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from kvcache._util.arrays import Array, Bytes, Floats
from kvcache.tensors.formats import blocks as b
from kvcache.tensors.formats import rotation
from kvcache.tensors.formats.base import Format
from kvcache.tensors.kernels.simd import (
    I8,
    I16,
    I32,
    LANES,
    Pointer,
    Value,
    constant,
    maximum,
    where,
)
from kvcache.tensors.kernels.vector_math import (
    PIECE,
    across,
    join,
    look_up,
    sqrt,
    stream_floats,
    to_half,
)


class TurboQuant(Format):
    bits: int
    levels: list[float]
    unit: float
    """The standard deviation that the levels are for."""
    limit, rotated = b.HALF_LIMIT, True
    needs = f"a head size that is a multiple of 32, up to {rotation.MAX_DIM}"

    @abstractmethod
    def plain_pack(self, codes: Array) -> Bytes:
        """[n, 32] codes as bytes."""

    @abstractmethod
    def plain_unpack(self, packed: Bytes) -> Bytes: ...

    @abstractmethod
    def pack(self, codes: b.Block, packed: Pointer) -> None: ...

    @abstractmethod
    def unpack(self, packed: Pointer, scale: Value) -> Iterator[Value]:
        """32 levels, each times `scale`, in vectors as wide as that."""

    def block(self, dim: int) -> tuple[int, int] | None:
        return None if dim % PIECE or dim > rotation.MAX_DIM else (dim, 2 + dim * self.bits // 8)

    def dim_of(self, row_bytes: int) -> int:
        dim = max(row_bytes - 2, 0) * 8 // self.bits
        return dim if self.block(dim) == (dim, row_bytes) else 0

    def batch(self, size: int) -> int:
        return 1

    def _length(self, dim: int) -> float:
        """About how long a row of levels is."""
        return float(np.float32(self.unit * math.sqrt(dim)))

    def plain_encode(self, blocks: Floats) -> Bytes:
        length, rows = self._length(blocks.shape[1]), rotation.plain_rotate(blocks)
        norm = _plain_norm(rows)
        factor = np.float32(length) / np.where(norm > 0, norm, np.float32(1))
        codes = b.plain_nearest(self.levels, np.multiply(rows, factor))
        stored = norm * length / _plain_norm(np.array(self.levels, np.float32)[codes])
        packed = self.plain_pack(codes.reshape(-1, PIECE)).reshape(len(blocks), -1)
        return np.hstack([b.plain_half_bytes(stored), packed])

    def plain_decode(self, blocks: Bytes) -> Floats:
        codes = self.plain_unpack(blocks[:, 2:].reshape(-1, 4 * self.bits)).reshape(len(blocks), -1)
        scale = b.plain_half(blocks) * np.float32(1 / self._length(codes.shape[1]))
        return rotation.plain_rotate(np.array(self.levels, np.float32)[codes] * scale, back=True)

    def write(self, source: Pointer, size: int, count: int, packed: Pointer) -> Value:
        length, given = self._length(size), list(stream_floats(source, size))
        row = self.rotate(given)
        norm = _norm(row)
        levels: list[Value] = []
        factor = length / where(norm > 0.0, norm, 1.0)
        for piece in range(size // PIECE):
            place = packed + 2 + piece * 4 * self.bits
            self.pack([b.nearest(self.levels, x * factor) for x in row[4 * piece :][:4]], place)
            levels += self.unpack(place, constant(1.0, lanes=LANES))
        stored = norm * length / _norm(levels)
        packed.store(to_half(stored)[0])
        return functools.reduce(maximum, (abs(x).view(I32) for x in (*given, stored)))

    def read(self, row: Pointer, dim: int, piece: Value, count: int, lanes: int) -> Iterator[Value]:
        scale = b.load_half(row, lanes) * (1 / self._length(dim))
        return self.unpack(row + 2 + piece * (4 * self.bits), scale)

    def rotate(self, vectors: list[Value], back: bool = False) -> list[Value]:
        return rotation.rotate(vectors, back)


def _mirrored(positive: list[float]) -> list[float]:
    return [-level for level in reversed(positive)] + positive


class TQ4(TurboQuant):
    """Its levels are rounded to bytes, which one instruction looks up. That adds 0.3% of error."""

    name, bits, unit = "tq4", 4, 46.5
    levels = _mirrored([6, 18, 31, 44, 58, 75, 96, 127])
    code_bits, nibble_levels, has_one_scale = 4, tuple(map(int, levels)), True

    def plain_pack(self, codes: Array) -> Bytes:
        return b.plain_pack_nibbles(codes)

    def plain_unpack(self, packed: Bytes) -> Bytes:
        return b.plain_nibbles(packed)

    def pack(self, codes: b.Block, packed: Pointer) -> None:
        packed.store(b.pack_nibbles(b.as_bytes(codes)))

    def unpack(self, packed: Pointer, scale: Value) -> Iterator[Value]:
        return b.scaled_levels(self.levels, scale, packed)

    def codes(self, row: Pointer, piece: Value) -> Value:
        return (row + 2 + piece * 16).load(16)

    def stored_scale(self, row: Pointer, piece: Value) -> Value:
        return row.cast(I16)[0]

    def scale_factor(self, dim: int) -> float:
        return 1 / self._length(dim)


class TQ3(TurboQuant):
    """Eight codes fill three bytes, from the lowest bit up."""

    name, bits, unit = "tq3", 3, 1.0
    levels = _mirrored([0.2451, 0.7560, 1.3439, 2.1519])

    def plain_pack(self, codes: Array) -> Bytes:
        bits = codes[:, :, None] >> np.arange(3) & 1
        return np.packbits(bits.reshape(len(codes), -1), axis=1, bitorder="little")

    def plain_unpack(self, packed: Bytes) -> Bytes:
        bits = np.unpackbits(packed, axis=1, bitorder="little").reshape(len(packed), -1, 3)
        return np.packbits(bits, axis=2, bitorder="little")[:, :, 0]

    def pack(self, codes: b.Block, packed: Pointer) -> None:
        for part, eight in enumerate(codes):
            word = across(operator.or_, eight << constant(list(range(0, 24, 3)), I32))
            (packed + 3 * part).store(word.view(I8).pick(range(3)))

    def unpack(self, packed: Pointer, scale: Value) -> Iterator[Value]:
        table = constant(self.levels * (scale.lanes // 8)) * scale
        shifts = constant(list(range(8, 32, 3)) * (scale.lanes // 8), I32)
        # Each load starts a byte early, so that it never passes the row's end.
        words = [(packed + (3 * part - 1)).cast(I32)[0].spread(8) for part in range(4)]
        for at in range(0, 4, scale.lanes // 8):
            yield look_up(table, join(words[at : at + scale.lanes // 8]) >> shifts)


def _norm(vectors: list[Value]) -> Value:
    return sqrt(across(operator.add, functools.reduce(operator.add, (x * x for x in vectors))))


def _plain_norm(rows: Floats) -> Floats:
    """Each row's length. The squares are added in the order of `_norm`, for the same bits."""
    sums = np.cumsum(np.square(rows).reshape(len(rows), -1, LANES), axis=1)[:, -1]
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    norms: Floats = np.sqrt(sums)
    return norms
