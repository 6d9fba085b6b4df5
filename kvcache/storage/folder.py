"""A store's bytes in a folder: a file for each key, the least recently used evicted first.

Processes share it without locks. A file's time of change is its time of use, and the folder's
listing is the only index, so there is nothing that a killed process could leave half-done.
"""

import contextlib
import io
import itertools
import os
import re
import stat
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvcache.errors import CorruptDataError, InvalidInputError
from kvcache.storage import disk
from kvcache.storage.permissions import Permissions

DEFAULT_LIMIT = 10 << 30

_KEY = re.compile("[0-9a-f]{64}")
_ABANDONED_NS = 600 * 10**9
_SLACK = 16  # the folder is listed again for each 1/16 of the limit, to see what others wrote


class Folder:
    def __init__(self, path: Path, limit: int) -> None:
        self.name, self.limit = str(path), float(limit)
        self._path = path.absolute() / "v1"
        self._prefix = f"{self._path}/"
        self._folders = self._path.parent, self._path
        self._permissions = Permissions()
        self._room = 0.0  # what may be written before the next listing
        self._clock = 0
        try:
            self._make()
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise InvalidInputError(f"cannot open the store {path}: {error.strerror}") from error

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [os.access(self._prefix + key, os.F_OK) for key in keys]

    def get(self, key: str) -> bytes | None:
        try:
            with self._open(key) as file:
                return file.readall()
        except FileNotFoundError:
            return None

    def heads(self, keys: Sequence[str], count: int) -> list[bytes]:
        def head(key: str) -> bytes:
            try:
                with self._open(key) as file:
                    return file.read(count)
            except (FileNotFoundError, CorruptDataError):
                return b""

        return [
            head(key) if there else b"" for key, there in zip(keys, self.has(keys), strict=True)
        ]

    def has_room(self, nbytes: int) -> bool:
        return nbytes <= self._room

    def make_room(self, nbytes: int) -> bool:
        self._make()
        self._evict(nbytes)
        return True

    def put(self, items: Mapping[str, bytes]) -> None:
        self._room -= sum(map(footprint, map(len, items.values())))
        if not os.path.isdir(self._path):
            self._make()
        for data, same in itertools.groupby(items, key=items.__getitem__):
            first, *others = (self._prefix + key for key in same)
            disk.write(first, data, twins=others)
        self.touch(list(items))

    def touch(self, keys: Sequence[str]) -> list[bool]:
        found = []
        for key in keys:
            self._clock = now = max(time.time_ns(), self._clock + 1)
            try:
                os.utime(self._prefix + key, ns=(now, now))
                found.append(True)
            except FileNotFoundError:
                found.append(False)
        return found

    def delete(self, key: str) -> None:
        (self._path / key).unlink(missing_ok=True)

    def close(self) -> None:
        pass

    def _make(self) -> None:
        """Make the folders if they are gone, and check whose they are."""
        for folder in self._folders:
            if not folder.is_dir():
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._permissions.require_private(self.name, folder)

    def _open(self, key: str) -> io.FileIO:
        """Only a file that no other user can have written, whatever its folders allowed before."""
        path = self._prefix + key
        try:
            file = io.FileIO(path, opener=_without_blocking)
        except PermissionError:
            raise CorruptDataError("is a file that this user may not read") from None
        try:
            status, permissions = os.fstat(file.fileno()), self._permissions
            if not stat.S_ISREG(status.st_mode) or permissions.is_anothers(status):
                raise CorruptDataError("is not a file of this user's")
            if permissions.other_writers(path, status) and self._others_may_enter():
                raise CorruptDataError("is a file that other users may write to")
        except BaseException:
            file.close()
            raise
        return file

    def _others_may_enter(self) -> bool:
        return all(each.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH) for each in self._folders)

    def _evict(self, wanted: int) -> None:
        """Make room for `wanted` bytes. Only files with names of our own are ever removed."""
        files, total, abandoned = [], 0, time.time_ns() - _ABANDONED_NS
        for file in list(os.scandir(self._path)):
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                if _KEY.fullmatch(file.name):
                    files.append((status.st_mtime_ns, file.name, footprint(status.st_size)))
                    total += files[-1][2]
                elif file.name.endswith(disk.UNFINISHED) and status.st_mtime_ns < abandoned:
                    os.unlink(file)
        room = max(wanted, self.limit / _SLACK)
        for _, key, size in sorted(files):
            if total + room <= self.limit:
                break
            self.delete(key)
            total -= size
        self._room = room


def _without_blocking(path: str, flags: int) -> int:
    """Opening a named pipe would otherwise wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def entry_footprint(nbytes: int, links: int) -> int:
    """At most what a record with that many bytes of tensors takes, with its header and links."""
    return footprint(nbytes + nbytes // 64) + footprint(1) * (2 + links)


def footprint(size: int) -> int:
    """A file takes whole blocks of the disk."""
    return -(-size // 4096) * 4096
