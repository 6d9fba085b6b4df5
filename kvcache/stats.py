"""What a cache has allocated, and what it is used for. Snapshots: they never change."""

from dataclasses import dataclass
from enum import StrEnum


class PoolKind(StrEnum):
    FULL = "full"
    WINDOW = "window"
    CHUNK = "chunk"
    RECURRENT = "recurrent"


@dataclass(frozen=True)
class PoolStats:
    """One pool. `size`, which is `used + cached + free`, counts cells or slots of state."""

    kind: PoolKind
    layers: tuple[int, ...]
    """The layers that store their rows or state here."""
    formats: tuple[str, ...]
    """Each format really in use, once, keys before values."""
    size: int
    used: int
    """Held by live sequences."""
    cached: int
    """Kept only for reuse, and evicted when the room is needed."""
    free: int
    nbytes: int


@dataclass(frozen=True)
class Stats:
    """The whole cache. The counters run from its construction."""

    nbytes: int
    """All the tensors, or with `tensors=False` what they would take."""
    prompt_tokens: int
    reused_tokens: int
    evictions: int
    """Cached tokens that were dropped for want of room."""
    checkpoints: int
    """How many are kept now, the pinned included."""
    checkpoint_evictions: int
    pools: tuple[PoolStats, ...]
    store_tokens: int
    """The part of `reused_tokens` that memory alone would have missed."""
    store_errors: int
    """Reads and writes of the store that failed or were given up."""
