"""Files that appear whole or not at all, and that only their owner can read.

Windows ignores file modes, so there a file is only as private as its folder.
"""

import contextlib
import functools
import io
import os
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kvcache._util import machine, memory
from kvcache.errors import InvalidInputError
from kvcache.storage import record

UNFINISHED = ".kvcache-partial"


def path_from(name: str, given: Any) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidInputError(f"{name} must be a path, not {given!r:.100}")
    return Path(os.path.expanduser(text))


def write(path: Path | str, data: bytes, durable: bool = False, twins: Iterable[str] = ()) -> None:
    """A `durable` file is on the disk before it replaces an older one.

    `twins` are further paths for the same bytes. A hard link is quicker to make than a file.
    """
    temporary = os.path.join(os.path.dirname(path), f".{secrets.token_hex(8)}{UNFINISHED}")
    private = functools.partial(os.open, mode=0o600)
    try:
        # Not `open`, which is gone from the builtins by the time that the last finalisers run.
        with io.BufferedWriter(io.FileIO(temporary, "x", opener=private)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file)
        for twin in twins:
            try:
                os.link(temporary, twin)
            except OSError:  # it exists, or the file system has no links
                write(twin, data)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def save(path: Path, saved: record.Record) -> None:
    try:
        target = Path(os.path.realpath(path))  # a link stays a link
        if target.exists() and not target.is_file():
            raise InvalidInputError(f"cannot save to {path}: it is a folder or a device")
        write(target, record.pack(saved), durable=True)
    except OSError as error:
        raise InvalidInputError(f"cannot save to {path}: {error.strerror}") from error


def load(path: Path, kind: str) -> record.Record:
    """The header is checked against the file's size before the rest is read."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidInputError("is not a file")
        with path.open("rb", buffering=0) as file:

            def first_bytes(count: int) -> bytes:
                file.seek(0)
                return file.read(count)

            record.check_header(first_bytes, size := os.fstat(file.fileno()).st_size)
            if size > machine.memory():
                raise InvalidInputError(f"has {memory.describe(size)}, too much for this machine")
            file.seek(0)
            return record.unpack(file.readall(), kind)
    except OSError as error:
        raise InvalidInputError(f"cannot be read: {error.strerror}") from error
