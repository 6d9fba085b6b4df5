"""The calls that differ when a cache has a store: `begin`, `release`, `flush` and `close`.

Each passes the gate several times, and waits for the store only between those passes. So a slow
store holds up its caller and no other thread.
"""

import weakref
from collections.abc import Callable
from typing import TypeVar

from kvcache.core.gate import Gate
from kvcache.core.sequence_state import Prompt, SequenceState
from kvcache.errors import InvalidInputError
from kvcache.prefix.chain import HashChain
from kvcache.storage.catalogue import Keys, scope_of
from kvcache.storage.fetch import Fetch
from kvcache.storage.offload import Offload
from kvcache.storage.signature import signature
from kvcache.storage.store import Store
from kvcache.tensors.pools import Tensors

_Handle = TypeVar("_Handle")


class StoreSync:
    """Owns the open store, and the releases whose rows are being copied out."""

    def __init__(self, gate: Gate, tensors: Tensors) -> None:
        self._gate, self._books, self._tensors = gate, gate.manager, tensors
        prefixes, settings = self._books.prefixes, self._books.settings
        if not settings.prefix_caching or (prefixes.bounded and not settings.checkpoints):
            setting = "checkpoints=0" if settings.prefix_caching else "prefix_caching=False"
            raise InvalidInputError(f"with {setting} nothing could be reused from a store")
        tensors.require_transfer("a store")
        in_full = sorted(prefixes.full.layout.layers) if prefixes.full else []
        self._scope = scope_of(signature(tensors.layout), in_full, settings.block_size)
        self._store = Store(settings)
        self._key_before: dict[str, str] = {}
        self._under_way: weakref.WeakSet[Offload] = weakref.WeakSet()
        weakref.finalize(self, self._store.writer.dismiss).atexit = False

    @property
    def errors(self) -> int:
        return self._store.breaker.errors

    def begin(
        self, wrap: Callable[[SequenceState], _Handle], prompt: Prompt, checkpoint_at: list[int]
    ) -> _Handle:
        """As `Gate.create_handle` of `Manager.begin`."""
        fetch = self._gate.change(self._new_fetch, prompt)
        if self._books.released:
            self._offload(self._gate.read(self._take_released))
        try:
            fetch.run()
            return self._gate.create_handle(wrap, fetch.begin, checkpoint_at)
        except BaseException:
            self._gate.change(fetch.release)
            raise

    def release(self, sequence: SequenceState, keep: bool, abort_step: bool) -> None:
        self._offload(self._gate.change(self._release, sequence, keep, abort_step))

    def flush(self) -> None:
        self._gate.end_dropped()
        if self._books.released:
            self._offload(self._gate.read(self._take_released))
        self._store.writer.flush()

    def close(self) -> None:
        """After `Manager.close`. Other threads' releases must not lose their rows to it."""
        own = self._gate.read(self._take_released)  # first, since another thread may take them
        for each in set(self._gate.read(list, self._under_way)).difference(own):
            theirs = each.chain  # which two threads cannot use at once
            chain = HashChain(theirs.tokens, theirs.block_size, *theirs.identity)
            each.run(self._store, Keys(self._scope, chain, self._key_before))
        self._offload(own)
        self._store.writer.close()

    def _offload(self, offloads: list[Offload]) -> None:
        for each in offloads:
            each.run(self._store, Keys(self._scope, each.chain, self._key_before))

    # In the gate

    def _new_fetch(self, prompt: Prompt) -> Fetch:
        sequence = self._books.new_sequence(prompt)
        keys = Keys(self._scope, sequence.chain, self._key_before)
        return Fetch(self._gate, self._tensors, self._store, keys, sequence)

    def _release(self, sequence: SequenceState, keep: bool, abort_step: bool) -> list[Offload]:
        self._books.release(sequence, keep, abort_step)
        return self._take_released()

    def _take_released(self) -> list[Offload]:
        """A release takes its own at once, so any others were dropped without one."""
        offloads = [Offload(self._gate, self._tensors, each) for each in self._books.released]
        self._under_way.update(offloads)
        self._books.released.clear()
        return offloads
