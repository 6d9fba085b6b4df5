"""The rotations that some formats apply before rounding. They are part of the stored format.

A Hadamard transform spreads a row's few large values over all its coordinates. TurboQuant first
multiplies by fixed signs, after which the coordinates of almost any vector look like draws from one
normal distribution. Without the signs, a constant vector would end up in a single coordinate.

A size of `m × 2ⁿ` with `m` odd gets a Hadamard transform on each of its `m` parts. TurboQuant adds
a Hartley transform across them. Both are symmetric and their own inverses.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from kvcache._util.arrays import Floats
from kvcache.tensors.kernels.simd import LANES, Value, constant

_SIGN_BITS = bytes.fromhex(
    "5ff0b57d2f9a7d87a75d02108dbbc3b0adc25790f7e06655e988789dbf6209fc"
    "b87fe62b69d8821929c08132e3dee1c47da83dc49719009b207ed40b83ad7521"
    "5480dc94dc4d0e7a27f457f1a4975a5ba1d841e25ed51309b6ffc96adbe54ada"
    "d0ad14c14a354a62250a52fa9bfbfb2bcbedcb06c0d97775733320e6b94deff4"
)
MAX_DIM = 8 * len(_SIGN_BITS)

_Part = TypeVar("_Part", Floats, Value)


def _signs(dim: int) -> Floats:
    """±1, with the factor that makes the whole transform keep lengths."""
    bits = np.unpackbits(np.frombuffer(_SIGN_BITS, np.uint8))[:dim]
    return (np.where(bits, -1, 1) / math.sqrt(dim)).astype(np.float32)


def plain_rotate(rows: Floats, back: bool = False) -> Floats:
    """Rotate each of [n, dim], or rotate it `back`."""
    signs = _signs(rows.shape[1])
    mixed = np.stack(_mix(list((rows if back else rows * signs).T)), axis=1)
    return mixed * signs if back else mixed


def rotate(vectors: list[Value], back: bool = False) -> list[Value]:
    """As `plain_rotate`, to the bit."""
    signs = [constant(part.tolist()) for part in _signs(len(vectors) * LANES).reshape(-1, LANES)]
    if not back:
        vectors = list(map(operator.mul, vectors, signs))
    vectors = _mix(list(map(_mix_lanes, vectors)))
    return list(map(operator.mul, vectors, signs)) if back else vectors


def plain_hadamard(rows: Floats) -> Floats:
    """The transform alone, with no signs, on each part of each of [n, dim]."""
    size = rows.shape[1] & -rows.shape[1]
    parts = rows.reshape(-1, size) * np.float32(size**-0.5)
    return np.stack(_mix(list(parts.T)), axis=1).reshape(rows.shape)


def hadamard(vectors: list[Value]) -> list[Value]:
    """As `plain_hadamard`, to the bit."""
    size = len(vectors) & -len(vectors)
    mixed = [_mix_lanes(x * float(np.float32((size * LANES) ** -0.5))) for x in vectors]
    return [x for at in range(0, len(mixed), size) for x in _mix(mixed[at : at + size])]


def _mix_lanes(x: Value) -> Value:
    """The butterflies that lie within a vector."""
    for step in (1, 2, 4):
        flips = constant([-1.0 if lane & step else 1.0 for lane in range(LANES)])
        x = x.pick(lane ^ step for lane in range(LANES)) + x * flips
    return x


def _mix(parts: Sequence[_Part]) -> list[_Part]:
    """The transform itself, on anything that can be added."""
    x, step = list(parts), 1
    while len(x) % (2 * step) == 0:
        x = [x[i - step] - x[i] if i & step else x[i] + x[i + step] for i in range(len(x))]
        step *= 2
    if (odd := len(x) // step) == 1:
        return x

    def hartley(i: int) -> _Part:
        angles = (2 * math.pi * (i // step) * j / odd for j in range(odd))
        weights = (float(np.float32(math.cos(angle) + math.sin(angle))) for angle in angles)
        terms: list[_Part] = list(map(operator.mul, x[i % step :: step], weights))
        return functools.reduce(operator.add, terms)

    return [hartley(i) for i in range(len(x))]
