"""Attention for a few queries on many keys: the kernels that generation spends its time in.

A long context is cut into segments of a fixed length, and a *job* is one token's attention on one
segment. Keys are visited in logical order a tile at a time, with a running softmax. So the result
does not depend on which cells the keys are in, or on the number of threads.

`jobs` is [jobs, 4]: the first and the stop of its segment in `cells`, its token, and its row in
`partials`. The other arguments are described in `attention`.
"""

from collections.abc import Callable

from kvcache.tensors.kernels import team
from kvcache.tensors.kernels.packed import HeadRows, RowType, pitch
from kvcache.tensors.kernels.simd import Pointer, Value, claim, loop, minimum
from kvcache.tensors.kernels.team import TILE, Team

SEGMENT = 1024
MOST_SHARERS = 16

AdjustScores = Callable[[Team, Value, Value, Value, Value], None]
"""`(team, token, head, tile, count)` may change a tile's scores before they are weighed."""


def scratch_size(keys: RowType, values: RowType, sharers: int) -> int:
    tile = TILE * pitch(max(keys.dim, values.dim)) if sharers > 1 else 0
    return sharers * team.memory_size(team.LARGEST, keys.dim, values.dim) + tile + 16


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
    """Each packed row is unpacked in registers, once for a team of `size` query heads."""
    heads, length = queries.shape[1], team.tile_for(key_type)
    own = Team(size, key_type.dim, value_type.dim, length, scratch.aligned())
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
            own.score(key_rows, tile, count, upcoming=value_rows)
            if adjust_scores:
                adjust_scores(own, job[2], head, tile, count)
            own.weigh(count, softcap)
            own.gather(value_rows, tile, count, upcoming=key_rows)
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
    heads, dims = queries.shape[1], (key_type.dim, value_type.dim)
    unpacked, length = scratch.aligned(), team.tile_for(key_type)
    teams = unpacked + TILE * pitch(max(dims))
    for item in claim(counter, (groups.shape[0] - 1) * (heads // size)):
        group, head = groups + item // (heads // size), item % (heads // size) * size
        first, sharers = jobs + group[0] * 4, group[1] - group[0]
        kv_head, stop = head // (heads // keys.shape[0]), first[1]
        key_rows = HeadRows(key_type, keys, kv_head, cells)
        value_rows = HeadRows(value_type, values, kv_head, cells)

        def team_of(sharer: Value) -> Team:
            return Team(size, *dims, length, teams + sharer * team.memory_size(size, *dims))

        for sharer in loop(0, sharers):
            token = first[sharer * 4 + 2]
            team_of(sharer).begin(queries + (token * heads + head) * key_type.dim, scale)
        for tile in loop(first[0], stop, length):
            count = minimum(stop - tile, length)
            rows = key_rows.unpack(tile, count, unpacked)
            for sharer in loop(0, sharers):
                team_of(sharer).score(rows, tile, count)
                if adjust_scores:
                    adjust_scores(team_of(sharer), first[sharer * 4 + 2], head, tile, count)
                team_of(sharer).weigh(count, softcap)
            rows = value_rows.unpack(tile, count, unpacked)
            for sharer in loop(0, sharers):
                team_of(sharer).gather(rows, tile, count)
        for sharer in loop(0, sharers):
            row = first[sharer * 4 + 3]
            team_of(sharer).finish(partials + (row * heads + head) * partials.shape[2])
