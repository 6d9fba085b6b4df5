"""Queries and softmax weights as 16-bit integers: the factors that a row's codes are multiplied by.

An integer counts a *unit*, which the largest number of a small group sets. That rounding adds less
than a hundredth of the error that the rows' format has already. Where one number dwarfs the rest
it could add more, so there a second *term* holds what the first left over, in a finer unit.
"""

import functools
import operator
from typing import NamedTuple

from kvcache.tensors.kernels.integer_math import dot_pairs
from kvcache.tensors.kernels.integer_rows import PAIRS, Codes, UnpackedCodes, blocks_in, key_order
from kvcache.tensors.kernels.packed import RowType
from kvcache.tensors.kernels.simd import (
    F32,
    I16,
    I32,
    I64,
    LANES,
    MOST_LANES,
    NEVER,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    loop,
    maximum,
    target,
    when,
    where,
)
from kvcache.tensors.kernels.team import LARGEST, TILE
from kvcache.tensors.kernels.vector_math import (
    PIECE,
    across,
    any_lane,
    join,
    load_floats,
    sqrt,
    zero,
)

_MOST_UNITS = 32767.0
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_MOST_LOSS = 5e-5  # half of what attention may always be off by
_TINY = 27 << 23  # the bits of 2^-100; the unit of a smaller peak could not be inverted


class Factors(NamedTuple):
    """One term of a team's factors, for one piece of the rows."""

    pairs: Pointer
    """Two integers in each int32: [head, pair] for queries, and [pair, head] for weights."""
    units: Pointer
    """[head]: what a sum of 1 stands for."""
    origins: Pointer
    """[head]: what a sum starts from, so that a format's `zero_point` counts as 0."""


