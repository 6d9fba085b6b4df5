"""One pass through the model: which tokens of which sequences it has, and what each of them sees.

The cache's own tensors and an outside engine both work from this. Each array is worked out only if
it is asked for.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from kvcache._util.arrays import IntList, Ints, joined, read_only
from kvcache.core.pools import Pool, Visibility
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import InvalidInputError


class Batch:
    """A pass over `counts[b]` tokens of `sequences[b]`, from its index `starts[b]` on."""

    def __init__(
        self, sequences: list[SequenceState], starts: list[int], counts: list[int]
    ) -> None:
        self.sequences, self.starts, self.counts = sequences, starts, counts
        self._positions = [each.index.positions for each in sequences]  # as before any later edit

    @cached_property
    def positions(self) -> Ints:
        parts = zip(self._positions, self.starts, self.counts, strict=True)
        positions: list[IntList] = [
            [each.at(at)] if n == 1 else each.between(at, at + n) for each, at, n in parts
        ]
        return read_only(joined(positions))

    @cached_property
    def query_starts(self) -> Ints:
        """Where each sequence's tokens begin in the pass, and at last where they all end."""
        return np.array([0, *self.counts]).cumsum()

    @cached_property
    def queries(self) -> list[slice]:
        """Each sequence's part of the pass's tokens."""
        starts = self.query_starts.tolist()
        return list(map(slice, starts, starts[1:]))

    @cached_property
    def indices(self) -> Ints:
        """Each token's index in its own sequence."""
        offsets = (self.starts - self.query_starts[:-1]).repeat(self.counts)
        indices: Ints = np.arange(len(offsets)) + offsets
        return indices

    def visible(self, visibility: Visibility) -> Ints:
        """[2, tokens]: each token sees the indices from the first row up to the second."""
        ranges = np.zeros((2, len(self.indices)), np.int64)
        ranges[1] = self.indices + 1
        for sequence, start, own in zip(self.sequences, self.starts, self.queries, strict=True):
            if sequence.bidirectional:
                sequence.bidirectional.widen(ranges[1, own], start)
            if visibility.limit:
                runs = sequence.index.positions
                if own.stop - own.start == 1:
                    ranges[0, own] = visibility.first(runs, start, runs.at(start))
                else:
                    ranges[0, own] = visibility.firsts(runs, self.indices[own], self.positions[own])
        return ranges


class StepBatch(Batch):
    """A step: a reservation for tokens that are known already, which its commit then names.

    It remembers what each sequence had reserved before, so that an abort gives back only the rest.
    """

    def __init__(self, new: Mapping[SequenceState, IntList]) -> None:
        super().__init__(list(new), [each.length for each in new], list(map(len, new.values())))
        self.new = new
        self.copies: dict[Pool, dict[SequenceState, Ints]] = {}
        self.is_open = self.was_interrupted = False
        self.thread = threading.get_ident()
        self._reserved_before = [(each.reserved_to, len(each.slots)) for each in new]
        self._handle: weakref.ref[object] | None = None  # the caller's `Step`
        self._on_end: list[Callable[[], None]] = []

    @cached_property
    def tokens(self) -> Ints:
        return read_only(joined(list(self.new.values())))

    @cached_property
    def numbers(self) -> dict[SequenceState, int]:
        """Each sequence's place in the step."""
        return {sequence: number for number, sequence in enumerate(self.sequences)}

    def prev_tokens(self, n: int) -> Ints:
        found = []
        for (sequence, new), start, own in zip(
            self.new.items(), self.starts, self.queries, strict=True
        ):
            wanted = self.positions[own, None] + np.arange(-n, 0)
            counts = sequence.index.positions.search_all(wanted + 1, start + len(new))
            first = max(int(counts.min(initial=start)) - 1, 0)
            known = np.concatenate([[-1], sequence.index.tokens.values[first:start], new])
            found.append(known[counts - first])
        return np.concatenate(found)

    def open(self, copies: dict[Pool, dict[SequenceState, Ints]]) -> None:
        """The reservation has been taken."""
        for sequence in self.sequences:
            sequence.set_stepping(True)
        self.copies, self.is_open = copies, True

    def hand_to(self, handle: object, on_drop: Callable[["StepBatch"], None]) -> None:
        self._handle = weakref.ref(handle, lambda _: on_drop(self))

    def require_open(self) -> None:
        if not self.is_open:
            if self.was_interrupted:
                self.sequences[0].require_trusted()
            raise InvalidInputError("the step has ended; open a new one with cache.step()")

    def on_end(self, callback: Callable[[], None]) -> None:
        self._on_end.append(callback)

    def end(self, was_interrupted: bool = False) -> None:
        """From now on nobody may write in the step's cells."""
        for callback in self._on_end:
            callback()
        self.is_open, self.was_interrupted, self._handle = False, was_interrupted, None
        for sequence in () if was_interrupted else self.sequences:
            sequence.set_stepping(False)

    def abort(self) -> None:
        self.end()
        for pool, copying in self.copies.items():
            for sequence in copying:
                sequence.index.tables[pool].cancel_copy()
        for sequence, before in zip(self.sequences, self._reserved_before, strict=True):
            sequence.unreserve(*before)
