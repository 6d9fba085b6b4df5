"""Attention on packed rows: choose a kernel for each sequence, share the work out, and merge.

Both kernels take the same arguments:

- `queries`, float32 [tokens, heads, dim]; `keys` and `values`, uint8 [kv_heads, cells, row bytes];
- `cells`, the sequence's cells in order, and `ranges` [2, tokens]: query `t` sees the rows in
  `cells[ranges[0, t] : ranges[1, t]]`. Both bounds never decrease with `t`;
- `partials` [parts, tokens, heads, value dim + 2], to fill with the weighted sum of the values,
  the peak score that the weights are relative to, and the sum of the weights;
- `counter`, from which threads claim their work, and `scratch`, which is each thread's own.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kvcache.arrays import Bytes, Floats, Ints
from kvcache.kernels import decode, prefill
from kvcache.kernels.compiler import Compiled, compiled
from kvcache.kernels.merge import merge
from kvcache.kernels.packed import RowType
from kvcache.kernels.threads import run_together

NO_SINKS: Floats = np.empty(0, np.float32)

_FEWEST_PREFILL_ROWS = 12  # with fewer, too much of a panel would be padding
_WORK_PER_THREAD = 1 << 21  # multiplications that repay waking a thread


@dataclass(frozen=True)
class Sight:
    """What one sequence's queries see. `longest` is the most rows that one of them does."""

    queries: slice
    cells: Ints
    ranges: Ints
    longest: int


class Attender:
    """Attention on one layer's stored rows."""

    def __init__(
        self, keys: Bytes, key_type: RowType, values: Bytes, value_type: RowType, out_dim: int
    ) -> None:
        self._stored = keys, values
        self._types = key_type, value_type
        self._out_dim = out_dim
        self._kernels: dict[int, tuple[Compiled, int]] = {}

    def attend(
        self,
        queries: Floats,
        sights: Iterable[Sight],
        scale: float,
        softcap: float,
        sinks: Floats,
        threads: int,
    ) -> Floats | None:
        """[tokens, heads, out_dim], or None on an overflow. A `softcap` of 0 is off."""
        tokens, heads, _ = queries.shape
        group = heads // len(self._stored[0])
        jobs, results, work = [], [], 0
        for sight in sights:
            own = queries[sight.queries]
            few = len(own) * group < _FEWEST_PREFILL_ROWS
            parts = -(-sight.longest // decode.SEGMENT) if few else 1
            partials = np.empty((parts, len(own), heads, self._types[1].dim + 2), np.float32)
            seen = (*self._stored, sight.cells, sight.ranges)
            arguments = (own, *seen, scale, softcap, partials, np.zeros(1, np.int64))
            jobs.append((*self._kernel(group if few else 0), arguments))
            results.append((sight.queries, partials))
            work += own.size * sight.longest

        def run() -> None:
            for kernel, scratch_size, arguments in jobs:
                kernel(*arguments, np.empty(scratch_size, np.float32))

        run_together(run, min(threads, work // _WORK_PER_THREAD))
        out = np.empty((tokens, heads, self._out_dim), np.float32)
        finite = all(compiled(merge)(partials, sinks, out[rows]) for rows, partials in results)
        return out if finite else None

    def _kernel(self, group: int) -> tuple[Compiled, int]:
        """The decode kernel for `group` query heads a KV head, or for 0 the prefill kernel."""
        if group not in self._kernels:
            if group:
                kernel = compiled(decode.decode, *self._types, decode.team_size(group))
                self._kernels[group] = kernel, decode.scratch_size(*self._types)
            else:
                kernel = compiled(prefill.prefill, *self._types)
                self._kernels[group] = kernel, prefill.scratch_size(*self._types)
        return self._kernels[group]
