"""Carry out a step on the cache's own tensors. Sequences are known by number in its batch."""

from collections.abc import Callable

import numpy as np

from kvcache._util import inputs
from kvcache._util.arrays import Floats, Ints, Mask, joined
from kvcache.cells.table import BlockTable, Span
from kvcache.core.batch import StepBatch
from kvcache.core.layout import AttentionBinding
from kvcache.core.pools import Pool, Visibility
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import value_dim
from kvcache.tensors.kernels.attention import Sight, attend
from kvcache.tensors.kernels.rope import rotated
from kvcache.tensors.kernels.schedule import FIRST, VisibleCells
from kvcache.tensors.pools import Tensors
from kvcache.tensors.rows import Encoded, encode
from kvcache.tensors.sources import Source, by_offset, calibrated_positions, first_tokens_apart
from kvcache.tensors.states import State


class TensorStep:
    """Owns the record of what a step has written, and the states that it has handed out.

    Another thread may abort the step, and its cells then go to others. So what writes to the
    tensors or reads the books is run inside the gate. Only the long arithmetic runs outside.
    """

    def __init__(self, tensors: Tensors, batch: StepBatch) -> None:
        self._tensors, self._batch = tensors, batch
        self._written: set[int] = set()
        self._states: dict[tuple[int, int], State] = {}  # by layer and sequence
        # Each is worked out once, however many layers ask.
        self._new_cells: dict[Pool, Ints] = {}
        self._sights: dict[object, tuple[list[Source], Sight]] = {}
        self._new_offsets: Ints | None = None  # of each new token, if any sequence has moved
        if any(sequence.key_positions for sequence in batch.sequences):
            firsts = [each.offsets(each.length, each.length + 1) for each in batch.sequences]
            self._new_offsets = np.concatenate(firsts).repeat(batch.counts)
        if tensors.calibrated:
            self._new_positions = np.where(batch.indices | batch.positions, batch.positions, FIRST)

    def encode(self, binding: AttentionBinding, k: Floats, v: Floats | None) -> dict[Pool, Encoded]:
        """The half of a write that can be refused. It may run outside the gate."""
        formats = self._tensors.formats
        if self._new_offsets is not None:  # a new key is stored as if no token had moved
            k = rotated(inputs.finite("k", k), binding.layer, -self._new_offsets)
        if calibrated := self._tensors.calibrated.get(binding.source):
            exact = _pools(binding)[1:]
            encoded = {pool: encode(formats[pool][binding.source], k, v) for pool in exact}
            return encoded | {binding.pool: calibrated.encode(k, v, self._new_positions)}
        return {pool: encode(formats[pool][binding.source], k, v) for pool in _pools(binding)}

    def store(self, binding: AttentionBinding, encoded: dict[Pool, Encoded]) -> None:
        self._written.discard(binding.source)  # in case it is written again, and only half-way
        for pool, rows in encoded.items():
            if pool not in self._new_cells:
                parts = zip(self._tables(pool), self._batch.starts, strict=True)
                self._new_cells[pool] = joined([table.cells(at, table.stop) for table, at in parts])
            self._tensors.rows[pool][binding.source].store(self._new_cells[pool], rows)
        self._written.add(binding.source)

    def attention(self, binding: AttentionBinding) -> Callable[..., Floats | None]:
        """The layer's attention, as a function that may run outside the gate."""
        self._require_written(binding)
        sources, sight = self._sight(binding)
        stored = [each.packed(self._tensors.rows[each.pool][binding.source]) for each in sources]

        def run(q: Floats, scale: float, softcap: float, sinks: Floats) -> Floats | None:
            queries = [each.queries(q, binding.layer) for each in sources]
            dim, threads = value_dim(binding.layer), self._tensors.threads
            return attend(stored, sight, dim, threads, queries, scale, softcap, sinks)

        return run

    def read(self, binding: AttentionBinding, number: int) -> tuple[Floats, Floats, Mask]:
        self._require_written(binding)
        if binding.exact:
            raise UnsupportedError(
                f"with exact_recent, each query sees other values in layer {binding.source}, which "
                "one pair of arrays cannot show; use attend(), or set exact_recent=0"
            )
        first, stop = self._batch.visible(binding.visibility)[:, self._batch.queries[number], None]
        rows, table = np.arange(first.item(0), stop.item(-1)), self._tables(binding.pool)[number]
        sequence, span = (
            self._batch.sequences[number],
            Span(first.item(0), table.pages[rows - table.start]),
        )
        k, v = self._tensors.read_cells(binding, span, sequence.index.positions)
        if sequence.key_positions:
            k = rotated(k, binding.layer, sequence.offsets(first.item(0), stop.item(-1)))
        return k, v, (first <= rows) & (rows < stop)

    def state(self, pool: Pool, layer: int, number: int) -> State:
        if (layer, number) not in self._states:
            sequence, slots = self._batch.sequences[number], self._tensors.states[pool][layer]
            state = slots.carry_over(sequence.state_slot(pool), sequence.slots[-1])
            self._batch.on_end(state.freeze)
            self._states[layer, number] = state
        return self._states[layer, number]

    def _require_written(self, binding: AttentionBinding) -> None:
        if binding.source not in self._written:
            raise InvalidInputError(
                f"layer {binding.source} has no rows for this step yet; write it first"
            )

    def require_complete(self) -> None:
        layout, sequences = self._tensors.layout, range(len(self._batch.sequences))
        if missing := layout.formats.keys() - self._written:
            raise InvalidInputError(f"the step was aborted: layer {min(missing)} was never written")
        for number in layout.recurrent:
            if any((number, each) not in self._states for each in sequences):
                raise InvalidInputError(
                    f"the step was aborted: a state of layer {number} was never fetched, "
                    "so it cannot have taken in the new tokens"
                )
        for (number, _), state in self._states.items():
            for name, array in state.items():
                inputs.finite(f"the step was aborted: state {name!r} of layer {number}", array)

    def _sight(self, binding: AttentionBinding) -> tuple[list[Source], Sight]:
        """What the tokens see in the layer's pool, and then in its exact one."""
        is_calibrated = binding.source in self._tensors.calibrated
        key = binding.pool, binding.visibility, binding.exact, is_calibrated
        if key not in self._sights:
            visible = [self._in_pool(binding.pool, binding.visibility)]
            if is_calibrated:
                visible[0] = visible[0]._replace(positions=self._positions(binding.pool))
            if binding.exact:
                visible[:] = visible[0].split(
                    self._in_pool(binding.exact, binding.exact.visibility)
                )
            sources = list(map(Source, _pools(binding), visible))
            if is_calibrated:
                sources[:1] = first_tokens_apart(sources[0])
            if self._new_offsets is not None:
                sources = [part for each in sources for part in by_offset(each, self._batch)]
            sight = Sight([each.visible for each in sources], self._batch.query_starts)
            self._sights[key] = sources, sight
        return self._sights[key]

    def _in_pool(self, pool: Pool, visibility: Visibility) -> VisibleCells:
        tables, ranges = self._tables(pool), self._batch.visible(visibility)
        if len(tables) == 1:  # a long context is then not copied
            return VisibleCells(tables[0].pages, ranges - tables[0].start)
        cells = [table.pages for table in tables]
        origins = np.cumsum(list(map(len, cells))) - [table.stop for table in tables]
        return VisibleCells(np.concatenate(cells), ranges + origins.repeat(self._batch.counts))

    def _positions(self, pool: Pool) -> Ints:
        """Those of the cells that `_in_pool` gives."""
        parts = [
            calibrated_positions(sequence.index.positions, table.start, table.stop)
            for sequence, table in zip(self._batch.sequences, self._tables(pool), strict=True)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _tables(self, pool: Pool) -> list[BlockTable]:
        """With pages of one cell and no other reservation, each ends with the step's cells."""
        return [sequence.index.tables[pool] for sequence in self._batch.sequences]


def _pools(binding: AttentionBinding) -> list[Pool]:
    return [binding.pool, binding.exact] if binding.exact else [binding.pool]
