"""Who else may write to a store's folder or files.

Entries are not signed, so whoever can write one decides what a model computes from a prefix.
"""

import contextlib
import os
import shlex
import stat
import sys
from pathlib import Path

from kvcache.errors import InvalidInputError


class Permissions:
    """Trusts this user and root. On Windows, whose modes say nothing, it trusts everyone."""

    def __init__(self) -> None:
        self._applies = sys.platform != "win32"
        self._owners = {0, os.geteuid()} if self._applies else set()
        self._own_group = _private_group()

    def require_private(self, store: str, folder: Path) -> None:
        """Refuse a folder that another user can change, or a link that one has made to it."""
        status, quoted = folder.stat(), shlex.quote(str(folder))
        if self.is_anothers(status) or self.is_anothers(folder.lstat()):
            cause = "belongs to another user"
            way_out = f'if you trust what it holds, run `chown -RH "$USER" {quoted}`'
            if not self.is_anothers(status):
                cause, way_out = "is another user's link", "remove the link"
        elif writers := self.other_writers(folder, status):
            cause, way_out = f"can be written to by {writers}", f"run `chmod go-w {quoted}`"
        else:
            return
        raise InvalidInputError(
            f"cannot open the store {store}: {folder} {cause}, who could plant wrong rows; "
            f"name a new folder, which kvcache will make private, or {way_out}"
        )

    def is_anothers(self, status: os.stat_result) -> bool:
        return self._applies and status.st_uid not in self._owners

    def other_writers(self, path: Path | str, status: os.stat_result) -> str | None:
        """Whom the mode lets write, beside the owner."""
        if not self._applies:
            return None
        if status.st_mode & stat.S_IWOTH:
            return "anyone"
        if status.st_mode & stat.S_IWGRP:
            if _has_access_list(path):  # the group's bits then stand for all who are on it
                return "those on its access list"
            if status.st_gid != self._own_group:
                return "the members of its group"
        return None


def _private_group() -> int | None:
    """The group that has this user's name and no other member, as many systems give each user.

    There the umask is 002, so every folder that the user makes can be written to by that group.
    """
    if sys.platform != "win32":
        import grp
        import pwd

        with contextlib.suppress(KeyError):
            user = pwd.getpwuid(os.geteuid())
            group = grp.getgrgid(user.pw_gid)
            if {group.gr_name, *group.gr_mem} == {user.pw_name}:
                return group.gr_gid
    return None


def _has_access_list(path: Path | str) -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return "system.posix_acl_access" in os.listxattr(path)
    return False
