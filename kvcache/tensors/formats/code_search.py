"""Choose better codes for a calibrated tq4 or tq3 row than the nearest. The format stays as it is.

Two things are free to choose:

- The scale at which the row meets the levels. Eight are tried at once, one in each lane.
- Which way the error points. Queries lie mostly in a few *directions*, and an error at right angles
  to those changes no score. So each coordinate is rounded to make up for what the earlier ones have
  left along them, as GPTQ does for weights.

With the directions as the columns of `U`, the cost of an error `e` is `|e|² + |Uᵀe|²`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from kvcache.tensors.formats import blocks
from kvcache.tensors.formats.turboquant import TurboQuant
from kvcache.tensors.kernels.means import cosine, sine
from kvcache.tensors.kernels.simd import (
    I32,
    I64,
    LANES,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    temporary,
    where,
)
from kvcache.tensors.kernels.vector_math import (
    PIECE,
    across,
    copysign,
    load_floats,
    sqrt,
    to_half,
    transposed,
    zero,
)

DIRECTIONS = LANES
_GAINS = [0.82, 0.87, 0.92, 0.96, 1.0, 1.05, 1.1, 1.16]


def search(
    format: TurboQuant, dim: int, rows: Pointer, packed: Pointer, *steering: Pointer
) -> Value:
    """Pack `rows`, [tokens, kv_heads, dim]. Return the bits of the greatest magnitude, as `write`.

    Keys have `steering`: the tokens' positions, each channel's speed as an int32 angle, and the
    directions at position 0, [kv_heads, DIRECTIONS, 2, dim], each also turned by a right angle.
    """
    heads, length = rows.shape[1], format.unit * math.sqrt(dim)
    row, tried = temporary(dim), temporary(dim * LANES)
    feedback = _Feedback(format, dim, *steering) if steering else None
    largest = Variable(constant(0, I32, LANES))
    for number in loop(0, rows.shape[0] * heads):
        given = list(load_floats(rows + number * dim, dim))
        rotated = format.rotate(given)
        norm = sqrt(across(operator.add, _dot(rotated, rotated)))
        factor = length / where(norm > 0.0, norm, 1.0)
        for part, x in enumerate(rotated):
            (row + part * LANES).store(x * factor)
        if feedback:
            feedback.prepare(number // heads, number % heads)
        best, stretch = _try_gains(format, dim, row, tried, feedback)

        for at in loop(0, dim):
            row[at] = tried[at * LANES + best]
        place, stored = packed + number * format.row_bytes(dim), norm * stretch
        place.store(to_half(stored)[0])
        for piece in loop(0, dim // PIECE):
            levels = load_floats(row + piece * PIECE, PIECE)
            codes = [blocks.nearest(format.levels, x) for x in levels]
            format.pack(codes, place + 2 + piece * (4 * format.bits))
        magnitudes = (abs(x).view(I32) for x in (*given, stored))
        largest.value = functools.reduce(maximum, magnitudes, largest.value)
    return across(maximum, largest.value)[0]


class _Feedback:
    """For each coordinate, its share in each direction, and how it should answer an error there."""

    def __init__(
        self, format: TurboQuant, dim: int, positions: Pointer, speeds: Pointer, table: Pointer
    ) -> None:
        self._format, self._dim = format, dim
        self._positions, self._speeds, self._table = positions, speeds, table
        self.shares, self.answers = temporary(dim * LANES), temporary(dim * LANES)

    def prepare(self, token: Value, head: Value) -> None:
        """Turn the directions to the token's position, and into the format's basis."""
        dim, starts = self._dim, range(0, self._dim, LANES)
        cos, sin, turned = temporary(dim), temporary(dim), temporary(DIRECTIONS * dim)
        for at in loop(0, dim, LANES):
            angle = (self._speeds + at).load() * maximum(self._positions[token], 0).to(I32)
            (cos + at).store(cosine(angle))
            (sin + at).store(sine(angle))
        for direction in loop(0, DIRECTIONS):
            own = self._table + (head * DIRECTIONS + direction) * 2 * dim
            lines = [[(line + n).load() for line in (own, own + dim, cos, sin)] for n in starts]
            vectors = self._format.rotate([fma(x, c, y * s) for x, y, c, s in lines])
            for start, x in zip(starts, vectors, strict=True):
                (turned + direction * dim + start).store(x)
        for at in loop(0, dim, LANES):
            square = transposed([(turned + n * dim + at).load() for n in range(DIRECTIONS)])
            for n, x in enumerate(square):
                (self.shares + (at + n) * LANES).store(x)
        self._solve()

    def _solve(self) -> None:
        """A coordinate answers with its part of the cheapest way for it and the later ones to.

        That takes the inverse of `I + UᵀU` over those coordinates. Going backwards, each adds one
        row to `U`, so the Sherman-Morrison formula updates the inverse.
        """
        unit = [[float(i == j) for j in range(LANES)] for i in range(DIRECTIONS)]
        inverse = [Variable(constant(line)) for line in unit]
        for done in loop(0, self._dim):
            at = (self._dim - 1 - done) * LANES
            share = self.shares + at
            product = _dot([line.value for line in inverse], (share[n] for n in range(LANES)))
            answer = product / (across(operator.add, product * share.load()) + 1.0)
            (self.answers + at).store(answer)
            for n, line in enumerate(inverse):
                line.value -= product * answer.pick([n] * LANES)


def _try_gains(
    format: TurboQuant, dim: int, row: Pointer, tried: Pointer, feedback: _Feedback | None
) -> tuple[Value, Value]:
    """Fill `tried`, [dim, gains], with levels. Give the best lane, and the factor for its norm."""
    gains, directions = constant(_GAINS), range(DIRECTIONS if feedback else 0)
    errors = [Variable(zero()) for _ in directions]  # along each direction
    along, cross, own = Variable(zero()), Variable(zero()), Variable(zero())
    for at in loop(0, dim):
        aim = wanted = gains * row[at]
        if feedback:
            answers = (feedback.answers[at * LANES + n] for n in directions)
            aim = wanted + _dot([each.value for each in errors], answers)
        (tried + at * LANES).store(level := _nearest_level(format.levels, aim))
        cross.value, own.value = fma(level, row[at], cross.value), fma(level, level, own.value)
        if feedback:
            shares = feedback.shares + at * LANES
            along.value = fma(shares.load(), row[at], along.value)
            for n, each in enumerate(errors):
                each.value = fma(wanted - level, shares[n], each.value)

    # The products of the row and the levels, with the directions counted as in the cost.
    row_row, row_levels, levels_levels = zero() + format.unit**2 * dim, cross.value, own.value
    for n, error in enumerate(errors):
        exact = along.value.pick([n] * LANES)
        rounded = exact * gains - error.value
        row_row, row_levels = fma(exact, exact, row_row), fma(exact, rounded, row_levels)
        levels_levels = fma(rounded, rounded, levels_levels)
    stretch = sqrt(row_row / levels_levels)  # which keeps the row's length
    fit = row_levels * stretch
    lanes = constant(list(range(LANES)), I32)
    best = across(minimum, where(fit >= across(maximum, fit), lanes, LANES - 1))[0]
    return best.to(I64), stretch[best]


def _nearest_level(levels: Sequence[float], x: Value) -> Value:
    """The levels are symmetric, so a binary search among the positive ones is enough."""

    def among(some: Sequence[float]) -> Value:
        if len(some) == 1:
            return constant(float(some[0]), lanes=LANES)
        low, high = some[: len(some) // 2], some[len(some) // 2 :]
        return where(abs(x) < (low[-1] + high[0]) / 2, among(low), among(high))

    return copysign(among(levels[len(levels) // 2 :]), x)


def _dot(left: Iterable[Value], right: Iterable[Value]) -> Value:
    """The products are added as a tree, so that few wait for each other."""
    terms: list[Value] = list(itertools.starmap(operator.mul, zip(left, right, strict=True)))
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] + terms[1]]
    return terms[0]
