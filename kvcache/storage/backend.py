"""What a store asks of the place where its bytes are kept."""

from collections.abc import Mapping, Sequence
from typing import Protocol

LINK_BYTES = 32
"""A value of this length is a link: the key of an entry."""


class Backend(Protocol):
    """Keys are 64 hexadecimal digits. A method may raise anything, or hang, on any thread."""

    name: str
    """For messages, so without a password."""
    limit: float
    """The bytes that it can hold."""

    def has(self, keys: Sequence[str]) -> list[bool]: ...

    def get(self, key: str) -> bytes | None: ...

    def heads(self, keys: Sequence[str], count: int) -> list[bytes]:
        """The first `count` bytes of each value; none of one that is not there."""

    def has_room(self, nbytes: int) -> bool:
        """Whether that much may be written without `make_room`. This alone answers at once."""

    def make_room(self, nbytes: int) -> bool:
        """Evict, if need be, before writing that much. This may take long."""

    def put(self, items: Mapping[str, bytes]) -> None:
        """Each value appears whole, or not at all."""

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Mark keys as used, each later than the one before, and say which are there."""

    def delete(self, key: str) -> None: ...

    def close(self) -> None: ...
