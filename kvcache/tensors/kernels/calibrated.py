"""Attention on calibrated rows. The usual kernels run on what is stored, between two corrections.

Beforehand a query is divided by the keys' scales, and its products with their means are prepared,
for `means` to add to the scores. Afterwards each sum of values gets its scales and its mean back.
A text's first token has other means, so it is a source of its own.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvcache._util.arrays import Floats
from kvcache.tensors.kernels import decode, means, prefill
from kvcache.tensors.kernels.attention import Call, PackedRows
from kvcache.tensors.kernels.compiler import Body, compiled
from kvcache.tensors.kernels.means import Channels, Field, MeanScores, PairField
from kvcache.tensors.kernels.packed import HeadRows, RowType
from kvcache.tensors.kernels.schedule import Schedule
from kvcache.tensors.kernels.simd import (
    I32,
    I64,
    LANES,
    Operand,
    Pointer,
    Value,
    claim,
    constant,
    fma,
    loop,
    temporary,
    when,
    where,
)
from kvcache.tensors.kernels.vector_math import (
    LOWEST,
    PIECE,
    across,
    load_floats,
    padded,
    store_floats,
    tanh,
)


class Tables(NamedTuple):
    """One layer's calibration as the kernels read it. `means` describes each array."""

    keys: Floats
    values: Floats
    pairs: Floats
    waves: Floats


