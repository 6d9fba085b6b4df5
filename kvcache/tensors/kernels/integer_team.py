"""A team that multiplies quantised rows as integers: twice as many an instruction as floats.

`integer_rows` gives the rows' codes, and `integer_factors` the queries and the softmax weights.
Their products are summed exactly, and each sum is then scaled and added to the team's floats.
"""

import functools
import math
import operator
from collections.abc import Callable

from kvcache.tensors.kernels import team
from kvcache.tensors.kernels.integer_factors import Factors, Queries, Weights
from kvcache.tensors.kernels.integer_math import dot_pairs, in_order
from kvcache.tensors.kernels.integer_rows import (
    PAIRS,
    Codes,
    UnpackedCodes,
    is_integer,
    value_order,
)
from kvcache.tensors.kernels.packed import HeadRows, RowType, UnpackedRows
from kvcache.tensors.kernels.simd import (
    ALWAYS,
    F32,
    I32,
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
    temporary,
    when,
    where,
)
from kvcache.tensors.kernels.team import Team
from kvcache.tensors.kernels.vector_math import (
    PIECE,
    across,
    any_lane,
    join,
    padded,
    rough_log,
    zero,
)

IntegerRows = Codes | UnpackedCodes
Rows = HeadRows | UnpackedRows | IntegerRows
Prefetch = Callable[[], None]

_LARGE_SCORE = 4.0  # one term misses a score by about 2e-5 of its size
_UNROLLED = 2  # pairs of keys in a turn of the loop that adds up values


def memory_size(size: int, key_dim: int, value_dim: int) -> int:
    own = Weights.memory_size(value_dim) + Queries.memory_size(size, key_dim)
    return team.memory_size(size, key_dim, value_dim) + padded(own, MOST_LANES)


