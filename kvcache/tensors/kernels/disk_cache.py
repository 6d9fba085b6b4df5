"""numba's cache of compiled functions, made so that its faults cost only the time to compile.

numba raises if its folder is full or a file is cut short, and it runs whatever machine code a
damaged file holds. The cache's classes are private to numba, so any release may change them. If
one has, the kernels are compiled in each process.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any


def enable(kernel: Any) -> None:
    """Cache a numba function on disk, if any folder for that can be written."""
    with contextlib.suppress(Exception):
        from numba.core.caching import FunctionCache

        cache: Any = FunctionCache(kernel.py_func)
        cache._cache_file = _CheckedFiles(cache._cache_file)
        cache.load_overload = _none_on_error(cache.load_overload)  # None is a miss
        cache.save_overload = _none_on_error(cache.save_overload)
        kernel._cache = cache


def _none_on_error(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        with contextlib.suppress(Exception):
            return method(*arguments, **options)
        return None

    return call


class _CheckedFiles:
    """Keeps each entry with its own key and a checksum. One that fails either is a miss."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        try:
            if (entry := self._files.load(key)) is None:
                return None
            data, checksum = entry
            if hashlib.sha256(data).digest() == checksum:
                saved_key, compiled = pickle.loads(data)
                if saved_key == key:  # two processes can give different entries the same file
                    return compiled
        except Exception:  # unpickling damaged bytes can raise anything
            with contextlib.suppress(OSError):
                self._files.flush()  # an index that cannot be read could not be added to either
        return None

    def save(self, key: Any, compiled: Any) -> None:
        from numba.core import serialize

        data = serialize.dumps((key, compiled))
        self._files.save(key, (data, hashlib.sha256(data).digest()))
