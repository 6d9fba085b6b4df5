"""The store's threads, and how their work gets done however the process ends.

- When the main thread ends, Python waits for the threads that are no daemons. The worker is one.
- Then it runs the `atexit` handlers, and waits for no thread that they start. So a release waits.
- Then it finalises what is left, such as unfinished generators. No other thread runs any more, so
  the caller does the work itself.

A caller can be interrupted at any line, so it takes no lock here, and a job joins the queue in a
single append. The garbage collector may run a finaliser that uses the cache on any thread, these
included, so they never wait for the queue.
"""

import _thread
import atexit
import collections
import contextlib
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

_POLL_SECONDS = 0.05
_IDLE_SECONDS = 10.0  # for which a thread stays, so that the next call need not start one

_Inbox = queue.SimpleQueue[Callable[[], None]]
_spare_threads: collections.deque[_Inbox] = collections.deque()


class _ThisThread(threading.local):
    is_the_stores = False


_this_thread = _ThisThread()


def is_store_thread() -> bool:
    return _this_thread.is_the_stores


def start(function: Callable[[], None]) -> bool:
    """Run a function on a thread that nobody joins. False if Python can run no more threads."""
    if sys.is_finalizing():
        return False
    try:
        _spare_threads.pop().put(function)
    except IndexError:
        inbox = _Inbox()
        inbox.put(function)
        try:
            _thread.start_new_thread(_serve, (inbox,))  # `Thread.start` can hang if interrupted
        except RuntimeError:
            return False
    return True


def _serve(inbox: _Inbox) -> None:
    _this_thread.is_the_stores = True
    while True:
        try:
            function = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # a caller has just taken this thread
                _spare_threads.remove(inbox)
                return
        else:
            function()
            del function
            _spare_threads.append(inbox)


def may_be_terminated() -> bool:
    """Whether this is a daemonic process, such as a `Pool`'s, which its parent kills when done."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.current_process().daemon)


@dataclass
class _Waiter:
    """A job that tells a waiting thread that those before it are done."""

    done: queue.SimpleQueue[None]

    def __call__(self) -> None:
        self.done.put(None)


class Worker:
    """Runs jobs in order, on a thread that ends a while after they do, or with the main thread.

    `idle` is called whenever the jobs run out, and is told whether the process is ending. It may
    submit more. While it returns True, the thread stays and calls it again from time to time.
    """

    def __init__(self, idle: Callable[[bool], bool], timeout: float) -> None:
        self._idle, self._timeout = idle, timeout
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._running = threading.Lock()  # held by whoever runs the jobs
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._hurry: queue.SimpleQueue[None] = queue.SimpleQueue()  # an item ends a `pause`
        self._main_thread_ended = self._is_dismissed = False
        _WORKERS.add(self)

    def abandon(self) -> None:
        """In a forked child, which has neither the thread nor any duty to run its jobs."""
        _WORKERS.discard(self)

    def dismiss(self) -> None:
        """From now on the thread ends as soon as it has no work."""
        self._is_dismissed = True

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        self.wake()

    def wait(self, deadline: float = math.inf) -> None:
        """Wait for the jobs that are queued now, and not for those that other threads add."""
        if is_store_thread() or not (self._jobs or self._running.locked()):
            return
        done: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._jobs.append(_Waiter(done))
        if self._hurry.empty():
            self._hurry.put(None)
        while (left := deadline - time.monotonic()) > 0:
            self.wake()
            with contextlib.suppress(queue.Empty):
                done.get(timeout=min(left, _POLL_SECONDS))
                return

    def pause(self, until: float) -> None:
        """From a job: let more work gather until then, unless somebody is waiting for it."""
        left = until - time.monotonic()
        if left > 0 and not sys.is_finalizing() and _Waiter not in map(type, self._jobs.copy()):
            with contextlib.suppress(queue.Empty):
                self._hurry.get(timeout=left)

    def is_exiting(self) -> bool:
        """Whether Python is past waiting for threads. Ask after submitting a job."""
        on_main_thread = threading.get_ident() == threading.main_thread().ident
        return _atexit_ran or (self._main_thread_ended and on_main_thread)

    def wake(self) -> None:
        """See that the jobs are being run."""
        if sys.is_finalizing() and not is_store_thread():
            self._running = threading.Lock()  # any thread that held it has stopped for good
        if self._wakeups.empty():
            self._wakeups.put(None)
        if self._running.locked() or not self._jobs:
            return
        started: queue.SimpleQueue[None] = queue.SimpleQueue()

        def start_worker() -> None:
            # `is_alive` and `Thread.start` go wrong if interrupted, and no signal comes here.
            try:
                self._main_thread_ended = not threading.main_thread().is_alive()
                threading.Thread(target=self._run, name="kvcache-store", daemon=False).start()
            except RuntimeError:
                self._run(may_linger=False)
            finally:
                started.put(None)

        if start(start_worker):
            with contextlib.suppress(queue.Empty):
                started.get(timeout=self._timeout)
        else:
            self._run(may_linger=False)

    def _run(self, may_linger: bool = True) -> None:
        running, before = self._running, is_store_thread()
        while self._jobs and running.acquire(blocking=False):
            try:
                _this_thread.is_the_stores = True
                self._run_until_idle(may_linger)
            finally:
                _this_thread.is_the_stores = before
                running.release()

    def _run_until_idle(self, may_linger: bool) -> None:
        is_ending, last_job = not may_linger, time.monotonic()
        while True:
            has_work_later = bool(self._jobs) or self._idle(is_ending)
            if self._jobs:
                self._jobs.popleft()()
                last_job = time.monotonic()
                continue
            is_quiet = self._is_dismissed or time.monotonic() - last_job > _IDLE_SECONDS
            if not has_work_later and (is_ending or is_quiet):
                return
            if may_linger:
                try:
                    self._wakeups.get(timeout=_POLL_SECONDS)
                    is_ending = False
                except queue.Empty:
                    is_ending = not threading.main_thread().is_alive()


_WORKERS: weakref.WeakSet[Worker] = weakref.WeakSet()
_atexit_ran = False


@atexit.register
def _finish_jobs() -> None:
    """Finish what earlier handlers had other threads queue. Later releases wait for themselves."""
    global _atexit_ran
    _atexit_ran = True
    for worker in list(_WORKERS):
        worker.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare_threads.clear)
