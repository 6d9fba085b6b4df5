"""One layer's calibration at work: packing rows with it, and reading them back.

What is stored of a row depends only on the row, its position and the calibration. So it is the same
however a prompt is chunked or batched, and any sequence with the same prefix can read it.
"""

import math
from typing import NamedTuple

import numpy as np

from kvcache._util import memory
from kvcache._util.arrays import Array, Bytes, Floats, Ints
from kvcache.layers import Attention, rope_speeds, rotated_dims
from kvcache.tensors.formats import code_search, codec
from kvcache.tensors.formats.base import Format
from kvcache.tensors.formats.turboquant import TurboQuant
from kvcache.tensors.kernels import means
from kvcache.tensors.kernels.attention import PackedRows
from kvcache.tensors.kernels.calibrated import FirstRows, LaterRows, Tables
from kvcache.tensors.kernels.compiler import compiled
from kvcache.tensors.kernels.means import BLOCK, Field, PairField
from kvcache.tensors.kernels.schedule import FIRST
from kvcache.tensors.kernels.vector_math import padded
from kvcache.tensors.layout import RowFormat

_TURN = 2**32 / math.tau  # an int32 angle for each radian
_MIDDLE = (BLOCK - 1) / 2


class Learnt(NamedTuple):
    """What a calibration knows of one layer. Each is [kv_heads, dim], unless it says otherwise."""

    key_mean: Floats
    """Before RoPE."""
    key_scale: Floats
    first_key: Floats
    value_mean: Floats
    value_scale: Floats
    first_value: Floats
    directions: Floats
    """[kv_heads, DIRECTIONS, dim]: where an error in a scaled key costs most, before RoPE."""
    pair_order: Ints
    """[kv_heads, pairs]: the pairs whose means it pays most to follow come first."""


