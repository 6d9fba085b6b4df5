"""Read the files that users bring, however they were saved, or say in one line what is wrong.

Every reader states a limit, which is far above what such a file really holds.
"""

import contextlib
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from kvcache._util.memory import describe
from kvcache.errors import InvalidInputError

LARGEST_DOCUMENT = 256 << 20
"""For text that is read whole: a config, a tokenizer, a chat template or a prompt."""

_LFS_POINTER = b"version https://git-lfs"
_GZIP = b"\x1f\x8b"
# Real logs and traces shrink 5 to 50 times in gzip, and nothing shrinks more than 1,032 times.
_GREATEST_EXPANSION, _HARMLESS_SIZE = 400, 16 << 20


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """The file, or its first `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    _require_not_a_pointer(data, path)
    return data


def read_text(source: str | Path, limit: int = LARGEST_DOCUMENT) -> str:
    with open_text(source, limit) as text:
        return text.read()


def read_json(path: Path, limit: int = LARGEST_DOCUMENT) -> dict[str, Any]:
    """A file that holds one JSON object."""
    text = read_text(path, limit)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidInputError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def shown(source: str | Path) -> str:
    return "standard input" if source == "-" else str(source)


@contextlib.contextmanager
def open_text(
    source: str | Path, limit: int, errors: str = "strict", newline: str | None = ""
) -> Iterator[TextIO]:
    """A file, or for "-" standard input, as a stream of at most `limit` bytes of text.

    It may be gzipped, and in UTF-8 or in UTF-16, as PowerShell writes it.
    """
    name = shown(source)
    try:
        with contextlib.ExitStack() as stack:
            file: Any = sys.stdin.buffer
            if source != "-":
                file = stack.enter_context(open(os.path.expanduser(source), "rb"))
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_size > limit:
                    raise _too_large(name, limit)
            data = io.BufferedReader(packed := _Limited(file, name, limit))
            if data.peek(2).startswith(_GZIP):
                data = io.BufferedReader(_Limited(gzip.GzipFile(fileobj=data), name, limit, packed))
            _require_not_a_pointer(start := data.peek(4), name)
            yield io.TextIOWrapper(data, json.detect_encoding(start), errors, newline)
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{name} is not UTF-8 or UTF-16 text: {error.reason}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInputError(f"{name} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {name}: {error.strerror}") from None


class _Limited(io.RawIOBase):
    """Counts a stream's bytes, and refuses too many, or too many for the `packed` ones."""

    def __init__(self, file: Any, name: str, limit: int, packed: "_Limited | None" = None) -> None:
        self._file, self._name, self._limit, self._packed = file, name, limit, packed
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self.count += count
        if self.count > self._limit:
            raise _too_large(self._name, self._limit)
        packed = self._packed
        if packed and self.count > max(_GREATEST_EXPANSION * packed.count, _HARMLESS_SIZE):
            raise InvalidInputError(
                f"{self._name} unpacks to over {_GREATEST_EXPANSION} times its size, which is the "
                "limit; if that is right, unpack it first"
            )
        return count


def _too_large(name: str, limit: int) -> InvalidInputError:
    return InvalidInputError(f"{name} is larger than the limit of {describe(limit)}; give a part")


def _require_not_a_pointer(start: bytes, name: str | Path) -> None:
    if start.startswith(_LFS_POINTER):
        raise InvalidInputError(f"{name} is a Git LFS pointer, not the file; run `git lfs pull`")
