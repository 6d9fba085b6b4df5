"""Writes and touches, done in the background. The rows that wait to be written are bounded.

A prefix that is larger than the queue goes through it in parts. So, whatever its size, writing or
reading it takes under 450 MiB beside the cache.
"""

import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from kvcache.storage import record, threads
from kvcache.storage.backend import LINK_BYTES, Backend
from kvcache.storage.breaker import Budget, CircuitBreaker, transfer_time
from kvcache.storage.folder import entry_footprint
from kvcache.storage.recency import KEYS_A_RELEASE, PendingTouches, Status, StoredEntry

QUEUE_BYTES = 256 << 20

_BATCHES = 16  # that the queue, or a folder, has room for
_TIDYING = 30  # timeouts that making room may take, since listing millions of files is slow
_POLL_SECONDS = 0.001
_GATHER_SECONDS = 0.05  # for which a release waits for others, to reach the backend with them
_HEAD_BYTES = 4096  # most headers are shorter
_T = TypeVar("_T")


@dataclass(eq=False)
class _Write:
    entry: StoredEntry
    links: list[str]
    saved: record.Record | None
    """None once it is done."""


@dataclass(eq=False)
class Batch:
    """Some of a release's work, which reaches the writing thread and the backend in one go."""

    in_use: list[StoredEntry]
    """The prefix's stored entries, which making room for the new ones must not evict."""
    writes: list[_Write] = field(default_factory=list)
    links: list[tuple[StoredEntry, list[str]]] = field(default_factory=list)
    """New links to stored entries. They are written unless they lead somewhere already."""
    prefix: list[StoredEntry] = field(default_factory=list)
    """In a release's last batch, all its entries, to note their use."""
    nbytes: int = 0
    """What it takes in memory."""
    footprint: int = 0
    """At most what it will take in a folder."""
    is_done: bool = False
    begun_at: float = field(default_factory=time.monotonic)

    @property
    def room_needed(self) -> int:
        return self.footprint + entry_footprint(0, sum(len(links) for _, links in self.links))

    def add(self, entry: StoredEntry, saved: record.Record) -> None:
        self.writes.append(_Write(entry, entry.links, saved))
        self.nbytes += saved.nbytes + 128 * (1 + len(entry.links))
        self.footprint += entry.footprint


