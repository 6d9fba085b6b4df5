"""Run a format's SIMD half over whole arrays."""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from kvcache._util import inputs
from kvcache._util.arrays import Array, Bytes, Floats
from kvcache.errors import InvalidInputError
from kvcache.tensors.formats.base import Format
from kvcache.tensors.formats.table import fitting, named
from kvcache.tensors.kernels.basis import rotate_in_place
from kvcache.tensors.kernels.compiler import compiled
from kvcache.tensors.kernels.simd import (
    I32,
    LANES,
    Pointer,
    Value,
    Variable,
    constant,
    fence,
    loop,
    maximum,
)
from kvcache.tensors.kernels.vector_math import PIECE, across, join, pieces, store_floats

_BEYOND_CACHES = 32 << 20  # bytes of output that no processor would keep anyway


def quantize(x: ArrayLike, format: str, *, out: Bytes | None = None) -> Bytes:
    """Pack `x` along its last axis into uint8 `[..., row_bytes]`: the bytes that a cache stores.

    NaN, infinity and values that the format cannot hold are refused; `out` is then undefined.
    """
    values = inputs.floats("x", x)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise InvalidInputError(f"x needs a last axis to pack along, but has shape {values.shape}")
    chosen = fitting(format, values.shape[-1], "the rows of x")
    shape = (*values.shape[:-1], chosen.row_bytes(values.shape[-1]))
    direct = _direct(out, shape, np.uint8, values)
    return _delivered(encode(chosen, values, "x", direct), out)


def dequantize(packed: ArrayLike, format: str, *, out: Floats | None = None) -> Floats:
    """Unpack uint8 `[..., row_bytes]` into float32 `[..., values]`."""
    chosen, rows = named(format), _as_bytes(packed)
    dim = chosen.dim_of(rows.shape[-1])
    if not dim:
        raise InvalidInputError(f"{rows.shape[-1]} bytes are not a whole row of {chosen.name}")
    direct = _direct(out, (*rows.shape[:-1], dim), np.float32, rows)
    return _delivered(decode(chosen, rows, dim, direct), out)


def encode(format: Format, values: Floats, name: str, out: Bytes | None = None) -> Bytes:
    """`quantize`, for contiguous rows of a length that the format takes."""
    dim = values.shape[-1]
    if out is None:
        out = np.empty((*values.shape[:-1], format.row_bytes(dim)), np.uint8)
    bits = compiled(_encode, format, format.blocking(dim)[0])(values.ravel(), out.ravel())
    (largest,) = struct.unpack("f", struct.pack("I", bits))
    if not largest < format.limit:
        if not np.isfinite(values).all():
            raise inputs.not_finite(name, values)
        what = "row" if format.rotated else "value"
        raise InvalidInputError(
            f"{name} has a {what} of magnitude {largest:g}, but {format.name} holds only those "
            f"below {format.limit:g}; use {'f32' if largest > 1e38 else 'bf16 or f32'}"
        )
    return out


def decode(format: Format, rows: Bytes, dim: int, out: Floats | None = None) -> Floats:
    """`dequantize`, for rows that are known to hold `dim` values."""
    if out is None:
        out = np.empty((*rows.shape[:-1], dim), np.float32)
    uncached = out.nbytes >= _BEYOND_CACHES and out.ctypes.data % 16 == 0 and not format.rotated
    compiled(_decode, format, format.blocking(dim)[0], uncached)(rows.ravel(), out.ravel())
    rotate_in_place(format, dim, out, back=True)
    return out


def _encode(format: Format, size: int, values: Pointer, packed: Pointer) -> Value:
    nbytes, blocks = format.row_bytes(size), values.shape[0] // size
    largest = Variable(constant(0, I32, LANES))
    for block, count in _batches(blocks, format.batch(size)):
        peaks = format.write(values + block * size, size, count, packed + block * nbytes)
        largest.value = maximum(largest.value, peaks)
    return across(maximum, largest.value)[0]


def _decode(format: Format, size: int, uncached: bool, packed: Pointer, values: Pointer) -> None:
    nbytes, blocks = format.row_bytes(size), values.shape[0] // size
    for block, count in _batches(blocks, max(1, PIECE // size)):
        for piece, width in pieces(count * size):
            vectors = format.read(packed + block * nbytes, count * size, piece, width, LANES)
            place = values + block * size + piece * PIECE
            if uncached and width == PIECE:
                place.store_uncached(join(list(vectors)))
            else:
                store_floats(place, vectors, width)
    fence()


def _batches(blocks: Value, batch: int) -> Iterator[tuple[Value, int]]:
    """Loop over blocks `batch` at a time, then over the rest one by one."""
    whole = blocks // batch * batch
    for block in loop(0, whole, batch):
        yield block, batch
    if batch > 1:
        for block in loop(whole, blocks):
            yield block, 1


def _as_bytes(packed: ArrayLike) -> Bytes:
    if isinstance(packed, bytes | bytearray):
        return np.frombuffer(packed, np.uint8)
    rows = inputs.numbers("packed", packed)
    integers = rows.dtype.kind in "iu" and rows.ndim
    if not integers or (rows.dtype != np.uint8 and ((rows < 0) | (rows > 255)).any()):
        raise InvalidInputError(
            f"packed must be rows of bytes as quantize gives them, not {rows.dtype} {rows.shape}"
        )
    return np.ascontiguousarray(rows, np.uint8)


def _direct(out: Array | None, shape: tuple[int, ...], dtype: type, source: Array) -> Array | None:
    """Check `out`, and return it if a kernel can write straight into it."""
    if out is None:
        return None
    if not (isinstance(out, np.ndarray) and out.shape == shape and out.dtype == dtype):
        raise InvalidInputError(f"out must be a {dtype.__name__} array of shape {shape}")
    if not out.flags.writeable:
        raise InvalidInputError("out is read-only")
    usable = type(out) is np.ndarray and out.flags.c_contiguous and out.flags.aligned
    return out if usable and not np.may_share_memory(out, source) else None


def _delivered(result: Array, out: Array | None) -> Array:
    if out is None or out is result:
        return result
    out[...] = result
    return out
