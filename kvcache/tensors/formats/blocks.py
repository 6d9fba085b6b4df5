"""What ggml's block formats have in common.

A block has 32 values and starts with its scale `d`, a float16. The codes come from the unrounded
float32 scale. Where `1/d` overflows, which C leaves undefined, the codes are 0, as ggml's are on
x86; such a scale is stored as 0 anyway.
"""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvcache._util.arrays import Array, Bytes, Floats
from kvcache.tensors.formats.base import Format
from kvcache.tensors.kernels.simd import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Pointer,
    Value,
    constant,
    maximum,
    minimum,
    where,
)
from kvcache.tensors.kernels.vector_math import (
    PIECE,
    Combine,
    from_half,
    join,
    look_up,
    reduce_each,
    stream_floats,
    to_half,
    transposed,
)

HALF_LIMIT = 65520.0
"""From here on, a float16 rounds to infinity."""

Block = list[Value]
"""32 values as four vectors."""


class Blocks:
    """Blocks of floats in memory. Each pass loads them anew: eight do not fit in registers."""

    def __init__(self, source: Pointer, count: int) -> None:
        self._source, self._count = source, count

    def __iter__(self) -> Iterator[Block]:
        return (list(stream_floats(self._source + i * PIECE, PIECE)) for i in range(self._count))


class BlockFormat(Format):
    """Blocks are encoded eight at a time, so that their scales are the lanes of one vector."""

    nbytes: int
    needs = "a head size that is a multiple of 32"

    @abstractmethod
    def encode(self, blocks: Blocks, peaks: Value, packed: list[Pointer]) -> None:
        """Emit code that stores each block. Lane `i` of `peaks` is block `i`'s top magnitude."""

    @abstractmethod
    def decode(self, packed: Pointer, lanes: int) -> Iterator[Value]:
        """Emit code that decodes one block."""

    def block(self, dim: int) -> tuple[int, int] | None:
        return None if dim % PIECE else (PIECE, self.nbytes)

    def batch(self, size: int) -> int:
        return LANES

    def write(self, source: Pointer, size: int, count: int, packed: Pointer) -> Value:
        blocks = Blocks(source, count)
        peaks = per_block(maximum, [[abs(x).view(I32) for x in block] for block in blocks])
        self.encode(blocks, peaks.view(F32), [packed + i * self.nbytes for i in range(count)])
        return peaks

    def read(self, row: Pointer, dim: int, piece: Value, count: int, lanes: int) -> Iterator[Value]:
        return self.decode(row + piece * self.nbytes, lanes)

    def stored_scale(self, row: Pointer, piece: Value) -> Value:
        return (row + piece * self.nbytes).cast(I16)[0]


# The plain half


def plain_scaled(values: Floats, d: Floats, offset: float = 0.0) -> Floats:
    """`values × (1/d) + offset`, where 1/0 counts as 0."""
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        inverse = np.where(d == 0, np.float32(0), 1 / d)
        return np.where(np.isinf(inverse), np.float32(0), values * inverse + np.float32(offset))


def plain_signed_peak(blocks: Floats) -> Floats:
    """Each block's first value of the greatest magnitude, with its sign."""
    first = np.abs(blocks).argmax(axis=1, keepdims=True)
    return np.take_along_axis(blocks, first, axis=1) + np.float32(0)  # -0 counts as 0


def plain_half_bytes(x: Floats) -> Bytes:
    return x.astype(np.float16).view(np.uint8)


def plain_half(blocks: Bytes, at: int = 0) -> Floats:
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def plain_pack_nibbles(codes: Array) -> Bytes:
    """Byte `j` holds code `j` in its low half and code `j + 16` in its high half."""
    packed: Bytes = (codes[:, :16] & 15 | codes[:, 16:] << 4).astype(np.uint8)
    return packed


def plain_nibbles(packed: Bytes) -> Bytes:
    return np.hstack([packed & 15, packed >> 4])


