"""Cut a step's attention into the work of each kernel. It is done once for all like layers."""

import collections
import functools
from typing import NamedTuple

import numpy as np

from kvcache._util.arrays import NOTHING, Ints
from kvcache.tensors.kernels.decode import MOST_SHARERS, SEGMENT, SHORT_CONTEXT

FIRST = -1
"""Stands for the position of a text's first token, which a calibration gives means of its own."""

_FEWEST_PREFILL_ROWS = 12  # with fewer, too much of a panel would be padding
_FEWEST_SHARERS = 3  # who repay unpacking a segment into memory


class VisibleCells(NamedTuple):
    """The step's token `t` sees `cells[ranges[0, t] : ranges[1, t]]`."""

    cells: Ints
    ranges: Ints
    positions: Ints = NOTHING
    """That of each of the cells, if the rows are calibrated."""

    def split(self, recent: "VisibleCells") -> "tuple[VisibleCells, VisibleCells]":
        """Divide what is visible into the older tokens, and those that `recent` has too."""
        first, stop = self.ranges
        count = np.minimum(recent.ranges[1] - recent.ranges[0], stop - first)
        newer = np.array([recent.ranges[1] - count, recent.ranges[1]])
        older = self._replace(ranges=np.array([first, stop - count]))
        return older, VisibleCells(recent.cells, newer)


class Schedule:
    """The work on one pool's rows. Token `t` gets the partials `starts[t] .. starts[t + 1]`.

    A sequence with many tokens in the step is one of the `prefills`. The other tokens have a
    decode job for each segment: one of the `jobs`, or of the `shared_jobs`, which lie in `groups`.
    """

    def __init__(self, visible: VisibleCells, query_starts: Ints, heads_per_kv_head: int) -> None:
        self.visible, self.cells, (first, stop) = visible, visible.cells, visible.ranges
        counts = query_starts[1:] - query_starts[:-1]
        many = counts * heads_per_kv_head >= _FEWEST_PREFILL_ROWS
        self.prefills = [
            (own := slice(*query_starts[number : number + 2]), visible.ranges[:, own].copy())
            for number in many.nonzero()[0]
        ]
        is_prefill = many.repeat(counts)
        parts = np.where(is_prefill, 1, (stop - first + (SEGMENT - 1)) // SEGMENT)
        self.starts = np.zeros(len(parts) + 1, np.int64)
        parts.cumsum(out=self.starts[1:])
        self.rows_seen = int((stop - first).sum())

        tokens = np.arange(len(parts)).repeat(parts)
        rows = np.arange(len(tokens))
        begins = first[tokens] + (rows - self.starts[tokens]) * SEGMENT
        jobs = np.array([begins, np.minimum(begins + SEGMENT, stop[tokens]), tokens, rows]).T
        self.jobs = np.ascontiguousarray(jobs[~is_prefill[tokens]] if self.prefills else jobs)
        groups = self._with_same_cells() if len(parts) >= _FEWEST_SHARERS else []
        self.shared_jobs, self.groups = self.jobs[:0], self.starts[:1]
        if groups:
            shared = np.concatenate(groups)
            self.shared_jobs, self.jobs = self.jobs[shared], np.delete(self.jobs, shared, axis=0)
            self.groups = np.cumsum([0, *map(len, groups)])

    @functools.cached_property
    def short_and_long_jobs(self) -> tuple[Ints, Ints]:
        """The `jobs` of the tokens that see a short context, and those of the others."""
        first, stop = self.visible.ranges
        is_short = (stop - first < SHORT_CONTEXT)[self.jobs[:, 2]]
        return self.jobs[is_short], self.jobs[~is_short]

    def _with_same_cells(self) -> list[list[int]]:
        """Groups of the jobs whose segments are whole and the same."""
        whole = (self.jobs[:, 1] - self.jobs[:, 0] == SEGMENT).nonzero()[0]
        begins = self.jobs[whole, 0]
        # A cell lies in few segments, so comparing one cell first spares comparing most of them.
        _, kinds, counts = np.unique(self.cells[begins], return_inverse=True, return_counts=True)
        likely = counts[kinds] >= _FEWEST_SHARERS
        alike = collections.defaultdict(list)
        for job, begin in zip(whole[likely].tolist(), begins[likely].tolist(), strict=True):
            alike[self.cells[begin : begin + SEGMENT].tobytes()].append(job)
        groups = (
            jobs[at : at + MOST_SHARERS]
            for jobs in alike.values()
            for at in range(0, len(jobs), MOST_SHARERS)
        )
        return [group for group in groups if len(group) >= _FEWEST_SHARERS]
