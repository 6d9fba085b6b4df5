"""Attention for many queries at once: the kernel that reads a prompt.

A tile of keys and values is unpacked once, into scratch memory that stays in the processor's
cache, and then serves a whole block of query rows (a row is one head of one token). The rows lie
across the lanes, 16 to a *panel*, so both matrix products are the same small routine and the
softmax never works across lanes. The scratch memory does not depend on the context.
"""

from collections.abc import Iterator

from kvcache.tensors.kernels.packed import HeadRows, RowType, cap_scores
from kvcache.tensors.kernels.simd import (
    I32,
    LANES,
    Operand,
    Pointer,
    Value,
    Variable,
    claim,
    fma,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from kvcache.tensors.kernels.vector_math import LOWEST, PIECE, exp, padded, pieces, zero

PANEL = 2 * LANES
STRIP = 6  # a product keeps STRIP × PANEL sums in 12 of the 16 registers
TILE = 16 * STRIP
BLOCK = 16 * PANEL


def scratch_size(keys: RowType, values: RowType) -> int:
    tiles = TILE * (_pitch(keys.dim) + _pitch(values.dim) + PANEL)
    return tiles + BLOCK * (keys.dim + values.dim + 4) + 16


def _pitch(dim: int) -> int:
    """Floats from one unpacked row to the next. A power of two would crowd a few cache sets."""
    return padded(dim, 32) + 16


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
) -> None:
    """Fill `partials[0, token, head]`. The arguments are described in `attention`."""
    _, tokens, heads, width = partials.shape
    kv_heads = keys.shape[0]
    group = heads // kv_heads
    rows = tokens * group
    blocks = (rows + (BLOCK - 1)) // BLOCK
    key_dim, value_dim = key_type.dim, value_type.dim
    key_tile = scratch.aligned()
    value_tile = key_tile + TILE * _pitch(key_dim)
    scores = value_tile + TILE * _pitch(value_dim)

    def panel_of(row: Value) -> _Panel:
        memory = scores + TILE * PANEL + (row & -PANEL) * (key_dim + value_dim + 4)
        return _Panel(memory + row % PANEL, key_dim, value_dim)

    for item in claim(counter, blocks * kv_heads):
        kv_head = item % kv_heads
        base = (blocks - 1 - item // kv_heads) * BLOCK  # the last rows see most, so they go first
        count = minimum(rows - base, BLOCK)
        key_rows = HeadRows(key_type, keys, kv_head, cells)
        value_rows = HeadRows(value_type, values, kv_head, cells)
        origin, end = ranges[base // group], ranges[tokens + (base + count - 1) // group]

        for row in loop(0, count + (PANEL - 1) & -PANEL):
            real = base + minimum(row, count - 1)  # the last panel is filled up with repeats
            token, head = real // group, kv_head * group + real % group
            query = queries + (token * heads + head) * key_dim
            seen = ranges[token] - origin, ranges[tokens + token] - origin
            panel_of(row).begin(query, scale, *seen)

        for tile in loop(0, end - origin, TILE):
            size = minimum(end - origin - tile, TILE)
            _unpack(key_rows, origin + tile, (size + (STRIP - 1)) // STRIP * STRIP, key_tile)
            _unpack(value_rows, origin + tile, size, value_tile)
            for row in loop(0, count, PANEL):
                panel_of(row).attend(key_tile, value_tile, tile, scores, softcap)

        for row in loop(0, count):
            token, head = (base + row) // group, kv_head * group + (base + row) % group
            results = panel_of(row).sums
            for column in loop(0, value_dim + 2):
                partials[(token * heads + head) * width + column] = results[column * PANEL]


def _unpack(rows: HeadRows, first: Value, count: Value, tile: Pointer) -> None:
    for key in loop(0, count):
        upcoming = rows.row(first + key + 8)
        row, unpacked = rows.row(first + key), tile + key * _pitch(rows.kind.dim)
        for piece, width in pieces(rows.kind.dim):
            rows.prefetch(upcoming, piece, rows.kind.dim)
            for part, vector in enumerate(rows.read(row, piece, width)):
                (unpacked + piece * PIECE + part * LANES).store(vector)


class _Panel:
    """The running softmax of 16 query rows. Every field is a list of lines, one float a row."""

    def __init__(self, memory: Pointer, key_dim: int, value_dim: int) -> None:
        self.key_dim, self.value_dim = key_dim, value_dim
        self.queries = memory
        self.sums = memory + key_dim * PANEL
        self.peak = self.sums + value_dim * PANEL
        self.total = self.peak + PANEL
        self.first = (self.total + PANEL).cast(I32)
        self.stop = self.first + PANEL

    def begin(self, query: Pointer, scale: Value, first: Value, stop: Value) -> None:
        """Set up the one row that this panel's memory was offset to."""
        for column in loop(0, self.key_dim):
            self.queries[column * PANEL] = query[column] * scale
        for column in loop(0, self.value_dim):
            self.sums[column * PANEL] = 0.0
        self.peak[0], self.total[0] = LOWEST, 0.0
        self.first[0], self.stop[0] = first.to(I32), stop.to(I32)

    def attend(
        self, keys: Pointer, values: Pointer, tile: Value, scores: Pointer, softcap: Value
    ) -> None:
        """Take in the keys of a tile that any of the rows sees."""
        count = minimum(self.stop[PANEL - 1].to(tile.kind) - tile, TILE)
        with when((count > 0) & (self.first[0].to(tile.kind) < tile + TILE)):
            pitch = _pitch(self.key_dim)
            for key in loop(0, count, STRIP):
                dots = _product(keys + key * pitch, STRIP, pitch, 1, self.queries, self.key_dim)
                for at, dot in dots:
                    (scores + key * PANEL + at).store(dot)
            cap_scores(scores, loop(0, count * PANEL, LANES), softcap)
            self._mask(scores, tile.to(I32), count)
            fades = [self._weigh(scores, count, half) for half in (0, LANES)]

            def gather(column: Operand, columns: int) -> None:
                pitch = _pitch(self.value_dim)
                for at, new in _product(values + column, columns, 1, pitch, scores, count):
                    sums = self.sums + column * PANEL + at
                    sums.store(fma(sums.load(), fades[at // LANES % 2], new))

            whole = self.value_dim // STRIP * STRIP
            for column in loop(0, whole, STRIP):
                gather(column, STRIP)
            if whole < self.value_dim:
                gather(whole, self.value_dim - whole)

    def _mask(self, scores: Pointer, tile: Value, count: Value) -> None:
        with when((self.first[PANEL - 1] > tile) | (self.stop[0] < tile + count.to(I32))):
            for key in loop(0, count):
                index = tile + key.to(I32)
                visible = (self.first.load(PANEL) <= index) & (self.stop.load(PANEL) > index)
                line = scores + key * PANEL
                line.store(where(visible, line.load(PANEL), float("-inf")))

    def _weigh(self, scores: Pointer, count: Value, half: int) -> Value:
        """Turn eight rows' scores into weights; return the factor by which their past fades."""
        before = (self.peak + half).load()
        peak, total = Variable(before), Variable(zero())
        for at in loop(half, count * PANEL, PANEL):
            peak.value = maximum(peak.value, (scores + at).load())
        for at in loop(half, count * PANEL, PANEL):
            weights = exp((scores + at).load() - peak.value)
            (scores + at).store(weights)
            total.value += weights
        fade = exp(before - peak.value)
        (self.peak + half).store(peak.value)
        (self.total + half).store(fma((self.total + half).load(), fade, total.value))
        return fade


def _product(
    left: Pointer, lines: int, line_step: int, depth_step: int, right: Pointer, depth: Operand
) -> Iterator[tuple[int, Value]]:
    """`left[lines, depth] @ right[depth, PANEL]`: each vector of the result, with its offset."""
    sums = [[Variable(zero()), Variable(zero())] for _ in range(lines)]
    for k in loop(0, depth):
        halves = [(right + k * PANEL + half).load() for half in (0, LANES)]
        for line, pair in enumerate(sums):
            factor = left[k * depth_step + line * line_step].spread()
            for total, half in zip(pair, halves, strict=True):
                total.value = fma(factor, half, total.value)
    for number, total in enumerate(total for pair in sums for total in pair):
        yield number * LANES, total.value
