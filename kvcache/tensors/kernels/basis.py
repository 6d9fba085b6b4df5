"""Move rows into, or back out of, the rotated basis that some formats store them in."""

from kvcache._util.arrays import Floats
from kvcache.tensors.kernels.compiler import compiled
from kvcache.tensors.kernels.packed import Readable
from kvcache.tensors.kernels.simd import Pointer, loop
from kvcache.tensors.kernels.vector_math import load_floats, store_floats


def rotate_in_place(format: Readable, dim: int, rows: Floats, back: bool = False) -> None:
    """Rotate the first `dim` values along the last axis, if the format is a rotated one."""
    if format.rotated:
        compiled(_rotate, format, dim, back)(rows.reshape(-1, rows.shape[-1]))


def _rotate(format: Readable, dim: int, back: bool, rows: Pointer) -> None:
    for number in loop(0, rows.shape[0]):
        row = rows + number * rows.shape[1]
        store_floats(row, iter(format.rotate(list(load_floats(row, dim)), back)), dim)
