"""The link between the prefix cache and a store.

A released prefix is copied out to the store. A prompt's stored rows are copied into the prefix
cache, and then reused from there like any others.
"""

import itertools
from collections.abc import Iterator

from kvcache.cells.table import CellTable, Span
from kvcache.core.prefix_cache import PrefixCache
from kvcache.core.resume import ResumeSource
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import InvalidInputError
from kvcache.prefix.node import PrefixCursor
from kvcache.stats import PoolKind
from kvcache.storage import saved_rows
from kvcache.storage.catalogue import Catalogue, Piece, first_served, scope_of
from kvcache.storage.saved_rows import SavedRows
from kvcache.storage.signature import signature
from kvcache.storage.store import Entry, Store
from kvcache.tensors.pools import Tensors

_ATTEMPTS = 4  # how many stored checkpoints one prompt tries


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
        matched, pieces = catalogue.match(
            cursor.length, sequence.reusable_length, self._token_bytes
        )
        length, rows = self._checkpoint(prefixes, sequence, catalogue, cursor, matched)
        cursor = self._extend(prefixes, sequence, cursor, length, pieces(length))
        if cursor.length < length:  # a piece was damaged, or live sequences hold the room
            matched = cursor.length
            length, rows = self._checkpoint(prefixes, sequence, catalogue, cursor, matched)
        if tables := saved_rows.load(rows, prefixes):
            prefixes.adopt(cursor.back_to(length), tables)
        return sequence.bidirectional.floor(
            matched
        ) if prefixes.bounded else 0, self._store.breaker.latest_fault()

    def _entries(self, prefixes: PrefixCache, sequence: SequenceState) -> Iterator[Entry]:
        catalogue = Catalogue(self._store, self._scope, sequence.chain, self._tensors)
        served = {}  # by checkpoint, the lengths that it can resume
        for each in prefixes.worth_saving(sequence):
            search = sequence.search([ResumeSource(each.length, each.spans)])
            served[each] = search.served(prefixes.bounded, each.length)
        exact = [sequence.reusable_length, *(each.length for each in served)]
        exact += map(first_served, served.values())
        length, cached = prefixes.full_source(sequence.cursor)
        for start in range(0, length, catalogue.piece_size):
            stop = min(start + catalogue.piece_size, length)
            spans = {refs: span.between(start, stop) for refs, span in cached.items()}
            yield from catalogue.piece(start, stop, exact, spans)
            for each in served:
                if start < each.length <= stop:
                    yield from catalogue.checkpoint(served[each], each.spans)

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
        if (least := in_memory.greatest(pools, most)) == most:
            return most, []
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
        table = CellTable(pool.refs, Span(0, prefixes.tree.cells(cursor)))
        for contents, end, agreed in pieces:
            rows = SavedRows(self._tensors, pool, contents, end)
            stop = min(agreed, table.stop + pool.refs.available)
            if rows.start > table.stop or stop <= table.stop:
                break
            if not rows.narrow(table.stop, stop).append_to(table, prefixes):
                break
        cursor = prefixes.tree.insert(sequence.chain, table.stop, cursor, table)
        table.release()
        return cursor
