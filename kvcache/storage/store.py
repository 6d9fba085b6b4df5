"""An open folder or Redis, and what of a released prefix is new to it.

Once it is open, no fault of the backend is raised or waited for long. Any thread may call it, and
none takes a lock: two that race cost at most a needless write.

An entry of a newer format version is a miss. It and its links are neither removed nor overwritten,
though they are evicted like any others. A loss that leaves no trace, such as a whole prefix that
went before this process knew of it, is a plain miss and no fault.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import not_

from kvcache.core.settings import Settings
from kvcache.errors import InvalidInputError
from kvcache.storage import disk, folder, record, redis
from kvcache.storage.backend import Backend
from kvcache.storage.breaker import Budget, CircuitBreaker, transfer_time
from kvcache.storage.recency import KnownEntries, Status, StoredEntry
from kvcache.storage.writer import Batch, Writer
from kvcache.tensors.transfer import TransferError

_SAMPLE = 16  # a release looks for this many entries at the end of a prefix, and as many before


class RowsEvicted(Exception):
    """Another thread took an entry's cells before its rows were copied."""


class _EndOfPrefix(Exception):
    """Says why the rest of a prefix is left out."""


@dataclass(frozen=True)
class Entry:
    """A record for `key`, built only if it is not stored yet, and other keys that lead to it."""

    key: str
    links: list[str]
    build: Callable[[], record.Record]
    """It may raise `RowsEvicted` or `TransferError`."""
    parts: "list[Entry]" = field(default_factory=list)


class Store:
    def __init__(self, settings: Settings) -> None:
        self.backend = _backend(settings)
        self.breaker = CircuitBreaker(self.backend.name, settings.store_timeout)
        self.known = KnownEntries()
        self.writer = Writer(self.backend, self.breaker)
        self._releases = itertools.count(1)

    def find(self, keys: list[str]) -> dict[str, StoredEntry]:
        """Those of a prefix's entries that an earlier release stored, and that seem to be there.

        Eviction takes the end of a prefix first, so the store is asked for the last few. Of the
        others it is asked for a sample, which differs each time. If any is gone, it is asked for
        all, while their rows can still be copied.
        """
        whole = [each for each in map(self.known.get, keys) if each and each.parts is not None]
        entries = _with_parts(whole)
        stride = len(entries) // _SAMPLE + 1
        sample = entries[next(self._releases) % stride : -_SAMPLE : stride] + entries[-_SAMPLE:]
        if self._mark_vanished(sample) or _any_lost(entries):
            self._mark_vanished(entries, self.breaker.budget())
            whole = [entry for entry in whole if not _any_lost(_with_parts([entry]))]
        return {entry.key: entry for entry in whole}

    def put(self, prefix: list[Entry | StoredEntry]) -> None:
        """Queue the entries of one prefix, each of which is of use only with those before it.

        A prefix that is larger than the queue goes through it as fast as the backend takes it.
        """
        given = [each for e in prefix if isinstance(e, Entry) for each in (*e.parts, e)]
        known = [stored for each in given if (stored := self.known.stored(each.key))]
        self._mark_vanished(known)
        found = _with_parts(each for each in prefix if isinstance(each, StoredEntry))
        release = _Release(self, in_use=found + known)
        try:
            for entry in prefix:
                release.add(entry)
        except (_EndOfPrefix, TransferError) as cause:
            self.breaker.fault(f"{cause}, so the end of a prefix is left out")
        release.finish()

    def _mark_vanished(self, entries: list[StoredEntry], budget: Budget | None = None) -> bool:
        """Return whether any has. With no budget, only an answer at once counts."""
        entries = [each for each in entries if not self.writer.waiting(each.key)]
        if not (keys := [each.key for each in entries]):
            return False
        if budget is None:
            found = self.breaker.call_best_effort(self.backend.has, keys)
        else:
            found = self.breaker.call(budget, self.backend.has, keys)
        for entry in itertools.compress(entries, map(not_, found or ())):
            entry.status = Status.LOST
        return not all(found or ())


class _Release:
    """Gathers one prefix's writes into batches. Most prefixes need just one."""

    def __init__(self, store: Store, in_use: list[StoredEntry]) -> None:
        self._store, self._in_use, self._batch = store, in_use, Batch(in_use)
        self._budget = store.breaker.budget()
        self._room = store.backend.limit * 7 / 8  # any more would evict the prefix's own beginning
        self._used: dict[str, StoredEntry] = {}

    def add(self, entry: Entry | StoredEntry) -> None:
        try:
            for part in entry.parts or ():
                if part.key not in self._used:  # checkpoints share parts
                    self._add(part)
            self._add(entry)
        except RowsEvicted:
            pass

    def finish(self) -> None:
        self._batch.prefix = list(self._used.values())
        try:
            self._queue_batch()
        except _EndOfPrefix as cause:
            self._store.breaker.fault(f"{cause}, so the end of a prefix is left out")
            self._batch.prefix = list(self._used.values())
            self._queue_batch()
        self._store.known.remember(self._used)
        self._store.writer.end_release(self._budget)

    def _add(self, entry: Entry | StoredEntry) -> None:
        stored, saved = (entry, None) if isinstance(entry, StoredEntry) else self._build(entry)
        self._room -= stored.footprint
        if self._room < 0:
            raise _EndOfPrefix("a prefix is too long for store_limit")
        if isinstance(entry, Entry):
            if saved:
                if not self._store.writer.has_room_in(self._batch, stored):
                    self._queue_batch()
                self._batch.add(stored, saved)
                self._budget.seconds += transfer_time(saved.nbytes)
            elif new := stored.add_links(entry.links):
                self._batch.links.append((stored, new))
            stored.parts = [self._used[part.key] for part in entry.parts]
        self._used[entry.key] = stored

    def _build(self, entry: Entry) -> tuple[StoredEntry, record.Record | None]:
        """What is known of an entry, with its record if that has to be written."""
        if stored := self._store.known.stored(entry.key):
            return stored, None
        saved = entry.build()
        return StoredEntry(entry.key, saved.nbytes, entry.links), saved

    def _queue_batch(self) -> None:
        """An entry is remembered only once it is queued, so an interruption loses no track."""
        batch, self._batch = self._batch, Batch(self._in_use)
        entries = {write.entry.key: write.entry for write in batch.writes}
        if not self._store.writer.queue(batch, self._budget):
            self._used = {key: each for key, each in self._used.items() if key not in entries}
            raise _EndOfPrefix("writes are too far behind")
        self._store.known.remember(entries)


def _with_parts(entries: Iterable[StoredEntry]) -> list[StoredEntry]:
    """Each entry after its parts."""
    flat: list[StoredEntry] = []
    for entry in entries:
        if entry.parts:
            flat += entry.parts
        flat.append(entry)
    return flat


def _any_lost(entries: list[StoredEntry]) -> bool:
    return Status.LOST in [entry.status for entry in entries]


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
