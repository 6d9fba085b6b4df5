"""Read the files that users bring, however they were saved, or say in one line what is wrong."""

import codecs
import json
from pathlib import Path
from typing import Any

from kvcache.errors import InvalidInputError

_LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """The file, or its first `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(_LFS_POINTER):
        raise InvalidInputError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    return data


def read_text(path: Path) -> str:
    return decode(read_bytes(path), str(path))


def decode(data: bytes, name: str, errors: str = "strict") -> str:
    try:
        return data.decode(encoding_of(data), errors)
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{name} is not UTF-8 text (at byte {error.start:,})") from None


def encoding_of(start: bytes) -> str:
    """UTF-8, or UTF-16 as PowerShell writes it, with or without a byte-order mark."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if start[1:4:2] == b"\0\0" else "utf-8-sig"


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidInputError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value
