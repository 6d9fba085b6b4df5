"""Read a tile of quantised rows as 16-bit integers.

Most quantised formats store a value as a small integer, its *code*, times a scale that a block of
values shares. `dot_pairs` multiplies integers two by two and adds each two products, so the codes
are put in *pairs* of those that a sum runs over:

    keys      a pair is two values of one key;   a vector has that pair of many keys
    values    a pair is one value of two keys;   a vector has many values of those keys

The cheapest shuffles leave a piece's values out of order, so queries and sums are ordered to match.
"""

from collections.abc import Iterator

from kvcache.tensors.kernels.integer_math import (
    even_and_odd_bytes,
    has_integer_products,
    interleave,
    interleave_words,
    levels_of,
)
from kvcache.tensors.kernels.packed import HeadRows, RowType
from kvcache.tensors.kernels.simd import I16, I32, LANES, Pointer, Value, constant, loop, target
from kvcache.tensors.kernels.team import TILE
from kvcache.tensors.kernels.vector_math import PIECE, from_half, join

PAIRS = PIECE // 2
"""In one piece of a key."""


def is_integer(rows: RowType) -> bool:
    """Whether these rows are multiplied as integers, on the processor that is compiled for."""
    return rows.format.code_bits > 0 and not rows.as_floats and has_integer_products()


def blocks_in(rows: RowType) -> int:
    """How many scales a row has."""
    return 1 if rows.format.has_one_scale else rows.dim // PIECE


def key_order(keys: RowType) -> list[int]:
    """The values of a piece, in the order of `Codes.key_pairs`."""
    fours = list(range(0, PIECE, 4))
    if keys.format.code_bits == 4:  # a byte has the values `j` and `j + 16`
        fours.sort(key=lambda first: first % 16)
    return [first + at for first in fours for at in (0, 2, 1, 3)]


def value_order(values: RowType) -> list[int]:
    """The values of a piece, in the order of `Codes.value_pairs`."""
    eights = [0, 8, 16, 24] if values.format.code_bits == 4 else [0, 16, 8, 24]
    vectors = [eights[:2], eights[2:]] if target.lanes == LANES else [eights]
    return [
        first + at for own in vectors for odd in (0, 1) for first in own for at in range(odd, 8, 2)
    ]


class Codes:
    """The `count` rows from the token `first` on, unpacked in registers each time they are read.

    `length` rounds that count up to an even number of vectors, with copies of the last row.
    """

    def __init__(self, rows: HeadRows, first: Value, count: Value) -> None:
        self.rows, self._format = rows, rows.kind.format
        self._row = rows.located(first, TILE, stop=first + count)
        self.length = count + (2 * target.lanes - 1) & -2 * target.lanes

    def scales(self, key: Value, piece: Value) -> Value:
        """The stored scales of a vector of keys, from `key` on."""
        halves = constant(0, I16, target.lanes)
        for lane in range(target.lanes):
            halves = halves.replaced(lane, self._format.stored_scale(self._row(key + lane), piece))
        return from_half(halves)

    def key_pairs(self, key: Value, piece: Value) -> Iterator[Value]:
        """Each of a piece's pairs, for a vector of keys from `key` on. This is a transposition."""
        rows = [self._stored(key + lane, piece).view(I32) for lane in range(target.lanes)]
        for at in range(0, rows[0].lanes, 4):
            a, b, c, d = (join([x.pick(range(at, at + 4)) for x in rows[i::4]]) for i in range(4))
            for evens, odds in zip(interleave(a, c), interleave(b, d), strict=True):
                for fours in interleave(evens, odds):  # the same four bytes of every key
                    yield from self._widened(fours)
                    if self._format.code_bits == 4:
                        yield from self._widened(fours.view(I16) >> 4)

    def value_pairs(self, key: Value, piece: Value) -> list[Value]:
        """A piece of the value of `key`, paired with that of the key half the `length` on."""
        a, b = (self._stored(each, piece).view(I16) for each in (key, key + self.length // 2))
        if self._format.code_bits == 4:
            halves = [both := interleave_words(a, b), both >> 4]
        else:
            halves = interleave(a, b)
        vectors = halves if target.lanes == LANES else [join(halves)]
        return [pairs for vector in vectors for pairs in self._widened(vector)]

    def _stored(self, key: Value, piece: Value) -> Value:
        return self._format.codes(self._row(key), piece)

    def _widened(self, x: Value) -> list[Value]:
        """The codes in the even bytes and those in the odd ones. Of nibbles, the low one counts."""
        if self._format.zero_point:
            return [x.view(I16) & 15, x.view(I16) >> 8 & 15]
        levels = self._format.nibble_levels
        return even_and_odd_bytes(levels_of(levels, x) if levels else x)


class UnpackedCodes:
    """`Codes` that are unpacked once, into scratch memory, to be read many times."""

    def __init__(self, codes: Codes, memory: Pointer, are_keys: bool) -> None:
        self.rows, self.length, lanes = codes.rows, codes.length, target.lanes
        self._pieces, self._blocks = self.rows.kind.dim // PIECE, blocks_in(self.rows.kind)
        self._scales, self._pairs = memory, memory.cast(I32) + self._blocks * TILE
        for key in loop(0, self.length, lanes):
            for block in loop(0, self._blocks):
                (self._scales + block * TILE + key).store(codes.scales(key, block))
        if are_keys:
            for key in loop(0, self.length, lanes):
                for piece in loop(0, self._pieces):
                    for pair, vector in enumerate(codes.key_pairs(key, piece)):
                        (self._key_place(key, piece) + pair * lanes).store(vector)
        else:
            for key in loop(0, self.length // 2):
                for piece in loop(0, self._pieces):
                    self._value_place(key, piece).store(join(codes.value_pairs(key, piece)))

    def scales(self, key: Value, piece: Value) -> Value:
        return (self._scales + piece % self._blocks * TILE + key).load(target.lanes)

    def key_pairs(self, key: Value, piece: Value) -> Iterator[Value]:
        place = self._key_place(key, piece)
        return ((place + pair * target.lanes).load(target.lanes) for pair in range(PAIRS))

    def value_pairs(self, key: Value, piece: Value) -> list[Value]:
        place = self._value_place(key, piece)
        return [(place + at).load(target.lanes) for at in range(0, PIECE, target.lanes)]

    def _key_place(self, key: Value, piece: Value) -> Pointer:
        return self._pairs + (key * self._pieces + piece * target.lanes) * PAIRS

    def _value_place(self, key: Value, piece: Value) -> Pointer:
        return self._pairs + (piece * (TILE // 2) + key) * PIECE
