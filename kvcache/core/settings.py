"""The arguments of a `Cache`, checked. The names of formats are checked where formats are known."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from kvcache._util import inputs
from kvcache.errors import InvalidInputError, UnsupportedError

MOST_THREADS = 256
EVICTIONS = ("lru", "adaptive")


class TensorMode(Enum):
    """Who keeps the keys, values and states. Each value is the `tensors` argument for it."""

    OWN = True
    EXTERNAL = "external"
    NONE = False


@runtime_checkable
class Calibrating(Protocol):
    """What a cache asks of a `kvcache.Calibration`, whose code it does not load."""

    @property
    def digest(self) -> str: ...

    def for_layers(self, layers: Any, model_id: str | None) -> Mapping[int, Any]: ...

    def require_weights(self, ours: str, model_id: str | None) -> None: ...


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
    tensors: bool | Literal["external"] = True
    page_size: int = 1
    transfer: Any = None
    threads: int | None = None
    model_id: str | None = None
    store: str | os.PathLike[str] | None = None
    store_limit: int | None = None
    store_timeout: float = 2.0
    events: bool = False
    calibration: Calibrating | None = None

    @property
    def mode(self) -> TensorMode:
        return TensorMode(self.tensors)

    def __post_init__(self) -> None:
        checked: dict[str, object] = {"tensors": _tensors(self.tensors)}
        for name in ("capacity", "sequences", "max_batch", "block_size"):
            checked[name] = inputs.integer(name, getattr(self, name), 1, 2**63)
        for name in ("checkpoints", "rewind", "exact_recent"):
            checked[name] = inputs.integer(name, getattr(self, name), 0, inputs.MAX_ID)
        for name, most in (
            ("checkpoint_interval", 2**63),
            ("threads", MOST_THREADS),
            ("store_limit", 2**63),
        ):
            if getattr(self, name) is not None:
                checked[name] = inputs.integer(name, getattr(self, name), 1, most)
        checked["page_size"] = inputs.integer("page_size", self.page_size, 1, inputs.MAX_ID)
        for name in ("prefix_caching", "events"):
            checked[name] = inputs.flag(name, getattr(self, name))
        if not isinstance(self.eviction, str) or self.eviction not in EVICTIONS:
            raise InvalidInputError(
                f"unknown eviction {self.eviction!r}; give {' or '.join(EVICTIONS)}"
            )
        if not isinstance(self.model_id, str | None):
            raise InvalidInputError(f"model_id must be a string, not {self.model_id!r}")
        if self.calibration is not None and not isinstance(self.calibration, Calibrating):
            raise InvalidInputError(
                f"calibration must be a Calibration, not {reprlib.repr(self.calibration)}; "
                "Calibration.load(path) reads one from a file"
            )
        checked["store_timeout"] = inputs.real("store_timeout", self.store_timeout, positive=True)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        self._require_consistent()

    def _require_consistent(self) -> None:
        if self.store_timeout > 86_400:
            raise InvalidInputError("store_timeout is in seconds, and must be at most a day")
        if self.store is None and (
            self.store_limit or self.store_timeout != Settings.store_timeout
        ):
            raise InvalidInputError("store_limit and store_timeout need a store")
        if self.mode is not TensorMode.EXTERNAL:
            if self.page_size != 1 or self.transfer is not None:
                name = "page_size" if self.transfer is None else "transfer"
                raise InvalidInputError(
                    f'{name} is for an engine with its own tensors; add tensors="external", '
                    f"or leave {name} out"
                )
        elif self.calibration is not None:
            raise UnsupportedError(
                "only the cache's own attention reads calibrated rows, and with "
                'tensors="external" your engine does that; leave the calibration out'
            )
        elif self.exact_recent or (self.store is not None and self.transfer is None):
            raise UnsupportedError(
                f"{'exact_recent' if self.exact_recent else 'without a transfer, a store'} needs "
                'the keys and values, and with tensors="external" only your engine has them'
            )


def _tensors(value: object) -> bool | str:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str) and value == "external":
        return "external"
    raise InvalidInputError(
        f'tensors must be True or False, or "external", not {reprlib.repr(value)}'
    )
