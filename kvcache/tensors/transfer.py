"""The one way in which rows and states leave a pool's cells, or come into them from elsewhere.

An engine with its own tensors gives the cache a `Transfer`, and the cache's own tensors are one
more. Files and stores see only a `Mover`, which names the arrays and checks what it is given.
"""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from kvcache._util.arrays import Array, Bytes, Floats, Ints, read_only
from kvcache.core.pools import PoolLayout
from kvcache.errors import InvalidInputError
from kvcache.layers import value_dim
from kvcache.tensors.layout import CacheLayout
from kvcache.tensors.rows import Rows
from kvcache.tensors.states import StateSlots


class Transfer(Protocol):
    """Rows are uint8 [cells, kv_heads, row bytes], and a latent layer's `v` is None."""

    def read(self, layer: int, cells: Ints) -> tuple[ArrayLike, ArrayLike | None]: ...

    def write(self, layer: int, cells: Ints, k: Bytes, v: Bytes | None) -> None: ...

    def read_state(self, layer: int, slot: int) -> Mapping[str, ArrayLike]: ...

    def write_state(self, layer: int, slot: int, state: Mapping[str, Floats]) -> None: ...


class TransferError(InvalidInputError):
    """A transfer raised an exception, or returned what it should not."""


class OwnTransfer(NamedTuple):
    """The cache's own tensors in one pool, by layer."""

    rows: Mapping[int, Rows]
    states: Mapping[int, StateSlots]

    def read(self, layer: int, cells: Ints) -> tuple[Bytes, Bytes | None]:
        return self.rows[layer].read_encoded(cells)

    def write(self, layer: int, cells: Ints, k: Bytes, v: Bytes | None) -> None:
        self.rows[layer].store(cells, (k, v))

    def read_state(self, layer: int, slot: int) -> Mapping[str, Floats]:
        return self.states[layer].read(slot)

    def write_state(self, layer: int, slot: int, state: Mapping[str, Floats]) -> None:
        for name, array in self.states[layer].read(slot).items():
            array[...] = state[name]


class ArraySpec(NamedTuple):
    """What one cell has of a saved array. The transfer calls it `key`: k, v or a state's name."""

    layer: int
    key: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def fits(self, rows: Array) -> bool:
        """Whether an array has this for some number of cells."""
        return rows.ndim > 0 and (rows.dtype, rows.shape[1:]) == (self.dtype, self.shape)


class Mover:
    """Copies one pool's cells to and from `arrays`, whose first axis is the cell.

    Their names are those of the saved format. A recurrent pool moves one cell at a time.
    """

    def __init__(self, layout: CacheLayout, pool: PoolLayout, transfer: Transfer) -> None:
        self._transfer, self._is_state = transfer, bool(layout.states(pool))
        self.arrays = dict(_arrays(layout, pool))
        self.cell_bytes = layout.cell_bytes(pool)
        self.by_layer: dict[int, list[str]] = {}
        for name, spec in self.arrays.items():
            self.by_layer.setdefault(spec.layer, []).append(name)

    def read(self, cells: Ints, names: Collection[str] | None = None) -> dict[str, Array]:
        """Copies of the named arrays, or of all. The engine may reuse what it returned."""
        wanted = {name: self.arrays[name] for name in (self.arrays if names is None else names)}
        if not len(cells):
            return {name: np.empty((0, *spec.shape), spec.dtype) for name, spec in wanted.items()}
        copies: dict[str, Array] = {}
        for layer in dict.fromkeys(spec.layer for spec in wanted.values()):
            copies |= self._guarded("read", layer, cells)
        return {name: copies[name] for name in wanted}

    def write(self, cells: Ints, arrays: Mapping[str, Array]) -> None:
        """`arrays` must fit, and have all of a layer's or none."""
        for layer, names in self.by_layer.items():
            if len(cells) and names[0] in arrays:
                own = {self.arrays[name].key: read_only(arrays[name]) for name in names}
                self._guarded("write", layer, cells, own)

    def copy(self, copies: Ints) -> None:
        """Carry out [n, 2] (from, to) cells."""
        for names in self.by_layer.values():
            self.write(copies[:, 1], self.read(copies[:, 0], names))

    def _guarded(self, verb: str, layer: int, cells: Ints, *arrays: Mapping[str, Array]) -> Any:
        try:
            return getattr(self, f"_{verb}")(layer, cells.copy(), *arrays)
        except MemoryError:  # it is an interruption, wherever it comes from
            raise
        except Exception as error:
            method = f"{verb}_state" if self._is_state else verb
            cause = error if isinstance(error, TransferError) else f"raised {error!r}"
            raise TransferError(f"transfer.{method} for layer {layer} {cause}") from error

    def _read(self, layer: int, cells: Ints) -> dict[str, Array]:
        specs = {name: self.arrays[name] for name in self.by_layer[layer]}
        keys = [spec.key for spec in specs.values()]
        if self._is_state:
            state = self._transfer.read_state(layer, cells.item())
            if not isinstance(state, Mapping) or set(state) != set(keys):
                raise TransferError(f"must return a mapping of {keys}, not {reprlib.repr(state)}")
            return {name: _checked_copy(state[s.key], s, ())[None] for name, s in specs.items()}
        pair = self._transfer.read(layer, cells)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TransferError(f"must return a pair (k, v), not {reprlib.repr(pair)}")
        halves = zip(specs.items(), pair, strict=False)  # a latent layer has only the first
        return {name: _checked_copy(half, spec, cells.shape) for (name, spec), half in halves}

    def _write(self, layer: int, cells: Ints, arrays: Mapping[str, Array]) -> None:
        if self._is_state:
            state = {key: array[0, ...] for key, array in arrays.items()}
            self._transfer.write_state(layer, cells.item(), state)
        else:
            self._transfer.write(layer, cells, arrays["k"], arrays.get("v"))


def require_methods(transfer: object, layout: CacheLayout) -> None:
    """Only those that the model's layers need."""
    needed = ["read", "write"] * bool(layout.formats)
    needed += ["read_state", "write_state"] * bool(layout.recurrent)
    if lacking := [name for name in needed if not callable(getattr(transfer, name, None))]:
        raise InvalidInputError(
            f"for these layers a transfer needs the methods {', '.join(needed)}; "
            f"{reprlib.repr(transfer)} lacks {', '.join(lacking)}"
        )


def _arrays(layout: CacheLayout, pool: PoolLayout) -> Iterable[tuple[str, ArraySpec]]:
    kind, byte = "recent_" if pool.visibility.recent else "", np.dtype(np.uint8)
    for number, row in layout.rows(pool).items():
        heads = row.layer.kv_heads
        shape = heads, row.k.row_bytes(row.layer.head_dim)
        yield f"{number}.{kind}keys", ArraySpec(number, "k", byte, shape)
        if row.v:
            shape = heads, row.v.row_bytes(value_dim(row.layer))
            yield f"{number}.{kind}values", ArraySpec(number, "v", byte, shape)
    for number, layer in layout.states(pool).items():
        for at, name in enumerate(sorted(layer.shapes)):
            spec = ArraySpec(number, name, np.dtype(np.float32), tuple(layer.shapes[name]))
            yield f"{number}.state.{at}", spec


def _checked_copy(given: object, spec: ArraySpec, cells: tuple[int, ...]) -> Array:
    array, shape = np.asarray(given), (*cells, *spec.shape)
    if (array.dtype, array.shape) != (spec.dtype, shape):
        raise TransferError(
            f"returned {spec.key} as {array.dtype} {list(array.shape)}, "
            f"and it must be {spec.dtype} {list(shape)}"
        )
    return array.copy()
