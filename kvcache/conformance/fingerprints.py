"""The numbers that stand in for a model's keys, values, queries and states.

Each is noise made from a row's fingerprint, so a row from another prefix is as plainly wrong as a
row that is missing.
"""

import math

import numpy as np

from kvcache._util.arrays import Array, Floats
from kvcache.conformance.reference import Row, after_span, visible
from kvcache.layers import Attention, Recurrent, Rope

_MODULUS = 65_521  # states are whole numbers below this, which float32 adds exactly


def noise(fingerprints: list[int], stream: int, *shape: int) -> Array:
    """[rows, *shape], uniform with mean 0 and variance 1. Each `stream` is unrelated."""
    bits = np.array(fingerprints, np.int64).view(np.uint64)[:, None]
    bits = bits ^ np.arange(stream << 32, (stream << 32) + math.prod(shape), dtype=np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        bits = bits * np.uint64(multiplier)
        bits ^= bits >> np.uint64(32)
    uniform: Array = (bits >> np.uint64(40)) * (12**0.5 / 2**24) - 3**0.5
    return uniform.reshape(len(fingerprints), *shape)


def keys_and_values(number: int, layer: Attention, rows: list[Row]) -> tuple[Floats, Floats]:
    """Each [rows, kv_heads, dim]. Keys are rotated to where their rows are now."""
    value_dim = layer.v_head_dim or layer.head_dim
    both = noise(
        [row.fingerprint for row in rows], 2 * number, layer.kv_heads, layer.head_dim + value_dim
    )
    keys, values = both[..., : layer.head_dim], both[..., layer.head_dim :]
    if layer.rope:
        _rotate(keys, layer.rope, [row.position for row in rows])
    if layer.latent:
        values = keys[..., -value_dim:]
    return keys.astype(np.float32), values.astype(np.float32)


def queries(number: int, layer: Attention, rows: list[Row]) -> Floats:
    """[rows, 2 × kv_heads, head_dim]."""
    marks = [row.fingerprint for row in rows]
    return noise(marks, 2 * number + 1, 2 * layer.kv_heads, layer.head_dim).astype(np.float32)


def attention(number: int, layer: Attention, rows: list[Row], q: Floats, sinks: int = 0) -> Array:
    """What the last `len(q)` of the rows attend to."""
    column = {row: index for index, row in enumerate(rows)}
    sees = np.zeros((len(q), len(rows)), bool)
    for mask, stop in zip(sees, range(len(rows) - len(q) + 1, len(rows) + 1), strict=True):
        earlier = visible(layer, rows[:stop], rows[stop - 1].position, sinks)
        mask[slice(stop) if len(earlier) == stop else [column[row] for row in earlier]] = True
        mask[stop : after_span(rows, stop)] = True
    keys, values = (
        x.repeat(2, axis=1).swapaxes(0, 1) for x in keys_and_values(number, layer, rows)
    )
    weights = np.exp(q.swapaxes(0, 1) @ keys.swapaxes(1, 2) / layer.head_dim**0.5) * sees
    out: Array = weights @ values / weights.sum(axis=2, keepdims=True)
    return out.swapaxes(0, 1)


def state_changes(number: int, layer: Recurrent, rows: list[Row]) -> dict[str, Array]:
    """What each row adds to a state, which starts at zero and so ends up the sum of them all."""
    marks = [row.fingerprint for row in rows]
    return {
        name: np.floor(noise(marks, 2 * number + (which << 16), *shape) * 9973)
        for which, (name, shape) in enumerate(layer.shapes.items(), 1)
    }


def add(state: Array | float, changes: Array) -> Floats:
    total: Array = (np.asarray(state, np.float64) + changes.sum(axis=0)) % _MODULUS
    return total.astype(np.float32)


def _rotate(keys: Array, rope: Rope, positions: list[int]) -> None:
    dims = keys.shape[-1] if rope.dims is None else rope.dims
    pairs = np.arange(dims // 2)
    speeds = np.array(rope.frequencies) if rope.frequencies else rope.theta ** (-2 * pairs / dims)
    first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + dims // 2)
    angles = np.array(positions)[:, None, None] * speeds
    x, y, cos, sin = keys[..., first], keys[..., second], np.cos(angles), np.sin(angles)
    keys[..., first], keys[..., second] = x * cos - y * sin, x * sin + y * cos
