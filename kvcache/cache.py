"""The cache: fixed memory, shared by any number of sequences."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Self

from numpy.typing import ArrayLike

from kvcache._util import inputs
from kvcache.core import audit, saving
from kvcache.core.manager import Manager
from kvcache.errors import CacheFullError, InvalidInputError, KVCacheError
from kvcache.layers import Layer, checked_layers
from kvcache.pictures.canvas import Picture
from kvcache.pictures.parts import draw
from kvcache.prefix.chain import Label
from kvcache.prefix.reuse import Reason, Reuse
from kvcache.prompts import new_track
from kvcache.sequence import Sequence
from kvcache.settings import Settings
from kvcache.stats import Stats
from kvcache.step import Step
from kvcache.storage import disk
from kvcache.storage.signature import signature


class Cache:
    """Keys, values and recurrent state for a model with the given `layers`, one entry a layer.

    Whatever it hands back is what a cold run would give, or it refuses and changes nothing. Tensor
    memory is fixed here and touched only when used. Call one cache from one thread at a time.

    Args:
        capacity: cells in the full-attention pool, shared by all sequences.
        k, v: the formats of keys and values.
        sequences, checkpoints, max_batch: how many live sequences, kept checkpoints and tokens in
            a step always fit in the window and state pools. More run while there is room.
        checkpoint_interval: tokens between periodic checkpoints; None for none.
        rewind: tokens kept behind every window, for rejected drafts and small edits.
        block_size: tokens hashed together. Reuse is to the token whatever it is.
        prefix_caching: whether prompts reuse what earlier sequences computed.
        exact_recent: in quantised layers, each query sees this many last keys and values at f16.
        eviction: which cached prefix goes first: "lru", or "adaptive", which learns what returns.
        tensors: False for bookkeeping only, in which nothing is written or attended.
        threads: for long attention; by default one a processor. The result is the same.
        model_id: a name for the weights that the rows come from. Saving and a store need one.
        store: a folder or a `redis://` URL that keeps released prefixes for any process.
        store_limit: the bytes that a folder may take; 10 GiB by default.
        store_timeout: the seconds that a request waits for the store before it takes a miss.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        capacity: int,
        *,
        k: str = Settings.k,
        v: str = Settings.v,
        sequences: int = Settings.sequences,
        max_batch: int = Settings.max_batch,
        checkpoints: int = Settings.checkpoints,
        checkpoint_interval: int | None = Settings.checkpoint_interval,
        rewind: int = Settings.rewind,
        block_size: int = Settings.block_size,
        prefix_caching: bool = Settings.prefix_caching,
        exact_recent: int = Settings.exact_recent,
        eviction: str = Settings.eviction,
        tensors: bool = Settings.tensors,
        threads: int | None = Settings.threads,
        model_id: str | None = Settings.model_id,
        store: str | os.PathLike[str] | None = Settings.store,
        store_limit: int | None = Settings.store_limit,
        store_timeout: float = Settings.store_timeout,
    ) -> None:
        settings = Settings(
            capacity=capacity,
            k=k,
            v=v,
            sequences=sequences,
            max_batch=max_batch,
            checkpoints=checkpoints,
            checkpoint_interval=checkpoint_interval,
            rewind=rewind,
            block_size=block_size,
            prefix_caching=prefix_caching,
            exact_recent=exact_recent,
            eviction=eviction,
            tensors=tensors,
            threads=threads,
            model_id=model_id,
            store=store,
            store_limit=store_limit,
            store_timeout=store_timeout,
        )
        self._manager = Manager(checked_layers(layers), settings)
        self._closed = False

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._manager.layers

    @property
    def capacity(self) -> int:
        return self._manager.settings.capacity

    def begin(
        self,
        prompt: ArrayLike = (),
        *,
        salt: Label | None = None,
        adapter: Label | None = None,
        media: Iterable[tuple[int, int, Label]] = (),
        positions: ArrayLike | None = None,
        checkpoint_at: ArrayLike | Set[int] = (),
    ) -> Sequence:
        """Start a sequence at the longest prefix of `prompt` that every layer can resume.

        A prefix is reused only under the same `salt`, `adapter`, `positions` and `media`, which
        are (start, stop, digest) triples. `checkpoint_at` names lengths where later prompts will
        part from this one. It never runs out of room: it reuses less instead.
        """
        self._require_open()
        track = new_track(self._manager, prompt, salt, adapter, media, positions)
        due = inputs.ids(
            "checkpoint_at", iter(at) if isinstance(at := checkpoint_at, Set) else at
        ).tolist()
        return Sequence(self._manager, track, self._manager.begin(track, due))

    def step(self, batch: Mapping[Sequence, ArrayLike]) -> Step:
        """Open a step that adds tokens to sequences, and reserve all that it needs.

        A step that does not fit raises `CacheFullError` and evicts nothing.
        """
        self._require_open()
        return Step(self._manager, batch)

    def load(self, path: str | os.PathLike[str]) -> Sequence:
        """The sequence that `Sequence.save` wrote. A file that is refused changes nothing."""
        self._require_open()
        manager, file = self._manager, disk.path_from("the file", path)
        model = signature(manager.layers, manager.settings)
        try:
            track = saving.restore(manager, model, disk.load(file, saving.KIND))
        except CacheFullError:
            raise
        except KVCacheError as error:
            raise type(error)(f"{file} {error}") from None
        reason = Reason.COLD if manager.settings.prefix_caching else Reason.DISABLED
        return Sequence(manager, track, Reuse(0, 0, reason))

    def flush(self) -> None:
        """Wait until every released prefix has been written to the store, or given up."""
        if self._manager.tier:
            self._manager.tier.store.flush()

    def stats(self) -> Stats:
        return self._manager.stats()

    def picture(self, *parts: str) -> Picture:
        """The cache as it is now: text when printed, and SVG in a notebook.

        `parts` are some of "cells", "sequences", "checkpoints", "tree" and "mask"; all by default.
        """
        return draw(self._manager, parts)

    def check(self) -> None:
        """Audit every invariant, and raise `CorruptDataError` on a breach. O(the whole cache)."""
        audit.check(self._manager)

    def clear(self) -> None:
        """Drop all that is cached in memory. Live sequences keep what they hold."""
        self._manager.retention.clear()

    def close(self) -> None:
        """Abort the open step, release every sequence, `flush`, and give the memory back."""
        self._manager.close()
        self._closed = True

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        pools = (f"{pool.kind} {pool.used:,}/{pool.size:,}" for pool in self.stats().pools)
        return f"<Cache of {len(self.layers)} layers: {', '.join(pools)}>"

    def _require_open(self) -> None:
        if self._closed:
            raise InvalidInputError("the cache is closed; make a new one")
