"""The errors. Each names its cause and the way out, and leaves every sequence as it was."""

from kvcache.stats import PoolKind

LONGEST_MESSAGE = 1000


def shortened(text: str) -> str:
    if len(text) <= LONGEST_MESSAGE:
        return text
    kept = LONGEST_MESSAGE // 2 - 40
    return f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"


class KVCacheError(Exception):
    """The base of every error that this library raises.

    A message may quote what a user gave, which can be of any size, so its middle may be left out.
    """

    def __init__(self, *message: object) -> None:
        super().__init__(*(shortened(part) if isinstance(part, str) else part for part in message))


class InvalidInputError(KVCacheError, ValueError):
    """An argument is wrong, or the call is not allowed in the object's present state."""


class CacheFullError(KVCacheError):
    """Live sequences hold the room that the call needs.

    The call `needed` that many cells, or slots of state, in a `pool` of that kind, and would have
    been accepted if it had needed no more than were `available`. A field that does not apply is
    None, as when it is the pins that have run out.
    """

    def __init__(
        self,
        *message: object,
        pool: PoolKind | None = None,
        needed: int | None = None,
        available: int | None = None,
    ) -> None:
        super().__init__(*message)
        self.pool, self.needed, self.available = pool, needed, available


class RewindError(KVCacheError):
    """The call needs rows or a state that the cache no longer has.

    `nearest` is the greatest length below the refused one that `truncate` can reach.
    """

    def __init__(self, message: str, nearest: int = 0) -> None:
        super().__init__(message)
        self.nearest = nearest


class UnsupportedError(KVCacheError):
    """The call is well formed, but cannot be done exactly with these layers or settings."""


class CorruptDataError(KVCacheError):
    """Stored data, or the cache's own bookkeeping, is not what it must be."""


def audit(holds: object, invariant: str) -> None:
    """Raise unless an invariant holds. Unlike `assert`, this survives `python -O`."""
    if not holds:
        raise CorruptDataError(f"broken invariant: {invariant}. This is a bug in kvcache")
