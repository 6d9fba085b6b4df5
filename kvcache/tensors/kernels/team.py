"""The running softmax of a *team*: query heads of one token that share a KV head."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from kvcache.tensors.kernels.packed import HeadRows, UnpackedRows, cap_scores
from kvcache.tensors.kernels.simd import (
    F32,
    I32,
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
    where,
)
from kvcache.tensors.kernels.vector_math import (
    LOWEST,
    PIECE,
    across,
    exp,
    load_floats,
    padded,
    pieces,
    reduce_each,
    store_floats,
    zero,
)

TILE = 64
LARGEST = 8  # heads, for which there are registers


def size_for(group: int) -> int:
    """How many of the `group` query heads of a KV head go together."""
    return max(size for size in range(1, LARGEST + 1) if group % size == 0)


def memory_size(size: int, key_dim: int, value_dim: int) -> int:
    rows = size * (padded(key_dim, MOST_LANES) + padded(value_dim, MOST_LANES))
    return rows + _stride(size) * TILE + 4 * MOST_LANES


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

    def __init__(self, size: int, key_dim: int, value_dim: int, memory: Pointer) -> None:
        self.size, self.key_dim, self.value_dim = size, key_dim, value_dim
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
        peak = Variable(before := self.peak.load(lanes))
        for at in loop(0, used, lanes):
            real = constant(list(range(lanes)), I32) < (used - at).to(I32)
            scores = where(real, (self.scores + at).load(lanes), float("-inf"))
            (self.scores + at).store(scores)
            peak.value = maximum(peak.value, scores)
        self.peak.store(top := across(maximum, peak.value, self.stride))
        self.fade.store(fade := exp(before - top))
        total = Variable(self.total.load(lanes) * fade)
        for at in loop(0, used, lanes):
            weights = exp((self.scores + at).load(lanes) - top)
            (self.scores + at).store(weights)
            total.value += weights
        self.total.store(total.value)

    def gather(
        self,
        values: HeadRows | UnpackedRows,
        tile: Value,
        count: Value,
        upcoming: HeadRows | None = None,
    ) -> None:
        """sums[head] += weight[key, head] × value[key], with a few columns' sums in registers."""
        lanes, heads = self.lanes, range(self.size)
        row_of = values.located(tile, TILE)
        later = upcoming.located(tile + TILE, TILE) if upcoming else row_of
        for columns in self._passes():
            places = [self.sums + each.piece * PIECE + each.part * lanes for each in columns]
            places_by_head = [[at + head * self.value_pitch for at in places] for head in heads]
            sums = [
                [Variable(at.load(lanes) * self.fade[head]) for at in places_by_head[head]]
                for head in heads
            ]
            for key in loop(0, count):
                row, vectors = row_of(key), []
                for piece, width, part in columns:
                    vectors.append(list(values.read(row, piece, width))[part])
                    if upcoming and not part:
                        upcoming.prefetch(later(key), piece, self.value_dim)
                for head in heads:
                    weight = self.scores[key * self.stride + head].spread(lanes)
                    for total, vector in zip(sums[head], vectors, strict=True):
                        total.value = fma(vector, weight, total.value)
            for head in heads:
                for at, total in zip(places_by_head[head], sums[head], strict=True):
                    at.store(total.value)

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

    def _passes(self) -> Iterator[list[_Column]]:
        """Loop over a row's columns, as many at a time as leave a quarter of the registers free."""
        fit = min(target.registers * 3 // 4 // self.size, 8)
        most = 1 << fit.bit_length() - 1
        together = max(most * self.lanes // PIECE, 1)  # pieces
        whole = self.value_dim // PIECE // together * together

        def split(widths: list[tuple[Value, int]]) -> list[list[_Column]]:
            columns = [
                _Column(piece, width, part)
                for piece, width in widths
                for part in range(-(-width // self.lanes))
            ]
            count = -(-len(columns) // most)
            return [columns[at::count] for at in range(count)]  # a byte's two nibbles stay together

        if whole:
            for piece in loop(0, whole, together):
                yield from split([(piece + i, PIECE) for i in range(together)])
        rest = range(whole * PIECE, self.value_dim, PIECE)
        yield from split(
            [(constant(at // PIECE, I64), min(self.value_dim - at, PIECE)) for at in rest]
        )
