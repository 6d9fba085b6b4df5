"""Functions on vectors that a processor lacks, or that only some processors have."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir

from kvcache.tensors.kernels.simd import (
    F16,
    F32,
    I8,
    I16,
    I32,
    LANES,
    Pointer,
    Value,
    call,
    constant,
    fma,
    loop,
    target,
    where,
)

Combine: TypeAlias = Callable[[Value, Value], Value]

LOWEST = -3.4028234663852886e38
"""The least finite float32: a running maximum starts here, since -inf minus -inf is NaN."""

PIECE = 32
"""Rows are read this many values at a time: one block of the ggml formats."""

_ARM = "aarch64", "arm64"

# Pairs of shuffles whose sum folds two vectors into one. Each is one cheap instruction on x86.
_FOLDS = {
    8: (
        ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
        ((0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        ((0, 1, 2, 3, 12, 13, 14, 15), (4, 5, 6, 7, 8, 9, 10, 11)),
    ),
    16: tuple(
        [[start + at + half for start in starts for at in four] for half in (0, second)]
        for starts, four, second in (
            (range(0, 16, 4), (0, 16, 1, 17), 2),
            (range(0, 16, 4), (0, 1, 16, 17), 2),
            (range(0, 32, 8), (0, 1, 2, 3), 4),
            (range(0, 32, 8), (0, 1, 2, 3), 4),
        )
    ),
}


def zero(lanes: int = LANES) -> Value:
    return constant(0.0, F32, lanes)


def padded(count: int, unit: int = LANES) -> int:
    """`count` rounded up to a whole number of units."""
    return -(-count // unit) * unit


def pieces(dim: int) -> Iterator[tuple[Value, int]]:
    """Loop over a row of `dim` values: each piece's number, and how many values it has."""
    if dim >= PIECE:
        for piece in loop(0, dim // PIECE):
            yield piece, PIECE
    if dim % PIECE:
        for piece in loop(dim // PIECE, dim // PIECE + 1):
            yield piece, dim % PIECE


def load_floats(source: Pointer, count: int, lanes: int = LANES) -> Iterator[Value]:
    """`count` values as vectors, the last filled up with zeros. Reads nothing past the end."""
    for at in range(0, count, lanes):
        yield (source + at).load(min(lanes, count - at)).pick(range(lanes))


def stream_floats(source: Pointer, count: int) -> Iterator[Value]:
    """`load_floats`, which also asks for what a pass over a long array will want soon."""
    for at in range(0, count, 16):
        (source + at + 512).prefetch()
    return load_floats(source, count)


def store_floats(destination: Pointer, vectors: Iterator[Value], count: int) -> None:
    """The first `count` values of the vectors. Writes nothing past the end."""
    for at, vector in zip(range(0, count, LANES), vectors, strict=True):
        (destination + at).store(vector.pick(range(min(LANES, count - at))))


def join(vectors: Sequence[Value]) -> Value:
    """One long vector from a power of two of equal ones."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return low.pick(range(2 * low.lanes), high)


def across(combine: Combine, vector: Value, stride: int = 1) -> Value:
    """Combine the lanes that are equal modulo `stride`, and give each of them the result."""
    while stride < vector.lanes:
        vector = combine(vector, vector.pick(lane ^ stride for lane in range(vector.lanes)))
        stride *= 2
    return vector


def any_lane(condition: Value) -> Value:
    """Whether a comparison of vectors holds in any lane."""
    return condition.view(ir.IntType(condition.lanes)).to(I32, signed=False) > 0


def reduce_each(combine: Combine, vectors: Sequence[Value]) -> Value:
    """A vector whose lane `i` combines the lanes of `vectors[i]`, for as many as it has lanes.

    Folding them into each other takes a third of the work of reducing each alone.
    """
    if len(vectors) == 1:
        return across(combine, vectors[0])
    level = _square(vectors)
    for low, high in _FOLDS[vectors[0].lanes]:
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [combine(a.pick(low, b), a.pick(high, b)) for a, b in pairs]
    return level[0]


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Eight vectors in which lane `i` of the `j`-th is lane `j` of `vectors[i]`."""
    level = _square(vectors)
    for _ in range(3):
        halves = ((0, 8, 1, 9, 2, 10, 3, 11), (4, 12, 5, 13, 6, 14, 7, 15))
        level = [level[i].pick(half, level[i + 4]) for i in range(4) for half in halves]
    return level


def _square(vectors: Sequence[Value]) -> list[Value]:
    return [*vectors, *[vectors[-1]] * (vectors[0].lanes - len(vectors))]


def look_up(table: Value, indices: Value) -> Value:
    """`table[indices % len(table)]`, for 8, 16 or 32 floats, or 16 bytes with indices < 128."""
    features, shape, kind = target.features, (table.lanes, indices.lanes), indices.ir.type
    if table.kind == I8 and "ssse3" in features:
        return call("llvm.x86.ssse3.pshuf.b.128", kind, table, indices)
    if table.kind == I8 and not features.isdisjoint(_ARM):
        return call("llvm.aarch64.neon.tbl1.v16i8", kind, table, indices & 15)
    found = constant(0, table.kind, indices.lanes)
    if table.kind == F32 and shape == (8, 8) and "avx2" in features:
        return call("llvm.x86.avx2.permps", found.ir.type, table, indices)
    if table.kind == F32 and shape == (16, 16) and "avx512f" in features:
        return call("llvm.x86.avx512.permvar.sf.512", found.ir.type, table, indices)
    if table.kind == F32 and shape == (32, 16) and "avx512f" in features:
        low, high = table.pick(range(16)), table.pick(range(16, 32))
        return call("llvm.x86.avx512.vpermi2var.ps.512", found.ir.type, low, indices, high)
    indices &= table.lanes - 1
    for lane in range(indices.lanes):
        found = found.replaced(lane, table[indices[lane]])
    return found


def sqrt(x: Value) -> Value:
    return call(f"llvm.sqrt.v{x.lanes}f32", x.ir.type, x)


def exp(x: Value) -> Value:
    """e to the `x <= 0`, within 2 units in the last place. Exactly 0 below -80; NaN stays NaN."""
    rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    shifted = fma(x, math.log2(math.e), rounder)
    power = shifted - rounder
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, x))  # ln 2, in two parts
    series = _polynomial(rest, [1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 8.3687e-3, 1.3814e-3])
    return where(x < -80.0, 0.0, series * ((shifted.view(I32) + 127) << 23).view(F32))


