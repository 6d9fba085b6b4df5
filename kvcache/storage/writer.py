"""A bounded queue of writes, and the thread that empties it."""

import collections
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from kvcache.storage import record
from kvcache.storage.backend import Backend
from kvcache.storage.breaker import CircuitBreaker, start_thread, transfer_time
from kvcache.storage.folder import entry_footprint

QUEUE_BYTES = 512 << 20

_TIDYING = 30  # timeouts, since listing a folder of millions of files is slow


@dataclass(frozen=True)
class Job:
    """See that `key` holds a record and that `links` lead to it, and mark them all as used."""

    key: str
    links: list[str]
    saved: record.Record | None = None
    """None if it should be there already."""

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
        self.waiting: dict[str, record.Record] = {}  # by key and by link, so that reads see them
        self._jobs: collections.deque[Job] = collections.deque()
        self._nbytes = 0
        self._changed = threading.Condition()

    def add(self, job: Job, deadline: float) -> bool:
        """False if the queue had no room by the deadline."""

        def fits() -> bool:
            return not self._jobs or self._nbytes + job.nbytes <= QUEUE_BYTES

        with self._changed:
            if not self._changed.wait_for(fits, deadline - time.monotonic()):
                return False
            if job.saved:
                self.waiting.update(dict.fromkeys([job.key, *job.links], job.saved))
            self._nbytes += job.nbytes
            self._jobs.append(job)
            idle = len(self._jobs) == 1
        if idle:
            start_thread(self._drain, daemon=False)  # a process finishes its writes before it ends
        return True

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)

    def _drain(self) -> None:
        more = True
        while more:
            job = self._jobs[0]
            stored = self._attempt(job)
            if not stored and self._lost(job.key) and stored is False:
                self._breaker.fault("an entry has vanished or was evicted")
            with self._changed:
                for key in job.key, *job.links:
                    if job.saved and self.waiting.get(key) is job.saved:
                        del self.waiting[key]
                self._nbytes -= self._jobs.popleft().nbytes
                more = bool(self._jobs)
                self._changed.notify_all()

    def _attempt(self, job: Job) -> bool | None:
        """Whether the entry is stored; None if the backend failed."""
        breaker, size = (
            self._breaker,
            entry_footprint(job.nbytes if job.saved else 0, len(job.links)),
        )
        if not breaker.call(
            time.monotonic() + _TIDYING * breaker.timeout, self._backend.make_room, size
        ):
            return None
        deadline = time.monotonic() + breaker.timeout + transfer_time(job.nbytes)
        return breaker.call(deadline, self._write, job)

    def _write(self, job: Job) -> bool:
        """Links come after their record and are evicted before it, so they seldom dangle."""
        backend, missing = self._backend, job.links
        if job.saved:
            backend.put({job.key: record.pack(job.saved)})
        else:
            stored, *found = backend.touch([job.key, *job.links])
            if not stored:
                return False
            missing = [link for link, there in zip(job.links, found, strict=True) if not there]
        if missing:
            backend.put(dict.fromkeys(missing, bytes.fromhex(job.key)))
        return backend.touch([job.key])[0]


_WRITERS: weakref.WeakSet[Writer] = weakref.WeakSet()


def _leave_writes_to_the_parent() -> None:
    for writer in _WRITERS:
        writer.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_writes_to_the_parent)
