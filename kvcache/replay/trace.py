"""Read a trace: one request a line, as Mooncake's JSON or as token ids."""

import contextlib
import gzip
import io
import json
import os
import re
import reprlib
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kvcache._util import files, inputs
from kvcache._util.arrays import Array
from kvcache.errors import InvalidInputError

MOONCAKE_BLOCK = 512

_TOKEN_FIELDS = ("tokens", "input_ids", "token_ids", "prompt_token_ids", "prompt")
_BARE = re.compile(r"\d+(?:(?:\s*,\s*|\s+)\d+)*\s*,?", re.ASCII)
_JSON = json.JSONDecoder(  # a data frame writes 512 as 512.0
    parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text)
)


class Request(NamedTuple):
    ids: Array
    """One for each of the trace's units."""
    length: int
    """In tokens. The last unit may be partly filled."""


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    unit: int
    """The tokens that one id stands for."""


def read(name: str, progress: Callable[[int], None]) -> Trace:
    """`name` is a file, plain or gzipped, or "-" for standard input."""
    requests, units = [], set()
    numbers: dict[object, int] = {}  # block ids may be any size, or strings
    shown = "standard input" if name == "-" else name
    for number, line in enumerate(_lines(name, shown), 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            request, unit = _request(line, numbers)
            units.add(unit)
            if len(units) > 1:
                raise InvalidInputError("it mixes token ids and blocks, or two sizes of block")
        except InvalidInputError as error:
            raise InvalidInputError(f"{shown}, line {number}: {error}") from None
        requests.append(request)
        progress(len(requests))
    if not requests:
        raise InvalidInputError(f"{shown} has no requests")
    return Trace(requests, units.pop())


def _lines(name: str, shown: str) -> Iterator[str]:
    try:
        with contextlib.ExitStack() as stack:
            file: Any = sys.stdin.buffer if name == "-" else stack.enter_context(_open(name))
            file = file if hasattr(file, "peek") else io.BufferedReader(file)
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            text = io.TextIOWrapper(file, files.encoding_of(file.peek(4)), "replace")
            yield from text
            text.detach()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInputError(f"{shown} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {shown}: {error.strerror}") from None


def _open(name: str) -> BinaryIO:
    return open(os.path.expanduser(name), "rb")


def _request(line: str, numbers: dict[object, int]) -> tuple[Request, int]:
    try:
        value = (
            list(map(int, re.findall(r"\d+", line)))
            if _BARE.fullmatch(line)
            else _JSON.decode(line)
        )
    except (ValueError, RecursionError):
        raise InvalidInputError(
            f"{reprlib.repr(line)} is neither a JSON object nor a list of token ids"
        ) from None
    if isinstance(value, dict) and "hash_ids" in value:
        return _blocks(value, numbers)
    if isinstance(value, dict):
        lists = [value[name] for name in _TOKEN_FIELDS if isinstance(value.get(name), list)]
        if not lists:
            raise InvalidInputError("it needs hash_ids and input_length, or a list of tokens")
        value = lists[0]
    if not isinstance(value, list) or set(map(type, value)) - {int}:
        raise InvalidInputError(f"token ids must be whole numbers, not {reprlib.repr(value)}")
    return Request(inputs.ids("token ids", value).astype(np.int32), len(value)), 1


def _blocks(fields: dict[str, Any], numbers: dict[object, int]) -> tuple[Request, int]:
    length = inputs.integer("input_length", fields.get("input_length"), 0, inputs.MAX_ID)
    unit = inputs.integer("block_size", fields.get("block_size", MOONCAKE_BLOCK), 1, inputs.MAX_ID)
    ids = fields["hash_ids"]
    if not isinstance(ids, list) or set(map(type, ids)) - {int, str}:
        raise InvalidInputError("hash_ids must be a list of integers or strings")
    if len(ids) != -(-length // unit):
        raise InvalidInputError(
            f"{length:,} tokens in blocks of {unit:,} need {-(-length // unit):,} hash_ids, not "
            f"{len(ids):,}; for another size of block, give each line a block_size"
        )
    dense = [numbers.setdefault(each, len(numbers)) for each in ids]
    return Request(np.array(dense, np.int32), length), unit
