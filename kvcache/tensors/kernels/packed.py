"""All that attention knows of a format: how to read a piece of a row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvcache.tensors.kernels.simd import (
    I64,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    minimum,
    target,
    temporary,
    when,
)
from kvcache.tensors.kernels.vector_math import PIECE, load_floats, padded, pieces, tanh


class Readable(Protocol):
    """A format, as the kernels see it."""

    rotated: bool
    code_bits: int
    zero_point: int
    has_one_scale: bool
    nibble_levels: Sequence[int]

    def __hash__(self) -> int: ...

    def rotate(self, vectors: list[Value], back: bool = False) -> list[Value]: ...

    def row_bytes(self, dim: int) -> int: ...

    def read(
        self, row: Pointer, dim: int, piece: Value, count: int, lanes: int
    ) -> Iterator[Value]: ...

    def codes(self, row: Pointer, piece: Value) -> Value: ...

    def stored_scale(self, row: Pointer, piece: Value) -> Value: ...

    def scale_factor(self, dim: int) -> float: ...


@dataclass(frozen=True, repr=False)
class RowType:
    """Rows of `dim` values in one format, which start `offset` bytes into what is stored."""

    format: Readable
    dim: int
    offset: int = 0
    as_floats: bool = False
    """Whether to multiply them as floats, even if the format has integer codes."""

    def __repr__(self) -> str:
        return f"{self.format!r}_{self.dim}_{self.offset}{'_floats' * self.as_floats}"


class HeadRows:
    """One KV head's rows of one sequence, while a kernel is being compiled."""

    def __init__(self, kind: RowType, stored: Pointer, head: Value, cells: Pointer) -> None:
        self.kind, self._cells = kind, cells
        self.nbytes = kind.format.row_bytes(kind.dim)
        self._stride = kind.offset + self.nbytes
        self._base = stored + (head * stored.shape[1] * self._stride + kind.offset)

    def row(self, index: Value) -> Pointer:
        """The row of token `index`. Past the end it is the last token's, so tiles need no tail."""
        return self._base + self._offset(index)

    def located(
        self, first: Value, count: int, stop: Value | None = None
    ) -> Callable[[Value], Pointer]:
        """`row(first + i)` for `i < count`, worked out beforehand, for several passes.

        `count` is a multiple of 8. From the token `stop` on, the row before it is repeated.
        """
        offsets, stop = temporary(count, I64), self._cells.shape[0] if stop is None else stop
        with when(first + count <= stop):
            for i in loop(0, count, 8):
                (offsets + i).store((self._cells + first + i).load(8) * self._stride)
        with when(first + count > stop):
            for i in loop(0, count):
                offsets[i] = self._offset(minimum(first + i, stop - 1))
        return lambda i: self._base + offsets[i]

    def read(self, row: Pointer, piece: Value, count: int) -> Iterator[Value]:
        return self.kind.format.read(row, self.kind.dim, piece, count, target.lanes)

    def prefetch(self, row: Pointer, piece: Value, dim: int) -> None:
        """Ask for the share of a row that falls to one piece of a loop over `dim` values.

        Asking a little at a time keeps memory busy while the arithmetic runs. A burst does not.
        """
        share = -(-self.nbytes * PIECE // padded(dim, PIECE))
        for offset in range(0, min(share, 256), 64):
            (row + piece * share + offset).prefetch()

    def prefetcher(self, first: Value, count: int, turns: int) -> Callable[[], None]:
        """Each call asks for a little more of `count` rows, in order: a row in so many `turns`."""
        row_of, turn = self.located(first, count), Variable(constant(0, I64))
        share = -(-self.nbytes // turns)

        def prefetch_next() -> None:
            start = row_of(turn.value // turns % count) + turn.value % turns * share
            for offset in range(0, share, 64):
                (start + offset).prefetch()
            turn.value += 1

        return prefetch_next

    def unpack(self, first: Value, count: Value, tile: Pointer) -> "UnpackedRows":
        """Decode `count` rows into scratch memory, for many queries to read."""
        unpacked = UnpackedRows(tile, self.kind.dim, first)
        for index in loop(first, first + count):
            row, upcoming = self.row(index), self.row(index + 8)
            for piece, width in pieces(self.kind.dim):
                self.prefetch(upcoming, piece, self.kind.dim)
                for part, vector in enumerate(self.read(row, piece, width)):
                    (unpacked.row(index) + piece * PIECE + part * target.lanes).store(vector)
        return unpacked

    def _offset(self, index: Value) -> Value:
        return self._cells[minimum(index, self._cells.shape[0] - 1)] * self._stride


class UnpackedRows:
    """A tile of rows as floats, from the token `first` on. It reads as `HeadRows` does."""

    def __init__(self, tile: Pointer, dim: int, first: Value) -> None:
        self._tile, self._pitch, self._first = tile, pitch(dim), first

    def row(self, index: Value) -> Pointer:
        return self._tile + (index - self._first) * self._pitch

    def located(self, first: Value, count: int) -> Callable[[Value], Pointer]:
        return lambda i: self.row(first + i)

    def read(self, row: Pointer, piece: Value, count: int) -> Iterator[Value]:
        return load_floats(row + piece * PIECE, padded(count, target.lanes), target.lanes)


def pitch(dim: int) -> int:
    """Floats from one unpacked row to the next. A power of two would crowd a few cache sets."""
    return padded(dim, PIECE) + 16


def cap_scores(scores: Pointer, offsets: Iterator[Value], softcap: Value) -> None:
    """Squash the vectors at `offsets` into ±softcap, unless it is 0."""
    with when(softcap > 0.0):
        for at in offsets:
            (scores + at).store(tanh((scores + at).load(target.lanes) / softcap) * softcap)
