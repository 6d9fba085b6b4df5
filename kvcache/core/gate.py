"""The one way in to the books. Every public call passes here, and holds the lock while it does."""

import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from kvcache.core.manager import Manager
from kvcache.errors import CorruptDataError, KVCacheError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Gate:
    """Owns the manager. An operation is any function that takes the manager first."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._lock = threading.RLock()
        self._unfinished = False

    def read(
        self,
        operation: Callable[Concatenate[Manager, _Arguments], _Result],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> _Result:
        """Run an operation that changes nothing."""
        with self._lock:
            self._require_whole()
            return operation(self._manager, *arguments, **options)

    def change(
        self,
        operation: Callable[Concatenate[Manager, _Arguments], _Result],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> _Result:
        """Run an operation that either finishes, or refuses before it has changed anything."""
        with self._lock:
            self._require_whole()
            self._unfinished = True
            try:
                result = operation(self._manager, *arguments, **options)
            except KVCacheError:
                self._unfinished = False
                raise
            self._manager.prefixes.stay_bounded()
            self._unfinished = False
            return result

    def _require_whole(self) -> None:
        if self._unfinished:
            raise CorruptDataError("an earlier call was interrupted half-way; make a new cache")
