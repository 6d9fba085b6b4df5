"""Rotary position embedding. Rotations add up, so moving a key rotates it by the difference."""

import numpy as np

from kvcache._util.arrays import Floats, Ints
from kvcache.layers import Attention, rope_speeds, rotated_dims


def rotated(rows: Floats, layer: Attention, deltas: Ints) -> Floats:
    """A copy of keys or queries, [tokens, heads, dim], with each token moved by its delta."""
    rope, dims, out = layer.rope, rotated_dims(layer), rows.copy()
    if not (rope and dims):
        return out
    distinct, which = np.unique(deltas, return_inverse=True)
    angles = np.outer(distinct, rope_speeds(rope, dims))  # in float64, as a delta may be large
    cos, sin = (turn(angles).astype(np.float32)[which, None] for turn in (np.cos, np.sin))
    if rope.interleaved:
        x, y = out[..., 0:dims:2], out[..., 1:dims:2]
    else:
        x, y = out[..., : dims // 2], out[..., dims // 2 : dims]
    with np.errstate(over="ignore", invalid="ignore"):  # what is not finite is refused later
        x[...], y[...] = x * cos - y * sin, x * sin + y * cos
    return out
