"""Rotary position embedding. Rotations add up, so moving a key rotates it by the difference."""

import numpy as np

from kvcache._util.arrays import Floats, Ints
from kvcache.layers import Rope, rope_speeds


def rotate(keys: Floats, rope: Rope, dims: int, deltas: Ints) -> None:
    """Move `keys[..., i, :]` by `deltas[i]` positions, in place. Its first `dims` values turn."""
    distinct, which = np.unique(deltas, return_inverse=True)
    angles = np.outer(distinct, rope_speeds(rope, dims))  # in float64, as a delta may be large
    cos, sin = np.cos(angles).astype(np.float32)[which], np.sin(angles).astype(np.float32)[which]
    if rope.interleaved:
        x, y = keys[..., 0:dims:2], keys[..., 1:dims:2]
    else:
        x, y = keys[..., : dims // 2], keys[..., dims // 2 : dims]
    with np.errstate(over="ignore"):  # the quantiser refuses what overflows
        x[...], y[...] = x * cos - y * sin, x * sin + y * cos
