"""Names for the kinds of array that the package passes around."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Ints32: TypeAlias = NDArray[np.int32]
Mask: TypeAlias = NDArray[np.bool_]

IntList: TypeAlias = Ints | list[int]
"""An array, or a list of at most one integer.

A decode step handles one token a sequence, and for one value a NumPy call costs ten times the work.
"""

NOTHING: Ints = np.empty(0, np.int64)


def read_only(array: Array) -> Array:
    """A view of `array` that cannot be written through."""
    view = array.view()
    view.flags.writeable = False
    return view


def joined(parts: list[IntList]) -> Ints:
    """One new array of all the parts, none of which is empty."""
    if sum(map(len, parts)) == len(parts):
        return np.array([part[0] for part in parts], np.int64)
    return np.concatenate(parts)