class Queries:
    """A team's queries. Each piece has its own unit, so a large channel coarsens only 31 others."""

    def __init__(self, keys: RowType, heads: int, memory: Pointer) -> None:
        self._keys, self._heads, self._pieces = keys, heads, keys.dim // PIECE
        self._outliers, self._memory = memory.cast(I32), memory + 1

    @staticmethod
    def memory_size(heads: int, dim: int) -> int:
        return 1 + 2 * (dim // PIECE) * heads * (PAIRS + 2)

    @property
    def have_outliers(self) -> Value:
        """Whether most values of any query are so far below its peaks that one term is too few."""
        return self._outliers[0] > 0

    def round(self, queries: Pointer, pitch: int) -> None:
        self._outliers[0] = 0
        for head in loop(0, self._heads):
            query, squares = queries + head * pitch, Variable(zero())
            for piece in loop(0, self._pieces):
                parts = list(load_floats(query + piece * PIECE, PIECE))
                peak = across(_largest, _largest(*map(abs, parts)))
                squares.value += peak * peak
                self._round_piece(join(parts), _unit_for(peak)[0], head, piece)
            bar, small = sqrt(squares.value / self._pieces) / 16, Variable(constant(0, I32, LANES))
            for at in loop(0, self._keys.dim, LANES):
                small.value += (abs((query + at).load()) < bar).to(I32, signed=False)
            with when(across(operator.add, small.value)[0] > self._keys.dim // 2):
                self._outliers[0] = 1

    def factors(self, term: Value, piece: Value) -> Factors:
        pairs = self._memory + (term * self._pieces + piece) * (self._heads * (PAIRS + 2))
        units = pairs + self._heads * PAIRS
        return Factors(pairs.cast(I32), units, (units + self._heads).cast(I32))

    def _round_piece(self, values: Value, unit: Value, head: Value, piece: Value) -> None:
        rest = Variable(values.pick(key_order(self._keys)))
        for term in loop(0, 2):
            factors, counts = self.factors(term, piece), _rounded(rest.value, unit).to(I16)
            (factors.pairs + head * PAIRS).store(counts)
            factors.units[head] = _worth(unit, term, self._keys)
            total = across(operator.add, counts.to(I32))[0]
            factors.origins[head] = total * -self._keys.format.zero_point
            rest.value = _left_over(rest.value, unit)


class Weights:
    """A team's softmax weights for one tile. They lie as [key, head], as its scores do.

    The values' scales are multiplied into them, so each block of a row has weights of its own, with
    a unit for each head. Their *mass* is the sum of their sizes, and the *loss* is how much of it
    the rounding took away. Beside an attention sink, all the other weights may round to nothing.
    """

    def __init__(self, values: RowType, stride: int, memory: Pointer, workspace: Pointer) -> None:
        """The `memory` lasts from tile to tile. Teams may share the `workspace`."""
        self._values, self._blocks, self._stride = values, blocks_in(values), stride
        line = self._blocks * MOST_LANES  # a vector for each block
        self._all_mass, self._all_loss = memory, memory + line
        self._peaks, self._masses, self._losses, self._worths, self._origins, self._floats = (
            workspace + i * line for i in range(6)
        )
        self._pairs = (self._floats + self._blocks * TILE * stride).cast(I32)

    @staticmethod
    def memory_size(dim: int) -> int:
        return 2 * (dim // PIECE) * MOST_LANES

    @staticmethod
    def workspace_size(dim: int) -> int:
        return dim // PIECE * (5 * MOST_LANES + TILE * LARGEST * 3 // 2)

    def begin(self) -> None:
        for at in loop(0, 2 * self._blocks * MOST_LANES, target.lanes):
            (self._all_mass + at).store(zero(target.lanes))

    def scale(self, weights: Pointer, values: Codes | UnpackedCodes) -> None:
        """Take a tile's `weights`, multiply them by its scales, and measure them."""
        lanes, stride = target.lanes, self._stride
        for block in loop(0, self._blocks):
            peaks, masses = Variable(zero(lanes)), Variable(zero(lanes))
            for key in loop(0, values.length, lanes):
                scales, sizes = values.scales(key, block), []
                for at in range(0, lanes * stride, lanes):
                    own = scales.pick((at + lane) // stride for lane in range(lanes))
                    scaled = (weights + key * stride + at).load(lanes) * own
                    (self._floats + (block * TILE + key) * stride + at).store(scaled)
                    sizes.append(abs(scaled))
                peaks.value = _largest(*sizes, peaks.value)
                masses.value += functools.reduce(operator.add, sizes)
            (self._peaks + block * lanes).store(across(_largest, peaks.value, stride))
            (self._masses + block * lanes).store(across(operator.add, masses.value, stride))

    def round(self, keys: Value, fade: Value) -> Value:
        """Make the first term, and return how many the tile needs.

        One is enough while the loss of all the tiles so far is within `_MOST_LOSS` of their mass.
        With codes of 8 bits, the noise that a large unit brings counts too.
        """
        lanes = target.lanes
        noise = 4 / _MOST_UNITS if self._values.format.code_bits == 8 else 0.0
        is_coarse = Variable(NEVER.spread(lanes))
        for block in loop(0, self._blocks):
            at = block * lanes
            peak, mass = (self._peaks + at).load(lanes), (self._masses + at).load(lanes)
            kept = self._round_block(block, keys, _unit_for(peak), constant(0, I64))
            (self._losses + at).store(loss := mass - kept)
            (self._all_mass + at).store(mass := fma((self._all_mass + at).load(lanes), fade, mass))
            (self._all_loss + at).store(loss := fma((self._all_loss + at).load(lanes), fade, loss))
            is_coarse.value |= fma(peak, noise, abs(loss)) > mass * _MOST_LOSS
        return where(any_lane(is_coarse.value), 2, constant(1, I64))

    def round_the_rest(self, keys: Value) -> None:
        """Make the second term in place of the first. It gives back the tile's loss."""
        lanes = target.lanes
        for block in loop(0, self._blocks):
            unit = _unit_for((self._peaks + block * lanes).load(lanes))
            floats, loss = (
                self._floats + block * (TILE * self._stride),
                self._all_loss + block * lanes,
            )
            for at in loop(0, keys * self._stride, lanes):
                (floats + at).store(_left_over((floats + at).load(lanes), unit))
            self._round_block(block, keys, unit, constant(1, I64))
            loss.store(loss.load(lanes) - (self._losses + block * lanes).load(lanes))

    def factors(self, piece: Value) -> Factors:
        block = piece % self._blocks
        pairs, at = self._pairs + block * (TILE * self._stride // 2), block * target.lanes
        return Factors(pairs, self._worths + at, (self._origins + at).cast(I32))

    def _round_block(self, block: Value, keys: Value, unit: Value, term: Value) -> Value:
        """Pair each weight with that of the key half the `keys` on. Return the mass kept."""
        lanes, half = target.lanes, keys // 2 * self._stride
        floats, factors = self._floats + block * (TILE * self._stride), self.factors(block)
        total, kept = (Variable(constant(0, I32, lanes)) for _ in range(2))
        ones = constant(1, I16, 2 * lanes)
        for at in loop(0, half, lanes):
            low, high = (_rounded((floats + at + on).load(lanes), unit) for on in (0, half))
            (factors.pairs + at).store(pairs := (low & 0xFFFF | high << 16).view(I16))
            total.value += dot_pairs(pairs, ones)
            kept.value += dot_pairs(maximum(pairs, 0 - pairs), ones)
        factors.units.store(_worth(unit, term, self._values))
        origins = across(operator.add, total.value, self._stride) * -self._values.format.zero_point
        factors.origins.store(origins)
        return across(operator.add, kept.value, self._stride).to(F32) * unit


def _largest(*sizes: Value) -> Value:
    """The greatest of floats that are not negative. They order like their bits, with NaN on top."""
    return functools.reduce(maximum, (size.view(I32) for size in sizes)).view(F32)


def _unit_for(peak: Value) -> Value:
    """The finest unit in which numbers up to `peak` fit."""
    return maximum(peak.view(I32), _TINY).view(F32) * (1 / _MOST_UNITS)


def _rounded(x: Value, unit: Value) -> Value:
    """The nearest number of units, in the low 16 bits of an int32."""
    return fma(x, 1.0 / unit, _ROUNDER).view(I32)


def _left_over(x: Value, unit: Value) -> Value:
    """What `_rounded` loses, magnified so that it can be rounded with the same unit."""
    return fma(_ROUNDER - _rounded(x, unit).view(F32), unit, x) * _MOST_UNITS


def _worth(unit: Value, term: Value, rows: RowType) -> Value:
    """What a product of 1 stands for in the first term, or in the second, which was magnified."""
    return (
        unit * where(term > 0, 1 / _MOST_UNITS, constant(1.0)) * rows.format.scale_factor(rows.dim)
    )
