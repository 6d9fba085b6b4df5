"""Tell an engine that has its own tensors where a pass reads and writes: pages and state slots."""

from collections.abc import Iterable

import numpy as np

from kvcache._util.arrays import Array, Ints, Ints32
from kvcache.core.batch import Batch, StepBatch
from kvcache.core.layout import AttentionBinding
from kvcache.core.pools import Pool, Visibility
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import InvalidInputError
from kvcache.table import Table


def frozen(values: Array | tuple[int, ...] | list[int]) -> Ints32:
    """A read-only copy in int32, which is what engines' kernels take."""
    result = np.array(values, np.int32, order="C")
    result.flags.writeable = False
    return result


NO_COPIES = frozen(np.empty((0, 2)))


def pages_of(sequence: SequenceState, pool: Pool) -> tuple[int, Ints32]:
    sequence.require_live()
    table = sequence.index.tables[pool]
    return table.start // pool.page_size, frozen(table.pages_to_write())


def slots_of(sequence: SequenceState, pool: Pool) -> tuple[int, Ints32]:
    sequence.require_live()
    return sequence.state_slot(pool), frozen(sequence.slots)


def table_for(ranges: dict[SequenceState, range], binding: AttentionBinding) -> Table:
    """The table of a pass over committed or reserved indices."""
    for sequence, indices in ranges.items():
        sequence.require_live()
        if indices.stop > sequence.reserved_to:
            raise InvalidInputError(
                f"{indices} goes past the {sequence.reserved_to:,} tokens that are committed or "
                "reserved; reserve more first"
            )
        around, positions = sequence.bidirectional.around, sequence.index.positions
        if span := around(indices.start) or around(indices.stop):
            raise InvalidInputError(f"{indices} splits the bidirectional span {span}")
        first = binding.visibility.first(positions, indices.start, positions.at(indices.start))
        if first < sequence.index.tables[binding.pool].start:
            raise InvalidInputError(
                f"token {indices.start:,} sees rows that the {binding.pool.kind} pool has let go; "
                "ask for a pass's table before committing its tokens"
            )
    batch = Batch(list(ranges), [r.start for r in ranges.values()], [*map(len, ranges.values())])
    return _table(batch, binding.pool, binding.visibility, ())


class StepTables:
    """Owns the tables of one step. Each is built once, when it is first asked for."""

    def __init__(self, batch: StepBatch, pools: list[Pool]) -> None:
        self._batch, self._pools = batch, pools
        self._tables: dict[tuple[Pool, Visibility], Table] = {}
        self._slots: dict[Pool, tuple[Ints32, Ints32]] = {}

    def table(self, binding: AttentionBinding) -> Table:
        key = binding.pool, binding.visibility
        if key not in self._tables:
            copies = self._batch.copies.get(binding.pool, {}).values()
            self._tables[key] = _table(self._batch, *key, copies)
        return self._tables[key]

    def state_slots(self, pool: Pool) -> tuple[Ints32, Ints32]:
        if pool not in self._slots:
            sources = frozen([each.state_slot(pool) for each in self._batch.sequences])
            self._slots[pool] = sources, frozen([each.slots[-1] for each in self._batch.sequences])
        return self._slots[pool]

    def require_complete(self) -> None:
        """An engine that never asked where to write cannot have written."""
        fetched = {*self._slots, *(pool for pool, _ in self._tables)}
        for pool in self._pools:
            if pool not in fetched:
                call = "state_slots" if pool.is_state else "table"
                raise InvalidInputError(
                    f"the step was aborted: {call}({pool.layout.layers[0]}) was never fetched, "
                    f"so nothing can have been written in the {pool.kind} pool"
                )


def _table(batch: Batch, pool: Pool, visibility: Visibility, copies: Iterable[Ints]) -> Table:
    tables, size = [each.index.tables[pool] for each in batch.sequences], pool.page_size
    first_rows = np.array([table.start for table in tables]) // size * size  # as indices
    lengths = np.add(batch.starts, batch.counts) - first_rows
    widths = -(-lengths // size)
    pages = np.zeros((len(widths), widths.max()), np.int32)
    for number, (table, width) in enumerate(zip(tables, widths.tolist(), strict=True)):
        pages[number, :width] = table.pages_to_write()[:width]
    pages.flags.writeable = False
    owners = np.arange(len(widths)).repeat(batch.counts)  # each token's sequence
    rows = batch.indices - first_rows[owners]
    return Table(
        copies=frozen(np.concatenate([NO_COPIES, *copies])),
        slots=frozen(pages[owners, rows // size] * size + rows % size),
        query_starts=frozen(batch.query_starts),
        pages=pages,
        lengths=frozen(lengths),
        visible=frozen(batch.visible(visibility) - first_rows[owners]),
    )