def rough_log(x: Value) -> Value:
    """The natural logarithm within 0.06, from the float's bits. That of 0 is -88."""
    return (x.view(I32).to(F32) * 2.0**-23 - 127.0) * math.log(2)


def tanh(x: Value) -> Value:
    near_zero = x * _polynomial(x * x, [1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    decay = exp(abs(x) * -2.0)
    return where(abs(x) < 0.25, near_zero, copysign((1.0 - decay) / (1.0 + decay), x))


def copysign(magnitude: Value, sign: Value) -> Value:
    """`magnitude >= 0` with the sign of `sign`."""
    return (magnitude.view(I32) | (sign.view(I32) & -(2**31))).view(F32)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    result = constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _converts_halves() -> bool:
    """Without an instruction for it, LLVM calls a library function that numba does not link."""
    return not target.features.isdisjoint({"f16c", *_ARM})


def from_half(bits: Value) -> Value:
    """float32 from the 16 bits of a float16."""
    if _converts_halves():
        return bits.view(F16).to(F32)
    wide = bits.to(I32)
    magnitude = wide & 0x7FFF
    normal = (
        (magnitude << 13) + where(magnitude >= 0x7C00, constant(224 << 23, I32), 112 << 23)
    ).view(F32)
    return copysign(where(magnitude < 0x400, magnitude.to(F32) * 2.0**-24, normal), wide)


def to_half(x: Value) -> Value:
    """The 16 bits of the nearest float16, ties to even, for an `x` that is in its range."""
    if _converts_halves():
        return x.to(F16).view(I16)
    bits = abs(x).view(I32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (abs(x) + 0.5).view(I32) - 0x3F000000  # the addition does the rounding
    return (where(bits < 113 << 23, subnormal, normal) | ((x.view(I32) >> 16) & 0x8000)).to(I16)
