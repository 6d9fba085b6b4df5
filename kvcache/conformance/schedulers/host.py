"""Runs operations on a scheduler, in the engine's own process.

An operation is a tuple of plain data, named for the method here that it calls:

    ("submit", request, prompt, answer, options)    the model will give that answer
    ("tick", count)
    ("drain",)                                      tick until every request has ended
    ("cancel", request)
    ("delay", stream, ticks)                        its work takes so long, unless it is waited for
    ("fail", stream)                                its next work fails
    ("reload_weights", adapter)
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from kvcache.conformance.adapter import Refused, Setup
from kvcache.conformance.schedulers.adapter import SchedulerAdapter
from kvcache.conformance.schedulers.oracle import Oracle
from kvcache.conformance.schedulers.requests import Request
from kvcache.conformance.violation import Violation
from kvcache.errors import InvalidInputError


class Outcome(NamedTuple):
    problem: Violation | InvalidInputError | None
    live: list[int]
    busy: list[str]
    """The streams that have work in flight."""
    events: collections.Counter[str]
    """What has happened in the example so far."""


def _operation(method: Callable[..., None]) -> Callable[..., Outcome]:
    """A problem that the oracle has noted comes before any error that follows from it."""

    @functools.wraps(method)
    def run(host: "Host", *arguments: Any) -> Outcome:
        try:
            method(host, *arguments)
        except Exception:
            if not host.oracle.problem:
                raise
        return Outcome(host.oracle.problem, host.live, host.oracle.streams.busy, host.oracle.tally)

    return run


class Host:
    """An `Engine` builds, calls and closes it, as it does an `Adapter`."""

    hosted: ClassVar[type[SchedulerAdapter]]

    def __init__(self, setup: Setup) -> None:
        self.oracle = Oracle(setup, self.hosted.streams)
        self.scheduler = self.hosted(setup, self.oracle)
        self._reloaded_at: dict[str | None, int] = {}
        # Ticks with no token for anybody: far more than every running prompt needs for its chunks.
        self._patience = 200 + 4 * setup.sequences * math.ceil(setup.capacity / setup.max_batch)

    @property
    def live(self) -> list[int]:
        requests = self.oracle.requests.items()
        return [n for n, each in requests if not (each.is_finished or each.is_cancelled)]

    @_operation
    def submit(
        self, number: int, prompt: list[int], answer: list[int], options: dict[str, Any]
    ) -> None:
        request = self.oracle.requests[number] = Request(number, prompt, answer, options)
        concerned = None, options.get("adapter")
        request.oldest_weights = max(self._reloaded_at.get(name, 0) for name in concerned)
        try:
            self.scheduler.submit(number, list(prompt), request.max_tokens, **options)
        except Exception as error:
            request.is_cancelled = True
            if isinstance(error, Refused) and not self.oracle.may_refuse:
                refusal = Violation("room", "submit was refused", "success", str(error))
                self.oracle.problem = self.oracle.problem or refusal
            raise

    @_operation
    def tick(self, count: int) -> None:
        for _ in range(count):
            self._tick()

    @_operation
    def drain(self) -> None:
        tally, waited = self.oracle.tally, 0
        while self.live and waited < self._patience:
            before = tally["progress"]
            self._tick()
            waited = waited + 1 if tally["progress"] == before else 0
        if live := self.live:
            what = f"no request got a token or ended in {waited} ticks"
            self._fail(Violation("progress", what, "no request left", f"requests {live}"))
        shows_use = type(self.scheduler).used is not SchedulerAdapter.used
        for _ in range(self._patience):  # what passes and transfers in flight hold is freed later
            self._tick()
            used = int(self.scheduler.used()) if shows_use else 0
            if not used and not self.oracle.streams.busy:
                return
        if used:
            self._fail(
                Violation("leak", "every request has ended, but something is in use", 0, used)
            )

    @_operation
    def cancel(self, number: int) -> None:
        if number not in self.live:  # it ended during an operation that was then refused
            return
        self.oracle.requests[number].is_cancelled = True
        self.oracle.tally["a cancel with work in flight"] += bool(self.oracle.streams.busy)
        self.scheduler.cancel(number)

    @_operation
    def delay(self, stream: str, ticks: int) -> None:
        self.oracle.streams.delays[stream] = ticks
        self.oracle.streams.run_due()

    @_operation
    def fail(self, stream: str) -> None:
        self.oracle.streams.failing.add(stream)
        self.oracle.may_refuse = True

    @_operation
    def reload_weights(self, adapter: str | None) -> None:
        self.oracle.may_refuse |= bool(self.live)
        self.scheduler.reload_weights(adapter)
        self.oracle.streams.weights += 1
        self._reloaded_at[adapter] = self.oracle.streams.weights

    def audit(self) -> None:
        self.scheduler.audit()

    def close(self) -> None:
        self.scheduler.close()

    def _tick(self) -> None:
        self.oracle.streams.ticks += 1
        self.oracle.streams.run_due()
        self.scheduler.tick()
        if self.oracle.problem:
            raise self.oracle.problem

    def _fail(self, violation: Violation) -> None:
        self.oracle.problem = violation
        raise violation


def host_for(adapter: type[SchedulerAdapter]) -> type[Host]:
    return type(adapter.__name__, (Host,), {"hosted": adapter, "__module__": adapter.__module__})
