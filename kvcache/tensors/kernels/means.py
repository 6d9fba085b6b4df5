"""The mean of a calibrated row: taking it off before rounding, and giving it back in attention.

A calibrated row is stored as `(row - mean) × scale`. A key's mean turns with its position, as RoPE
turns the key, so each of its channels is a cosine of the position. An angle is an int32 in which
2³² is a whole turn, so it wraps round by itself and is as precise at any position.

Only a few pairs of channels are *followed* to the position. The others, which turn slowly or have
little mean, take one value for each `BLOCK` of positions. That is what keeps decoding quick.
"""

import math
import operator
from enum import IntEnum

from kvcache.tensors.kernels.packed import RowType, pitch
from kvcache.tensors.kernels.schedule import FIRST
from kvcache.tensors.kernels.simd import (
    F32,
    I8,
    I32,
    I64,
    LANES,
    MOST_LANES,
    Operand,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    target,
    temporary,
    when,
    where,
)
from kvcache.tensors.kernels.team import Team
from kvcache.tensors.kernels.vector_math import (
    PIECE,
    join,
    load_floats,
    padded,
    pieces,
    reduce_each,
    store_floats,
    zero,
)

BLOCK = 64

_QUARTER_TURN = 1 << 30
_SINE = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6)]
_SPAN = 4 * BLOCK  # positions that decode works out together, so that little of it has to wait
_KEPT_SPANS = 16  # one for each of the tokens that may share a tile


class Field(IntEnum):
    """The lines of a head's table of channels. The last three hold int32."""

    SCALE, FIRST_MEAN, AMPLITUDE, SPEED, PHASE, POSITION_MASK = range(6)


class PairField(IntEnum):
    """The lines of a head's table of pairs, the followed ones first. The last three hold int32."""

    REAL, IMAGINARY, SPEED, X, Y = range(5)


def followed_pairs(dim: int) -> int:
    return padded(dim, 128) // 8


def pair_count(dim: int) -> int:
    return padded(dim, 2 * MOST_LANES) // 2


def cosine(angle: Value) -> Value:
    """Within 10⁻⁶."""
    turns = 0.25 - abs(angle.to(F32) * 2.0**-32)
    square, series = turns * turns, constant(_SINE[-1])
    for coefficient in reversed(_SINE[:-1]):
        series = fma(series, square, coefficient)
    return series * turns


def sine(angle: Value) -> Value:
    return cosine(angle - _QUARTER_TURN)


class Channels:
    """One KV head's part of a table, float32 [kv_heads, `Field`, padded channels]."""

    def __init__(self, table: Pointer, head: Value) -> None:
        self._width = table.shape[2]
        self._lines = table + head * len(Field) * self._width

    def get(self, field: Field, at: Operand) -> Value:
        line = self._lines + (self._width * int(field) + at)
        return (line.cast(I32) if field >= Field.SPEED else line).load()

    def mean(self, position: Value, at: Operand) -> Value:
        """Of the channels from `at` on, for any token but the first."""
        held = self.get(Field.POSITION_MASK, at) & position.to(I32)
        angle = held * self.get(Field.SPEED, at) + self.get(Field.PHASE, at)
        return self.get(Field.AMPLITUDE, at) * cosine(angle)


