"""Attention for a few queries on many keys: the kernels that generation spends its time in.

A long context is cut into segments of a fixed length, and a *job* is one token's attention on one
segment. Keys are visited in logical order a tile at a time, with a running softmax. So the result
does not depend on which cells the keys are in, or on the number of threads.

`jobs` is [jobs, 4]: the first and the stop of its segment in `cells`, its token, and its row in
`partials`. The other arguments are described in `attention`.
"""

import functools
from collections.abc import Callable

from kvcache.tensors.kernels import integer_team, team
from kvcache.tensors.kernels.integer_factors import Weights
from kvcache.tensors.kernels.integer_rows import Codes, UnpackedCodes, is_integer
from kvcache.tensors.kernels.integer_team import IntegerTeam, Rows
from kvcache.tensors.kernels.packed import HeadRows, RowType, pitch
from kvcache.tensors.kernels.simd import Operand, Pointer, Value, claim, loop, minimum
from kvcache.tensors.kernels.team import TILE, Team

SEGMENT = 1024
MOST_SHARERS = 16
SHORT_CONTEXT = 512  # keys; fewer do not repay rounding the queries, so they are read `as_floats`

AdjustScores = Callable[[Team, Value, Value, Value, Value], None]
"""`(team, token, head, tile, count)` may change a tile's scores before they are weighed."""


def scratch_size(keys: RowType, values: RowType, sharers: int) -> int:
    teams = sharers * integer_team.memory_size(team.LARGEST, keys.dim, values.dim)
    return _tile_size(keys, values) + Weights.workspace_size(values.dim) + teams + 16


def decode(
    key_type: RowType,
    value_type: RowType,
    size: int,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    cells: Pointer,
    jobs: Pointer,
    scale: Value,
    softcap: Value,
    partials: Pointer,
    counter: Pointer,
    scratch: Pointer,
    *,
    adjust_scores: AdjustScores | None = None,
) -> None:
    """Each packed row is unpacked once for a team of `size` query heads."""
    heads, length = queries.shape[1], team.tile_for(key_type)
    unpacked = scratch.aligned()
    own = _team(key_type, value_type, size, unpacked, adjust_scores, 0)
    teams = heads // keys.shape[0] // size  # of each KV head
    # One KV head's jobs come in a row, so that each has prefetched the start of the next.
    for item in claim(counter, keys.shape[0] * jobs.shape[0] * teams):
        kv_head, job = item // teams // jobs.shape[0], jobs + item // teams % jobs.shape[0] * 4
        head, stop = (kv_head * teams + item % teams) * size, job[1]
        key_rows = HeadRows(key_type, keys, kv_head, cells)
        value_rows = HeadRows(value_type, values, kv_head, cells)
        own.begin(queries + (job[2] * heads + head) * key_type.dim, scale)
        for tile in loop(job[0], stop, length):
            count = minimum(stop - tile, length)
            own.score(_packed(key_rows, tile, count), tile, count, upcoming=value_rows)
            if adjust_scores:
                adjust_scores(own, job[2], head, tile, count)
            own.weigh(count, softcap)
            if own.wants_values_unpacked:
                rows = _unpacked(value_rows, tile, count, unpacked, are_keys=False)
            else:
                rows = _packed(value_rows, tile, count)
            own.gather(rows, tile, count, upcoming=key_rows)
        own.finish(partials + (job[3] * heads + head) * partials.shape[2])


def decode_shared(
    key_type: RowType,
    value_type: RowType,
    size: int,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    cells: Pointer,
    jobs: Pointer,
    groups: Pointer,
    scale: Value,
    softcap: Value,
    partials: Pointer,
    counter: Pointer,
    scratch: Pointer,
    *,
    adjust_scores: AdjustScores | None = None,
) -> None:
    """The jobs from `groups[i]` to `groups[i + 1]` have the same cells, as a shared prefix does.

    Each tile is unpacked once for them all. Their arithmetic is that of `decode`, to the bit.
    """
    heads, length = queries.shape[1], team.tile_for(key_type)
    unpacked = scratch.aligned()
    team_of = functools.partial(_team, key_type, value_type, size, unpacked, adjust_scores)
    for item in claim(counter, (groups.shape[0] - 1) * (heads // size)):
        group, head = groups + item // (heads // size), item % (heads // size) * size
        first, sharers = jobs + group[0] * 4, group[1] - group[0]
        kv_head, stop = head // (heads // keys.shape[0]), first[1]
        key_rows = HeadRows(key_type, keys, kv_head, cells)
        value_rows = HeadRows(value_type, values, kv_head, cells)
        for sharer in loop(0, sharers):
            token = first[sharer * 4 + 2]
            team_of(sharer).begin(queries + (token * heads + head) * key_type.dim, scale)
        for tile in loop(first[0], stop, length):
            count = minimum(stop - tile, length)
            rows = _unpacked(key_rows, tile, count, unpacked, are_keys=True)
            for sharer in loop(0, sharers):
                team_of(sharer).score(rows, tile, count)
                if adjust_scores:
                    adjust_scores(team_of(sharer), first[sharer * 4 + 2], head, tile, count)
                team_of(sharer).weigh(count, softcap)
            rows = _unpacked(value_rows, tile, count, unpacked, are_keys=False)
            for sharer in loop(0, sharers):
                team_of(sharer).gather(rows, tile, count)
        for sharer in loop(0, sharers):
            row = first[sharer * 4 + 3]
            team_of(sharer).finish(partials + (row * heads + head) * partials.shape[2])


def _tile_size(keys: RowType, values: RowType) -> int:
    return TILE * pitch(max(keys.dim, values.dim))


def _team(
    keys: RowType,
    values: RowType,
    size: int,
    scratch: Pointer,
    adjust_scores: AdjustScores | None,
    number: Operand,
) -> IntegerTeam:
    """The scratch memory holds an unpacked tile, a workspace, and then each team's own memory."""
    workspace = scratch + _tile_size(keys, values)
    first = workspace + Weights.workspace_size(values.dim)
    memory = first + number * integer_team.memory_size(size, keys.dim, values.dim)
    return IntegerTeam(
        size, keys, values, team.tile_for(keys), memory, workspace, not adjust_scores
    )


def _packed(rows: HeadRows, tile: Value, count: Value) -> Rows:
    """A tile's rows as one team reads them: as integers if that is possible, or else as floats."""
    return Codes(rows, tile, count) if is_integer(rows.kind) else rows


def _unpacked(rows: HeadRows, tile: Value, count: Value, memory: Pointer, are_keys: bool) -> Rows:
    """The same numbers, in `memory`."""
    if is_integer(rows.kind):
        return UnpackedCodes(Codes(rows, tile, count), memory, are_keys)
    return rows.unpack(tile, count, memory)
