"""A GGUF file's metadata, read with the `gguf` package. The weights are never touched."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from kvcache._util.extras import require
from kvcache.errors import CorruptDataError

MAGIC = b"GGUF"
_LONGEST_LIST = 4096  # longer ones are a tokenizer's


def read(path: Path) -> dict[str, Any]:
    """The metadata, and under "rope_freqs" the one tensor that belongs with it."""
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
    for tensor in reader.tensors:
        if tensor.name == "rope_freqs.weight":
            metadata["rope_freqs"] = np.array(tensor.data)
    return metadata


def weight_bytes(path: Path) -> int | None:
    """The size of the file and its other parts; None if a part is missing."""
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)):
        return path.stat().st_size
    names = (f"{split[1]}-{n:05}-of-{split[2]}.gguf" for n in range(1, int(split[2]) + 1))
    try:
        return sum(path.with_name(name).stat().st_size for name in names)
    except OSError:
        return None