class IntegerTeam(Team):
    """Keys or values that do not come as codes go the way of `Team`."""

    def __init__(
        self,
        size: int,
        keys: RowType,
        values: RowType,
        tile: int,
        memory: Pointer,
        workspace: Pointer,
        scores_are_final: bool,
    ) -> None:
        super().__init__(size, keys.dim, values.dim, tile, memory)
        self._keys, self._values, self._scores_are_final = keys, values, scores_are_final
        own = memory + team.memory_size(size, keys.dim, values.dim)
        self._weights = Weights(values, self.stride, own, workspace)
        self._queries = Queries(keys, size, own + Weights.memory_size(values.dim))
        fits = 2 * size + 4 <= target.registers  # two vectors of sums a head, and four to work in
        self._head_groups = [range(size)] if fits else [range(size // 2), range(size // 2, size)]

    @property
    def wants_values_unpacked(self) -> bool:
        """Whether `gather` would otherwise repeat enough work to repay a trip through memory."""
        splits_bytes = self._values.format.code_bits < 8 and 2 * self.lanes < PIECE
        return is_integer(self._values) and (
            len(self._head_groups) > 1 or (splits_bytes and self.size > 2)
        )

    def begin(self, queries: Pointer, scale: Value) -> None:
        super().begin(queries, scale)
        if is_integer(self._keys):
            self._queries.round(self.queries, self.key_pitch)
        if is_integer(self._values):
            self._weights.begin()

    def score(
        self, keys: Rows, tile: Value, count: Value, upcoming: HeadRows | None = None
    ) -> None:
        """Each lane is a key, so no sum runs across lanes."""
        if not isinstance(keys, IntegerRows):
            super().score(keys, tile, count, upcoming)
            return
        lanes, pieces = self.lanes, self.key_dim // PIECE
        prefetch = self._prefetcher(keys, upcoming, tile, 2 * pieces * self.tile // lanes)
        are_heavy = self._test_of_heavy_keys()
        for key in loop(0, count, lanes):
            scores = [Variable(zero(lanes)) for _ in range(self.size)]
            is_wanted = Variable(ALWAYS)
            for term in loop(0, 2):
                with when(is_wanted.value):
                    for piece in loop(0, pieces):
                        self._add_scores(scores, keys, key, term, piece, prefetch)
                is_wanted.value = self._queries.have_outliers | are_heavy(scores)
            by_head = join([scores[min(head, self.size - 1)].value for head in range(self.stride)])
            by_key = (head * lanes + at for at in range(lanes) for head in range(self.stride))
            (self.scores + key * self.stride).store(by_head.pick(by_key))

    def gather(
        self, values: Rows, tile: Value, count: Value, upcoming: HeadRows | None = None
    ) -> None:
        """Pass over the keys for two vectors of columns at a time, whose sums stay in registers."""
        if not isinstance(values, IntegerRows):
            super().gather(values, tile, count, upcoming)
            return
        lanes, fade, fades = self.lanes, self.fade.load(self.lanes), temporary(self.lanes)
        passes = [(at, heads) for at in range(0, PIECE, 2 * lanes) for heads in self._head_groups]
        turns = self.value_dim // PIECE * len(passes) * self.tile // (2 * _UNROLLED)
        prefetch = self._prefetcher(values, upcoming, tile, turns)
        for unused in loop(count * self.stride, values.length * self.stride, lanes):
            (self.scores + unused).store(zero(lanes))
        self._weights.scale(self.scores, values)
        for term in loop(0, self._weights.round(values.length, fade)):
            with when(term > 0):
                self._weights.round_the_rest(values.length)
            fades.store(where(term > 0, 1.0, fade))
            for piece in loop(0, self.value_dim // PIECE):
                weights = self._weights.factors(piece)
                for start, heads in passes:
                    sums = self._sums(values, piece, start, heads, weights, prefetch)
                    for (head, at), total in sums.items():
                        place = self.sums + head * self.value_pitch + piece * PIECE + at
                        past = place.load(lanes) * fades[head]
                        place.store(fma(total.value.to(F32), weights.units[head], past))

    def finish(self, partials: Pointer) -> None:
        if is_integer(self._values):
            order = value_order(self._values)
            for at in loop(0, self.size * self.value_pitch, PIECE):
                sums = (self.sums + at).load(PIECE)
                (self.sums + at).store(sums.pick(map(order.index, range(PIECE))))
        super().finish(partials)

    def _test_of_heavy_keys(self) -> Callable[[list[Variable]], Value]:
        """Whether a vector of scores would give any key 1/16 of the weight of all before it.

        The errors of many light keys average out. Those of a few heavy ones do not, so such keys
        get both terms. Codes of under 8 bits need that only for rows that they store exactly, and
        even then only for large scores, since the error grows with the score.
        """
        is_fine = self._keys.format.code_bits == 8
        if not self._scores_are_final:  # what is added later may make any key heavy
            return lambda scores: ALWAYS if is_fine else NEVER
        total = across(operator.add, self.total.load(self.lanes), self.stride)
        (bars := temporary(self.lanes)).store(self.peak.load(self.lanes) + rough_log(total / 16))

        def are_heavy(scores: list[Variable]) -> Value:
            heavy = [score.value > bars[head] for head, score in enumerate(scores)]
            found = any_lane(functools.reduce(operator.or_, heavy))
            largest = functools.reduce(maximum, (abs(score.value) for score in scores))
            return found if is_fine else found & any_lane(largest > _LARGE_SCORE)

        return are_heavy

    def _add_scores(
        self,
        scores: list[Variable],
        keys: IntegerRows,
        key: Value,
        term: Value,
        piece: Value,
        prefetch: Prefetch,
    ) -> None:
        """Add the products of one term of each query with one piece of a vector of keys."""
        queries, scales = self._queries.factors(term, piece), in_order(keys.scales(key, piece))
        dots = [self._origin(self._keys, queries, head) for head in range(self.size)]
        for pair, codes in enumerate(keys.key_pairs(key, piece)):
            if pair in (0, PAIRS // 2):
                prefetch()
            for head in range(self.size):
                query = queries.pairs[head * PAIRS + pair].spread(self.lanes)
                dots[head] = in_order(dots[head] + dot_pairs(codes, query))
        for head, score in enumerate(scores):
            score.value = fma(dots[head].to(F32) * scales, queries.units[head], score.value)

    def _sums(
        self,
        values: IntegerRows,
        piece: Value,
        start: int,
        heads: range,
        weights: Factors,
        prefetch: Prefetch,
    ) -> dict[tuple[int, int], Variable]:
        """Two vectors of weighted sums for each head, by the head and their place in the piece."""
        sums = {
            (head, at): Variable(self._origin(self._values, weights, head))
            for head in heads
            for at in (start, start + self.lanes)
        }
        for first in loop(0, values.length // 2, _UNROLLED):
            prefetch()
            for key in (first + i for i in range(_UNROLLED)):
                codes = values.value_pairs(key, piece)  # LLVM drops those that are not used
                pairs = {head: weights.pairs[key * self.stride + head] for head in heads}
                for (head, at), total in sums.items():
                    product = dot_pairs(codes[at // self.lanes], pairs[head].spread(self.lanes))
                    total.value = in_order(total.value + product)
        return sums

    def _origin(self, rows: RowType, factors: Factors, head: int) -> Value:
        origin = factors.origins[head] if rows.format.zero_point else constant(0, I32)
        return origin.spread(self.lanes)

    def _prefetcher(
        self, read: IntegerRows, upcoming: HeadRows | None, tile: Value, calls: int
    ) -> Prefetch:
        """So many `calls` ask for the rows of the next tile between them.

        `gather` needs all of its rows' scales at once, so it is best to ask for them early: each
        pass asks for its own next rows. `Team`'s passes ask for each other's, the `upcoming` ones.
        """
        if upcoming is None:
            return lambda: None
        rows = read.rows if is_integer(upcoming.kind) else upcoming
        ask = rows.prefetcher(tile + self.tile, self.tile, max(calls // self.tile, 1))

        def prefetch() -> None:
            for _ in range(math.ceil(self.tile / calls)):
                ask()

        return prefetch
