"""What the planners for vLLM and SGLang have in common: how a server is run, and what it holds."""

from collections.abc import Mapping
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
    """How many of the planned length it has room for at once, with no prefix in common."""


class Calibration(NamedTuple):
    """The format of rows for which a quantised model's weights bring scales."""

    format: str | None
    """`fp8`, `nvfp4`, or None for any other and for none."""
    by_modelopt: bool
    per_head: bool


def calibration(model: Architecture) -> Calibration:
    """ModelOpt and compressed-tensors describe a scheme. Older ModelOpt names an algorithm."""
    outer = model.quantization
    inner = outer.get("quantization")
    settings = {**outer, **inner} if isinstance(inner, Mapping) else outer
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    name, per_head = str(scheme).lower(), False
    if isinstance(scheme, Mapping) and scheme.get("type") == "float":
        name = {"8": "fp8", "4": "nvfp4"}.get(str(scheme.get("num_bits")), "")
        per_head = scheme.get("strategy") == "attn_head"
    by_modelopt = "modelopt" in str([outer.get("quant_method"), outer.get("producer")])
    return Calibration(name if name in ("fp8", "nvfp4") else None, by_modelopt, per_head)


def require_known(model: Architecture, engine: str, known: frozenset[str]) -> None:
    """An unlisted type passes: the plan says that its layers are assumed."""
    if model.heads is None:
        raise UnsupportedError(f"{engine} is planned from a config.json, not from a GGUF file")
    if model.family not in known and not model.assumed:
        raise UnsupportedError(
            f"cannot tell what {engine} allocates for {model.family}: it has no code of its own "
            "for that type, or lays its cache out in a way that is not described; leave --engine "
            "out for the size of the model's own rows and states"
        )


def pool(kind: PoolKind, layers: list[int], format: str, size: int, nbytes: int) -> PoolStats:
    return PoolStats(kind, tuple(sorted(set(layers))), (format,), size, 0, 0, size, nbytes)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)
