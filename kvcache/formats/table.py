"""Every format, by its name in llama.cpp."""

from kvcache.errors import InvalidInputError
from kvcache.formats.base import Format
from kvcache.formats.floats import BFloat16, Float16, Float32
from kvcache.formats.q4_0 import Q4_0
from kvcache.formats.q8_0 import Q8_0

FORMATS: dict[str, Format] = {
    format.name: format for format in (Float32(), Float16(), BFloat16(), Q8_0(), Q4_0())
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
