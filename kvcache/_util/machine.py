"""The memory and processors that this process may use.

Docker, systemd and Slurm limit them through Linux's control groups, which `os` does not see. A
group's limit binds all the groups below it, so each one on the way to the root counts.
"""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory() -> int:
    """In bytes."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def processors() -> int:
    """A quota of one and a half processors counts as two."""
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for group in _control_groups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for quota in (_numbers(group / "cpu.max"), version_1):
            if len(quota) == 2:
                limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors. In a container only some exist."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text("utf-8", "surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2, or 1
                group = PurePosixPath(name.lstrip("/"))
                yield from (_GROUPS / controllers / each for each in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The positive numbers in a file. No limit is written as "max" or -1, or has no file."""
    try:
        return [int(word) for word in path.read_bytes().split() if word.isdigit() and int(word)]
    except OSError:
        return []
