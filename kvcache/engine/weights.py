"""Read safetensors files into float32 arrays, with no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import kvcache as kv
from kvcache._util import files
from kvcache._util.arrays import Floats
from kvcache._util.extras import require

_FORMATS = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


class Weights:
    """Each tensor is taken once, so that one which the engine would ignore can be named."""

    def __init__(self, paths: list[Path], on_read: Callable[[bytes], None]) -> None:
        """`on_read` is given the bytes of each file."""
        safetensors = require("safetensors", "engine")
        self._left: dict[str, Any] = {}
        for path in paths:
            on_read(data := files.read_bytes(path))
            try:
                self._left.update(safetensors.deserialize(data))
            except safetensors.SafetensorError as error:
                raise kv.CorruptDataError(
                    f"{path} is not a whole safetensors file ({error}); download it again"
                ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int | None) -> Floats:
        """The tensor `name`, which must have `shape`. None stands for any size."""
        if name not in self._left:
            raise kv.InvalidInputError(f"the weights have no tensor {name}")
        tensor = self._left.pop(name)
        found = tuple(tensor["shape"])
        if tensor["dtype"] not in _FORMATS:
            raise kv.UnsupportedError(
                f"{name} is stored as {tensor['dtype']}; the engine reads {', '.join(_FORMATS)}"
            )
        if len(found) != len(shape) or any(
            size not in (None, real) for size, real in zip(shape, found, strict=True)
        ):
            raise kv.InvalidInputError(f"{name} has shape {found}, but the config implies {shape}")
        packed = np.frombuffer(tensor["data"], np.uint8)
        return kv.dequantize(packed, _FORMATS[tensor["dtype"]]).reshape(found)

    def require_all_taken(self) -> None:
        if unused := sorted(name for name in self._left if not name.endswith("inv_freq")):
            raise kv.UnsupportedError(f"the engine does not know what to do with {unused[0]}")