def plain_nearest(levels: Sequence[float], x: Floats) -> Bytes:
    """The number of the nearest of the ascending `levels`; on a tie, the higher."""
    return np.array(_midpoints(levels), np.float32).searchsorted(x, "right").astype(np.uint8)


def _midpoints(levels: Sequence[float]) -> list[float]:
    return [(low + high) / 2 for low, high in itertools.pairwise(levels)]


# The SIMD half


def per_block(combine: Combine, blocks: Iterable[Block]) -> Value:
    """A vector whose lane `i` combines all the values of block `i`."""
    return reduce_each(combine, [functools.reduce(combine, block) for block in blocks])


def reciprocal(d: Value, offset: float = 0.0) -> tuple[Value, Value]:
    """The factor and the offset that turn values into codes, as `plain_scaled` has them."""
    inverse = where(d.equals(0.0), 0.0, 1.0 / d)
    usable = abs(inverse) < float("inf")
    return where(usable, inverse, 0.0), where(usable, d * 0.0 + offset, 0.0)


def signed_peaks(blocks: Blocks, peaks: Value) -> Value:
    """As `plain_signed_peak`. A tag of 2 × place + sign makes "the first" a minimum."""
    tags = []
    for i, block in enumerate(blocks):
        tagged = []
        for part, x in enumerate(block):
            places = constant([2 * (part * LANES + j) for j in range(LANES)], I32)
            tagged.append(where(abs(x).equals(lane(peaks, i)), places | x.view(I32) >> 31, 64))
        tags.append(tagged)
    return (peaks.view(I32) | per_block(minimum, tags) << 31).view(F32) + 0.0


def lane(vector: Value, i: int) -> Value:
    """Lane `i` in every lane."""
    return vector.pick([i] * LANES)


def store_halves(packed: list[Pointer], x: Value, at: int = 0) -> None:
    halves = to_half(x)
    for i, block in enumerate(packed):
        (block + at).store(halves[i])


def load_half(packed: Pointer, lanes: int) -> Value:
    return from_half(packed.cast(I16)[0].spread(lanes))


def as_bytes(codes: Block) -> Value:
    """32 codes from -128 to 127 as 32 bytes. The clamp is free: it is how processors narrow."""
    return minimum(maximum(join(codes), -128), 127).to(I8)


def pack_nibbles(codes: Value) -> Value:
    """As `plain_pack_nibbles`, from 32 bytes that are each below 16."""
    return codes.pick(range(16)) | (codes.pick(range(16, 32)).view(I16) << 4).view(I8)


def nibbles(packed: Pointer, lanes: int) -> Iterator[Value]:
    """As `plain_nibbles`, in vectors of int32."""
    halves = [(packed + at).load(lanes).to(I32, signed=False) for at in range(0, 16, lanes)]
    yield from (half & 15 for half in halves)
    yield from (half >> 4 for half in halves)


def nearest(levels: Sequence[float], x: Value) -> Value:
    """As `plain_nearest`."""
    passed = ((x >= midpoint).to(I32, signed=False) for midpoint in _midpoints(levels))
    return sum(passed, constant(0, I32))


def scaled_levels(levels: Sequence[float], scale: Value, packed: Pointer) -> Iterator[Value]:
    """The levels, which must fit a byte, that 32 nibbles name, each times `scale`."""
    if scale.lanes == len(levels):  # a vector holds every value that the block can have
        table = constant([float(level) for level in levels]) * scale
        yield from (look_up(table, codes) for codes in nibbles(packed, scale.lanes))
        return
    table, both = constant([int(level) for level in levels], I8), packed.load(16)
    for codes in (both & 15, both >> 4):
        found = look_up(table, codes)
        yield from (found.pick(range(at, at + LANES)).to(F32) * scale for at in (0, LANES))


def by_place(blocks: Iterable[Block]) -> Iterator[Value]:
    """For each of the 32 places in order, a vector of every block's value there."""
    for vectors in zip(*blocks, strict=True):
        yield from transposed(vectors)
