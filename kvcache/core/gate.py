"""The one way in to the books. Every public call passes here.

The gate gives three guarantees, so that no operation has to think about them:

- One thread at a time is inside.
- A change that did not finish, because of a Ctrl-C or a `MemoryError` at any line, is noticed by
  the next call, which first rebuilds the books.
- A step or a sequence that its caller has dropped is ended, once it would cause a refusal.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from kvcache.core.manager import Manager, StepIsOpenError
from kvcache.core.plan import StepPlan
from kvcache.core.recovery import recover
from kvcache.core.sequence_state import SequenceState
from kvcache.errors import CacheFullError, InvalidInputError, KVCacheError

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_Made = TypeVar("_Made", SequenceState, StepPlan)


class Gate:
    """Owns the manager and its lock. An *operation* is a function that takes the manager first."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._lock: Any = threading.RLock()
        self._unfinished: tuple[object, ...] | None = None  # the arguments of a change under way
        self._dropped: list[SequenceState] = []  # those that lost their handle while they were live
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

    def ask(
        self, question: Callable[[Manager, *_Arguments], bool], *arguments: *_Arguments
    ) -> bool:
        """`read`, for whether a change would be accepted. What was dropped is not in its way."""
        return self.read(self._ask, question, arguments)

    def reset_lock(self) -> None:
        """In a new process, where the thread that held the lock does not exist."""
        self._lock = threading.RLock()

    def _change(self, manager: Manager, wrap: Any, operation: Any, arguments: Any) -> Any:
        while True:
            self._unfinished = arguments
            try:
                result = operation(manager, *arguments)
                break
            except KVCacheError as refusal:
                self._unfinished = None
                if not self._reclaim(refusal):
                    raise
        if wrap:
            self._unfinished = (*arguments, result)
            made, result = result, wrap(result)
            note = partial(_note, self._dropped, made) if isinstance(made, SequenceState) else None
            made.handle = weakref.ref(result, note)
        manager.prefixes.stay_bounded()
        self._unfinished = None
        return result

    def _ask(self, manager: Manager, question: Any, arguments: Any) -> bool:
        while True:
            try:
                if (answer := bool(question(manager, *arguments))) or not self._release_dropped():
                    return answer
            except KVCacheError as refusal:
                if not self._reclaim(refusal):
                    raise

    def _reclaim(self, refusal: KVCacheError) -> bool:
        """End what was dropped and may have caused a refusal. Return whether there was any."""
        if isinstance(refusal, CacheFullError):
            return self._abort_dropped() or self._release_dropped()
        return isinstance(refusal, StepIsOpenError) and self._abort_dropped()

    def _abort_dropped(self) -> bool:
        plan = self._manager.plan
        if not (plan and plan.handle and plan.handle() is None):
            return False
        self._change(self._manager, None, Manager.abort_step, (plan,))
        _warn("a step was dropped while it was open, and has been aborted; use `with cache.step()`")
        return True

    def _release_dropped(self) -> bool:
        if not self._dropped:
            return False
        manager, count = self._manager, len(self._dropped)
        dropped = [each for each in self._dropped[:count] if manager.is_live(each)]
        idle = [each for each in dropped if not manager.is_stepping(each)]
        for sequence in idle:
            self._change(manager, None, Manager.release, (sequence, False))
        if idle == dropped:
            del self._dropped[:count]
        if idle:
            _warn(f"released {len(idle):,} dropped sequence(s) for room; use `with cache.begin()`")
        return bool(idle)


def _note(dropped: list[SequenceState], sequence: SequenceState, _: object) -> None:
    dropped.append(sequence)


def _warn(message: str) -> None:
    warnings.warn(f"kvcache: {message}", ResourceWarning, stacklevel=2)


def _reset_locks() -> None:
    for gate in _GATES:
        gate.reset_lock()


_GATES: weakref.WeakSet[Gate] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
