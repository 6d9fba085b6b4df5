"""Attention on packed rows: run the kernels that a schedule calls for, and merge their results.

The kernels have these arguments in common:

- `queries`, float32 [tokens, heads, dim]; `keys` and `values`, uint8 [kv_heads, cells, row bytes];
- `cells`, those of all the step's sequences, each sequence's in order;
- `partials` [rows, heads, value dim + 2], to fill with the weighted sum of the values, the peak
  score that the weights are relative to, and the sum of the weights;
- `counter`, from which threads claim their work, and `scratch`, which is each thread's own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import Bytes, Floats, Ints
from kvcache.tensors.kernels import decode, prefill, team
from kvcache.tensors.kernels.basis import rotate_in_place
from kvcache.tensors.kernels.compiler import Body, Compiled, compiled
from kvcache.tensors.kernels.merge import merge
from kvcache.tensors.kernels.packed import RowType
from kvcache.tensors.kernels.schedule import Schedule, VisibleCells
from kvcache.tensors.kernels.threads import run_together

NO_SINKS: Floats = np.empty(0, np.float32)

_WORK_PER_THREAD = 1 << 20  # multiplications that repay waking a thread


class Call(NamedTuple):
    kernel: Compiled
    scratch_size: int
    arguments: tuple[object, ...]


class PackedRows:
    """One layer's stored keys and values, and the kernels that can read them."""

    def __init__(self, keys: Bytes, key_type: RowType, values: Bytes, value_type: RowType) -> None:
        self.keys, self.key_type, self.values, self.value_type = keys, key_type, values, value_type
        self._kernels: dict[tuple[object, int, bool], tuple[Compiled, int]] = {}

    def calls(
        self, schedule: Schedule, queries: Floats, scale: float, softcap: float, partials: Floats
    ) -> Iterator[Call]:
        """What every thread runs to fill `partials`."""
        group, queries = queries.shape[1] // len(self.keys), _in_basis(queries, self.key_type)
        for body, as_floats, arguments in self.work(schedule, queries, scale, softcap, partials):
            yield Call(*self.kernel(body, as_floats, group), arguments)

    def restore(self, partials: Floats) -> None:
        """Bring the sums of values out of the basis that they are stored in."""
        rotate_in_place(self.value_type.format, self.value_type.dim, partials, back=True)

    def work(
        self, schedule: Schedule, queries: Floats, scale: float, softcap: float, partials: Floats
    ) -> Iterator[tuple[Body, bool, tuple[object, ...]]]:
        """Each kernel that a schedule calls for, its rows' `as_floats`, and its arguments."""

        def arguments(own: Floats, work: tuple[Ints, ...], out: Floats) -> tuple[object, ...]:
            stored, counter = (self.keys, self.values, schedule.cells), np.zeros(1, np.int64)
            return own, *stored, *work, scale, softcap, out, counter

        for own, ranges in schedule.prefills:
            share = partials[schedule.starts[own.start] : schedule.starts[own.stop]]
            yield prefill.prefill, False, arguments(queries[own], (ranges,), share)
        if len(schedule.shared_jobs):
            shared = schedule.shared_jobs, schedule.groups
            yield decode.decode_shared, False, arguments(queries, shared, partials)
        has_codes = self.key_type.format.code_bits or self.value_type.format.code_bits
        short, long = schedule.short_and_long_jobs if has_codes else ((), schedule.jobs)
        if len(short):
            yield decode.decode, True, arguments(queries, (np.asarray(short),), partials)
        if len(long):
            yield decode.decode, False, arguments(queries, (long,), partials)

    def kernel(
        self, body: Body, as_floats: bool, group: int, wrapper: Body | None = None
    ) -> tuple[Compiled, int]:
        """Compiled for `group` query heads a KV head, and with the size of its scratch.

        A `wrapper` is a kernel that runs `body` with more arguments.
        """
        if (body, group, as_floats) not in self._kernels:
            keys = replace(self.key_type, as_floats=as_floats)
            types = keys, replace(self.value_type, as_floats=as_floats)
            if body is prefill.prefill:
                found = compiled(wrapper or body, *types), prefill.scratch_size(*types)
            else:
                sharers = decode.MOST_SHARERS if body is decode.decode_shared else 1
                kernel = compiled(wrapper or body, *types, team.size_for(group))
                found = kernel, decode.scratch_size(*types, sharers)
            self._kernels[body, group, as_floats] = found
        return self._kernels[body, group, as_floats]


class Sight:
    """What a step's tokens see in each source of a layer's rows, and the schedules that follow."""

    def __init__(self, visible: Sequence[VisibleCells], query_starts: Ints) -> None:
        self.visible, self._query_starts = visible, query_starts
        self._schedules: dict[int, tuple[list[Schedule], Ints]] = {}

    def schedules(self, group: int) -> tuple[list[Schedule], Ints]:
        """One for each source, and their `starts` in one array of all their partials."""
        if group not in self._schedules:
            each = [Schedule(seen, self._query_starts, group) for seen in self.visible]
            starts = np.array([schedule.starts for schedule in each])
            starts[1:] += starts[:-1, -1:].cumsum(axis=0)
            self._schedules[group] = each, starts
        return self._schedules[group]


def attend(
    sources: Sequence[PackedRows],
    sight: Sight,
    value_dim: int,
    threads: int,
    queries: Sequence[Floats],
    scale: float,
    softcap: float,
    sinks: Floats,
) -> Floats | None:
    """[tokens, heads, value_dim]; None if that or a query is not finite. A `softcap` of 0 is off.

    One softmax spans all the `sources`, each of which has its own version of the `queries`.
    """
    tokens, heads, dim = queries[0].shape
    schedules, starts = sight.schedules(heads // len(sources[0].keys))
    partials = np.empty((starts.item(-1), heads, sources[0].value_type.dim + 2), np.float32)
    shares = [partials[starts.item(at, 0) : starts.item(at, -1)] for at in range(len(sources))]
    calls: list[Call] = []
    work = 0
    for rows, own, schedule, share in zip(sources, queries, schedules, shares, strict=True):
        calls += rows.calls(schedule, own, scale, softcap, share)
        work += schedule.rows_seen * heads * dim

    def run() -> None:
        for kernel, scratch_size, arguments in calls:
            kernel(*arguments, np.empty(scratch_size, np.float32))

    run_together(run, min(threads, work // _WORK_PER_THREAD))
    for rows, share in zip(sources, shares, strict=True):
        rows.restore(share)
    out = np.empty((tokens, heads, value_dim), np.float32)
    return out if compiled(merge)(partials, starts, sinks, queries[0], out) else None


def _in_basis(queries: Floats, keys: RowType) -> Floats:
    """A rotation keeps dot products, so it is enough to rotate the query as the keys were."""
    if keys.format.rotated:
        queries = queries.copy()
        rotate_in_place(keys.format, keys.dim, queries)
    return queries
