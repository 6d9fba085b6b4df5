"""Threads of our own for long kernels.

numba's `parallel=True` shares a thread pool's settings with torch and changes them. These threads
change nothing outside this module.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

MOST = 256


def available() -> int:
    """The number of processors that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_together(work: Callable[[], None], threads: int) -> None:
    """Call `work` on up to `threads` threads at once. One call alone must be able to finish it."""
    if threads < 2:
        work()
        return
    helpers = [_executor().submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST, "kvcache")


if hasattr(os, "register_at_fork"):  # a child process has none of its parent's threads
    os.register_at_fork(after_in_child=_executor.cache_clear)