class LaterRows(PackedRows):
    """The calibrated rows of any token but a text's first."""

    def __init__(self, stored: PackedRows, tables: Tables) -> None:
        super().__init__(stored.keys, stored.key_type, stored.values, stored.value_type)
        self._tables = tables

    def calls(
        self, schedule: Schedule, queries: Floats, scale: float, softcap: float, partials: Floats
    ) -> Iterator[Call]:
        keys, _, pairs, waves = self._tables
        scaled = np.empty_like(queries)
        products = np.empty((*queries.shape[:2], 2, pairs.shape[2]), np.float32)
        compiled(_prepare, self.key_type)(queries, scale, keys, pairs, scaled, products)
        positions = schedule.visible.positions
        for body, as_floats, arguments in self.work(schedule, scaled, scale, softcap, partials):
            more = (keys,) if body is prefill.prefill else (products, pairs, waves)
            kernel = self.kernel(body, as_floats, queries.shape[1] // len(keys), _WITH_MEANS[body])
            yield Call(*kernel, (positions, *more, *arguments))

    def restore(self, partials: Floats) -> None:
        compiled(_restore, self.value_type)(self._tables.values, partials)


class FirstRows(LaterRows):
    """The calibrated rows of first tokens, of which a query sees one or none."""

    def calls(
        self, schedule: Schedule, queries: Floats, scale: float, softcap: float, partials: Floats
    ) -> Iterator[Call]:
        stored = self.keys, self.values, *self._tables[:2]
        seen = schedule.cells, schedule.visible.ranges, schedule.starts
        arguments = queries, *stored, *seen, scale, softcap, partials, np.zeros(1, np.int64)
        yield Call(compiled(_first_token, self.key_type, self.value_type), 0, arguments)

    def restore(self, partials: Floats) -> None:
        """`_first_token` has done that."""


def _calibrated_prefill(
    key_type: RowType, value_type: RowType, positions: Pointer, table: Pointer, *rest: Any
) -> None:
    add = functools.partial(means.add_to_keys, key_type, table, positions)
    prefill.prefill(key_type, value_type, *rest, adjust_keys=add)


def _calibrated_decode(key_type: RowType, value_type: RowType, size: int, *rest: Any) -> None:
    add = MeanScores(size, *rest[:4])
    decode.decode(key_type, value_type, size, *rest[4:], adjust_scores=add)


def _calibrated_shared(key_type: RowType, value_type: RowType, size: int, *rest: Any) -> None:
    add = MeanScores(size, *rest[:4])
    decode.decode_shared(key_type, value_type, size, *rest[4:], adjust_scores=add)


_WITH_MEANS: dict[Body, Body] = {
    prefill.prefill: _calibrated_prefill,
    decode.decode: _calibrated_decode,
    decode.decode_shared: _calibrated_shared,
}


def _prepare(
    keys: RowType,
    queries: Pointer,
    scale: Value,
    table: Pointer,
    pairs: Pointer,
    scaled: Pointer,
    products: Pointer,
) -> None:
    """Fill `scaled` with the queries in the stored keys' basis, and `products` for `MeanScores`."""
    heads, count = queries.shape[1], means.pair_count(keys.dim)
    query = temporary(padded(keys.dim))  # a channel with no partner is paired with a zero here
    for row in loop(0, queries.shape[0] * heads):
        kv_head = row % heads // (heads // table.shape[0])
        channels, divided = Channels(table, kv_head), []
        for part, x in enumerate(load_floats(queries + row * keys.dim, keys.dim)):
            (query + part * LANES).store(x * scale)
            divided.append(x / channels.get(Field.SCALE, part * LANES))
        store_floats(scaled + row * keys.dim, iter(keys.format.rotate(divided)), keys.dim)
        line = {name: pairs + (kv_head * len(PairField) + int(name)) * count for name in PairField}
        for pair in loop(0, count):
            x, y = (query[line[name].cast(I32)[pair]] for name in (PairField.X, PairField.Y))
            real, imaginary = line[PairField.REAL][pair], line[PairField.IMAGINARY][pair]
            products[row * 2 * count + pair] = x * real + y * imaginary
            products[(row * 2 + 1) * count + pair] = x * imaginary - y * real


def _restore(values: RowType, table: Pointer, partials: Pointer) -> None:
    """A weighted sum of stored values lacks their mean, times the sum of the weights."""
    heads = partials.shape[1]
    for row in loop(0, partials.shape[0] * heads):
        channels = Channels(table, row % heads // (heads // table.shape[0]))
        sums = partials + row * (values.dim + 2)
        whole = _restored(values, sums, channels, Field.AMPLITUDE, sums[values.dim + 1])
        store_floats(sums, iter(whole), values.dim)


def _first_token(
    key_type: RowType,
    value_type: RowType,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    key_table: Pointer,
    value_table: Pointer,
    cells: Pointer,
    ranges: Pointer,
    starts: Pointer,
    scale: Value,
    softcap: Value,
    partials: Pointer,
    counter: Pointer,
    scratch: Pointer,
) -> None:
    """Fill the partial of each token that has one. It has no weight if the token sees no row."""
    (tokens, heads, dim), kv_heads = queries.shape, keys.shape[0]
    group = heads // kv_heads

    def read(kind: RowType, stored: Pointer, table: Pointer, head: Value, at: Value) -> list[Value]:
        rows, floats = HeadRows(kind, stored, head, cells), temporary(padded(kind.dim, PIECE))
        rows.unpack(at, constant(1, I64), floats)
        return _restored(kind, floats, Channels(table, head), Field.FIRST_MEAN, 1.0)

    for item in claim(counter, tokens * kv_heads):
        token, kv_head = item // kv_heads, item % kv_heads
        first, is_seen = ranges[token], ranges[token] < ranges[tokens + token]
        with when(starts[token] < starts[token + 1]):
            key = read(key_type, keys, key_table, kv_head, first)
            value = read(value_type, values, value_table, kv_head, first)
            for head in loop(kv_head * group, (kv_head + 1) * group):
                query = load_floats(queries + (token * heads + head) * dim, key_type.dim)
                dot = functools.reduce(operator.add, map(operator.mul, query, key))
                score = across(operator.add, dot) * scale
                score = where(softcap > 0.0, tanh(score / softcap) * softcap, score)[0]
                partial = partials + (starts[token] * heads + head) * partials.shape[2]
                store_floats(partial, (where(is_seen, x, 0.0) for x in value), value_type.dim)
                partial[value_type.dim] = where(is_seen, score, LOWEST)
                partial[value_type.dim + 1] = where(is_seen, constant(1.0), 0.0)


def _restored(
    kind: RowType, stored: Pointer, channels: Channels, mean: Field, weight: Operand
) -> list[Value]:
    vectors = kind.format.rotate(list(load_floats(stored, kind.dim)), back=True)
    return [
        fma(channels.get(mean, at), weight, x / channels.get(Field.SCALE, at))
        for at, x in zip(range(0, kind.dim, LANES), vectors, strict=True)
    ]
