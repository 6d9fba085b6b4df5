"""The link between the prefix cache and a store.

A released prefix is copied out to the store. A prompt's stored rows are copied into the prefix
cache, and then reused from there like any others.
"""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from kvcache._util.arrays import Mask
from kvcache.cells.table import BlockTable, Span
from kvcache.core.pools import Pool
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import ResumeSource
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import InvalidInputError
from kvcache.prefix.node import PrefixCursor
from kvcache.stats import PoolKind
from kvcache.storage import saved_rows
from kvcache.storage.catalogue import CHECKPOINT, PIECE, Catalogue, Piece, first_served, scope_of
from kvcache.storage.recency import StoredEntry
from kvcache.storage.saved_rows import SavedRows
from kvcache.storage.signature import signature
from kvcache.storage.store import Entry, Store
from kvcache.tensors.pools import Tensors

_ATTEMPTS = 4  # how many stored checkpoints one prompt tries
_REMEMBERED_KEYS = 1 << 14


class StoreSync:
    """Owns the open store. It is what the manager knows as its `Store`."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, layout, settings = tensors, tensors.layout, tensors.layout.settings
        full = [pool for pool in layout.pools if pool.kind is PoolKind.FULL]
        bounded = [pool for pool in layout.pools if pool not in full]
        if not settings.prefix_caching or (bounded and not settings.checkpoints):
            setting = "checkpoints=0" if settings.prefix_caching else "prefix_caching=False"
            raise InvalidInputError(f"with {setting} nothing could be reused from a store")
        tensors.require_own("a store")
        in_full = sorted(number for pool in full for number in pool.layers)
        self._scope = scope_of(signature(layout), in_full, settings.block_size)
        self._token_bytes = sum(map(layout.cell_bytes, full))
        holders = settings.sequences + settings.checkpoints
        self._checkpoint_bytes = sum(layout.stats(pool).nbytes for pool in bounded) // holders
        self._store = Store(settings)
        self._key_before: dict[str, str] = {}  # by a piece's key, that of the piece before it

    @property
    def errors(self) -> int:
        return self._store.breaker.errors

    def flush(self) -> None:
        self._store.flush()

    def close(self) -> None:
        self._store.close()

    def keep(self, prefixes: PrefixCache, sequence: SequenceState) -> None:
        self._store.put(list(self._entries(prefixes, sequence)))

    def fetch(
        self, prefixes: PrefixCache, sequence: SequenceState, cursor: PrefixCursor
    ) -> tuple[int, str]:
        self._store.start_lookup()
        catalogue = Catalogue(self._store, self._scope, sequence.chain, self._tensors)
        matched, pieces = catalogue.match(cursor.length, sequence.reuse_limit, self._token_bytes)
        length, rows = self._checkpoint(prefixes, sequence, catalogue, cursor, matched)
        cursor = self._extend(prefixes, sequence, cursor, length, pieces(length))
        if cursor.length < length:  # a piece was damaged, or live sequences hold the room
            matched = cursor.length
            length, rows = self._checkpoint(prefixes, sequence, catalogue, cursor, matched)
        if tables := saved_rows.load(rows, prefixes):
            prefixes.adopt(sequence, cursor.back_to(length), tables)
        return sequence.bidirectional.floor(
            matched
        ) if prefixes.bounded else 0, self._store.breaker.latest_fault()

    def _entries(
        self, prefixes: PrefixCache, sequence: SequenceState
    ) -> Iterator[Entry | StoredEntry]:
        """Each piece, and after it the checkpoints within it. Only the new ones are worked out."""
        catalogue = Catalogue(self._store, self._scope, sequence.chain, self._tensors)
        length, cached = prefixes.full_source(sequence.cursor)
        size, checkpoints = catalogue.piece_size, prefixes.worth_saving(sequence)
        pieces = self._piece_keys(catalogue, length)
        keys = {each.length: catalogue.key(CHECKPOINT, each.length) for each in checkpoints}
        stored = self._store.find([*pieces, *keys.values()])

        within: dict[int, list[Entry | StoredEntry]] = {}  # the checkpoints, by piece
        resumed_at = [sequence.reusable_length]  # lengths from which a link leads to their piece
        for each in checkpoints:
            number = (each.length - 1) // size
            entry: Entry | StoredEntry | None = stored.get(keys[each.length])
            if entry is None or pieces[number] not in stored:
                served = _served(sequence, ResumeSource(each.length, each.spans), prefixes.bounded)
                resumed_at += each.length, first_served(served)
                entry = catalogue.checkpoint(served, each.spans)
            within.setdefault(number, []).append(entry)

        with_new_links = {(each - 1) // size for each in resumed_at}
        for number, key in enumerate(pieces):
            if key in stored and number not in with_new_links:
                yield stored[key]
            else:
                start, stop = number * size, min((number + 1) * size, length)
                spans = {pool: span.between(start, stop) for pool, span in cached.items()}
                yield catalogue.piece(start, stop, resumed_at, spans)
            yield from within.get(number, ())

    def _piece_keys(self, catalogue: Catalogue, length: int) -> list[str]:
        """A key names its whole prefix, so those of a shared beginning are hashed only once."""
        if len(self._key_before) > _REMEMBERED_KEYS:
            self._key_before.clear()
        keys, size = [catalogue.key(PIECE, length)] if length else [], catalogue.piece_size
        for stop in reversed(range(size, length, size)):
            if keys[-1] not in self._key_before:
                self._key_before[keys[-1]] = catalogue.key(PIECE, stop)
            keys.append(self._key_before[keys[-1]])
        return keys[::-1]

    def _checkpoint(
        self,
        prefixes: PrefixCache,
        sequence: SequenceState,
        catalogue: Catalogue,
        cursor: PrefixCursor,
        most: int,
    ) -> tuple[int, list[SavedRows]]:
        """The greatest length up to `most` that windows and state serve, and any rows it takes."""
        runs, pools = sequence.index.positions, prefixes.bounded
        in_memory = sequence.search(
            list(prefixes.window_and_state_sources(cursor)), follows_prompt=True
        )
        most = sequence.bidirectional.floor(most)
        if not in_memory.lacking(pools, most):
            return most, []
        least = in_memory.greatest(pools, most)
        stored = catalogue.checkpoints(least, most, self._checkpoint_bytes)
        for saved in itertools.islice(stored, _ATTEMPTS):
            if (shared := catalogue.agreement(saved, 0, most)) > least:
                end = len(saved.tensors["tokens"])
                contents = catalogue.contents(saved, end)
                rows = [SavedRows(self._tensors, pool, contents, end) for pool in pools]
                length = saved_rows.search(sequence, rows, shared).greatest(pools, shared)
                if length > least:
                    return length, [each.as_held_at(runs, length) for each in rows]
        return least, []

    def _extend(
        self,
        prefixes: PrefixCache,
        sequence: SequenceState,
        cursor: PrefixCursor,
        length: int,
        pieces: Iterator[Piece],
    ) -> PrefixCursor:
        """Cache the first `length` tokens, as far as there are pieces and room."""
        pool = prefixes.full
        if pool is None or length <= cursor.length:
            return prefixes.tree.insert(sequence.chain, length, cursor, None)
        # The table holds the cached beginning too, so that making room cannot evict it.
        table = BlockTable(pool, Span(0, prefixes.tree.cells(cursor)))
        for contents, end, agreed in pieces:
            rows = SavedRows(self._tensors, pool, contents, end)
            stop = min(agreed, table.stop + pool.available)
            if rows.start > table.stop or stop <= table.stop:
                break
            if not rows.narrow(table.stop, stop).append_to(table, prefixes):
                break
        cursor = prefixes.tree.insert(sequence.chain, table.stop, cursor, table)
        table.release()
        return cursor


def _served(sequence: SequenceState, checkpoint: ResumeSource, pools: list[Pool]) -> Mask:
    """For each length up to a checkpoint's own, whether a prompt can resume there from it."""
    search, length = sequence.search([checkpoint]), checkpoint.shared

    def serves_from(start: int) -> bool:
        # Where a chunk begins no cells are needed, so one length alone says too little.
        return not (search.lacking(pools, start) or search.lacking(pools, start + 1))

    served = np.zeros(length + 1, np.bool_)
    served[bisect.bisect_left(range(length), True, key=serves_from) :] = True
    sequence.bidirectional.rule_out(served)
    return served
