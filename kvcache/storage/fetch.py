"""Copy what a store has of a prompt into the prefix cache, where it is reused like any other rows.

The store is asked outside the gate, and what has arrived is written inside it, a little at a time.
Between two such steps other threads may do anything, so each step finds the prefix again by its
tokens. The only cells that are held meanwhile are the new ones of a checkpoint that is arriving.
"""

import itertools
import os
import weakref
from collections.abc import Iterator

from kvcache.cells.array import CellArray
from kvcache.cells.table import BlockTable, Span
from kvcache.core.gate import Gate
from kvcache.core.lookup import Fetched, Lookup
from kvcache.core.pools import Pool
from kvcache.core.sequence_state import SequenceState
from kvcache.prefix.node import PrefixCursor
from kvcache.storage import catalogue, saved_rows
from kvcache.storage.catalogue import Catalogue, Keys, Piece
from kvcache.storage.reader import Reader
from kvcache.storage.saved_rows import Block, SavedRows
from kvcache.storage.store import Store
from kvcache.tensors.pools import Tensors
from kvcache.tensors.transfer import TransferError

_ATTEMPTS = 4  # how many stored checkpoints one prompt tries


class Fetch:
    """The work for one `sequence`, which is not live until `begin`."""

    def __init__(
        self, gate: Gate, tensors: Tensors, store: Store, keys: Keys, sequence: SequenceState
    ) -> None:
        """In the gate."""
        self._gate, self._books, self._prefixes = gate, gate.manager, gate.manager.prefixes
        self._tensors, self._breaker, self._sequence = tensors, store.breaker, sequence
        self._catalogue = Catalogue(Reader(store), keys)
        self._release_orphans()
        found = Lookup(sequence, self._books.pools, self._prefixes)
        self._cached, self._in_memory = found.cursor.length, found.length
        self._matched = self._resumes_at = 0
        self._has_written = self._has_checkpoint = False
        self._process, self._key = os.getpid(), weakref.ref(self)

    def run(self) -> None:
        """Outside the gate."""
        limit, full = self._sequence.reuse_limit, self._prefixes.full
        if self._in_memory >= limit:
            return
        token_bytes = self._tensors.movers[full].cell_bytes if full else 0
        try:
            self._matched, pieces = self._catalogue.match(self._cached, limit, token_bytes)
            length, rows = self._checkpoint()
            if full and self._cached < length:
                self._extend(full, pieces(length))
                if self._cached < length:  # a piece was damaged, or live sequences hold the room
                    self._matched = self._cached
                    length, rows = self._checkpoint()
            self._resumes_at = length
            self._has_checkpoint = bool(rows) and self._receive(rows)
        except TransferError as error:
            self._breaker.fault(str(error))
            self._matched = self._cached

    def begin(self, checkpoint_at: list[int]) -> SequenceState:
        """In the gate: offer what has arrived, and begin the sequence at the best that there is."""
        prefixes, sequence, length = self._prefixes, self._sequence, self._resumes_at
        self._books.require_open()
        if not prefixes.full and length > self._cached:  # the tree has only tokens
            prefixes.tree.insert(sequence.chain, length, prefixes.tree.start())
            self._has_written = True
        is_whole = self._has_checkpoint and self._key in prefixes.incoming
        if is_whole and (cursor := self._match(length)).length == length:
            prefixes.adopt(sequence, cursor, prefixes.incoming.pop(self._key))
            self._has_written = True
        self.release()
        fetched = Fetched(
            self._in_memory if self._has_written else None,
            sequence.bidirectional.floor(self._matched) if prefixes.bounded else 0,
            self._breaker.latest_fault() if self._in_memory < sequence.reuse_limit else "",
        )
        sequence.cursor.point_at(prefixes.tree.root, 0)  # a recovery makes a new tree
        return self._books.start(sequence, checkpoint_at, fetched)

    def release(self) -> None:
        """In the gate: give back any cells that it holds."""
        for table in self._prefixes.incoming.pop(self._key, {}).values():
            table.release()

    def _release_orphans(self) -> None:
        """Of a fetch that was interrupted twice, or whose thread was left behind by a `fork`."""
        for key in list(self._prefixes.incoming):
            if (owner := key()) is None or owner._process != os.getpid():
                for table in self._prefixes.incoming.pop(key).values():
                    table.release()

    def _match(self, length: int) -> PrefixCursor:
        tree = self._prefixes.tree
        return tree.match(self._sequence.chain, length, tree.start())

    # The full pool

    def _extend(self, pool: Pool, pieces: Iterator[Piece]) -> None:
        """Cache the pieces' rows, as far as they can be read and there is room."""
        blocks: list[Block] = []
        stop, nbytes = self._cached, 0  # `blocks` have every layer's rows up to `stop`
        for contents, end, agreed in pieces:
            rows = SavedRows(pool, self._tensors.movers[pool], contents, end)
            if not rows.start <= stop < agreed:
                break
            for block in rows.narrow(stop, agreed).blocks():
                blocks.append(block)
                stop, nbytes = rows.complete_to, nbytes + block.nbytes
                if nbytes >= catalogue.PART_BYTES and stop == block.stop:
                    self._gate.change(self._append, pool, blocks, stop)
                    if self._cached < stop:
                        return
                    blocks, nbytes = [], 0
            if stop < agreed:
                break
        if blocks:
            self._gate.change(self._append, pool, blocks, stop)

    def _append(self, pool: Pool, blocks: list[Block], stop: int) -> None:
        """In the gate: make the cached prefix longer, up to `stop`."""
        self._books.require_open()
        prefixes, mover, cursor = self._prefixes, self._tensors.movers[pool], self._match(stop)
        self._cached = start = cursor.length
        if not blocks[0].start <= start < stop:
            return
        # The table holds the cached beginning too, so that making room cannot evict it.
        table = BlockTable(pool, Span(0, prefixes.tree.cells(cursor)))
        copied = pool.page_size if start % pool.page_size else 0  # others may go on in that page
        stop = min(stop, table.stop + pool.available - copied)
        try:
            if start < stop:
                prefixes.make_room(pool, table.pages_needed(stop) * pool.page_size + copied)
                if copied:
                    mover.copy(table.start_copy(start))
                    table.confirm_copy()
                table.grow(stop)
                for block in blocks:
                    block.write(mover, table, start, stop)
                self._cached = prefixes.tree.insert(
                    self._sequence.chain, stop, cursor, table
                ).length
                self._has_written = True
        except TransferError:
            table.release()
            raise
        table.release()

    # Windows and state

    def _checkpoint(self) -> tuple[int, list[SavedRows]]:
        """The greatest matched length that windows and state serve, and any rows that takes."""
        sequence, pools, movers = self._sequence, self._prefixes.bounded, self._tensors.movers
        most = sequence.bidirectional.floor(min(self._matched, sequence.reuse_limit))
        no_cells = sequence.search([], follows_prompt=True)  # enough where a chunk begins
        if most <= self._in_memory or not no_cells.lacking(pools, most):
            return most, []
        least = max(self._in_memory, no_cells.greatest(pools, most))
        settings, layout = self._books.settings, self._tensors.layout
        nbytes = sum(layout.stats(pool.layout).nbytes for pool in pools)
        nbytes //= settings.sequences + settings.checkpoints
        for saved in itertools.islice(self._catalogue.checkpoints(least, most, nbytes), _ATTEMPTS):
            if (shared := self._catalogue.agreement(saved, 0, most)) > least:
                end = len(saved.tensors["tokens"])
                contents = self._catalogue.contents(saved, end)
                rows = [SavedRows(pool, movers[pool], contents, end) for pool in pools]
                length = saved_rows.search(sequence, rows, shared).greatest(pools, shared)
                if length > least:
                    runs = sequence.index.positions
                    return length, [each.as_held_at(runs, length) for each in rows]
        return least, []

    def _receive(self, saved: list[SavedRows]) -> bool:
        """Take cells for a checkpoint and fill them. It can be too large to read all at once."""
        if not self._gate.change(self._allocate, saved):
            return False
        for rows in saved:
            if not all(self._gate.read(self._write, rows, block) for block in rows.blocks()):
                return False
            if rows.complete_to < rows.stop:
                return False
        return True

    def _allocate(self, saved: list[SavedRows]) -> dict[CellArray, BlockTable]:
        self._books.require_open()
        self._prefixes.incoming[self._key] = tables = saved_rows.allocate(saved, self._prefixes)
        return tables

    def _write(self, rows: SavedRows, block: Block) -> bool:
        """False if a recovery has taken the cells back."""
        self._books.require_open()
        if tables := self._prefixes.incoming.get(self._key):
            block.write(rows.mover, tables[rows.pool], rows.start, rows.stop)
        return bool(tables)
