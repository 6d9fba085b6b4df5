"""Every format, by name. Those that llama.cpp has keep its names and its bytes."""

from kvcache.errors import InvalidInputError
from kvcache.tensors.formats.base import Format
from kvcache.tensors.formats.floats import BFloat16, Float8, Float16, Float32
from kvcache.tensors.formats.iq4_nl import IQ4_NL
from kvcache.tensors.formats.q8_0 import Q8_0
from kvcache.tensors.formats.rotated import Rotated
from kvcache.tensors.formats.turboquant import TQ3, TQ4
from kvcache.tensors.formats.uniform import Symmetric, WithMinimum

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        *(Float32(), Float16(), BFloat16(), Q8_0(), Float8()),
        *(
            WithMinimum("q5_1", 5),
            Symmetric("q5_0", 5),
            WithMinimum("q4_1", 4),
            Symmetric("q4_0", 4),
        ),
        *(IQ4_NL(), TQ4(), TQ3()),
        *map(Rotated, (Q8_0(), Symmetric("q5_0", 5), Symmetric("q4_0", 4))),
    )
}


def named(name: object) -> Format:
    """The format called `name`, in upper or lower case."""
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise InvalidInputError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name.lower()]


def fitting(name: object, dim: int, what: str) -> Format:
    """The format called `name`, if it can store rows of `dim` values."""
    format = named(name)
    if format.block(dim) is None:
        working = ", ".join(other.name for other in FORMATS.values() if other.block(dim))
        raise InvalidInputError(
            f"{format.name} needs {format.needs}, but {what} have {dim} values; "
            f"the formats that work are {working}"
        )
    return format