def centre(dim: int, rows: Pointer, positions: Pointer, table: Pointer, out: Pointer) -> None:
    """Fill `out` with what is stored of `rows`, [tokens, kv_heads, dim], before it is rounded."""
    heads = rows.shape[1]
    for row in loop(0, rows.shape[0] * heads):
        channels, position = Channels(table, row % heads), positions[row // heads]
        for piece, width in pieces(dim):
            start, centred = row * dim + piece * PIECE, []
            for part, x in enumerate(load_floats(rows + start, width)):
                at = piece * PIECE + part * LANES
                first, later = channels.get(Field.FIRST_MEAN, at), channels.mean(position, at)
                mean = where(position.equals(FIRST), first, later)
                centred.append((x - mean) * channels.get(Field.SCALE, at))
            store_floats(out + start, iter(centred), width)


def add_to_keys(
    keys: RowType,
    table: Pointer,
    positions: Pointer,
    kv_head: Value,
    first: Value,
    count: Value,
    tile: Pointer,
) -> None:
    """For prefill: add their means to a tile of unpacked keys, in the basis that they are in."""
    channels, starts = Channels(table, kv_head), range(0, keys.dim, LANES)
    means = temporary(padded(keys.dim))
    for key in loop(0, count):
        for at in loop(0, keys.dim, LANES):
            mean = channels.mean(positions[first + key], at)
            (means + at).store(mean * channels.get(Field.SCALE, at))
        rotated = keys.format.rotate([(means + at).load() for at in starts])
        for start, mean in zip(starts, rotated, strict=True):
            place = tile + key * pitch(keys.dim) + start
            place.store(place.load() + mean)


class MeanScores:
    """For decode: adds to each score the product of the query and the key's mean.

    Take a pair of channels as one complex number. The product is then the real part of the sum of
    `z × exp(i × speed × position)`, where `z` is the mean times the query's conjugate.

    `products` is each query's `z`, [tokens, heads, 2, pairs], as at the middle of block 0. `waves`
    is [kv_heads, followed pairs, 2, BLOCK / 2]: the cosine and sine of how far a pair has turned
    from the middle of a block to each position in its second half.
    """

    def __init__(
        self, size: int, positions: Pointer, products: Pointer, pairs: Pointer, waves: Pointer
    ) -> None:
        self._positions, self._products = positions, products
        self._pairs, self._waves = pairs, waves
        self._size = (_SPAN << (size - 1).bit_length()) + MOST_LANES
        self._spans = temporary(_KEPT_SPANS * self._size + MOST_LANES).aligned()
        self._labels = temporary(_KEPT_SPANS * 2, I64)  # each one's query and first position
        for at in loop(0, _KEPT_SPANS * 2):
            self._labels[at] = -1

    def __call__(self, team: Team, token: Value, head: Value, tile: Value, count: Value) -> None:
        """Keys at consecutive positions lie in two spans at most. Others are taken one by one."""
        positions = self._positions + tile
        in_a_row = _are_consecutive(positions, count)
        edge = minimum(_SPAN - positions[0] % _SPAN, count)
        for run in loop(0, where(in_a_row, (edge < count).to(I64, signed=False) + 1, count)):
            start = where(in_a_row, run * edge, run)
            stop = where(in_a_row, maximum(edge, run * count), run + 1)
            span = self._span(team, token, head, positions[start] & -_SPAN)
            added = span + positions[start] % _SPAN * team.stride
            scores, used = team.scores + start * team.stride, (stop - start) * team.stride
            for at in loop(0, whole := used & -team.lanes, team.lanes):
                (scores + at).store((scores + at).load(team.lanes) + (added + at).load(team.lanes))
            for at in loop(whole, used):
                scores[at] += added[at]

    def _span(self, team: Team, token: Value, head: Value, base: Value) -> Pointer:
        """[position, head] for the span that starts at `base`. It is kept for the next tiles."""
        heads, slot = self._products.shape[1], token % _KEPT_SPANS
        span, label = self._spans + slot * self._size, self._labels + slot * 2
        query = token * heads + head
        is_kept = label[0].equals(query) & label[1].equals(base)
        with when(is_kept.equals(0)):
            label[0], label[1] = query, base
            kv_head = head // (heads // self._pairs.shape[0])
            size = team.size * (2 * followed_pairs(team.key_dim) + MOST_LANES)
            turned = temporary(_SPAN // BLOCK * size + MOST_LANES).aligned()
            for block in loop(0, _SPAN // BLOCK):
                self._turn(team, query, kv_head, base + block * BLOCK, turned + block * size)
            for block in loop(0, _SPAN // BLOCK):
                self._fill(
                    span + block * (BLOCK * team.stride), team, kv_head, turned + block * size
                )
        return span

    def _turn(self, team: Team, query: Value, kv_head: Value, base: Value, turned: Pointer) -> None:
        """Fill `turned` with the products at the middle of the block that starts at `base`.

        It gets [head, 2, followed pairs], and then for each head the sum over the other pairs.
        """
        lanes, count, followed = team.lanes, pair_count(team.key_dim), followed_pairs(team.key_dim)
        speeds = (self._pairs + (kv_head * len(PairField) + int(PairField.SPEED)) * count).cast(I32)
        sums = [zero(lanes)] * team.size
        for at in range(0, count, lanes):
            angle = (speeds + at).load(lanes) * base.to(I32)
            cos, sin = cosine(angle), sine(angle)
            for head in range(team.size):
                product = self._products + ((query + head) * 2 * count + at)
                real, imaginary = product.load(lanes), (product + count).load(lanes)
                if at < followed:
                    place = turned + (head * 2 * followed + at)
                    place.store(fma(real, cos, imaginary * (0.0 - sin)))
                    (place + followed).store(fma(real, sin, imaginary * cos))
                else:
                    sums[head] = fma(real, cos, fma(imaginary, 0.0 - sin, sums[head]))
        (turned + team.size * 2 * followed).store(reduce_each(operator.add, sums))

    def _fill(self, block: Pointer, team: Team, kv_head: Value, turned: Pointer) -> None:
        """A cosine is even and a sine is odd, so one pair of sums serves both halves."""
        lanes, followed, half = team.lanes, followed_pairs(team.key_dim), BLOCK // 2
        waves = self._waves + kv_head * followed * BLOCK
        held = [turned[team.size * 2 * followed + head].spread(lanes) for head in range(team.size)]
        together = max(min(target.registers // 2 // (2 * team.size), half // lanes), 1)
        together = 1 << together.bit_length() - 1
        for first in loop(0, half, together * lanes):
            starts = [first + part * lanes for part in range(together)]
            even = [[Variable(each) for each in held] for _ in starts]
            odd = [[Variable(zero(lanes)) for _ in held] for _ in starts]
            for pair in loop(0, followed):
                for line, sums in enumerate((even, odd)):
                    wave = waves + (pair * BLOCK + line * half)
                    for at, totals in zip(starts, sums, strict=True):
                        for head, total in enumerate(totals):
                            factor = turned[pair + (head * 2 + line) * followed]
                            total.value = fma((wave + at).load(lanes), factor, total.value)
            for at, evens, odds in zip(starts, even, odd, strict=True):
                parts = [(e.value, o.value) for e, o in zip(evens, odds, strict=True)]
                later = _by_position([e - o for e, o in parts], team.stride)
                backwards = [(e + o).pick(reversed(range(lanes))) for e, o in parts]
                earlier = _by_position(backwards, team.stride)
                (block + (half + at) * team.stride).store(later)
                (block + (half - lanes - at) * team.stride).store(earlier)


def _are_consecutive(positions: Pointer, count: Value) -> Value:
    gaps, whole = Variable(constant(0, I64, LANES)), count & -LANES
    expected = Variable(constant(list(range(LANES)), I64) + positions[0])
    for at in loop(0, whole, LANES):
        gaps.value |= (positions + at).load() ^ expected.value
        expected.value += LANES
    for at in loop(whole, count):
        gaps.value |= positions[at] ^ positions[0] + at
    return (gaps.value > 0).view(I8).equals(0)


def _by_position(heads: list[Value], stride: int) -> Value:
    """Interleave vectors of positions, as a team's scores lie."""
    level, lanes = heads + heads[-1:] * (stride - len(heads)), heads[0].lanes
    halves = [
        [at + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for at in (0, lanes // 2)
    ]
    for _ in range(stride.bit_length() - 1):
        pairs = zip(level[: stride // 2], level[stride // 2 :], strict=True)
        level = [a.pick(half, b) for a, b in pairs for half in halves]
    return join(level)
