"""Turn what callers pass into the exact types that the rest of the package relies on.

Nothing below the public classes checks its arguments again.
"""

import contextlib
import itertools
import math
import operator
import reprlib
import struct
from collections.abc import Iterator, Set
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from kvcache._util.arrays import Array, Floats, IntList, Ints
from kvcache.errors import InvalidInputError

MAX_ID = 2**31 - 1
"""The greatest token id, and the greatest position that a caller may give."""

Label: TypeAlias = str | bytes | int
"""A salt, an adapter's name or a digest of media."""

_BOOLS, _FLOAT32 = (bool, np.bool_), np.dtype(np.float32)
_LARGEST, _TINIEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)


def integer(name: str, value: Any, least: int | None = 0, most: int | None = None) -> int:
    """`value` as a Python integer from `least` to `most`."""
    number = value if type(value) is int else _index(name, value)
    if least is not None and number < least:
        raise InvalidInputError(f"{name} must be at least {least:,}, not {number:,}")
    if most is not None and number > most:
        raise InvalidInputError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def _index(name: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, _BOOLS):
            return operator.index(value)
    raise InvalidInputError(f"{name} must be an integer, not {reprlib.repr(value)}")


def real(name: str, value: Any, *, positive: bool = False) -> float:
    """`value` as a Python float that is finite, and if asked positive, in float32 too."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise InvalidInputError(f"{name} must be a number, not {reprlib.repr(value)}")
    number: Any = value if isinstance(value, int) else float(value)
    if not abs(number) <= _LARGEST:
        raise InvalidInputError(f"{name} must be finite in float32, not {reprlib.repr(value)}")
    if positive and number < _TINIEST:
        raise InvalidInputError(f"{name} must be above 0, not {value}")
    return float(number)


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. A string such as "false" is refused rather than taken as true."""
    if not isinstance(value, _BOOLS):
        raise InvalidInputError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def ids(name: str, values: Any) -> Ints:
    """A new, flat int64 array of whole numbers from 0 to `MAX_ID`."""
    if (
        isinstance(values, range)
        and values
        and not 0 <= min(ends := [values[0], values[-1]]) <= max(ends) <= MAX_ID
    ):
        values = ends  # enough to refuse it by
    if isinstance(values, Iterator | range):
        values = list(values)
    if type(values) is list and values and type(values[0]) is int:
        with contextlib.suppress(struct.error, TypeError):  # the slow path names the cause
            values = np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    given = numbers(name, values)
    if given.ndim != 1:
        raise InvalidInputError(f"{name} must be a flat list of integers, not shape {given.shape}")
    if given.size:
        low, high = (given.item(),) * 2 if given.size == 1 else (given.min(), given.max())
        if given.dtype.kind == "f" and not (np.isfinite(given) & (given == np.trunc(given))).all():
            raise InvalidInputError(f"{name} must be whole numbers, not {reprlib.repr(values)}")
        if int(low) < 0 or int(high) > MAX_ID:
            found = int(low if low < 0 else high)
            raise InvalidInputError(f"{name} must be from 0 to {MAX_ID:,}, but one is {found:,}")
    return given.astype(np.int64)


def lengths(name: str, values: Any) -> list[int]:
    """The distinct ones above 0, in order. They may come as a set."""
    checked = ids(name, iter(values) if isinstance(values, Set) else values)
    return sorted(set(checked.tolist()) - {0})


def step_tokens(values: Any) -> IntList:
    """The tokens that a pass adds to one sequence. The one token of a decode step is quick."""
    if type(values) is list and len(values) == 1:
        token = values[0]
        if (type(token) is int or isinstance(token, np.integer)) and 0 <= token <= MAX_ID:
            return [int(token)]
    elif type(values) is np.ndarray and values.shape == (1,):
        return step_tokens(values.tolist())
    return ids("token ids", values)


def label(name: str, value: Any) -> Label:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    raise InvalidInputError(
        f"{name} must be a string, bytes or an integer, not {reprlib.repr(value)}"
    )


def media(given: Any, length: int) -> list[tuple[int, int, Label]]:
    """(start, stop, digest) triples in order, which lie apart in a prompt of `length` tokens."""
    items = spans("media", given, length, "digest")
    return [(start, stop, label("a media digest", digest)) for start, stop, digest in items]


def spans(name: str, given: Any, length: int, *more: str) -> list[Any]:
    """(start, stop, *more) tuples in order, which lie apart in a prompt of `length` tokens."""
    items, parts = [], ("start", "stop", *more)
    for item in given if np.iterable(given) else [given]:
        if not (isinstance(item, tuple | list) or np.ndim(item) == 1) or len(item) != len(parts):
            raise InvalidInputError(
                f"{name} must be a list of ({', '.join(parts)}), but has {reprlib.repr(item)}"
            )
        start, stop = (integer(f"a {name} span's bound", bound) for bound in item[:2])
        if not start < stop <= length:
            raise InvalidInputError(
                f"the {name} span ({start}, {stop}) must cover some of the prompt's "
                f"{length:,} tokens, and nothing beyond them"
            )
        items.append((start, stop, *item[2:]))
    items.sort(key=operator.itemgetter(0))
    for before, after in itertools.pairwise(items):
        if after[0] < before[1]:
            raise InvalidInputError(f"the {name} spans {before[:2]} and {after[:2]} overlap")
    return items


def ordered_positions(values: Any, count: int, least: int = 0) -> Ints:
    """One position for each of `count` tokens, starting at `least` or later and never falling."""
    positions = ids("positions", values)
    if len(positions) != count:
        raise InvalidInputError(f"there are {count:,} tokens but {len(positions):,} positions")
    if count and (positions[0] < least or (positions[1:] < positions[:-1]).any()):
        raise InvalidInputError("positions may repeat or skip, but must never decrease")
    return positions


def floats(name: str, values: Any) -> Floats:
    """`values` as a contiguous float32 array: the same array, if it is one already."""
    given = values if type(values) is np.ndarray else numbers(name, values)
    if given.dtype == _FLOAT32 and (flags := given.flags).c_contiguous and flags.aligned:
        return given
    with np.errstate(over="ignore"):  # what overflows is refused with the other infinities
        return numbers(name, given).astype(np.float32, order="C")


def finite(name: str, values: Any) -> Floats:
    """As `floats`, with NaN and infinity refused."""
    given = floats(name, values)
    if np.count_nonzero(np.isfinite(given)) < given.size:  # quicker than `all`, on one token
        raise not_finite(name, given)
    return given


def not_finite(name: str, values: Floats) -> InvalidInputError:
    """The error that points at the first NaN or infinity of `values`."""
    where = np.unravel_index(np.argmin(np.isfinite(values)), values.shape)
    what = "NaN" if math.isnan(values[where]) else "infinity, or a value too large for float32,"
    return InvalidInputError(f"{name} has {what} at {list(map(int, where))}; it must be finite")


def numbers(name: str, values: Any) -> Array:
    """`values` as an array of integers or floats, of any shape."""
    try:
        if hasattr(values, "is_floating_point") and values.is_floating_point():  # a torch tensor
            values = values.detach()
            values = values.float() if values.element_size() < 4 else values  # NumPy lacks bfloat16
        given = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"{name} cannot be read as an array of numbers: {error}") from None
    if given.dtype.kind == "V" and "float" in given.dtype.name:  # ml_dtypes: bfloat16, float8
        return given.astype(np.float32)
    if given.dtype.kind not in "iuf":
        raise InvalidInputError(
            f"{name} must be numbers (of at most 64 bits, in a list or an array), "
            f"not {reprlib.repr(values)}"
        )
    return given
