"""The running softmax of a *team*: query heads of one token that share a KV head."""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from kvcache.tensors.kernels.packed import HeadRows, RowType, UnpackedRows, cap_scores
from kvcache.tensors.kernels.simd import (
    F32,
    I64,
    MOST_LANES,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    loop,
    maximum,
    target,
)
from kvcache.tensors.kernels.vector_math import (
    LOWEST,
    PIECE,
    across,
    exp,
    join,
    load_floats,
    padded,
    pieces,
    reduce_each,
    store_floats,
    zero,
)

TILE = 64  # keys at most, whose scores are found before their values are read
LARGEST = 8  # heads, for which there are registers
_UNROLLED = 4  # vectors of scores at once, since each step of `exp` waits for the one before
_LONG_ROW = 512  # bytes; memory is slow to deliver several such rows side by side


def size_for(group: int) -> int:
    """How many of the `group` query heads of a KV head go together."""
    return max(size for size in range(1, LARGEST + 1) if group % size == 0)


def tile_for(keys: RowType) -> int:
    """Fewer if rows are long, so that a tile and the prefetched one fit the nearest cache."""
    return TILE if keys.format.row_bytes(keys.dim) < _LONG_ROW else TILE // 2


def memory_size(size: int, key_dim: int, value_dim: int) -> int:
    rows = size * (padded(key_dim, MOST_LANES) + padded(value_dim, MOST_LANES))
    return rows + _stride(size) * TILE + (3 + _UNROLLED) * MOST_LANES


