"""What a format must define. Each format has a plain NumPy half to read and a SIMD half to run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from kvcache._util.arrays import Bytes, Floats
from kvcache.tensors.kernels.simd import Pointer, Value
from kvcache.tensors.kernels.vector_math import PIECE


class Format(ABC):
    """A way to store a row of numbers as blocks of bytes, each of which stands alone."""

    name: str
    limit: float
    """Every value must be smaller than this in magnitude."""
    needs = "any head size"
    """Which row lengths `block` accepts, for an error message."""
    exact = False
    """Whether it is a float format of 16 bits or more, which `exact_recent` leaves alone."""
    rotated = False
    """Whether `read` gives the row after `rotate`, and not as it was."""
    code_bits = 0
    """The bits of a code, if each value is an integer code × `stored_scale` × `scale_factor`.

    Decode attention can then multiply integers. A format that leaves this 0 needs only `read`.
    """
    nibble_levels: Sequence[int] = ()
    """The 16 integers that codes of 4 bits stand for, unless there is a `zero_point`."""
    zero_point = 0
    """What to subtract from a code of 4 bits. That is quicker than looking its level up."""
    has_one_scale = False
    """Whether all the pieces of a row have the same `stored_scale`."""

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def block(self, dim: int) -> tuple[int, int] | None:
        """The values and the bytes in a block of a row of `dim`; None if there is no such row."""

    def row_bytes(self, dim: int) -> int:
        values, nbytes = self.blocking(dim)
        return dim // values * nbytes

    def dim_of(self, row_bytes: int) -> int:
        """The values in a row of `row_bytes`, or 0 if no row is that long."""
        values, nbytes = self.blocking(PIECE)
        return 0 if row_bytes % nbytes else row_bytes // nbytes * values

    def blocking(self, dim: int) -> tuple[int, int]:
        """`block`, for a `dim` that is known to work."""
        block = self.block(dim)
        assert block is not None
        return block

    @abstractmethod
    def plain_encode(self, blocks: Floats) -> Bytes:
        """[n, block values] to [n, block bytes]. This is the format's definition."""

    @abstractmethod
    def plain_decode(self, blocks: Bytes) -> Floats:
        """[n, block bytes] to [n, block values]."""

    @abstractmethod
    def batch(self, size: int) -> int:
        """How many blocks of `size` values `write` is fastest with."""

    @abstractmethod
    def write(self, source: Pointer, size: int, count: int, packed: Pointer) -> Value:
        """Emit code that encodes `count` blocks of `size` values.

        It returns a vector of int32 whose greatest lane is the greatest magnitude's bits.
        Magnitudes order like their bits, and NaN is above them all.
        """

    @abstractmethod
    def read(self, row: Pointer, dim: int, piece: Value, count: int, lanes: int) -> Iterator[Value]:
        """Emit code that decodes `count <= 32` values from `32 × piece` on, `lanes` at a time."""

    def codes(self, row: Pointer, piece: Value) -> Value:
        """Emit code that gives a piece's codes: 32 signed bytes, or 16 bytes of nibbles."""
        raise NotImplementedError

    def stored_scale(self, row: Pointer, piece: Value) -> Value:
        """Emit code that gives the bits of the float16 that scales a piece's `codes`."""
        raise NotImplementedError

    def scale_factor(self, dim: int) -> float:
        return 1.0

    def rotate(self, vectors: list[Value], back: bool = False) -> list[Value]:
        """Emit code that rotates a whole row into the format's basis, or `back`."""
        return vectors
