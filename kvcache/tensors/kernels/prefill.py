"""Attention for many queries at once: the kernel that reads a prompt.

A tile of keys and values is unpacked once, into scratch memory that stays in the processor's
cache, and then serves a whole block of query rows (a row is one head of one token). The rows lie
across the lanes, two vectors of them to a *panel*, so both matrix products are the same small
routine and the softmax never works across lanes. The scratch memory does not depend on the context.
"""

from collections.abc import Callable, Iterator

from kvcache.tensors.kernels.packed import HeadRows, RowType, cap_scores, pitch
from kvcache.tensors.kernels.simd import (
    I32,
    MOST_LANES,
    Operand,
    Pointer,
    Value,
    Variable,
    claim,
    fma,
    loop,
    maximum,
    minimum,
    target,
    when,
    where,
)
from kvcache.tensors.kernels.vector_math import LOWEST, exp, zero

STRIP = 6  # a product keeps STRIP × 2 vectors of sums in registers
TILE = 16 * STRIP
BLOCK = 256


def scratch_size(keys: RowType, values: RowType) -> int:
    tiles = TILE * (pitch(keys.dim) + pitch(values.dim) + 2 * MOST_LANES)
    return tiles + BLOCK * (keys.dim + values.dim + 4) + 16


def prefill(
    key_type: RowType,
    value_type: RowType,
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
    *,
    adjust_keys: Callable[[Value, Value, Value, Pointer], None] | None = None,
) -> None:
    """Query `t` sees `cells[ranges[0, t] : ranges[1, t]]`, and neither bound falls as `t` rises.

    `adjust_keys(kv_head, first, count, tile)` may change a tile of keys once it is unpacked.
    The other arguments are described in `attention`.
    """
    tokens, heads, width = partials.shape
    kv_heads = keys.shape[0]
    group = heads // kv_heads
    rows, panel = tokens * group, 2 * target.lanes
    blocks = (rows + (BLOCK - 1)) // BLOCK
    key_dim, value_dim = key_type.dim, value_type.dim
    key_tile = scratch.aligned()
    value_tile = key_tile + TILE * pitch(key_dim)
    scores = value_tile + TILE * pitch(value_dim)

    def panel_of(row: Value) -> _Panel:
        memory = scores + TILE * panel + (row & -panel) * (key_dim + value_dim + 4)
        return _Panel(memory + row % panel, key_dim, value_dim)

    for item in claim(counter, blocks * kv_heads):
        kv_head = item % kv_heads
        base = (blocks - 1 - item // kv_heads) * BLOCK  # the last rows see most, so they go first
        count = minimum(rows - base, BLOCK)
        key_rows = HeadRows(key_type, keys, kv_head, cells)
        value_rows = HeadRows(value_type, values, kv_head, cells)
        origin, end = ranges[base // group], ranges[tokens + (base + count - 1) // group]

        for row in loop(0, count + (panel - 1) & -panel):
            real = base + minimum(row, count - 1)  # the last panel is filled up with repeats
            token, head = real // group, kv_head * group + real % group
            query = queries + (token * heads + head) * key_dim
            seen = ranges[token] - origin, ranges[tokens + token] - origin
            panel_of(row).begin(query, scale, *seen)

        for tile in loop(0, end - origin, TILE):
            size = minimum(end - origin - tile, TILE)
            key_rows.unpack(origin + tile, (size + (STRIP - 1)) // STRIP * STRIP, key_tile)
            if adjust_keys:
                adjust_keys(kv_head, origin + tile, size, key_tile)
            value_rows.unpack(origin + tile, size, value_tile)
            for row in loop(0, count, panel):
                panel_of(row).attend(key_tile, value_tile, tile, scores, softcap)

        for row in loop(0, count):
            token, head = (base + row) // group, kv_head * group + (base + row) % group
            results = panel_of(row).sums
            for column in loop(0, value_dim + 2):
                partials[(token * heads + head) * width + column] = results[column * panel]


class _Panel:
    """The running softmax of some query rows. Every field is a list of lines, one float a row."""

    def __init__(self, memory: Pointer, key_dim: int, value_dim: int) -> None:
        self.key_dim, self.value_dim = key_dim, value_dim
        self.lanes, self.rows = target.lanes, 2 * target.lanes
        self.queries = memory
        self.sums = memory + key_dim * self.rows
        self.peak = self.sums + value_dim * self.rows
        self.total = self.peak + self.rows
        self.first = (self.total + self.rows).cast(I32)
        self.stop = self.first + self.rows

    def begin(self, query: Pointer, scale: Value, first: Value, stop: Value) -> None:
        """Set up the one row that this panel's memory was offset to."""
        for column in loop(0, self.key_dim):
            self.queries[column * self.rows] = query[column] * scale
        for column in loop(0, self.value_dim):
            self.sums[column * self.rows] = 0.0
        self.peak[0], self.total[0] = LOWEST, 0.0
        self.first[0], self.stop[0] = first.to(I32), stop.to(I32)

    def attend(
        self, keys: Pointer, values: Pointer, tile: Value, scores: Pointer, softcap: Value
    ) -> None:
        """Take in the keys of a tile that any of the rows sees."""
        count = minimum(self.stop[self.rows - 1].to(tile.kind) - tile, TILE)
        with when((count > 0) & (self.first[0].to(tile.kind) < tile + TILE)):
            step = pitch(self.key_dim)
            for key in loop(0, count, STRIP):
                dots = _product(keys + key * step, STRIP, step, 1, self.queries, self.key_dim)
                for at, dot in dots:
                    (scores + key * self.rows + at).store(dot)
            cap_scores(scores, loop(0, count * self.rows, self.lanes), softcap)
            self._mask(scores, tile.to(I32), count)
            fades = [self._weigh(scores, count, half) for half in (0, self.lanes)]

            def gather(column: Operand, columns: int) -> None:
                step = pitch(self.value_dim)
                for at, new in _product(values + column, columns, 1, step, scores, count):
                    sums = self.sums + column * self.rows + at
                    sums.store(fma(sums.load(self.lanes), fades[at // self.lanes % 2], new))

            whole = self.value_dim // STRIP * STRIP
            for column in loop(0, whole, STRIP):
                gather(column, STRIP)
            if whole < self.value_dim:
                gather(whole, self.value_dim - whole)

    def _mask(self, scores: Pointer, tile: Value, count: Value) -> None:
        with when((self.first[self.rows - 1] > tile) | (self.stop[0] < tile + count.to(I32))):
            for key in loop(0, count):
                index = tile + key.to(I32)
                visible = (self.first.load(self.rows) <= index) & (
                    self.stop.load(self.rows) > index
                )
                line = scores + key * self.rows
                line.store(where(visible, line.load(self.rows), float("-inf")))

    def _weigh(self, scores: Pointer, count: Value, half: int) -> Value:
        """Turn half of the rows' scores into weights, and return how much their past fades."""
        before = (self.peak + half).load(self.lanes)
        peak, total = Variable(before), Variable(zero(self.lanes))
        for at in loop(half, count * self.rows, self.rows):
            peak.value = maximum(peak.value, (scores + at).load(self.lanes))
        for at in loop(half, count * self.rows, self.rows):
            weights = exp((scores + at).load(self.lanes) - peak.value)
            (scores + at).store(weights)
            total.value += weights
        fade = exp(before - peak.value)
        (self.peak + half).store(peak.value)
        (self.total + half).store(fma((self.total + half).load(self.lanes), fade, total.value))
        return fade


def _product(
    left: Pointer, lines: int, line_step: int, depth_step: int, right: Pointer, depth: Operand
) -> Iterator[tuple[int, Value]]:
    """`left[lines, depth] @ right[depth, panel]`: each vector of the result, with its offset."""
    lanes = target.lanes
    sums = [[Variable(zero(lanes)), Variable(zero(lanes))] for _ in range(lines)]
    for k in loop(0, depth):
        halves = [(right + k * 2 * lanes + half).load(lanes) for half in (0, lanes)]
        for line, pair in enumerate(sums):
            factor = left[k * depth_step + line * line_step].spread(lanes)
            for total, half in zip(pair, halves, strict=True):
                total.value = fma(factor, half, total.value)
    for number, total in enumerate(total for pair in sums for total in pair):
        yield number * lanes, total.value
