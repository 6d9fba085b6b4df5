"""Memory that is reserved at once, paid for only when touched, and refused if it cannot be had."""

import contextlib
import math
import mmap
import sys
from collections.abc import Iterator

import numpy as np

from kvcache._util import machine
from kvcache._util.arrays import Bytes
from kvcache.errors import InvalidInputError


def describe(nbytes: int) -> str:
    """A size for people to read, such as `1.5 GiB`."""
    if nbytes < 1024:
        return f"{nbytes} B"
    units = ("KiB", "MiB", "GiB", "TiB", "PiB")
    power = min((nbytes.bit_length() - 1) // 10, len(units))
    return f"{nbytes / 1024**power:,.1f} {units[power - 1]}"


@contextlib.contextmanager
def claim(
    nbytes: int, what: str, advice: str = "ask for a smaller capacity or format"
) -> Iterator[None]:
    """Guard allocations of `nbytes` in all.

    The system promises more than it has, and would kill the process once the pages were touched.
    So the size is checked first.
    """
    if nbytes > 1 << 24 and nbytes > (limit := machine.memory()):
        raise InvalidInputError(
            f"{what} needs {describe(nbytes)}, but this machine has {describe(limit)} of memory; "
            + advice
        )
    try:
        yield
    except (MemoryError, OSError) as error:
        raise InvalidInputError(
            f"{what} needs {describe(nbytes)} of memory, which the system refused; {advice}"
        ) from error


def zeros(*shape: int) -> Bytes:
    """Zeroed bytes that become resident one small page at a time.

    `np.zeros` asks for huge pages, so that one token would touch 2 MiB for each head and layer.
    """
    if sys.platform == "win32":
        pages = mmap.mmap(-1, math.prod(shape))
    else:
        pages = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8).reshape(shape)
