"""Threads of our own for long kernels.

numba's `parallel=True` shares a thread pool's settings with torch and changes them. A
`ThreadPoolExecutor` refuses work once the main thread has returned, and a Ctrl-C can leave its
locks held. These threads have neither trouble: they use only a queue and locks that are written
in C.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

_Offers: TypeAlias = "SimpleQueue[tuple[Callable[[], None], threading.Lock]]"
_offers: _Offers = SimpleQueue()
_helpers: list[threading.Thread] = []


def run_together(work: Callable[[], None], threads: int) -> None:
    """Call `work` on up to `threads` threads at once. One call alone must be able to finish it.

    Helpers may go on after an exception here, so `work` must write only to arrays of its own.
    """
    if threads < 2:
        work()
        return
    with contextlib.suppress(RuntimeError):  # no more threads are to be had
        while len(_helpers) < threads - 1:
            helper = threading.Thread(target=_help, args=[_offers], name="kvcache", daemon=True)
            helper.start()
            _helpers.append(helper)
    claims = [threading.Lock() for _ in _helpers[: threads - 1]]
    for claim in claims:
        _offers.put((work, claim))
    work()
    for claim in claims:
        claim.acquire()  # waits for a helper that has begun, and keeps out one that has not


def _help(offers: _Offers) -> None:
    while True:
        work, claim = offers.get()
        if claim.acquire(blocking=False):
            with contextlib.suppress(Exception):  # the caller's own call does the work, or raises
                work()
            claim.release()
        del work  # and with it the tensors of a cache that may be closed


def _forget_helpers() -> None:
    global _offers
    _offers = SimpleQueue()
    _helpers.clear()


if hasattr(os, "register_at_fork"):  # a child process has none of its parent's threads
    os.register_at_fork(after_in_child=_forget_helpers)
