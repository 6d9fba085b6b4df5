"""Calls to a backend that neither raise nor take long.

Whatever goes wrong is a miss, a warning in the log and one more in `errors`.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

_log = logging.getLogger("kvcache.store")
_T = TypeVar("_T")

_SLOWEST = 20e6  # bytes a second: a transfer earns time at this rate
_GLANCE = 0.05
_LONGEST_REST = 16  # in timeouts


class CircuitBreaker:
    def __init__(self, name: str, timeout: float) -> None:
        self._name, self.timeout = name, timeout
        self.errors = 0
        self._said = ""
        self._rest, self._resting_until = timeout, 0.0

    def start(self) -> float:
        """The deadline for a request's share of the work, if that begins now."""
        self._said = ""
        return time.monotonic() + self.timeout

    def call(self, deadline: float, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """None if it fails or is late. A backend that was late is left alone for a while."""
        return self.wait(self.submit(function, *arguments), deadline)

    def submit(self, function: Callable[..., _T], *arguments: Any) -> Future[_T] | None:
        return None if time.monotonic() < self._resting_until else _started(function, *arguments)

    def wait(self, result: Future[_T] | None, deadline: float) -> _T | None:
        if result is None:
            self.fault("it was too slow just now, and is not asked")
            return None
        if not wait([result], deadline - time.monotonic()).done:
            self._resting_until = time.monotonic() + self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST * self.timeout)
            self.fault(f"it did not answer within store_timeout={self.timeout:g} s")
        elif error := result.exception():
            self.fault(f"{type(error).__name__}: {error}")
        else:
            self._rest = self.timeout
            return result.result()
        return None

    def glance(self, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """For an answer that would be nice to have: None, and no fault, unless it comes at once."""
        if result := self.submit(function, *arguments):
            with contextlib.suppress(Exception):
                return result.result(min(_GLANCE, self.timeout))
        return None

    def fault(self, what: str) -> None:
        self.errors += 1
        if what != self._said:
            self._said = what
            _log.warning("kvcache store %s: %s. This costs a miss.", self._name, what.rstrip("."))


def transfer_time(nbytes: int) -> float:
    return nbytes / _SLOWEST


def start_thread(work: Callable[[], None], daemon: bool) -> None:
    try:
        threading.Thread(target=work, name="kvcache-store", daemon=daemon).start()
    except RuntimeError:  # Python is shutting down
        work()


def _started(function: Callable[..., _T], *arguments: Any) -> Future[_T]:
    """On a thread that can be left behind."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)

    start_thread(run, daemon=True)
    return result
