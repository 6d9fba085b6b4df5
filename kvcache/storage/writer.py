"""A bounded queue of writes, and the thread that empties it.

The caller's thread can be interrupted at any line, so it takes no lock here, and a job joins the
queue in a single append. Whoever next adds or waits starts the writing thread if none is running.
"""

import _thread
import collections
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from kvcache.storage import record
from kvcache.storage.backend import Backend
from kvcache.storage.breaker import CircuitBreaker, transfer_time
from kvcache.storage.folder import entry_footprint

QUEUE_BYTES = 256 << 20

_TIDYING = 30  # timeouts that making room may take, since listing millions of files is slow
_POLL_SECONDS = 0.001


@dataclass
class Job:
    """See that `key` holds a record and that `links` lead to it, and mark them all as used."""

    key: str
    links: list[str]
    saved: record.Record | None = None
    """None if it should be there already, and once the job is done."""
    done: bool = False
    start: int = 0
    stop: int = 0
    """The bytes of all the jobs that were ever queued, before this one and with it."""

    @property
    def nbytes(self) -> int:
        return 128 * (1 + len(self.links)) + (self.saved.nbytes if self.saved else 0)


class Writer:
    """`lost` is told each key that turns out not to be stored, and says whether that is news."""

    def __init__(
        self, backend: Backend, breaker: CircuitBreaker, lost: Callable[[str], bool]
    ) -> None:
        self._backend, self._breaker, self._lost = backend, breaker, lost
        self.reset()
        _WRITERS.add(self)

    def reset(self) -> None:
        self._jobs: collections.deque[Job] = collections.deque()
        self._by_key: dict[str, Job] = {}
        self._writing = threading.Lock()  # held by the writing thread

    def waiting(self, key: str) -> record.Record | None:
        """The record that is queued for a key or a link, so that reads need not wait for it."""
        job = self._by_key.get(key)
        return job.saved if job else None

    def add(self, job: Job, deadline: float) -> bool:
        """False if the queue had no room by the deadline. One thread at a time may add."""
        while True:
            try:
                first, job.start = self._jobs[0].start, self._jobs[-1].stop
            except IndexError:  # an empty queue takes a job of any size
                break
            if job.start + job.nbytes - first <= QUEUE_BYTES:
                break
            if time.monotonic() > deadline:
                return False
            self._wait_a_little()
        job.stop = job.start + job.nbytes
        self._jobs.append(job)
        if job.saved:
            self._by_key.update(dict.fromkeys([job.key, *job.links], job))
        self._start()
        return True

    def flush(self) -> None:
        """Wait for the jobs that are queued now, and not for those that other threads add."""
        for job in self._jobs.copy():
            while not job.done:
                self._wait_a_little()

    def _wait_a_little(self) -> None:
        self._start()
        time.sleep(_POLL_SECONDS)

    def _start(self) -> None:
        """The thread is no daemon, so that a process finishes its writes before it ends.

        `Thread.start` can hang its thread if it is interrupted, and the process's exit with it.
        So it is called from a bare thread, which no signal reaches.
        """
        if self._writing.locked() or not self._jobs:
            return
        started = threading.Lock()
        started.acquire()

        def start() -> None:
            try:
                threading.Thread(target=self._drain, name="kvcache-store", daemon=False).start()
            finally:
                started.release()

        try:
            _thread.start_new_thread(start, ())
        except RuntimeError:  # Python is shutting down
            self._drain()
        else:
            started.acquire()

    def _drain(self) -> None:
        while self._jobs and self._writing.acquire(blocking=False):
            try:
                while self._jobs:
                    self._do(self._jobs[0])
            finally:
                self._writing.release()

    def _do(self, job: Job) -> None:
        try:
            stored = self._attempt(job)
            if not stored and self._lost(job.key) and stored is False:
                self._breaker.fault("an entry has vanished or was evicted")
        finally:
            self._jobs.popleft()
            for key in job.key, *job.links:
                if self._by_key.get(key) is job:
                    del self._by_key[key]
            job.saved, job.done = None, True

    def _attempt(self, job: Job) -> bool | None:
        """Whether the entry is stored; None if the backend failed."""
        breaker, backend = self._breaker, self._backend
        size = entry_footprint(job.nbytes if job.saved else 0, len(job.links))
        if not breaker.call(time.monotonic() + _TIDYING * breaker.timeout, backend.make_room, size):
            return None
        deadline = time.monotonic() + breaker.timeout + transfer_time(job.nbytes)
        return breaker.call(deadline, self._write, job.key, job.links, job.saved)

    def _write(self, key: str, links: list[str], saved: record.Record | None) -> bool:
        """Links come after their record and are evicted before it, so they seldom dangle."""
        backend, missing = self._backend, links
        if saved:
            backend.put({key: record.pack(saved)})
        else:
            stored, *found = backend.touch([key, *links])
            if not stored:
                return False
            missing = [link for link, there in zip(links, found, strict=True) if not there]
        if missing:
            backend.put(dict.fromkeys(missing, bytes.fromhex(key)))
        return backend.touch([key])[0]


_WRITERS: weakref.WeakSet[Writer] = weakref.WeakSet()


def _leave_writes_to_the_parent() -> None:
    for writer in _WRITERS:
        writer.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_writes_to_the_parent)
