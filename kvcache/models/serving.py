"""What the planners for vLLM and SGLang have in common: how a server is run, and what it holds."""

from dataclasses import dataclass
from typing import NamedTuple

from kvcache.errors import UnsupportedError
from kvcache.models.fields import Architecture
from kvcache.stats import PoolKind, PoolStats


@dataclass(frozen=True)
class Deployment:
    """The settings that shape the cache, besides the length of a request."""

    gpus: int = 1
    fp8: bool = False
    draft_tokens: int = 0
    block_size: int | None = None
    requests: int = 1
    """How many run at once."""
    max_batch: int = 8192
    """vLLM's `--max-num-batched-tokens`, with its default on an H100."""


class Capacity(NamedTuple):
    """What some memory holds."""

    tokens: int
    """The figure that the engine prints when it starts."""
    requests: int
    """How many of the planned length can run at once, with no prefix in common."""


def require_known(model: Architecture, engine: str, known: frozenset[str]) -> None:
    """An unlisted type passes: the plan says that its layers are assumed."""
    if model.heads is None:
        raise UnsupportedError(f"{engine} is planned from a config.json, not from a GGUF file")
    if model.family not in known and not model.assumed:
        raise UnsupportedError(
            f"cannot tell what {engine} allocates for {model.family}: it has no code of its own "
            "for that type, or lays its cache out in a way that is not described"
        )


def pool(kind: PoolKind, layers: list[int], format: str, size: int, nbytes: int) -> PoolStats:
    return PoolStats(kind, tuple(sorted(set(layers))), (format,), size, 0, 0, size, nbytes)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)
