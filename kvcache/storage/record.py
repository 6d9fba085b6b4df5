"""The saved form: a safetensors file with named fields, and one checksum over all its bytes.

The checksum is the SHA-256 of the file with its own 64 digits set to zero. That holds in every
version, so damage can be told from a version that is merely newer.
"""

import hashlib
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache.errors import CorruptDataError, UnsupportedError

VERSION = "3"
READABLE_VERSIONS = ("1", "2", VERSION)

_MARKER, _BLANK = b'"checksum":"', b"0" * 64  # a quote within a JSON string is always escaped
_TYPES = {"U8": "u1", "I32": "<i4", "I64": "<i8", "F32": "<f4"}
_TYPE_NAMES = {np.dtype(dtype): name for name, dtype in _TYPES.items()}
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class Record:
    kind: str
    fields: dict[str, Any]
    """Anything that JSON can hold."""
    tensors: dict[str, Array]
    """Each contiguous."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def pack(record: Record) -> bytes:
    """safetensors' own writer imports as it runs, which fails while Python is shutting down."""
    metadata = {"format": "kvcache", "version": VERSION, "kind": record.kind}
    metadata |= {"fields": json.dumps(record.fields), "checksum": _BLANK.decode()}
    header: dict[str, Any] = {"__metadata__": metadata}
    tensors = sorted(record.tensors.items(), key=lambda item: -item[1].itemsize)  # for alignment
    start = 0
    for name, tensor in tensors:
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape}
        header[name]["data_offsets"] = start, start + tensor.nbytes
        start += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    before, _, after = _around_checksum(struct.pack("<Q", len(text)) + text)
    body = [tensor.reshape(-1).data for _, tensor in tensors]
    return b"".join([before, _checksum(before, after, *body), after, *body])


def unpack(data: bytes, kind: str) -> Record:
    """An error's message is the rest of a sentence that begins with the data's name."""
    metadata, layout = check_header(lambda count: data[:count], len(data))
    before, digits, after = _around_checksum(data)
    version = f"format version {metadata.get('version')!s:.20}"
    known = metadata.get("version") in READABLE_VERSIONS
    if digits != _checksum(before, after):
        also = "" if known else f", and it claims {version}"
        raise CorruptDataError(f"is damaged: its checksum does not match{also}")
    if not known:
        raise UnsupportedError(
            f"has {version}, and this kvcache reads up to {VERSION}; upgrade kvcache"
        )
    if metadata.get("kind") != kind:
        raise CorruptDataError(f"holds {metadata.get('kind')!r:.20}, not {kind!r}")
    try:
        return Record(kind, dict(json.loads(metadata["fields"])), _views(data, layout))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CorruptDataError(f"is malformed: {error}") from None


def check_header(
    first_bytes: Callable[[int], bytes], size: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata and the tensors' layout, once the header is ours and claims just `size`."""
    metadata, layout, claimed = _header(first_bytes, size)
    if claimed != size:
        raise CorruptDataError(f"is damaged: it has {size:,} bytes, and should have {claimed:,}")
    return metadata, layout


def is_newer(first_bytes: Callable[[int], bytes]) -> bool:
    """Whether a header is ours, and claims a version that this kvcache cannot read."""
    try:
        return _header(first_bytes, _LARGEST_HEADER)[0].get("version") not in READABLE_VERSIONS
    except CorruptDataError:
        return False


def _header(
    first_bytes: Callable[[int], bytes], most: int
) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The metadata, the tensors' layout, and the size that they claim for the whole file."""
    length = 8 + struct.unpack("<Q", first_bytes(8).ljust(8, b"\0"))[0]
    if length > min(most, _LARGEST_HEADER):
        raise CorruptDataError("is cut short or was not saved by kvcache: its header does not fit")
    try:
        header = json.loads(first_bytes(length)[8:])
        metadata = dict(header.pop("__metadata__", None) or {})
        claimed = length + max((int(t["data_offsets"][1]) for t in header.values()), default=0)
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise CorruptDataError("is damaged or was not saved by kvcache: no header") from None
    if metadata.get("format") != "kvcache":
        raise CorruptDataError("is a safetensors file, but not one that kvcache saved")
    return metadata, header, claimed


def _views(data: bytes, layout: dict[str, Any]) -> dict[str, Array]:
    """safetensors would copy each tensor, which takes as long as the rest of a load."""
    body = np.frombuffer(data, np.uint8, offset=8 + struct.unpack_from("<Q", data)[0])
    return {
        name: body[slice(*each["data_offsets"])].view(_TYPES[each["dtype"]]).reshape(each["shape"])
        for name, each in layout.items()
    }


def _around_checksum(data: bytes) -> tuple[memoryview, bytes, memoryview]:
    at, view = data.find(_MARKER) + len(_MARKER), memoryview(data)
    return view[:at], data[at : at + len(_BLANK)], view[at + len(_BLANK) :]


def _checksum(before: memoryview, *after: memoryview) -> bytes:
    digest = hashlib.sha256(before)
    digest.update(_BLANK)
    for each in after:
        digest.update(each)
    return digest.hexdigest().encode()