class Writer:
    """Owns the queue. It sets the `status` of each entry that turns out not to be stored."""

    def __init__(self, backend: Backend, breaker: CircuitBreaker) -> None:
        self._backend, self._breaker = backend, breaker
        self._most_at_once = min(QUEUE_BYTES, backend.limit) / _BATCHES
        self._begin_empty()
        _WRITERS.add(self)

    def leave_writes_to_the_parent(self) -> None:
        self._worker.abandon()
        self._begin_empty()

    def _begin_empty(self) -> None:
        self._worker = threads.Worker(self._when_idle, self._breaker.timeout)
        self._touches = PendingTouches()
        self._linked: dict[str, StoredEntry] = {}  # the links written since the last round began
        self._by_key: dict[str, _Write] = {}
        self._queued: dict[Batch, None] = {}  # a set, the oldest first

    # For callers, on any thread

    def waiting(self, key: str) -> record.Record | None:
        """The record that is queued for a key or a link, so that reads need not wait for it."""
        write = self._by_key.get(key)
        return write.saved if write else None

    def has_room_in(self, batch: Batch, entry: StoredEntry) -> bool:
        return not batch.writes or batch.footprint + entry.footprint <= self._most_at_once

    def queue(self, batch: Batch, budget: Budget) -> bool:
        """False if the queue had no room in time. An empty queue takes any size."""
        while batch.nbytes and not threads.is_store_thread():
            queued = sum(each.nbytes for each in self._queued.copy() if not each.is_done)
            if not queued or queued + batch.nbytes <= QUEUE_BYTES:
                break
            if budget.seconds < 0:
                return False
            started = time.monotonic()
            self._worker.wake()
            time.sleep(_POLL_SECONDS)
            budget.seconds -= time.monotonic() - started
        self._worker.submit(partial(self._run, batch))  # first, so that all that is listed is run
        self._queued[batch] = None
        for write in batch.writes:
            self._by_key.update(dict.fromkeys([write.entry.key, *write.links], write))
        if batch.is_done:  # it was run meanwhile
            self._unlist(batch)
        return True

    def end_release(self, budget: Budget) -> None:
        """Wait for a release's writes if the process's end would not."""
        deadline = time.monotonic() + budget.seconds
        if self._worker.is_exiting():
            self._worker.submit(self._touch_all)
            self._worker.wait(deadline + _TIDYING * self._breaker.timeout)
        elif threads.may_be_terminated():
            self._worker.wait(deadline)

    def dismiss(self) -> None:
        """No more releases will come, so the thread need not stay for them."""
        self._worker.dismiss()

    def flush(self) -> None:
        self._worker.submit(self._finish_round)
        self._worker.wait()

    def close(self) -> None:
        self.dismiss()
        self._worker.submit(self._close)
        self._worker.wait()

    # Jobs, on the writing thread

    def _run(self, batch: Batch) -> None:
        if not batch.is_done:  # it may have gone with an earlier one
            if batch.prefix and batch.writes:
                self._worker.pause(until=batch.begun_at + _GATHER_SECONDS)
            self._run_together(self._with_followers(batch))
        if batch.prefix:
            self._use(batch.prefix)

    def _with_followers(self, first: Batch) -> list[Batch]:
        """A call to the backend costs more than a short release's rows, so releases share one.

        They do so only while nothing has to be evicted, which goes by each release's own use.
        """
        batches, nbytes = [first], first.room_needed
        for batch in self._queued.copy():
            if batch is not first and not batch.is_done:
                nbytes += batch.room_needed
                if nbytes > self._most_at_once or not self._backend.has_room(nbytes):
                    break
                batches.append(batch)
        return batches

    def _run_together(self, batches: list[Batch]) -> None:
        writes = [write for batch in batches for write in batch.writes]
        links = [each for batch in batches for each in batch.links]
        try:
            if (writes or links) and self._make_room(batches[0]):
                self._write(writes)
                if linked := [each for each in links if each[0].status is Status.STORED]:
                    self._touch(linked)
        finally:
            for write in writes:
                if write.saved:
                    write.entry.status, write.saved = Status.LOST, None
            for batch in batches:
                batch.is_done = True
                self._unlist(batch)

    def _write(self, writes: list[_Write]) -> None:
        records = {each.entry.key: each.saved for each in writes if each.saved}
        links: dict[str, StoredEntry] = {}
        for write in writes:
            own = [link for link in write.links if link not in links and not self._is_fresh(link)]
            links.update(dict.fromkeys(own, write.entry))
        nbytes = sum(write.entry.footprint for write in writes)
        newer = self._call(nbytes, self._put, records, links) if records else None
        if newer is not None:
            self._linked.update(links)
            for write in writes:
                if write.entry.key in newer:
                    write.entry.status = Status.NEWER
                write.saved = None
                self._touches.pay(1 + len(write.links))

    def _is_fresh(self, link: str) -> bool:
        """A link is taken over so that it lasts as long as its latest user. That is needless if
        it leads to an entry which the same round will touch."""
        return link in self._linked and self._linked[link].status is Status.STORED

    def _use(self, prefix: list[StoredEntry]) -> None:
        self._touches.add(reversed(prefix))
        self._touches.pay(KEYS_A_RELEASE)
        if self._touches.is_due():
            self._begin_round()
            self._continue_round()

    def _when_idle(self, is_ending: bool) -> bool:
        if self._touches and (is_ending or self._touches.is_due()):
            self._begin_round()
            self._continue_round()
        return bool(self._touches)

    def _begin_round(self) -> None:
        self._touches.begin_round()
        self._linked.clear()

    def _continue_round(self) -> None:
        """Touch one batch, and go to the back of the queue, so that no write waits long."""
        if self._touch_batch():
            self._worker.submit(self._continue_round)

    def _finish_round(self) -> None:
        while self._touch_batch():
            pass

    def _touch_all(self) -> None:
        self._begin_round()
        self._finish_round()

    def _close(self) -> None:
        self._touch_all()
        self._backend.close()

    def _touch_batch(self) -> bool:
        if batch := self._touches.next_batch():
            self._touch([(entry, entry.links) for entry in batch])
        return bool(batch)

    def _touch(self, batch: list[tuple[StoredEntry, list[str]]]) -> None:
        if lost := self._call(0, self._touch_and_relink, batch):
            for entry in lost:
                entry.status = Status.LOST
            self._breaker.fault("an entry has vanished or was evicted")

    def _make_room(self, batch: Batch) -> bool:
        if self._backend.has_room(nbytes := batch.room_needed):
            return True
        self._touches.add(reversed(batch.in_use))
        self._touch_all()  # eviction goes by the touches
        budget = Budget(_TIDYING * self._breaker.timeout)
        return bool(self._breaker.call(budget, self._backend.make_room, nbytes))

    def _unlist(self, batch: Batch) -> None:
        self._queued.pop(batch, None)
        for write in batch.writes:
            for key in write.entry.key, *write.links:
                if self._by_key.get(key) is write:
                    self._by_key.pop(key, None)

    def _call(self, nbytes: int, function: Callable[..., _T], *arguments: Any) -> _T | None:
        budget = Budget(self._breaker.timeout + transfer_time(nbytes))
        return self._breaker.call(budget, function, *arguments)

    # Calls to the backend, which may hang

    def _put(self, records: dict[str, record.Record], links: dict[str, StoredEntry]) -> set[str]:
        """Return the keys that were left alone. Links come after records, so they seldom dangle."""
        newer = self._of_newer_versions([*records, *links])
        self._backend.put(
            {key: record.pack(each) for key, each in records.items() if key not in newer}
        )
        self._backend.put(
            {
                link: bytes.fromhex(entry.key)
                for link, entry in links.items()
                if link not in newer and entry.key not in newer
            }
        )
        return newer

    def _of_newer_versions(self, keys: list[str]) -> set[str]:
        """The keys that hold an entry of a newer format version, or link to one."""
        backend = self._backend
        heads = dict(zip(keys, backend.heads(keys, _HEAD_BYTES), strict=True))
        targets = {key: head.hex() for key, head in heads.items() if len(head) == LINK_BYTES}
        if linked := list(set(targets.values())):
            heads |= zip(linked, backend.heads(linked, _HEAD_BYTES), strict=True)

        def first_bytes(key: str, count: int) -> bytes:
            is_known = count <= _HEAD_BYTES or len(heads[key]) < _HEAD_BYTES
            return heads[key][:count] if is_known else backend.heads([key], count)[0]

        newer = {key for key in heads if heads[key] and record.is_newer(partial(first_bytes, key))}
        return {key for key in keys if targets.get(key, key) in newer}

    def _touch_and_relink(self, batch: list[tuple[StoredEntry, list[str]]]) -> list[StoredEntry]:
        """Touch each entry after its links, write the links that are gone, and say what is lost."""
        keys = [key for entry, links in batch for key in (*links, entry.key)]
        found = dict(zip(keys, self._backend.touch(keys), strict=True))
        missing = {
            link: bytes.fromhex(entry.key)
            for entry, links in batch
            for link in links
            if found[entry.key] and not found[link]
        }
        if missing:
            self._backend.put(missing)
            self._backend.touch(keys)
        return [entry for entry, _ in batch if not found[entry.key]]


_WRITERS: weakref.WeakSet[Writer] = weakref.WeakSet()


def _after_fork() -> None:
    for writer in _WRITERS:
        writer.leave_writes_to_the_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
