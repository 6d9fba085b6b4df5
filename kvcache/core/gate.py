"""The one way in to the books. Every public call passes here.

The gate gives three guarantees, so that no operation has to think about them:

- One thread at a time is inside.
- A change that did not finish, because of a Ctrl-C or a `MemoryError` at any line, is noticed by
  the next call, which first rebuilds the books.
- A step or a sequence that its caller has dropped is ended before the next change.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from kvcache.core.manager import Manager
from kvcache.core.plan import StepPlan
from kvcache.core.recovery import recover
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import InvalidInputError, KVCacheError

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_Made = TypeVar("_Made", SequenceState, StepPlan)


class Gate:
    """Owns the manager and its lock. An *operation* is a function that takes the manager first."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._lock: Any = threading.RLock()
        self._unfinished: tuple[object, ...] | None = None  # the arguments of a change under way
        self._dropped: list[SequenceState | StepPlan] = []  # lost their handles before they ended
        _GATES.add(self)

    def read(
        self, operation: Callable[[Manager, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Run an operation that leaves the books as they are."""
        lock = self._lock
        if lock._is_owned():
            raise InvalidInputError(
                "the cache was called from inside one of its own calls, as a signal handler or a "
                "finaliser may do; set a flag there, and make the call afterwards"
            )
        try:
            with lock:
                if self._unfinished is not None:
                    recover(self._manager, self._unfinished)
                    self._unfinished = None
                return operation(self._manager, *arguments)
        except BaseException:
            if lock._is_owned():  # the exception came just as the `with` was ending
                lock.release()
            raise

    def change(
        self, operation: Callable[[Manager, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Run an operation that raises a `KVCacheError` only before it has changed anything."""
        result: _Result = self.read(self._change, None, operation, arguments)
        return result

    def hand_out(
        self,
        wrap: Callable[[_Made], _Result],
        operation: Callable[[Manager, *_Arguments], _Made],
        *arguments: *_Arguments,
    ) -> _Result:
        """`change`, for an operation that makes a sequence or a step. `wrap` gives its handle."""
        result: _Result = self.read(self._change, wrap, operation, arguments)
        return result

    def after_fork(self) -> None:
        """In a new process, where only the thread that forked it exists."""
        self._lock = threading.RLock()
        if (plan := self._manager.plan) and plan.thread != threading.get_ident():
            self._dropped.append(plan)

    def _change(self, manager: Manager, wrap: Any, operation: Any, arguments: Any) -> Any:
        if self._dropped:
            self._end_dropped(manager)
        return self._apply(manager, wrap, operation, arguments)

    def _apply(self, manager: Manager, wrap: Any, operation: Any, arguments: Any) -> Any:
        self._unfinished = arguments
        try:
            result = operation(manager, *arguments)
        except KVCacheError:
            self._unfinished = None
            raise
        if wrap:
            self._unfinished = (*arguments, result)
            made, result = result, wrap(result)
            made.handle = weakref.ref(result, partial(_note, self._dropped, made))
        manager.prefixes.stay_bounded()
        self._unfinished = None
        return result

    def _end_dropped(self, manager: Manager) -> None:
        """A dropped sequence that is in the open step waits until that has ended."""
        dropped = self._dropped.copy()  # a finaliser may add to the list at any time
        if manager.plan in dropped:
            self._apply(manager, None, Manager.abort_step, (manager.plan,))
            _warn("a step was dropped while it was open, and is aborted; use `with cache.step()`")
        live = [
            each for each in dropped if isinstance(each, SequenceState) and each in manager.live
        ]
        idle = [each for each in live if not manager.is_stepping(each)]
        for sequence in idle:
            self._apply(manager, None, Manager.release, (sequence, True))
        self._dropped[: len(dropped)] = [each for each in live if each in manager.live]
        if idle:
            _warn(f"released {len(idle):,} dropped sequence(s); use `with cache.begin()`")


def _note(
    dropped: list[SequenceState | StepPlan], made: SequenceState | StepPlan, _: object
) -> None:
    dropped.append(made)


def _warn(message: str) -> None:
    warnings.warn(f"kvcache: {message}", ResourceWarning, stacklevel=2)


def _after_fork() -> None:
    for gate in _GATES:
        gate.after_fork()


_GATES: weakref.WeakSet[Gate] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
