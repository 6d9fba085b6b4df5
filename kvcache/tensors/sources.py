"""The sources of one attention: sets of rows that the kernels can read with one query each.

A pool is one source until tokens move. A moved key is still rotated for its old position, so each
long run of tokens with one offset becomes a source, and the query is rotated back to meet it. The
keys of short runs are unpacked and rotated instead, for this call only. Nothing is rounded again.

In a calibrated layer no token moves, but a text's first token is a source of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import NOTHING, Floats, Ints
from kvcache.cells.positions import Positions
from kvcache.core.batch import Batch
from kvcache.core.pools import Pool
from kvcache.layers import Attention
from kvcache.tensors.kernels.attention import PackedRows
from kvcache.tensors.kernels.rope import rotated
from kvcache.tensors.kernels.schedule import FIRST, VisibleCells
from kvcache.tensors.rows import Rows

_LONG_RUN = 64  # tokens; fewer are quicker to unpack than to give a source
_MOST_RUNS = 16  # each source has an output as large as the step's


class Source(NamedTuple):
    pool: Pool
    visible: VisibleCells
    query_offsets: Ints | None = None
    """For each of the step's tokens, the offset of the keys that it sees here."""
    unpacked: tuple[Ints, Ints] | None = None
    """The cells of short runs, and their offsets. `visible` then counts in a copy of them."""
    has_first_tokens: bool = False

    def packed(self, rows: Rows) -> PackedRows:
        if rows.calibrated:
            return rows.calibrated.first if self.has_first_tokens else rows.calibrated.later
        return rows.with_moved_keys(*self.unpacked) if self.unpacked else rows.packed

    def queries(self, q: Floats, layer: Attention) -> Floats:
        return q if self.query_offsets is None else rotated(q, layer, -self.query_offsets)


def calibrated_positions(runs: Positions, start: int, stop: int) -> Ints:
    """The positions of the tokens `start .. stop - 1`, with `FIRST` for a text's first.

    That has both the index 0 and the position 0. Removing tokens gives no other token both.
    """
    positions = runs.between(start, stop) if start < stop else NOTHING
    if start == 0 < stop and positions[0] == 0:
        positions[0] = FIRST
    return positions


def first_tokens_apart(whole: Source) -> list[Source]:
    """Split the source of calibrated rows into the later tokens and, if any is seen, the first."""
    visible, (first, stop) = whole.visible, whole.visible.ranges
    edge = first + ((first < stop) & (visible.positions.take(first, mode="clip") == FIRST))
    later = Source(whole.pool, visible._replace(ranges=np.array([edge, stop])))
    firsts = visible._replace(ranges=np.array([first, edge]))
    return (
        [later, Source(whole.pool, firsts, has_first_tokens=True)]
        if (first < edge).any()
        else [later]
    )


def by_offset(whole: Source, batch: Batch) -> Iterator[Source]:
    """Split a pool's source. The `n`th part has each sequence's `n`th long run, if it has one."""
    cells, ranges, _ = whole.visible
    long_runs = np.zeros((3, _MOST_RUNS, ranges.shape[1]), np.int64)  # first, stop and offset
    short_ranges, short_cells, short_offsets = np.zeros_like(ranges), [NOTHING], [NOTHING]
    end = 0
    for sequence, own in zip(batch.sequences, batch.queries, strict=True):
        table = sequence.index.tables[whole.pool]
        end += len(table.pages)
        origin = end - table.stop  # where the token with index 0 would be in `cells`
        seen = ranges[:, own] - origin
        first, last = int(seen[0].min()), int(seen[1].max())
        if not sequence.key_positions:
            long_runs[:2, 0, own], short_ranges[:, own] = ranges[:, own], sum(map(len, short_cells))
            continue
        offsets, is_short = sequence.offsets(first, last), np.ones(last - first, np.bool_)
        for number, (start, stop) in enumerate(_long_runs(offsets)):
            long_runs[:2, number, own] = seen.clip(first + start, first + stop) + origin
            long_runs[2, number, own], is_short[start:stop] = offsets[start], False
        short = np.flatnonzero(is_short) + first
        short_ranges[:, own] = short.searchsorted(seen) + sum(map(len, short_cells))
        short_cells.append(cells[short + origin])
        short_offsets.append(offsets[is_short])
    for run in long_runs.swapaxes(0, 1):
        if run[1].any():
            yield Source(whole.pool, VisibleCells(cells, np.ascontiguousarray(run[:2])), run[2])
    if len(copied := np.concatenate(short_cells)):
        visible = VisibleCells(np.arange(len(copied)), short_ranges)
        yield Source(whole.pool, visible, unpacked=(copied, np.concatenate(short_offsets)))


def _long_runs(offsets: Ints) -> list[tuple[int, int]]:
    """The start and the stop of each of the longest runs of equal offsets."""
    edges = np.concatenate([[0], np.flatnonzero(np.diff(offsets)) + 1, [len(offsets)]])
    longest = np.argsort(-np.diff(edges), kind="stable")[:_MOST_RUNS]
    return [(edges[n], edges[n + 1]) for n in longest if edges[n + 1] - edges[n] >= _LONG_RUN]
