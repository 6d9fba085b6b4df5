"""The arguments of a `Cache`, checked."""

import os
from dataclasses import dataclass

from kvcache._util import inputs
from kvcache.errors import InvalidInputError
from kvcache.prefix.eviction import ORDERS
from kvcache.tensors.formats.table import named
from kvcache.tensors.kernels import threads


@dataclass(frozen=True)
class Settings:
    """See `Cache` for what each means."""

    capacity: int
    k: str = "f16"
    v: str = "f16"
    sequences: int = 4
    max_batch: int = 512
    checkpoints: int = 8
    checkpoint_interval: int | None = 2048
    rewind: int = 16
    block_size: int = 16
    prefix_caching: bool = True
    exact_recent: int = 0
    eviction: str = "lru"
    tensors: bool = True
    threads: int | None = None
    model_id: str | None = None
    store: str | os.PathLike[str] | None = None
    store_limit: int | None = None
    store_timeout: float = 2.0

    def __post_init__(self) -> None:
        checked: dict[str, object] = {"k": named(self.k).name, "v": named(self.v).name}
        for name in ("capacity", "sequences", "max_batch", "block_size"):
            checked[name] = inputs.integer(name, getattr(self, name), 1, 2**63)
        for name in ("checkpoints", "rewind", "exact_recent"):
            checked[name] = inputs.integer(name, getattr(self, name), 0, inputs.MAX_ID)
        for name, most in (
            ("checkpoint_interval", 2**63),
            ("threads", threads.MOST),
            ("store_limit", 2**63),
        ):
            if getattr(self, name) is not None:
                checked[name] = inputs.integer(name, getattr(self, name), 1, most)
        for name in ("prefix_caching", "tensors"):
            checked[name] = inputs.flag(name, getattr(self, name))
        if not isinstance(self.eviction, str) or self.eviction not in ORDERS:
            raise InvalidInputError(
                f"unknown eviction {self.eviction!r}; give {' or '.join(ORDERS)}"
            )
        if not isinstance(self.model_id, str | None):
            raise InvalidInputError(f"model_id must be a string, not {self.model_id!r}")
        checked["store_timeout"] = inputs.real("store_timeout", self.store_timeout, positive=True)
        if self.store_timeout > 86_400:
            raise InvalidInputError("store_timeout is in seconds, and must be at most a day")
        if self.store is None and (
            self.store_limit or self.store_timeout != Settings.store_timeout
        ):
            raise InvalidInputError("store_limit and store_timeout need a store")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
