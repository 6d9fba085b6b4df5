"""Attention on packed rows: choose a kernel for each sequence, share the work out, and merge.

Both kernels take the same arguments:

- `queries`, float32 [tokens, heads, dim]; `keys` and `values`, uint8 [kv_heads, cells, row bytes];
- `cells`, the sequence's cells in order, and `ranges` [2, tokens]: query `t` sees the rows in
  `cells[ranges[0, t] : ranges[1, t]]`. Both bounds never decrease with `t`;
- `partials` [parts, tokens, heads, value dim + 2], to fill with the weighted sum of the values,
  the peak score that the weights are relative to, and the sum of the weights;
- `counter`, from which threads claim their work, and `scratch`, which is each thread's own.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kvcache._util.arrays import Bytes, Floats, Ints
from kvcache.tensors.kernels import decode, prefill
from kvcache.tensors.kernels.basis import rotate_in_place
from kvcache.tensors.kernels.compiler import Compiled, compiled
from kvcache.tensors.kernels.merge import merge
from kvcache.tensors.kernels.packed import RowType
from kvcache.tensors.kernels.threads import run_together

NO_SINKS: Floats = np.empty(0, np.float32)

_FEWEST_PREFILL_ROWS = 12  # with fewer, too much of a panel would be padding
_WORK_PER_THREAD = 1 << 20  # multiplications that repay waking a thread


class VisibleCells:
    """What one sequence's `queries` see: query `t` has `cells[ranges[0, t] : ranges[1, t]]`."""

    def __init__(self, queries: slice, cells: Ints, ranges: Ints) -> None:
        self.queries, self.cells, self.ranges = queries, cells, ranges
        self.longest = int((ranges[1] - ranges[0]).max())

    def split(self, recent: "VisibleCells") -> "tuple[VisibleCells, VisibleCells]":
        """Divide what is visible into the older tokens, and those that `recent` has too."""
        first, stop = self.ranges
        count = np.minimum(recent.ranges[1] - recent.ranges[0], stop - first)
        newer = np.array([recent.ranges[1] - count, recent.ranges[1]])
        older = VisibleCells(self.queries, self.cells, np.array([first, stop - count]))
        return older, VisibleCells(self.queries, recent.cells, newer)


class PackedRows:
    """One layer's stored keys and values, and the kernels that can read them."""

    def __init__(self, keys: Bytes, key_type: RowType, values: Bytes, value_type: RowType) -> None:
        self.keys, self.key_type, self.values, self.value_type = keys, key_type, values, value_type
        self._kernels: dict[int, tuple[Compiled, int]] = {}

    def kernel(self, group: int) -> tuple[Compiled, int]:
        """With its scratch size: for `group` query heads a KV head decode, and for 0 prefill."""
        if group not in self._kernels:
            types = self.key_type, self.value_type
            if group:
                kernel = compiled(decode.decode, *types, decode.team_size(group))
                self._kernels[group] = kernel, decode.scratch_size(*types)
            else:
                self._kernels[group] = (
                    compiled(prefill.prefill, *types),
                    prefill.scratch_size(*types),
                )
        return self._kernels[group]


def attend(
    sources: Sequence[PackedRows],
    visible: Iterable[Sequence[VisibleCells]],
    value_dim: int,
    threads: int,
    queries: Floats,
    scale: float,
    softcap: float,
    sinks: Floats,
) -> Floats | None:
    """[tokens, heads, value_dim]; None if that or a query is not finite. A `softcap` of 0 is off.

    One softmax spans all the `sources`. For each sequence, `visible` says what it sees of each.
    """
    heads, width = queries.shape[1], sources[0].value_type.dim + 2
    group = heads // len(sources[0].keys)
    out = np.empty((len(queries), heads, value_dim), np.float32)
    jobs, shares, results, work = [], [], [], 0
    for seen in visible:
        own = queries[seen[0].queries]
        few = len(own) * group < _FEWEST_PREFILL_ROWS
        counts = [-(-each.longest // decode.SEGMENT) if few else 1 for each in seen]
        rest = partials = np.empty((sum(counts), len(own), heads, width), np.float32)
        results.append((partials, sinks, own, out[seen[0].queries]))
        for rows, each, count in zip(sources, seen, counts, strict=True):
            share, rest = rest[:count], rest[count:]
            stored = rows.keys, rows.values, each.cells, each.ranges
            arguments = _in_basis(own, rows.key_type), *stored, scale, softcap, share
            jobs.append((*rows.kernel(group if few else 0), arguments, np.zeros(1, np.int64)))
            shares.append((rows.value_type, share))
            work += own.size * each.longest

    def run() -> None:
        for kernel, scratch_size, arguments, counter in jobs:
            kernel(*arguments, counter, np.empty(scratch_size, np.float32))

    run_together(run, min(threads, work // _WORK_PER_THREAD))
    for kind, share in shares:
        rotate_in_place(kind.format, kind.dim, share, back=True)
    return out if all(compiled(merge)(*arguments) for arguments in results) else None


def _in_basis(queries: Floats, keys: RowType) -> Floats:
    """A rotation keeps dot products, so it is enough to rotate the query as the keys were."""
    if keys.format.rotated:
        queries = queries.copy()
        rotate_in_place(keys.format, keys.dim, queries)
    return queries
