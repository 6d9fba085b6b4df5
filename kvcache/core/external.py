"""Hand a step's plan to an engine that has its own tensors, as page tables and state slots."""

from typing import cast

import numpy as np

from kvcache._util.arrays import Array, Ints, Ints32, joined
from kvcache.core.layout import AttentionBinding
from kvcache.core.plan import RowPlan, StepPlan
from kvcache.core.pools import Pool, Visibility
from kvcache.errors import InvalidInputError
from kvcache.stats import PoolKind
from kvcache.table import Table


class ExternalStep:
    """Owns the tables of one step. Each is built once, when it is first asked for."""

    def __init__(self, plan: StepPlan) -> None:
        self._plan = plan
        self._tables: dict[tuple[Pool, Visibility], Table] = {}
        self._slots: dict[Pool, tuple[Ints32, Ints32]] = {}

    def table(self, binding: AttentionBinding) -> Table:
        key = binding.pool, binding.visibility
        if key not in self._tables:
            self._tables[key] = _table(self._plan, *key)
        return self._tables[key]

    def state_slots(self, pool: Pool) -> tuple[Ints32, Ints32]:
        if pool not in self._slots:
            part = self._plan.parts[pool]
            sources = np.array([table.last_page() for table in part.tables])
            self._slots[pool] = _frozen(sources), _frozen(joined(part.new_pages))
        return self._slots[pool]

    def require_complete(self) -> None:
        """An engine that never asked where to write cannot have written."""
        fetched = {*self._slots, *(pool for pool, _ in self._tables)}
        for pool in self._plan.parts:
            if pool not in fetched:
                call = "state_slots" if pool.kind is PoolKind.RECURRENT else "table"
                raise InvalidInputError(
                    f"the step was aborted: {call}({pool.layout.layers[0]}) was never fetched, "
                    f"so nothing can have been written in the {pool.kind} pool"
                )


def _table(plan: StepPlan, pool: Pool, visibility: Visibility) -> Table:
    part, size = cast("RowPlan", plan.parts[pool]), pool.refs.page_size
    first_rows = np.array([table.start for table in part.tables]) // size * size  # as indices
    lengths = plan.indices[plan.query_starts[1:] - 1] + 1 - first_rows
    widths = -(-lengths // size)

    pages = np.zeros((len(widths), widths.max()), np.int32)
    for number, table in enumerate(part.tables):
        held = table.pages
        pages[number, : len(held)] = held
    if new := [each for each in part.new_pages if len(each)]:
        # The new pages come last. A copy therefore takes the place of its original.
        counts = np.array(list(map(len, part.new_pages)))
        columns = np.arange(counts.sum()) + (widths - counts.cumsum()).repeat(counts)
        pages[np.arange(len(counts)).repeat(counts), columns] = joined(new)

    owners = np.arange(len(widths)).repeat(plan.counts)  # each token's sequence
    rows = plan.indices - first_rows[owners]
    return Table(
        copies=_frozen(_copies(part)),
        slots=_frozen(pages[owners, rows // size] * size + rows % size),
        query_starts=_frozen(plan.query_starts),
        pages=_frozen(pages),
        lengths=_frozen(lengths),
        visible=_frozen(plan.visible(visibility) - first_rows[owners]),
    )


def _copies(part: RowPlan) -> Ints:
    """The rows that each copying sequence has in its last page, and their cells in the copy."""
    size, pairs = part.pool.refs.page_size, [np.empty((0, 2), np.int64)]
    for number in sorted(part.copying):
        table = part.tables[number]
        cells = table.between(table.stop // size * size, table.stop).cells
        pairs.append(np.column_stack([cells, part.new_pages[number][0] * size + cells % size]))
    return np.concatenate(pairs)


def _frozen(array: Array) -> Ints32:
    result = np.ascontiguousarray(array, np.int32)
    result.flags.writeable = False
    return result
