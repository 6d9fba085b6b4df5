"""Records under keys, in a folder or in Redis. Once it is open, no method raises or waits long."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvcache.core.settings import Settings
from kvcache.errors import CorruptDataError, InvalidInputError, KVCacheError
from kvcache.storage import disk, folder, record, redis
from kvcache.storage.backend import Backend
from kvcache.storage.breaker import CircuitBreaker, transfer_time
from kvcache.storage.writer import Job, Writer

_LINK_BYTES = 32
_READS_AT_ONCE = 3
_REMEMBERED = 1 << 14


@dataclass(frozen=True)
class Entry:
    """A record for `key`, built only if it is not stored yet, and other keys that lead to it."""

    key: str
    links: list[str]
    build: Callable[[], record.Record]


class Store:
    def __init__(self, settings: Settings) -> None:
        self._backend = _backend(settings)
        self.breaker = CircuitBreaker(self._backend.name, settings.store_timeout)
        self._known: dict[str, int] = {}  # the sizes of entries lately written or read
        self._writer = Writer(self._backend, self.breaker, self._forget)
        self._deadline = 0.0

    def start_lookup(self) -> None:
        """The reads from here to the next call share one time limit."""
        self._deadline = self.breaker.start()

    def has(self, keys: Sequence[str]) -> list[bool]:
        waiting = [self._writer.waiting(key) is not None for key in keys]
        stored = self.breaker.call(self._deadline, self._backend.has, keys) if keys else []
        if stored is None:
            return waiting
        found = [a or b for a, b in zip(waiting, stored, strict=True)]
        if any(key in self._known for key, there in zip(keys, found, strict=True) if not there):
            self.reject("has vanished or was evicted")
        return found

    def get(self, keys: Sequence[str], kind: str, nbytes: int) -> Iterator[record.Record]:
        """The records, each of about `nbytes`, at keys that `has` found or that they link to.

        It ends at the first that fails. The next are read while the caller uses this one.
        """
        reads = (self.breaker.submit(self._read, key, kind) for key in keys)
        started = collections.deque(itertools.islice(reads, _READS_AT_ONCE))
        for key in keys:
            found = self.breaker.wait(started.popleft(), self._deadline + transfer_time(nbytes))
            if found is None:
                return
            target, saved = found
            if isinstance(saved, KVCacheError):
                self.reject(str(saved), key, target)
                return
            started.extend(itertools.islice(reads, 1))
            self._remember(target, saved.nbytes)
            self._deadline += transfer_time(saved.nbytes)
            yield saved

    def reject(self, why: str, *keys: str) -> None:
        """Remove what is of no use, and trust no more in what else was thought to be stored."""
        self.breaker.fault(f"an entry {why}")
        self._known = {}
        for key in set(keys):
            self.breaker.call(self._deadline, self._backend.delete, key)

    def put(self, entries: list[Entry]) -> None:
        """Queue the entries of one prefix, each of which is of use only with those before it.

        A prefix that is larger than the queue goes through it as fast as the backend takes it.
        """
        entries = list({entry.key: entry for entry in entries}.values())  # checkpoints share parts
        deadline, total, queued = self.breaker.start(), 0, []
        self._verify([entry.key for entry in entries])
        for entry in entries:
            size = self._known.get(entry.key)
            saved = entry.build() if size is None else None
            size = saved.nbytes if saved else size or 0
            total += folder.entry_footprint(size, len(entry.links))
            if total > self._backend.limit * 7 / 8:  # any more would evict its own beginning
                self.breaker.fault("a prefix is too long for store_limit, so its end is left out")
                break
            self._remember(entry.key, size)
            deadline += transfer_time(size) if saved else 0
            if not self._writer.add(Job(entry.key, entry.links, saved), deadline):
                self._forget(entry.key)
                self.breaker.fault("writes are too far behind, so the end of a prefix is left out")
                break
            queued.append(entry)
        for entry in reversed(queued[:-1]):  # so that the end is evicted before the beginning
            self._writer.add(Job(entry.key, entry.links), deadline)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self.flush()
        self._backend.close()

    def _verify(self, keys: list[str]) -> None:
        """Forget those that have gone since, while their rows can still be copied."""
        keys = [key for key in keys if key in self._known and not self._writer.waiting(key)]
        found = self.breaker.glance(self._backend.has, keys) if keys else None
        for key, there in zip(keys, found or (), strict=False):
            if not there:
                self._forget(key)

    def _read(self, key: str, kind: str) -> tuple[str, record.Record | KVCacheError]:
        """An entry's own key; and its record, or what is wrong with that."""
        if waiting := self._writer.waiting(key):
            return waiting.fields["key"], waiting
        data = self._backend.get(key)
        if data and len(data) == _LINK_BYTES:
            data = self._backend.get(key := data.hex())
        try:
            if not data:
                raise CorruptDataError("has vanished or was evicted")
            if (saved := record.unpack(data, kind)).fields.get("key") != key:
                raise CorruptDataError("is under another entry's key")
        except KVCacheError as error:
            return key, error
        return key, saved

    def _remember(self, key: str, size: int) -> None:
        if len(self._known) >= _REMEMBERED:
            self._known = {}  # which costs only some needless writes
        self._known[key] = size

    def _forget(self, key: str) -> bool:
        return self._known.pop(key, None) is not None


def _backend(settings: Settings) -> Backend:
    place, limit = settings.store, settings.store_limit
    if not isinstance(place, str) or "://" not in place:
        return folder.Folder(disk.path_from("store", place), limit or folder.DEFAULT_LIMIT)
    if place.partition("://")[0] not in redis.SCHEMES:
        raise InvalidInputError(
            f"a store is a folder or a redis:// URL, not {redis.without_secrets(place)!r}"
        )
    if limit:
        raise InvalidInputError("store_limit is for a folder; set Redis's own maxmemory instead")
    return redis.Redis(place, settings.store_timeout)
