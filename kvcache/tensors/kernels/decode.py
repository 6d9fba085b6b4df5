"""Attention for a few queries on many keys: the kernel that generation spends its time in.

Each packed row is unpacked in registers, once for a whole *team* of query heads that share its KV
head. Keys are visited in logical order a tile at a time, with a running softmax, so the result
does not depend on which cells they are in. A long context is cut into segments of a fixed length,
so the result does not depend on the number of threads either.
"""

import operator

from kvcache.tensors.kernels.packed import HeadRows, RowType, cap_scores
from kvcache.tensors.kernels.simd import (
    F32,
    I32,
    LANES,
    Pointer,
    Value,
    Variable,
    claim,
    constant,
    fma,
    loop,
    maximum,
    minimum,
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
SEGMENT = 2048


def team_size(group: int) -> int:
    """How many of the `group` query heads of a KV head go together. Registers allow eight."""
    return max(size for size in range(1, LANES + 1) if group % size == 0)


def scratch_size(keys: RowType, values: RowType) -> int:
    return LANES * (padded(keys.dim) + padded(values.dim) + TILE) + 16


def decode(
    key_type: RowType,
    value_type: RowType,
    size: int,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    cells: Pointer,
    ranges: Pointer,
    scale: Value,
    softcap: Value,
    partials: Pointer,
    counter: Pointer,
    scratch: Pointer,
) -> None:
    """Fill `partials[segment, token, head]`. The arguments are described in `attention`."""
    segments, tokens, heads, width = partials.shape
    teams = heads // size
    team = _Team(size, key_type.dim, value_type.dim, scratch.aligned())
    for item in claim(counter, teams * tokens * segments):
        segment, token = item % segments, item // segments % tokens
        head = item // (segments * tokens) * size
        kv_head = head // (heads // keys.shape[0])
        key_rows = HeadRows(key_type, keys, kv_head, cells)
        value_rows = HeadRows(value_type, values, kv_head, cells)
        first = ranges[token] + segment * SEGMENT
        stop = minimum(first + SEGMENT, ranges[tokens + token])

        team.begin(queries + (token * heads + head) * key_type.dim, scale)
        for tile in loop(first, stop, TILE):
            count = minimum(stop - tile, TILE)
            team.score(key_rows, value_rows, tile, count)
            team.weigh(count, softcap)
            team.gather(value_rows, key_rows, tile, count)
        team.finish(partials + ((segment * tokens + token) * heads + head) * width)


class _Team:
    """The running softmax of `size` query heads.

    Scores lie as [key, head], with the heads padded to a power of two. So lane `i` of any vector
    of scores belongs to head `i % stride`, and the softmax needs almost no work across lanes.
    """

    def __init__(self, size: int, key_dim: int, value_dim: int, scratch: Pointer) -> None:
        self.size, self.key_dim, self.value_dim = size, key_dim, value_dim
        self.stride = 1 << (size - 1).bit_length()
        self.scores = scratch
        queries = scratch + LANES * TILE
        sums = queries + size * padded(key_dim)
        self.queries = [queries + head * padded(key_dim) for head in range(size)]
        self.sums = [sums + head * padded(value_dim) for head in range(size)]
        self.peak, self.total = Variable(zero()), Variable(zero())

    def begin(self, queries: Pointer, scale: Value) -> None:
        self.peak.value, self.total.value = constant(LOWEST, F32, LANES), zero()
        for head in loop(0, self.size):
            source = queries + head * self.key_dim
            scaled = self.queries[0] + head * padded(self.key_dim)
            for piece, count in pieces(self.key_dim):
                for part, vector in enumerate(load_floats(source + piece * PIECE, count)):
                    (scaled + piece * PIECE + part * LANES).store(vector * scale)
        for at in loop(0, self.size * padded(self.value_dim), LANES):
            (self.sums[0] + at).store(zero())

    def score(self, keys: HeadRows, upcoming: HeadRows, tile: Value, count: Value) -> None:
        """scores[key, head] = key · query, for enough keys at once to keep the multipliers busy."""
        together = 1 if self.size > 6 else self._together(keys)
        for key in loop(0, count, together):
            rows = [keys.row(tile + key + i) for i in range(together)]
            dots = [[Variable(zero()) for _ in self.queries] for _ in rows]
            later = [upcoming.row(tile + key + i) for i in range(together)]
            for piece, width in pieces(self.key_dim):
                for row in later:
                    upcoming.prefetch(row, piece, self.key_dim)
                parts = zip(*(keys.read(row, piece, width) for row in rows), strict=True)
                for part, vectors in enumerate(parts):
                    for head, query in enumerate(self.queries):
                        factor = (query + piece * PIECE + part * LANES).load()
                        for dot, vector in zip(dots, vectors, strict=True):
                            dot[head].value = fma(vector, factor, dot[head].value)
            lanes = [dot[min(h, self.size - 1)].value for dot in dots for h in range(self.stride)]
            for at in range(0, len(lanes), LANES):
                totals = reduce_each(operator.add, lanes[at : at + LANES])
                (self.scores + key * self.stride + at).store(totals)

    def weigh(self, count: Value, softcap: Value) -> None:
        """Turn scores into weights, and fade what was summed under a lower peak."""
        used = count * self.stride
        cap_scores(self.scores, loop(0, used, LANES), softcap)
        end = (count + 3 & -4) * self.stride  # `gather` reads up to three weights past the last
        peak = Variable(self.peak.value)
        for at in loop(0, end, LANES):
            real = constant(list(range(LANES)), I32) < (used - at).to(I32)
            scores = where(real, (self.scores + at).load(), float("-inf"))
            (self.scores + at).store(scores)
            peak.value = maximum(peak.value, scores)
        top = across(maximum, peak.value, self.stride)
        fade = exp(self.peak.value - top)
        self.peak.value = top
        self.total.value *= fade
        for at in loop(0, end, LANES):
            weights = exp((self.scores + at).load() - top)
            (self.scores + at).store(weights)
            self.total.value += weights
        for at in loop(0, padded(self.value_dim), LANES):
            for head, sums in enumerate(self.sums):
                (sums + at).store((sums + at).load() * fade[head])

    def gather(self, values: HeadRows, upcoming: HeadRows, tile: Value, count: Value) -> None:
        """sums[head] += weight[key, head] × value[key]."""
        together = self._together(values)
        for key in loop(0, count, together):
            rows = [values.row(tile + key + i) for i in range(together)]
            weights = [
                [self.scores[(key + i) * self.stride + head].spread() for i in range(together)]
                for head in range(self.size)
            ]
            later = [upcoming.row(tile + TILE + key + i) for i in range(together)]
            for piece, width in pieces(self.value_dim):
                for row in later:
                    upcoming.prefetch(row, piece, self.value_dim)
                parts = zip(*(values.read(row, piece, width) for row in rows), strict=True)
                for part, vectors in enumerate(parts):
                    for sums, factors in zip(self.sums, weights, strict=True):
                        place = sums + piece * PIECE + part * LANES
                        total = place.load()
                        for vector, factor in zip(vectors, factors, strict=True):
                            total = fma(vector, factor, total)
                        place.store(total)

    def _together(self, rows: HeadRows) -> int:
        """Rows to work on at once. More hide latency, but memory prefers to be read in order."""
        if self.size > 2:
            return 2
        return 4 if rows.nbytes <= 160 else 2 if rows.nbytes * 2 <= 512 * self.size else 1

    def finish(self, partials: Pointer) -> None:
        total = across(operator.add, self.total.value, self.stride)
        for head in loop(0, self.size):
            sums = self.sums[0] + head * padded(self.value_dim)
            partial = partials + head * (self.value_dim + 2)
            for piece, count in pieces(self.value_dim):
                vectors = load_floats(sums + piece * PIECE, count)
                store_floats(partial + piece * PIECE, vectors, count)
            partial[self.value_dim] = self.peak.value[head]
            partial[self.value_dim + 1] = total[head]
