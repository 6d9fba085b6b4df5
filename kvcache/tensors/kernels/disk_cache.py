"""numba's cache of compiled functions, made so that its faults cost only the time to compile.

numba raises if its folder is full or a file is cut short, and it runs whatever machine code a
damaged file holds. Importing this module imports numba.
"""

import contextlib
import hashlib
import pickle
from typing import Any

from numba.core import caching, serialize


def enable(kernel: Any) -> None:
    """Cache a numba function on disk, if any folder for that can be written."""
    with contextlib.suppress(RuntimeError, OSError):
        kernel._cache = _Cache(kernel.py_func)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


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
        data = serialize.dumps((key, compiled))
        self._files.save(key, (data, hashlib.sha256(data).digest()))
