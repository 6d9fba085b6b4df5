"""Options that several commands share, and numbers as people type them."""

import argparse
import functools
import re
from fractions import Fraction
from typing import Any

from kvcache.tensors.formats.table import FORMATS, named

_NUMBER = r"(\d{1,3}(?:[,_ ]\d{3}){1,6}|\d{1,20})(\.\d{1,20})?"


def count(text: str, least: int = 1) -> int:
    """A whole number, such as `32768`, `32,768` or `32k`. `k` is 1,024."""
    found = re.fullmatch(rf"{_NUMBER}\s*([km]?)", text.strip().lower(), re.ASCII)
    value = _number(found) * 1024 ** " km".index(found[3] or " ") if found else Fraction(-1)
    if value < least or value.denominator != 1 or (found and found[2] and not found[3]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number{' above 0' * least}, such as 4096, 32,768 or 32k"
        )
    return int(value)


def size(text: str) -> int:
    """Bytes, such as `12GiB`, `12 GB` or `512M`. A unit without a B is a power of 1,024."""
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(ib|b|i)?|(b?))", text.strip().lower(), re.ASCII)
    if found:
        base = 1000 if found[4] == "b" else 1024
        value = int(_number(found) * base ** " kmgt".index(found[3] or " "))
        if value <= 2**60 and (found[3] or found[5] or not 0 < value < 2**20):  # 12 what?
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a size of memory, such as 12GiB or 7.5 GB")


def _number(found: re.Match[str]) -> Fraction:
    return Fraction(re.sub(r"\D", "", found[1]) + (found[2] or ""))


def add_cache_types(parser: argparse.ArgumentParser) -> None:
    for flags, meaning in (
        (["--cache-type"], f"for keys and values: {', '.join(FORMATS)} (default: f16)"),
        (["-k", "--cache-type-k"], "for keys alone"),
        (["-v", "--cache-type-v"], "for values alone"),
    ):
        parser.add_argument(*flags, metavar="FORMAT", help=meaning)
    parser.add_argument(
        "--exact-recent",
        type=functools.partial(count, least=0),
        metavar="N",
        help="in a quantised cache, keep the last N tokens at f16 too",
    )


def cache_types(arguments: argparse.Namespace) -> dict[str, Any]:
    """`Cache`'s `exact_recent`, and its `k` and `v` where the user chose them."""
    both = arguments.cache_type
    if both is not None:
        named(both)  # a typing mistake is an error even where -k and -v override it
    chosen = {"k": arguments.cache_type_k, "v": arguments.cache_type_v}
    chosen = {half: both if name is None else name for half, name in chosen.items()}
    formats = {half: named(name).name for half, name in chosen.items() if name is not None}
    return {**formats, "exact_recent": arguments.exact_recent or 0}
