"""Calls to a backend that neither raise nor take long.

Whatever goes wrong is a miss, a warning in the log and one more in `errors`.
"""

import contextlib
import logging
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvcache.errors import shortened
from kvcache.storage import threads

_log = logging.getLogger("kvcache.store")
_T = TypeVar("_T")

_SLOWEST = 20e6  # bytes a second: a transfer is given the time that it would take at this rate
_GLANCE = 0.05  # seconds
_LONGEST_REST = 16  # in timeouts


@dataclass
class Budget:
    """The seconds that one request may still spend waiting. Its own work does not count."""

    seconds: float


class Call(Generic[_T]):
    """A function that runs on another thread, which is left behind if it hangs.

    As Python shuts down there are no more threads, and it runs on the caller's.
    """

    def __init__(self, function: Callable[..., _T], *arguments: Any) -> None:
        self._outcome: queue.SimpleQueue[_T | Exception] = queue.SimpleQueue()

        def run() -> None:
            try:
                self._outcome.put(function(*arguments))
            except Exception as error:
                self._outcome.put(error)

        if not threads.start(run):
            run()

    def outcome(self, seconds: float) -> _T | Exception:
        """What it returned or raised. This raises `queue.Empty` if it has done neither in time."""
        return self._outcome.get(timeout=max(seconds, 0))


class CircuitBreaker:
    """A backend that was late is left alone for a while, and for longer each time."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self.timeout = name, timeout
        self.errors = 0
        self._last_logged = ""
        self._untold = ""
        self._rest, self._resting_until = timeout, 0.0

    def latest_fault(self) -> str:
        """The last one, in reading or in writing, since this was last asked."""
        fault, self._untold = self._untold, ""
        return fault

    def budget(self) -> Budget:
        """For a request that begins now."""
        self._last_logged = ""
        return Budget(self.timeout)

    def call(self, budget: Budget, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """None if it fails or is late."""
        return self.wait(self.submit(function, *arguments), budget)

    def submit(self, function: Callable[..., _T], *arguments: Any) -> Call[_T] | None:
        return None if time.monotonic() < self._resting_until else Call(function, *arguments)

    def wait(self, call: Call[_T] | None, budget: Budget, extra: float = 0) -> _T | None:
        if call is None:
            self.fault("it was too slow just now, and is not asked")
            return None
        started = time.monotonic()
        try:
            outcome = call.outcome(budget.seconds + extra)
        except queue.Empty:
            self._begin_rest()
            self.fault(f"it did not answer within store_timeout={self.timeout:g} s")
            return None
        finally:
            budget.seconds -= time.monotonic() - started
        if isinstance(outcome, Exception):
            if budget.seconds + extra < 0:
                self._begin_rest()
            self.fault(f"{type(outcome).__name__}: {outcome}")
            return None
        self._rest = self.timeout
        return outcome

    def call_best_effort(self, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """For an answer that would be nice to have: None, and no fault, unless it comes at once."""
        if call := self.submit(function, *arguments):
            with contextlib.suppress(queue.Empty):
                outcome = call.outcome(min(_GLANCE, self.timeout))
                return None if isinstance(outcome, Exception) else outcome
        return None

    def fault(self, what: str) -> None:
        self.errors += 1
        cause = shortened(what).rstrip(".")
        self._untold = f"{self._name}: {cause}"
        if what != self._last_logged:
            self._last_logged = what
            _log.warning("kvcache store %s: %s. This costs a miss.", self._name, cause)

    def _begin_rest(self) -> None:
        self._resting_until = time.monotonic() + self._rest
        self._rest = min(2 * self._rest, _LONGEST_REST * self.timeout)


def transfer_time(nbytes: int) -> float:
    return nbytes / _SLOWEST
