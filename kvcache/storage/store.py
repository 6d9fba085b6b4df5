"""Records under keys, in a folder or in Redis. Once it is open, no method raises or waits long."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import not_

from kvcache.core.settings import Settings
from kvcache.errors import CorruptDataError, InvalidInputError, KVCacheError, UnsupportedError
from kvcache.storage import disk, folder, record, redis
from kvcache.storage.backend import LINK_BYTES, Backend
from kvcache.storage.breaker import CircuitBreaker, transfer_time
from kvcache.storage.recency import Status, StoredEntry
from kvcache.storage.writer import Writer

_READS_AT_ONCE = 3
_REMEMBERED = 1 << 14
_SAMPLE = 16  # a release looks for this many entries at the end of a prefix, and as many before


@dataclass(frozen=True)
class Entry:
    """A record for `key`, built only if it is not stored yet, and other keys that lead to it."""

    key: str
    links: list[str]
    build: Callable[[], record.Record]
    parts: "list[Entry]" = field(default_factory=list)


class Store:
    def __init__(self, settings: Settings) -> None:
        self._backend = _backend(settings)
        self.breaker = CircuitBreaker(self._backend.name, settings.store_timeout)
        # The entries lately written or read, the least recently used first.
        self._known: collections.OrderedDict[str, StoredEntry] = collections.OrderedDict()
        self._writer = Writer(self._backend, self.breaker)
        self._releases = 0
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
        missing = (self._known_entry(key) for key in itertools.compress(keys, map(not_, found)))
        if vanished := [entry for entry in missing if entry]:
            self.breaker.fault("an entry has vanished or was evicted")
            for entry in vanished:
                entry.status = Status.LOST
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
            if isinstance(saved, UnsupportedError):  # a newer kvcache has a use for it
                self.breaker.fault(f"an entry {saved}")
                return
            if isinstance(saved, KVCacheError):
                self.reject(str(saved), key, target)
                return
            started.extend(itertools.islice(reads, 1))
            self._remember(self._known_entry(target) or StoredEntry(target, saved.nbytes))
            self._deadline += transfer_time(saved.nbytes)
            yield saved

    def reject(self, why: str, *keys: str) -> None:
        """Remove what is of no use, and trust no more in what else was thought to be stored."""
        self.breaker.fault(f"an entry {why}")
        for stored in filter(None, map(self._known.get, keys)):
            stored.status = Status.LOST
        self._known.clear()
        for key in set(keys):
            self.breaker.call(self._deadline, self._backend.delete, key)

    def find(self, keys: list[str]) -> dict[str, StoredEntry]:
        """Those of a prefix's entries that an earlier release stored, and that seem to be there.

        Eviction takes the end of a prefix first, so the store is asked for the last few. Of the
        others it is asked for a sample, which differs each time. If any is gone, it is asked for
        all, while their rows can still be copied.
        """
        known = filter(None, map(self._known.get, keys))
        whole = [(entry, [*entry.parts, entry]) for entry in known if entry.parts is not None]
        entries = [each for _, own in whole for each in own]
        self._releases += 1
        stride = len(entries) // _SAMPLE + 1
        sample = entries[self._releases % stride : -_SAMPLE : stride] + entries[-_SAMPLE:]
        if self._mark_vanished(sample) or any(each.status is Status.LOST for each in entries):
            self._mark_vanished(entries, self.breaker.start())
            whole = [pair for pair in whole if all(e.status is not Status.LOST for e in pair[1])]
        return {entry.key: entry for entry, _ in whole}

    def put(self, prefix: list[Entry | StoredEntry]) -> None:
        """Queue the entries of one prefix, each of which is of use only with those before it.

        A prefix that is larger than the queue goes through it as fast as the backend takes it.
        """
        given = [each for e in prefix if isinstance(e, Entry) for each in (*e.parts, e)]
        known = [stored for each in given if (stored := self._known_entry(each.key))]
        self._mark_vanished(known)
        found = [e for e in prefix if isinstance(e, StoredEntry)]
        self._writer.protect([each for e in found for each in (*(e.parts or ()), e)] + known)

        deadline = self.breaker.start()
        room = self._backend.limit * 7 / 8  # any more would evict the prefix's own beginning
        used: dict[str, StoredEntry] = {}
        for entry in (each for whole in prefix for each in (*(whole.parts or ()), whole)):
            if entry.key in used:  # checkpoints share parts
                continue
            stored, saved = (entry, None) if isinstance(entry, StoredEntry) else self._build(entry)
            room -= folder.entry_footprint(stored.nbytes, len(entry.links))
            if room < 0:
                self.breaker.fault("a prefix is too long for store_limit, so its end is left out")
                break
            deadline += transfer_time(saved.nbytes) if saved else 0
            if saved and not self._writer.write(stored, saved, deadline):
                self.breaker.fault("writes are too far behind, so the end of a prefix is left out")
                break
            if isinstance(entry, Entry):
                self._add_links(stored, entry.links)
                stored.parts = [used[part.key] for part in entry.parts]
            used[entry.key] = stored
            self._remember(stored)
        self._writer.end_release(list(used.values()), deadline)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _build(self, entry: Entry) -> tuple[StoredEntry, record.Record | None]:
        """What is known of an entry, with its record if that has to be written."""
        if stored := self._known_entry(entry.key):
            return stored, None
        saved = entry.build()
        return StoredEntry(entry.key, saved.nbytes, entry.links), saved

    def _add_links(self, stored: StoredEntry, links: list[str]) -> None:
        linked = set(stored.links)
        if new := [link for link in links if link not in linked]:
            self._writer.link(stored, new)
            stored.links = stored.links + new

    def _mark_vanished(self, entries: list[StoredEntry], deadline: float | None = None) -> bool:
        """Return whether any has. With no deadline, only an answer at once counts."""
        entries = [each for each in entries if not self._writer.waiting(each.key)]
        if not (keys := [each.key for each in entries]):
            return False
        if deadline is None:
            found = self.breaker.call_best_effort(self._backend.has, keys)
        else:
            found = self.breaker.call(deadline, self._backend.has, keys)
        for entry in itertools.compress(entries, map(not_, found or ())):
            entry.status = Status.LOST
        return not all(found or ())

    def _read(self, key: str, kind: str) -> tuple[str, record.Record | KVCacheError]:
        """An entry's own key; and its record, or what is wrong with that."""
        if waiting := self._writer.waiting(key):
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

    def _known_entry(self, key: str) -> StoredEntry | None:
        stored = self._known.get(key)
        return None if stored is None or stored.status is Status.LOST else stored

    def _remember(self, stored: StoredEntry) -> None:
        self._known[stored.key] = stored
        self._known.move_to_end(stored.key)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)  # which costs at most a needless write


def _backend(settings: Settings) -> Backend:
    place, limit = settings.store, settings.store_limit
    if not isinstance(place, str) or "://" not in place:
        return folder.Folder(disk.path_from("store", place), limit or folder.DEFAULT_LIMIT)
    if place.partition("://")[0].lower() not in redis.SCHEMES:
        raise InvalidInputError(
            f"a store is a folder or a redis:// URL, not {redis.without_secrets(place)!r}"
        )
    if limit:
        raise InvalidInputError("store_limit is for a folder; set Redis's own maxmemory instead")
    return redis.Redis(place, settings.store_timeout)
