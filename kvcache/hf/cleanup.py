"""Undo what was done to a model, wherever a Ctrl-C lands and whichever thread forks.

A plain `finally` or `with` is not enough: the exception can land in the cleanup itself, and that
would leave the caller's model broken for good.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def with_cleanup(work: Callable[[], _Result], cleanup: Callable[[], object]) -> _Result:
    """Like `try` and `finally`, but a cleanup that was interrupted is run again.

    So `cleanup` must be harmless to repeat, and to run when `work` has not begun.
    """
    try:
        result = work()
        cleanup()
    except BaseException:
        try:
            cleanup()
        except BaseException:
            cleanup()
            raise
        raise
    return result


def within(manager: Any, work: Callable[[], _Result]) -> _Result:
    """Like `with manager`, for one that is always left in the same way."""
    stack = contextlib.ExitStack()

    def entered() -> _Result:
        stack.enter_context(manager)
        return work()

    return with_cleanup(entered, stack.close)


class Turns:
    """A re-entrant lock.

    A forked process has only the thread that forked. If another held the lock, the child gets a
    free one, and calls `on_abandoned` to undo what that thread left half done.
    """

    def __init__(self, on_abandoned: Callable[[], None]) -> None:
        self._lock: Any = threading.RLock()
        self._on_abandoned = on_abandoned
        _ALL_TURNS.add(self)

    def run(self, work: Callable[[], _Result]) -> _Result:
        if self._lock._is_owned():
            return work()

        def locked() -> _Result:
            self._lock.acquire()
            return work()

        return with_cleanup(locked, self._release)

    def after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()
            self._on_abandoned()

    def _release(self) -> None:
        if self._lock._is_owned():
            self._lock.release()


def _after_fork() -> None:
    for turns in _ALL_TURNS:
        turns.after_fork()


_ALL_TURNS: weakref.WeakSet[Turns] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
