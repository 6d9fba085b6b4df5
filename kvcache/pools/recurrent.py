"""The pool for recurrent layers. One slot holds every layer's state after some number of tokens.

A committed slot never changes: each step writes into a new one. So forks and checkpoints share
slots freely, and an abort has nothing to restore.
"""

import math

import numpy as np

from kvcache._util import memory
from kvcache._util.arrays import Array, Floats, Ints
from kvcache._util.buffer import NOTHING
from kvcache.cells.ledger import Ledger
from kvcache.cells.runs import Runs
from kvcache.cells.span import Span
from kvcache.errors import audit
from kvcache.pools.base import Holding, Pool
from kvcache.pools.layout import PoolLayout


class RecurrentPool(Pool):
    def __init__(self, layout: PoolLayout, tensors: bool) -> None:
        self.layout = layout
        self.ledger = Ledger(layout.size)
        self.slots: dict[int, dict[str, Floats]] = {
            number: {name: _slots(layout.size, shape) for name, shape in layer.shapes.items()}
            for number, layer in layout.states.items()
            if tensors
        }

    def first_needed(self, runs: Runs, lengths: Ints, next_positions: Ints) -> Ints:
        return np.maximum(lengths - 1, 0)

    def demand(self, tokens: int) -> int:
        return 1

    def resume(self, span: Span) -> "RecurrentHolding":
        self.ledger.retain(span.cells)
        return RecurrentHolding(self, span)

    def tables(self) -> dict[str, Array]:
        return {
            f"{number}.state.{at}": tables[name]
            for number, tables in self.slots.items()
            for at, name in enumerate(sorted(tables))
        }

    def label(self, cells: Ints, tokens: Ints, positions: Ints) -> None:
        """A slot stands for a whole prefix, and has no label."""

    def close(self) -> None:
        self.slots.clear()


class RecurrentHolding(Holding):
    """The committed slot (none while the state is zero), and during a step the next one."""

    def __init__(self, pool: RecurrentPool, span: Span) -> None:
        self._pool, self._span = pool, span
        self._next = Span(0, NOTHING)

    @property
    def span(self) -> Span:
        return self._span

    def reserve(self, tokens: Ints, positions: Ints) -> None:
        self._next = Span(self._span.stop + len(tokens) - 1, self._pool.ledger.allocate(1))

    def commit(self) -> None:
        self._span, self._next = self._next, self._span
        self.cut(self._span.stop)

    def cut(self, length: int) -> None:
        self._pool.ledger.release(self._next.cells)
        self._next = Span(0, NOTHING)
        if length == 0:  # every span serves that, as the state is zero there
            self._pool.ledger.release(self._span.cells)
            self._span = Span(0, NOTHING)

    def release(self) -> None:
        self.cut(0)

    def committed(self, layer: int) -> dict[str, Floats]:
        """A layer's committed state: views of the slot, or zeros."""
        slots, cells = self._pool.slots[layer].items(), self._span.cells
        if len(cells):
            return {name: table[cells[0], ...] for name, table in slots}
        return {name: np.broadcast_to(np.float32(0), table.shape[1:]) for name, table in slots}

    def start_next(self, layer: int) -> dict[str, Floats]:
        """Copy a layer's committed state into the step's slot, and return views of that."""
        views = {n: table[self._next.cells[0], ...] for n, table in self._pool.slots[layer].items()}
        for name, state in self.committed(layer).items():
            views[name][...] = state
        return views

    def check(self, tokens: Ints, runs: Runs) -> Ints:
        audit(len(self._span.cells) == min(self._span.stop, 1), "a sequence has one state")
        return np.concatenate([self._span.cells, self._next.cells])


def _slots(count: int, shape: tuple[int, ...]) -> Floats:
    return memory.zeros(count * math.prod(shape) * 4).view(np.float32).reshape(count, *shape)
