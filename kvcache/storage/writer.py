"""Writes and touches, done in the background. The rows that wait to be written are bounded."""

import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from kvcache.storage import record, threads
from kvcache.storage.backend import LINK_BYTES, Backend
from kvcache.storage.breaker import CircuitBreaker, transfer_time
from kvcache.storage.folder import entry_footprint
from kvcache.storage.recency import KEYS_A_RELEASE, PendingTouches, Status, StoredEntry

QUEUE_BYTES = 256 << 20

_TIDYING = 30  # timeouts that making room may take, since listing millions of files is slow
_POLL_SECONDS = 0.001
_HEAD_BYTES = 4096  # most headers are shorter
_T = TypeVar("_T")


@dataclass(eq=False)
class _Write:
    entry: StoredEntry
    links: list[str]
    saved: record.Record | None
    """None once it is done."""
    stop: int
    """The bytes of all the writes that were ever queued, up to and with this one."""


class Writer:
    """Owns the queue. It sets the `status` of each entry that turns out not to be stored."""

    def __init__(self, backend: Backend, breaker: CircuitBreaker) -> None:
        self._backend, self._breaker = backend, breaker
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
        self._queued_bytes = self._written_bytes = 0

    # For the caller. One thread at a time may queue, and any may flush.

    def waiting(self, key: str) -> record.Record | None:
        """The record that is queued for a key or a link, so that reads need not wait for it."""
        write = self._by_key.get(key)
        return write.saved if write else None

    def write(self, entry: StoredEntry, saved: record.Record, deadline: float) -> bool:
        """Queue a record and its links. False if the queue had no room by the deadline."""
        stop = self._queued_bytes + saved.nbytes + 128 * (1 + len(entry.links))
        while stop - self._written_bytes > QUEUE_BYTES and not threads.is_store_thread():
            if self._written_bytes >= self._queued_bytes:  # an empty queue takes any size
                break
            if time.monotonic() > deadline:
                return False
            self._worker.wake()
            time.sleep(_POLL_SECONDS)
        write = _Write(entry, entry.links, saved, stop)
        self._worker.submit(partial(self._write, write))
        self._queued_bytes = stop
        self._by_key.update(dict.fromkeys([entry.key, *entry.links], write))
        if write.saved is None:  # it was written meanwhile
            self._unlist(write)
        return True

    def link(self, entry: StoredEntry, links: list[str]) -> None:
        """Have these keys lead to an entry that is stored, unless they lead somewhere already."""
        self._worker.submit(partial(self._link, entry, links))

    def protect(self, prefix: list[StoredEntry]) -> None:
        """These entries are in use, so the writes that follow must not evict them."""
        self._worker.submit(partial(self._touches.add, prefix[::-1]))

    def end_release(self, prefix: list[StoredEntry], deadline: float) -> None:
        """Note the use of a prefix. Wait for its writes if the process's end would not."""
        self._worker.submit(partial(self._use, prefix[::-1]))
        if self._worker.is_exiting():
            self._worker.submit(self._touch_all)
            self._worker.wait(deadline + _TIDYING * self._breaker.timeout)
        elif threads.may_be_terminated():
            self._worker.wait(deadline)

    def flush(self) -> None:
        self._worker.submit(self._finish_round)
        self._worker.wait()

    def close(self) -> None:
        self._worker.submit(self._close)
        self._worker.wait()

    # Jobs, on the writing thread

    def _write(self, write: _Write) -> None:
        entry, status = write.entry, None
        try:
            if self._make_room(entry_footprint(entry.nbytes, len(write.links))):
                links = [link for link in write.links if not self._is_fresh(link)]
                status = self._call(entry.nbytes, self._put, entry.key, links, write.saved)
                self._linked.update(dict.fromkeys(links, entry))
                self._touches.pay(1 + len(write.links))
        finally:
            entry.status, write.saved = status or Status.LOST, None
            self._written_bytes = max(self._written_bytes, write.stop)
            self._unlist(write)

    def _is_fresh(self, link: str) -> bool:
        """A link is taken over so that it lasts as long as its latest user. That is needless if
        it leads to an entry which the same round will touch."""
        return link in self._linked and self._linked[link].status is Status.STORED

    def _link(self, entry: StoredEntry, links: list[str]) -> None:
        if entry.status is Status.STORED and self._make_room(entry_footprint(0, len(links))):
            self._touch([(entry, links)])

    def _use(self, entries: list[StoredEntry]) -> None:
        self._touches.add(entries)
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

    def _make_room(self, nbytes: int) -> bool:
        if self._backend.has_room(nbytes):
            return True
        self._touch_all()  # eviction goes by the touches
        deadline = time.monotonic() + _TIDYING * self._breaker.timeout
        return bool(self._breaker.call(deadline, self._backend.make_room, nbytes))

    def _unlist(self, write: _Write) -> None:
        for key in write.entry.key, *write.links:
            if self._by_key.get(key) is write:
                self._by_key.pop(key, None)

    def _call(self, nbytes: int, function: Callable[..., _T], *arguments: Any) -> _T | None:
        deadline = time.monotonic() + self._breaker.timeout + transfer_time(nbytes)
        return self._breaker.call(deadline, function, *arguments)

    # Calls to the backend, which may hang

    def _put(self, key: str, links: list[str], saved: record.Record) -> Status:
        """Links come after their record, so they seldom dangle."""
        newer = self._of_newer_versions([key, *links])
        if key in newer:
            return Status.NEWER
        self._backend.put({key: record.pack(saved)})
        if links := [link for link in links if link not in newer]:
            self._backend.put(dict.fromkeys(links, bytes.fromhex(key)))
        return Status.STORED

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
