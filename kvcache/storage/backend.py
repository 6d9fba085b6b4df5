"""What a store asks of the place where its bytes are kept."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Backend(Protocol):
    """Keys are 64 hexadecimal digits. A method may raise anything, or hang, on any thread."""

    name: str
    """For messages, so without a password."""
    limit: float
    """The bytes that it can hold."""

    def has(self, keys: Sequence[str]) -> list[bool]: ...

    def get(self, key: str) -> bytes | None: ...

    def make_room(self, nbytes: int) -> bool:
        """Evict, if need be, before writing that much. Now and then this takes long."""

    def put(self, items: Mapping[str, bytes]) -> None:
        """Each value appears whole, or not at all."""

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Mark keys as used, each later than the one before, and say which are there."""

    def delete(self, key: str) -> None: ...

    def close(self) -> None: ...
