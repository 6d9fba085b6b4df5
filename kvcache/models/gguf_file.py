"""A GGUF file's metadata, read with the `gguf` package. The weights are never touched."""

import contextlib
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.extras import require
from kvcache.errors import CorruptDataError, KVCacheError

MAGIC = b"GGUF"
_LONGEST_LIST = 4096  # longer ones are a tokenizer's


@dataclass(frozen=True)
class GgufModel:
    metadata: dict[str, Any]
    rope_tensors: dict[str, Array]
    """By name, such as "rope_freqs". Each has a factor for each rotated pair."""
    nbytes: int | None
    """The size of all its parts; None if one is missing, and with it perhaps a rope tensor."""


def read(path: Path) -> GgufModel:
    """A model that is split has its metadata in part 1, and its tensors in any part."""
    metadata, tensors = _read_part(path)
    nbytes, found = path.stat().st_size, 1
    count = metadata.get("split.count") or 1
    if split := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name):
        count = int(split[2])
        with contextlib.suppress(KVCacheError, OSError):  # it is missing, or still downloading
            for number in range(2, count + 1):
                part = path.with_name(f"{split[1]}-{number:05}-of-{split[2]}.gguf")
                tensors |= _read_part(part)[1]
                nbytes, found = nbytes + part.stat().st_size, number
    return GgufModel(metadata, tensors, nbytes if found == count else None)


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    gguf = require("gguf", "plan")
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined, misc]
        """The stock reader takes seconds over a vocabulary, and reads on past a file's end."""

        def _get(self, offset: int, dtype: Any, count: int = 1, *more: Any, **named: Any) -> Any:
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise EOFError
            return super()._get(offset, dtype, count, *more, **named)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            """A tensor of a type that is newer than the package has no bearing on the cache."""
            known = set(gguf.GGMLQuantizationType)
            super()._build_tensors(start, [each for each in fields if each.parts[4][0] in known])

        def _get_field_parts(self, start: int, kind: int) -> Any:
            if (
                kind != kinds.ARRAY
                or (count := int(self._get(start + 4, np.uint64)[0])) <= _LONGEST_LIST
            ):
                return super()._get_field_parts(start, kind)
            item, end = kinds(self._get(start, np.uint32)[0]), start + 12
            if item == kinds.STRING:
                data, length = (
                    memoryview(self.data),
                    struct.Struct(self._get(0, np.uint64).dtype.str[0] + "Q"),
                )
                for _ in range(count):
                    if not (size := length.unpack_from(data, end)[0]) and count * 8 > len(data):
                        raise EOFError
                    end += 8 + size
            else:
                end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
            return end - start, [], [], []

    try:
        reader = Reader(path)
        wanted = (f for f in reader.fields.values() if not f.name.startswith("tokenizer."))
        metadata = {field.name: field.contents() for field in wanted}
    except (EOFError, struct.error, OverflowError):
        raise CorruptDataError(f"{path} is a truncated GGUF file; download it again") from None
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        raise CorruptDataError(f"{path} is not a GGUF file that can be read: {error}") from None
    ropes = (each for each in reader.tensors if each.name.startswith("rope_"))
    return metadata, {each.name.removesuffix(".weight"): np.array(each.data) for each in ropes}
