"""One attention layer's packed keys and values, addressed by cell.

They lie as [kv_heads, cells, row bytes], so that one head's rows of one sequence are read in a
stream.
"""

from typing import TYPE_CHECKING

import numpy as np

from kvcache._util import memory
from kvcache._util.arrays import Bytes, Floats, Ints
from kvcache.layers import value_dim
from kvcache.tensors.formats import codec
from kvcache.tensors.formats.table import named
from kvcache.tensors.kernels.attention import PackedRows
from kvcache.tensors.kernels.packed import RowType
from kvcache.tensors.kernels.rope import rotated
from kvcache.tensors.layout import RowFormat

if TYPE_CHECKING:  # it is imported only for a cache that has a calibration
    from kvcache.tensors.calibrated import Calibrated

Encoded = tuple[Bytes, Bytes | None]


def encode(format: RowFormat, k: Floats, v: Floats | None) -> Encoded:
    """Pack [tokens, kv_heads, dim] for `Rows.store`, or refuse values that the format lacks."""
    values = codec.encode(format.v, v, "v") if format.v and v is not None else None
    return codec.encode(format.k, k, "k"), values


class Rows:
    """Owns the bytes of one layer in one pool."""

    def __init__(
        self, format: RowFormat, size: int, calibrated: "Calibrated | None" = None
    ) -> None:
        self.format = format
        layer, k, v = format.layer, format.k, format.v
        self._dim, self._value_dim = layer.head_dim, value_dim(layer)
        self._keys = self._values = memory.zeros(layer.kv_heads, size, k.row_bytes(self._dim))
        if v:
            self._values = memory.zeros(layer.kv_heads, size, v.row_bytes(self._value_dim))
            value_type = RowType(v, self._value_dim)
        else:  # the end of the key, from the start of a block
            skipped = (self._dim - self._value_dim) // format.unit * format.unit
            value_type = RowType(k, self._dim - skipped, k.row_bytes(skipped) if skipped else 0)
        self.packed = PackedRows(self._keys, RowType(k, self._dim), self._values, value_type)
        self.calibrated = calibrated.readers(self.packed) if calibrated else None

    def store(self, cells: Ints, encoded: Encoded) -> None:
        keys, values = encoded
        where = slice(cells.item(), cells.item() + 1) if len(cells) == 1 else cells  # quicker
        self._keys[:, where] = keys.swapaxes(0, 1)
        if values is not None:
            self._values[:, where] = values.swapaxes(0, 1)

    def read_encoded(self, cells: Ints) -> Encoded:
        """What `store` was given for these cells."""
        values = self._values.take(cells, axis=1).swapaxes(0, 1) if self.format.v else None
        return self._keys.take(cells, axis=1).swapaxes(0, 1), values

    def read(self, cells: Ints) -> tuple[Floats, Floats]:
        """The stored keys and values as [cells, kv_heads, dim]."""
        k = codec.decode(self.format.k, self._keys.swapaxes(0, 1)[cells], self._dim)
        if self.format.v is None:
            return k, k[..., -self._value_dim :].copy()
        return k, codec.decode(self.format.v, self._values.swapaxes(0, 1)[cells], self._value_dim)

    def with_moved_keys(self, cells: Ints, offsets: Ints) -> PackedRows:
        """A passing copy of some rows, whose keys are in float32 and rotated by their offsets."""
        k = codec.decode(self.format.k, self._keys.swapaxes(0, 1)[cells], self._dim)
        keys = np.ascontiguousarray(rotated(k, self.format.layer, offsets).swapaxes(0, 1))
        values, key_type = self._values.take(cells, axis=1), RowType(named("f32"), self._dim)
        return PackedRows(keys.view(np.uint8), key_type, values, self.packed.value_type)
