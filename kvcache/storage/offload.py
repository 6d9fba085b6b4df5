"""Copy a released sequence's prefix, and some checkpoints along it, out to a store.

The store is asked and fed outside the gate, and rows are copied inside it, a little at a time. No
cell is held meanwhile: each copy finds its rows in the prefix cache again, or is left out.
"""

import bisect
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from kvcache._util.arrays import Array, Ints, Mask
from kvcache.cells.table import Span
from kvcache.core.gate import Gate
from kvcache.core.pools import Pool
from kvcache.core.resume import ResumeSource
from kvcache.core.sequence_state import SequenceState
from kvcache.prefix.chain import HashChain
from kvcache.prefix.node import Checkpoint
from kvcache.storage.catalogue import CHECKPOINT, Keys, Source, first_served
from kvcache.storage.recency import StoredEntry
from kvcache.storage.saved_rows import Part
from kvcache.storage.store import Entry, RowsEvicted, Store
from kvcache.tensors.pools import Tensors


class Offload:
    """What is to be stored of one released `sequence`."""

    def __init__(self, gate: Gate, tensors: Tensors, sequence: SequenceState) -> None:
        """In the gate."""
        self._gate, self._prefixes, self._tensors = gate, gate.manager.prefixes, tensors
        self.sequence, tree = sequence, self._prefixes.tree
        public = sequence.public_length
        # A dropped sequence was released by an earlier call, and its cursor may be out of date.
        sequence.cursor.point_at(*tree.match(sequence.chain, public, tree.start()).find())
        self._length = sequence.cursor.length
        self._checkpoints = self._prefixes.worth_saving(sequence)
        # It hashes outside the gate, while another thread may ask for the sequence's `digests`.
        self.chain = sequence.chain.fork(sequence.chain.tokens)

    def run(self, store: Store, keys: Keys) -> None:
        """Outside the gate."""
        store.put(list(self._entries(store, keys)))

    def _entries(self, store: Store, keys: Keys) -> Iterator[Entry | StoredEntry]:
        """Each piece, and after it the checkpoints within it. Only the new ones are worked out."""
        size, pieces, full = keys.piece_size, keys.of_pieces(self._length), self._prefixes.full
        own = {each.length: keys.key(CHECKPOINT, each.length) for each in self._checkpoints}
        stored = store.find([*pieces, *own.values()])

        within: dict[int, list[Entry | StoredEntry]] = {}  # the checkpoints, by piece
        new: list[Checkpoint] = []
        for each in self._checkpoints:
            number, entry = (each.length - 1) // size, stored.get(own[each.length])
            if entry is None or pieces[number] not in stored:
                new.append(each)
                continue
            within.setdefault(number, []).append(entry)
            if new and keys.key(f"{CHECKPOINT} link", new[-1].length) in entry.links:
                new.pop()  # it was stored as a pair with this one

        resumed_at = [self.sequence.reusable_length]  # lengths from which a link leads to a piece
        for first, last in self._pairs(new, lambda each: not store.known.stored(own[each.length])):
            spans = {pool: _joined(first, last, pool) for pool in self._prefixes.bounded}
            served = self._served(last.length, spans)
            resumed_at += (ends := [first_served(served), first.length, last.length])
            sources = [
                self._source(pool, span.start, span.stop, partial(self._kept, first, last, pool))
                for pool, span in spans.items()
            ]
            number = (last.length - 1) // size
            within.setdefault(number, []).append(keys.checkpoint(served, ends, sources))

        with_new_links = {(each - 1) // size for each in resumed_at}
        cached = partial(self._cached, keys.chain)
        for number, key in enumerate(pieces):
            if key in stored and number not in with_new_links:
                yield stored[key]
            else:
                start, stop = number * size, min((number + 1) * size, self._length)
                sources = [self._source(full, start, stop, cached)] if full else []
                yield keys.piece(start, stop, resumed_at, sources)
            if number in within:
                yield from within[number]

    def _pairs(
        self, checkpoints: list[Checkpoint], is_unwritten: Callable[[Checkpoint], bool]
    ) -> Iterator[tuple[Checkpoint, Checkpoint]]:
        """Each entry's first and last checkpoint, which are mostly the same one.

        After a short answer, the checkpoint for a resend and that of the release have nearly the
        same rows in their windows, so they share an entry.
        """
        left = checkpoints.copy()
        while left:
            first = left.pop(0)
            is_close = left and all(_nearly_same(first, left[0], p) for p in self._prefixes.bounded)
            yield first, left.pop(0) if is_close and is_unwritten(left[0]) else first

    def _source(self, pool: Pool, start: int, stop: int, cells: Callable[[Part], Ints]) -> Source:
        """`cells` is called in the gate."""
        mover = self._tensors.movers[pool]

        def copy(part: Part) -> dict[str, Array]:
            return mover.read(cells(part), part.names)

        return Source(mover, range(start, stop), lambda part: self._gate.read(copy, part))

    def _cached(self, chain: HashChain, part: Part) -> Ints:
        tree = self._prefixes.tree
        if (cursor := tree.match(chain, part.stop, tree.start())).length < part.stop:
            raise RowsEvicted
        return Span(0, tree.cells(cursor)).between(part.start, part.stop).cells

    def _kept(self, first: Checkpoint, last: Checkpoint, pool: Pool, part: Part) -> Ints:
        if not all(each in self._prefixes.checkpoints.kept for each in (first, last)):
            raise RowsEvicted
        return _joined(first, last, pool).between(part.start, part.stop).cells

    def _served(self, length: int, spans: Mapping[Pool, Span]) -> Mask:
        """For each length up to an entry's own, whether a prompt can resume there from it."""
        pools = self._prefixes.bounded
        search = self.sequence.search([ResumeSource(length, dict(spans.items()))])

        def serves_from(start: int) -> bool:
            # Where a chunk begins no cells are needed, so one length alone says too little.
            return not (search.lacking(pools, start) or search.lacking(pools, start + 1))

        earliest = max(span.start for span in spans.values())
        served = np.zeros(length + 1, np.bool_)
        served[bisect.bisect_left(range(length), True, earliest, key=serves_from) :] = True
        self.sequence.bidirectional.rule_out(served)
        return served


def _nearly_same(first: Checkpoint, last: Checkpoint, pool: Pool) -> bool:
    early, late = first.spans[pool], last.spans[pool]
    is_near = not pool.is_state and last.length - first.length <= pool.layout.rewind
    return is_near and early.start <= late.start <= early.stop


def _joined(first: Checkpoint, last: Checkpoint, pool: Pool) -> Span:
    """The cells that either has."""
    early, late = first.spans[pool], last.spans[pool]
    return Span(early.start, np.append(early.between(early.start, late.start).cells, late.cells))