def _stride(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Column(NamedTuple):
    """One vector of a row: a `part` of the `piece` that has `width` values."""

    piece: Value
    width: int
    part: int


class Team:
    """Scores lie as [key, head], with the heads padded to a power of two.

    So lane `i` of any vector of scores belongs to head `i % stride`, and the softmax needs almost
    no work across lanes. While rows are read, memory is asked for the `upcoming` ones.
    """

    def __init__(self, size: int, key_dim: int, value_dim: int, tile: int, memory: Pointer) -> None:
        self.size, self.key_dim, self.value_dim, self.tile = size, key_dim, value_dim, tile
        self.lanes, self.stride = target.lanes, _stride(size)
        self.key_pitch, self.value_pitch = (padded(d, MOST_LANES) for d in (key_dim, value_dim))
        self.peak, self.total, self.fade = (memory + i * MOST_LANES for i in range(3))
        self.queries = memory + 3 * MOST_LANES
        self.sums = self.queries + size * self.key_pitch
        self.scores = self.sums + size * self.value_pitch

    def begin(self, queries: Pointer, scale: Value) -> None:
        lanes = self.lanes
        self.peak.store(constant(LOWEST, F32, lanes))
        self.total.store(zero(lanes))
        for head in loop(0, self.size):
            source, scaled = queries + head * self.key_dim, self.queries + head * self.key_pitch
            for piece, count in pieces(self.key_dim):
                for part, vector in enumerate(load_floats(source + piece * PIECE, count, lanes)):
                    (scaled + piece * PIECE + part * lanes).store(vector * scale)
        for at in loop(0, self.size * self.value_pitch, lanes):
            (self.sums + at).store(zero(lanes))

    def score(
        self,
        keys: HeadRows | UnpackedRows,
        tile: Value,
        count: Value,
        upcoming: HeadRows | None = None,
    ) -> None:
        """scores[key, head] = key · query, for enough keys at once to keep the multipliers busy."""
        lanes, heads = self.lanes, range(self.size)
        together = min(max(target.registers // 2 // self.stride, 1), 4)
        if self.size in (5, 6):
            together = 2
        if isinstance(keys, HeadRows) and keys.nbytes >= min(256 * self.size, _LONG_ROW):
            together = min(together, 2)
        for key in loop(0, count, together):
            rows = [keys.row(tile + key + i) for i in range(together)]
            later = [upcoming.row(tile + key + i) for i in range(together)] if upcoming else []
            dots = [[Variable(zero(lanes)) for _ in heads] for _ in rows]
            for piece, width in pieces(self.key_dim):
                for row in later:
                    assert upcoming
                    upcoming.prefetch(row, piece, self.key_dim)
                parts = zip(*(keys.read(row, piece, width) for row in rows), strict=True)
                for part, vectors in enumerate(parts):
                    for head in heads:
                        query = self.queries + head * self.key_pitch + piece * PIECE
                        factor = (query + part * lanes).load(lanes)
                        for dot, vector in zip(dots, vectors, strict=True):
                            dot[head].value = fma(vector, factor, dot[head].value)
            each = [dot[min(h, self.size - 1)].value for dot in dots for h in range(self.stride)]
            for at in range(0, len(each), lanes):
                totals = reduce_each(operator.add, each[at : at + lanes])
                (self.scores + key * self.stride + at).store(totals)

    def weigh(self, count: Value, softcap: Value) -> None:
        """Turn scores into weights, and find the `fade` of what was summed under a lower peak."""
        lanes, used = self.lanes, count * self.stride
        cap_scores(self.scores, loop(0, used, lanes), softcap)
        offsets = range(0, _UNROLLED * lanes, lanes)
        for at in offsets:  # whatever lies past the last key gets no weight
            (self.scores + used + at).store(constant(float("-inf"), F32, lanes))
        peak = Variable(before := self.peak.load(lanes))
        for first in loop(0, used, offsets.stop):
            scores = ((self.scores + first + at).load(lanes) for at in offsets)
            peak.value = maximum(peak.value, functools.reduce(maximum, scores))
        self.peak.store(top := across(maximum, peak.value, self.stride))
        self.fade.store(fade := exp(before - top))
        total = Variable(self.total.load(lanes) * fade)
        for first in loop(0, used, offsets.stop):
            weights = exp(join([(self.scores + first + at).load(lanes) - top for at in offsets]))
            (self.scores + first).store(weights)
            parts = (weights.pick(range(at, at + lanes)) for at in offsets)
            total.value += functools.reduce(operator.add, parts)
        self.total.store(total.value)

    def gather(
        self,
        values: HeadRows | UnpackedRows,
        tile: Value,
        count: Value,
        upcoming: HeadRows | None = None,
    ) -> None:
        """sums[head] += weight[key, head] × value[key].

        Both ways add the keys in order, and so give the same bits. Going by rows is quicker where
        registers are so few that each pass by columns would decode a block again, and where a
        small team on unquantised rows waits for memory, which likes to be read in order.
        """
        splits_blocks = self._columns_in_pass * self.lanes < PIECE
        if isinstance(values, HeadRows) and (
            splits_blocks or (self.size <= 2 and values.nbytes >= 2 * self.value_dim)
        ):
            self._gather_by_rows(values, tile, count, upcoming)
        else:
            self._gather_by_columns(values, tile, count, upcoming)

    def finish(self, partials: Pointer) -> None:
        total = across(operator.add, self.total.load(self.lanes), self.stride)
        for head in loop(0, self.size):
            sums = self.sums + head * self.value_pitch
            partial = partials + head * (self.value_dim + 2)
            for piece, count in pieces(self.value_dim):
                vectors = load_floats(sums + piece * PIECE, count)
                store_floats(partial + piece * PIECE, vectors, count)
            partial[self.value_dim] = self.peak[head]
            partial[self.value_dim + 1] = total[head]

    @property
    def _columns_in_pass(self) -> int:
        """A power of two, whose sums leave a quarter of the registers free."""
        fit = min(target.registers * 3 // 4 // self.size, 8)
        return 1 << fit.bit_length() - 1

    def _passes(self) -> Iterator[list[_Column]]:
        """Loop over a row's columns, as many at a time as fit in registers."""
        most = self._columns_in_pass
        together = max(most * self.lanes // PIECE, 1)  # pieces
        whole = self.value_dim // PIECE // together * together

        def split(widths: list[tuple[Value, int]]) -> list[list[_Column]]:
            columns = [
                _Column(piece, width, part)
                for piece, width in widths
                for part in range(-(-width // self.lanes))
            ]
            return [columns[at : at + most] for at in range(0, len(columns), most)]

        if whole:
            for piece in loop(0, whole, together):
                yield from split([(piece + i, PIECE) for i in range(together)])
        rest = range(whole * PIECE, self.value_dim, PIECE)
        yield from split(
            [(constant(at // PIECE, I64), min(self.value_dim - at, PIECE)) for at in rest]
        )

    def _gather_by_columns(
        self, values: HeadRows | UnpackedRows, tile: Value, count: Value, upcoming: HeadRows | None
    ) -> None:
        """Pass over the keys for a few columns at a time, whose sums stay in registers."""
        lanes, heads = self.lanes, range(self.size)
        row_of = values.located(tile, self.tile)
        turns = -(-self.value_dim // (self._columns_in_pass * lanes))
        prefetch = (
            upcoming.prefetcher(tile + self.tile, self.tile, turns) if upcoming else lambda: None
        )
        for columns in self._passes():
            starts = [self.sums + each.piece * PIECE + each.part * lanes for each in columns]
            places = [[start + head * self.value_pitch for start in starts] for head in heads]
            sums = [[Variable(at.load(lanes) * self.fade[h]) for at in places[h]] for h in heads]
            for key in loop(0, count):
                row = row_of(key)
                vectors = [list(values.read(row, c.piece, c.width))[c.part] for c in columns]
                prefetch()
                for head in heads:
                    weight = self._weight(key, head)
                    for total, vector in zip(sums[head], vectors, strict=True):
                        total.value = fma(vector, weight, total.value)
            for head in heads:
                for at, total in zip(places[head], sums[head], strict=True):
                    at.store(total.value)

    def _gather_by_rows(
        self, values: HeadRows, tile: Value, count: Value, upcoming: HeadRows | None
    ) -> None:
        """Add one or two whole rows at a time to sums that stay in memory."""
        lanes, heads = self.lanes, range(self.size)
        for at in loop(0, self.value_pitch, lanes):
            for head in heads:
                place = self.sums + head * self.value_pitch + at
                place.store(place.load(lanes) * self.fade[head])

        def add(keys: list[Value]) -> None:
            rows = [values.row(tile + key) for key in keys]
            weights = [[self._weight(key, head) for key in keys] for head in heads]
            later = [upcoming.row(tile + self.tile + key) for key in keys] if upcoming else []
            for piece, width in pieces(self.value_dim):
                for row in later:
                    assert upcoming
                    upcoming.prefetch(row, piece, self.value_dim)
                parts = zip(*(values.read(row, piece, width) for row in rows), strict=True)
                for part, vectors in enumerate(parts):
                    for head in heads:
                        place = self.sums + head * self.value_pitch + piece * PIECE + part * lanes
                        total = place.load(lanes)
                        for vector, weight in zip(vectors, weights[head], strict=True):
                            total = fma(vector, weight, total)
                        place.store(total)

        paired: Value | int = 0
        if self.size > 1 or values.nbytes < _LONG_ROW:
            paired = count // 2 * 2
            for key in loop(0, paired, 2):
                add([key, key + 1])
        for key in loop(paired, count):
            add([key])

    def _weight(self, key: Value, head: int) -> Value:
        return self.scores[key * self.stride + head].spread(self.lanes)
