"""One prompt's reads from a store. They share a time limit, and none of them raises."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from operator import not_

from kvcache.errors import CorruptDataError, KVCacheError, UnsupportedError
from kvcache.storage import record
from kvcache.storage.backend import LINK_BYTES
from kvcache.storage.breaker import transfer_time
from kvcache.storage.recency import Status, StoredEntry
from kvcache.storage.store import Store

_READS_AT_ONCE = 3


class Reader:
    """Entries that are still in the queue are read from there."""

    def __init__(self, store: Store) -> None:
        self._backend, self._breaker, self._known = store.backend, store.breaker, store.known
        self._waiting = store.writer.waiting
        self._budget = store.breaker.budget()

    def has(self, keys: Sequence[str]) -> list[bool]:
        expected = list(map(self._known.stored, keys))  # first, since other threads add entries
        waiting = [self._waiting(key) is not None for key in keys]
        stored = self._breaker.call(self._budget, self._backend.has, keys) if keys else []
        if stored is None:
            return waiting
        found = [a or b for a, b in zip(waiting, stored, strict=True)]
        if vanished := list(filter(None, itertools.compress(expected, map(not_, found)))):
            self._breaker.fault("an entry has vanished or was evicted")
            for entry in vanished:
                entry.status = Status.LOST
        return found

    def get(self, keys: Sequence[str], kind: str, nbytes: int) -> Iterator[record.Record]:
        """The records, each of about `nbytes`, at keys that `has` found or that they link to.

        It ends at the first that fails. The next are read while the caller uses this one.
        """
        reads = (self._breaker.submit(self._read, key, kind) for key in keys)
        started = collections.deque(itertools.islice(reads, _READS_AT_ONCE))
        for key in keys:
            found = self._breaker.wait(started.popleft(), self._budget, transfer_time(nbytes))
            if found is None:
                return
            target, saved = found
            if isinstance(saved, UnsupportedError):  # a newer kvcache has a use for it
                self._breaker.fault(f"an entry {saved}")
                return
            if isinstance(saved, KVCacheError):
                self.reject(str(saved), key, target)
                return
            started.extend(itertools.islice(reads, 1))
            entry = self._known.stored(target) or StoredEntry(target, saved.nbytes)
            self._known.remember({target: entry})
            self._budget.seconds += transfer_time(saved.nbytes)
            yield saved

    def reject(self, why: str, *keys: str) -> None:
        """Remove what is of no use, and trust no more in what else was thought to be stored."""
        self._breaker.fault(f"an entry {why}")
        for stored in filter(None, map(self._known.get, keys)):
            stored.status = Status.LOST
        self._known.clear()
        for key in set(keys):
            self._breaker.call(self._budget, self._backend.delete, key)

    def _read(self, key: str, kind: str) -> tuple[str, record.Record | KVCacheError]:
        """An entry's own key; and its record, or what is wrong with that."""
        if waiting := self._waiting(key):
            return waiting.fields["key"], waiting
        try:
            data = self._backend.get(key)
            if data and len(data) == LINK_BYTES:
                data = self._backend.get(key := data.hex())
            if not data:
                raise CorruptDataError("has vanished or was evicted")
            if (saved := record.unpack(data, kind)).fields.get("key") != key:
                raise CorruptDataError("is under another entry's key")
        except KVCacheError as error:
            return key, error
        return key, saved
