"""The one way in to the books. Every public call passes here.

The gate gives three guarantees, so that no operation has to think about them:

- One thread at a time is inside.
- A change that did not finish, because of a Ctrl-C or a `MemoryError` at any line, is noticed by
  the next call, which first rebuilds the books.
- A step or a sequence that its caller has dropped is ended before the next change.
"""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

from kvcache.core.batch import StepBatch
from kvcache.core.manager import Manager
from kvcache.core.recovery import recover
from kvcache.core.sequence_state import IDLE, SequenceState
from kvcache.errors import InvalidInputError, KVCacheError

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_Made = TypeVar("_Made", SequenceState, StepBatch)


class Gate:
    """Owns the lock on the `manager`. An *operation* is a function that reads or changes it."""

    def __init__(self, manager: Manager) -> None:
        self.manager = manager
        self._lock: Any = threading.RLock()
        self._unfinished: tuple[object, ...] | None = None  # the arguments of a change under way
        self._dropped: list[SequenceState | StepBatch] = []  # lost their handles before they ended
        _GATES.add(self)

    def read(self, operation: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Run an operation that leaves the books as they are."""
        lock = self._lock
        if lock._is_owned():
            raise InvalidInputError(
                "the cache was called from inside one of its own calls, as a signal handler or a "
                "finaliser may do; set a flag there, and make the call afterwards"
            )
        if sys.is_finalizing():  # all other threads have stopped for good, maybe holding the lock
            lock = self._lock = threading.RLock()
        try:
            with lock:
                if self._unfinished is not None:
                    recover(self.manager, self._unfinished)
                    self._unfinished = None
                return operation(*arguments)
        except BaseException:
            if lock._is_owned():  # the exception came just as the `with` was ending
                lock.release()
            raise

    def change(
        self, operation: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """Run an operation that raises a `KVCacheError` only while the books are whole."""
        result: _Result = self.read(self._change, operation, arguments)
        return result

    def look(self, operation: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """`read`, once all that is committed has been published."""
        result: _Result = self.read(self._after_publishing, operation, arguments)
        return result

    def create_handle(
        self,
        wrap: Callable[[_Made], _Result],
        operation: Callable[[*_Arguments], _Made],
        *arguments: *_Arguments,
    ) -> _Result:
        """`change`, for an operation that makes a sequence or a step. `wrap` gives its handle."""

        def create(*_: object) -> _Result:
            handle = wrap(made := operation(*arguments))
            made.hand_to(handle, self._dropped.append)
            return handle

        return self.change(create, *arguments)

    def abandon(self, *sequences: SequenceState) -> None:
        """A caller may have missed the result of a change. Treat that change as unfinished."""
        self.read(setattr, self, "_unfinished", sequences)

    def end_dropped(self) -> None:
        """As each change does first. It takes no lock unless something was dropped."""
        if self._dropped:
            self.change(lambda: None)

    def is_at_rest(self) -> bool:
        """Whether no change is under way, or was left unfinished. It takes no lock."""
        return self._unfinished is None

    def after_fork(self) -> None:
        """In a new process, where only the thread that forked it exists."""
        self._lock = threading.RLock()
        if (step := self.manager.step) and step.thread != threading.get_ident():
            self._dropped.append(step)

    def _change(self, operation: Any, arguments: Any) -> Any:
        if self._dropped:
            self._end_dropped()
        self._unfinished = arguments
        try:
            result = operation(*arguments)
        except KVCacheError:
            self._unfinished = None
            raise
        self._unfinished = None
        return result

    def _after_publishing(self, operation: Any, arguments: Any) -> Any:
        if self.manager.prefixes.unpublished:
            self._unfinished = ()
            self.manager.prefixes.publish_all()
            self._unfinished = None
        return operation(*arguments)

    def _end_dropped(self) -> None:
        """A dropped sequence that is in the open step waits until that has ended."""
        manager, dropped = self.manager, self._dropped.copy()  # a finaliser may add to the list
        if is_aborted := manager.step in dropped:
            self._unfinished = (manager.step,)
            manager.abort_step(manager.step)
        sequences = [each for each in dropped if isinstance(each, SequenceState)]
        idle = [each for each in sequences if each.status is IDLE]
        for sequence in idle:
            self._unfinished = (sequence,)
            manager.release(sequence, keep=True)
        self._unfinished = None
        self._dropped[: len(dropped)] = [each for each in sequences if each in manager.live]
        if is_aborted:
            _warn("a step was dropped while it was open, and is aborted; use `with cache.step()`")
        if idle:
            _warn(f"released {len(idle):,} dropped sequence(s); use `with cache.begin()`")


def _warn(message: str) -> None:
    warnings.warn(f"kvcache: {message}", ResourceWarning, stacklevel=2)


def _after_fork() -> None:
    for gate in _GATES:
        gate.after_fork()


_GATES: weakref.WeakSet[Gate] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
