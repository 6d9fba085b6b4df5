"""The store, as a tier under the prefix cache.

A released prefix is copied out to it. A prompt's stored rows are copied into the prefix cache, and
then reused from there like any others.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.buffer import NOTHING
from kvcache.cells.ledger import Ledger
from kvcache.cells.span import Span
from kvcache.core import cargo
from kvcache.core.cargo import Cargo
from kvcache.core.resume import Offer, Search
from kvcache.core.retention import Retention
from kvcache.core.track import Track
from kvcache.errors import InvalidInputError
from kvcache.layers import Layer
from kvcache.pools.base import Pool
from kvcache.prefix.node import Place
from kvcache.settings import Settings
from kvcache.storage.catalogue import Catalogue, Piece, first_served, scope_of
from kvcache.storage.signature import signature
from kvcache.storage.store import Entry, Store

_ATTEMPTS = 4  # at stored checkpoints, for one prompt


class Tier:
    def __init__(
        self, layers: tuple[Layer, ...], settings: Settings, pools: list[Pool], retention: Retention
    ) -> None:
        self._settings, self._pools, self._retention = settings, pools, retention
        self._full = retention.full
        self._bounded = [pool for pool in pools if pool is not self._full]
        if not settings.prefix_caching or (self._bounded and not settings.checkpoints):
            setting = "checkpoints=0" if settings.prefix_caching else "prefix_caching=False"
            raise InvalidInputError(f"with {setting} nothing could be reused from a store")
        whole = sorted(self._full.layout.rows) if self._full else []
        self._scope = scope_of(signature(layers, settings), whole, settings.block_size)
        self.store = Store(settings)

    def keep(self, track: Track) -> None:
        """Queue a published sequence's prefix, and the checkpoints along it."""
        self.store.put(list(self._entries(track)))

    def fetch(self, track: Track, place: Place) -> int:
        """Cache what the store adds to a prompt that matches as far as `place`.

        Returns how far the prompt matched, if that is further than could be cached.
        """
        self.store.start_lookup()
        catalogue = self._catalogue(track)
        cell_bytes = self._full.layout.nbytes // self._full.layout.size if self._full else 0
        matched, pieces = catalogue.match(place.length, track.resend_length, cell_bytes)
        length, state = self._checkpoint(track, catalogue, place, matched)
        place = self._extend(track, place, length, pieces(length))
        if place.length < length:  # a piece was damaged, or live sequences hold the room
            matched = place.length
            length, state = self._checkpoint(track, catalogue, place, matched)
        if state and cargo.fit(state):
            spans = cargo.unload(state, self._retention, track)
            self._retention.adopt(place.back_to(length), spans)
        return matched if self._bounded else 0

    def _entries(self, track: Track) -> Iterator[Entry]:
        catalogue, length = self._catalogue(track), track.place.length
        served = {}  # by checkpoint, the lengths that it can resume
        for each in self._retention.along(track.place):
            search = Search(track.runs, [Offer(each.length, each.spans)])
            served[each] = search.served(self._bounded, each.length)
        exact = [track.resend_length, *(each.length for each in served)]
        exact += map(first_served, served.values())
        cached = self._retention.cached_cells(track.place).spans
        for start in range(0, length, catalogue.piece_size):
            stop = min(start + catalogue.piece_size, length)
            spans = {ledger: span.between(start, stop) for ledger, span in cached.items()}
            yield catalogue.piece(start, stop, exact, self._copier(spans))
            for each in served:
                if start < each.length <= stop:
                    yield catalogue.checkpoint(served[each], self._copier(each.spans))

    def _checkpoint(
        self, track: Track, catalogue: Catalogue, place: Place, most: int
    ) -> tuple[int, list[Cargo]]:
        """The greatest length up to `most` that windows and state serve, and any rows it takes."""
        in_memory = Search(track.runs, list(self._retention.offers(place)), follows_prompt=True)
        if (least := in_memory.greatest(self._bounded, most)) == most:
            return most, []
        holders = self._settings.sequences + self._settings.checkpoints
        nbytes = sum(pool.layout.nbytes for pool in self._bounded) // holders
        for saved in itertools.islice(catalogue.checkpoints(least, most, nbytes), _ATTEMPTS):
            if (shared := catalogue.agreement(saved, 0, most)) > least:
                end = len(saved.tensors["tokens"])
                state = [Cargo(pool, saved.tensors, end) for pool in self._bounded]
                length = cargo.search(track, state, shared).greatest(self._bounded, shared)
                if length > least:
                    return length, [e.narrow(track, length, self._settings.rewind) for e in state]
        return least, []

    def _extend(self, track: Track, place: Place, length: int, pieces: Iterator[Piece]) -> Place:
        """Cache the first `length` tokens, as far as there are pieces and room."""
        tree, pool, at = self._retention.tree, self._full, place.length
        if pool is None or length <= at:
            return tree.insert(track.chain, length, place, NOTHING)
        cells = [tree.cells(place)]
        pool.ledger.retain(cells[0])  # so that making room spares the prefix itself
        try:
            for arrays, end, agreed in pieces:
                rows = Cargo(pool, arrays, end)
                if rows.start > at or (stop := min(agreed, at + pool.ledger.room)) <= at:
                    break
                rows.start, rows.stop = at, stop
                cells.append(rows.unload(self._retention, track).cells)
                at = stop
            return tree.insert(track.chain, at, place, np.concatenate(cells))
        finally:
            pool.ledger.release(np.concatenate(cells))

    def _catalogue(self, track: Track) -> Catalogue:
        return Catalogue(self.store, self._scope, track.chain)

    def _copier(self, spans: dict[Ledger, Span]) -> partial[dict[str, Array]]:
        return partial(cargo.copy_out, self._pools, spans)