class Pairs:
    """A key's channels as complex numbers that RoPE turns. Those that it leaves have no speed."""

    def __init__(self, layer: Attention) -> None:
        self.dim, dims, rope = layer.head_dim, rotated_dims(layer), layer.rope
        channels = np.arange(padded(self.dim, 2))  # an odd one out is paired with a zero
        self.x, self.y = channels[::2].copy(), channels[1::2].copy()
        self.speeds = np.zeros(len(self.x))
        if rope and dims:
            self.speeds[: dims // 2] = rope_speeds(rope, dims)
            if not rope.interleaved:
                self.x[: dims // 2], self.y[: dims // 2] = channels[:dims].reshape(2, -1)

    def split(self, rows: Array) -> Array:
        even = _widened(rows, 2 * len(self.x))
        return np.asarray(even[..., self.x] + 1j * even[..., self.y])

    def join(self, x: Array, y: Array) -> Array:
        rows = np.empty((*x.shape[:-1], 2 * len(self.x)), x.dtype)
        rows[..., self.x], rows[..., self.y] = x, y
        return rows[..., : self.dim]

    def turned(self, rows: Array, positions: Array) -> Array:
        """`positions` has the shape of `rows` but for the last axis, or broadcasts to that."""
        turned = self.split(rows) * np.exp(1j * positions[..., None] * self.speeds)
        return self.join(turned.real, turned.imag)

    def kept_in_a_block(self) -> Array:
        """How much of a pair is left when it is averaged over a block's positions."""
        return np.asarray(np.cos(np.outer(self.speeds, np.arange(BLOCK) - _MIDDLE)).mean(axis=1))


class Readers(NamedTuple):
    """Attention on a layer's calibrated rows: those of a text's first token, and the others."""

    first: PackedRows
    later: PackedRows


class Calibrated:
    """The tables of one quantised layer.

    Its `positions` have `FIRST` for a text's first token. A half in a float format is left alone.
    """

    def __init__(self, format: RowFormat, learnt: Learnt) -> None:
        self._format, pairs = format, Pairs(format.layer)
        if format.k.exact:
            learnt = _left_alone(learnt, "key")
        if format.v and format.v.exact:
            learnt = _left_alone(learnt, "value")
        values = _channels(learnt.value_scale, learnt.first_value, learnt.value_mean)
        keys, by_pair, waves = _key_tables(learnt, pairs)
        self._tables = Tables(keys, values, by_pair, waves)
        at_right_angles = pairs.split(learnt.directions) * 1j
        directions = learnt.directions, pairs.join(at_right_angles.real, at_right_angles.imag)
        self._directions = np.ascontiguousarray(np.stack(directions, axis=2), np.float32)
        self._speeds = _angles(pairs.join(pairs.speeds, pairs.speeds))

    def readers(self, stored: PackedRows) -> Readers:
        return Readers(FirstRows(stored, self._tables), LaterRows(stored, self._tables))

    def encode(self, k: Floats, v: Floats | None, positions: Ints) -> tuple[Bytes, Bytes]:
        """As `rows.encode`."""
        assert v is not None and self._format.v
        steering = positions, self._speeds, self._directions
        values = _encode(self._format.v, v, "v", positions, self._tables.values)
        return _encode(self._format.k, k, "k", positions, self._tables.keys, *steering), values

    def restored(self, k: Floats, v: Floats, positions: Ints) -> tuple[Floats, Floats]:
        """Keys and values, from what `Rows.read` gives of them."""
        keys, values = self._tables[:2]
        return _restored(k, positions, keys), _restored(v, positions, values)


def _encode(
    format: Format, rows: Floats, name: str, positions: Ints, table: Floats, *steering: Array
) -> Bytes:
    if format.exact:
        return codec.encode(format, rows, name)
    dim, centred = rows.shape[-1], np.empty_like(rows)
    compiled(means.centre, dim)(rows, positions, table, centred)
    if isinstance(format, TurboQuant):
        packed = np.empty((*rows.shape[:-1], format.row_bytes(dim)), np.uint8)
        largest = compiled(code_search.search, format, dim)(centred, packed, *steering)
        if largest < np.float32(format.limit).view(np.int32):
            return packed
    return codec.encode(format, centred, name)  # which also says why a row is refused


def _restored(rows: Floats, positions: Ints, table: Floats) -> Floats:
    """The plain twin of `means.centre`, backwards."""
    lines = table[..., : rows.shape[-1]].swapaxes(0, 1)
    speed, phase, mask = lines[Field.SPEED :].view(np.int32)
    angles = (positions.astype(np.int32)[:, None, None] & mask) * speed + phase
    mean = (lines[Field.AMPLITUDE] * np.cos(angles / _TURN)).astype(np.float32)
    mean[positions == FIRST] = lines[Field.FIRST_MEAN]
    restored: Floats = rows / lines[Field.SCALE] + mean
    return restored


def _left_alone(learnt: Learnt, half: str) -> Learnt:
    nothing = np.zeros_like(getattr(learnt, f"{half}_mean"))
    changes = {f"{half}_mean": nothing, f"first_{half}": nothing, f"{half}_scale": nothing + 1}
    return learnt._replace(**changes)


def _key_tables(learnt: Learnt, pairs: Pairs) -> tuple[Floats, Floats, Floats]:
    """The keys' means by channel and by pair, and the followed pairs' waves."""
    order, count = learnt.pair_order, means.pair_count(pairs.dim)
    followed, speeds = means.followed_pairs(pairs.dim), _angles(pairs.speeds)
    radians = speeds / _TURN  # as rounded
    is_followed = order.argsort(axis=1) < followed
    mean = pairs.split(learnt.key_mean) * np.where(is_followed, 1, pairs.kept_in_a_block())
    at_middle = mean * np.exp(1j * _MIDDLE * np.where(is_followed, radians, pairs.speeds))
    phase = np.angle(np.where(is_followed, mean, at_middle))
    mask = np.where(is_followed, -1, -BLOCK)
    channels = _channels(
        learnt.key_scale,
        learnt.first_key,
        pairs.join(abs(mean), abs(mean)),
        pairs.join(speeds, speeds),
        _angles(pairs.join(phase, phase - math.pi / 2)),
        pairs.join(mask, mask),
    )

    table = np.zeros((len(order), len(PairField), count), np.float32)
    lines, at_middle = (
        table[..., : len(speeds)].swapaxes(0, 1),
        np.take_along_axis(at_middle, order, 1),
    )
    lines[: PairField.SPEED] = at_middle.real, at_middle.imag
    lines[PairField.SPEED :].view(np.int32)[...] = speeds[order], pairs.x[order], pairs.y[order]
    turns = _widened(radians[order], count)[:, :followed, None] * (np.arange(BLOCK // 2) + 0.5)
    waves = memory.zeros(*turns.shape[:2], 2, 4 * turns.shape[2]).view(np.float32)  # aligned
    waves[:, :, 0], waves[:, :, 1] = np.cos(turns), np.sin(turns)
    return channels, table, waves


def _channels(*fields: Array) -> Floats:
    """A table of channels from its first `Field`s. With no angles, the mean is the amplitude."""
    heads, dim = fields[0].shape
    table = np.zeros((heads, len(Field), padded(dim)), np.float32)
    table[:, Field.SCALE] = 1
    for field, values in zip(Field, fields, strict=False):
        (table.view(np.int32) if field >= Field.SPEED else table)[:, field, :dim] = values
    return table


def _angles(radians: Array) -> Array:
    return np.asarray(np.rint(radians % math.tau * _TURN).astype(np.int64).astype(np.int32))


def _widened(rows: Array, width: int) -> Array:
    """With zeros at the end of the last axis."""
    if rows.shape[-1] == width:
        return rows
    return np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, width - rows.shape[-1])])
