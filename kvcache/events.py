"""What `Cache.take_events` reports: the whole blocks that have entered or left the prefix cache."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(slots=True)
class Stored:
    """Consecutive blocks of one prefix are now cached. A digest names a block and all before it."""

    digests: list[bytes]
    parent: bytes | None
    """The digest of the block before the first of these; None at the start of a prompt."""
    tokens: list[int]
    """`block_size` of them for each digest."""
    adapter: str | bytes | int | None


@dataclass(slots=True)
class Removed:
    """These blocks are no longer cached. Each comes before its parent."""

    digests: list[bytes]


@dataclass(slots=True)
class Cleared:
    """No block that was reported before is cached any more."""


Event: TypeAlias = Stored | Removed | Cleared
