"""What llama.cpp would allocate for a model's cache."""

from dataclasses import dataclass, replace
from typing import Any

from kvcache.core.pools import PoolLayout
from kvcache.core.settings import Settings
from kvcache.errors import UnsupportedError
from kvcache.layers import Attention, Layer, Parallel, Recurrent, attention_layers
from kvcache.models.fields import Architecture
from kvcache.models.sizes import Plan, plan_of
from kvcache.stats import PoolKind
from kvcache.tensors.formats.table import named
from kvcache.tensors.layout import CacheLayout

_WITH_WINDOWS = (
    *("afmoe", "beam", "cohere2", "dots3", "exaone", "flint", "gemma", "gpt_oss", "gpt-oss"),
    *("gptoss", "granite_swa", "granitemoe_swa", "inkling2", "kolibri1", "laguna", "lfm2", "lfm3"),
    *("llama4", "mellum", "mimo", "muse", "olmo", "step3"),
)
"""The families that get a window pool. llama.cpp keeps any other's windows whole."""
_WITH_DRAFT_STATES = (
    *("bailing_hybrid", "bailingmoe3", "inkling2", "kimi-k3", "kimi_linear", "lfm2", "lfm3"),
    *("nemotron_h", "qwen35", "qwen3_5"),
)
"""The families whose state is kept after each draft. Kimi K3's config has the type kimi_linear."""
_PADDING = 256


@dataclass(frozen=True)
class Server:
    """The settings that shape the cache, besides its context, formats and slots."""

    unified: bool = True
    """Whether the slots share one pool. If not, each has its own share of the context."""
    ubatch_size: int = 512
    swa_full: bool = False
    draft_tokens: int = 0


def plan_llama_cpp(
    model: Architecture, capacity: int, server: Server | None = None, **cache_arguments: Any
) -> Plan:
    """`sequences` are the slots. With drafts, the pool of the model's MTP layers comes last."""
    settings, server = Settings(capacity, **cache_arguments), server or Server()
    if settings.exact_recent or "checkpoints" in cache_arguments:
        raise UnsupportedError("llama.cpp's cache has no exact_recent, and no checkpoints in it")
    _require_possible(model, settings.k, settings.v)
    slots = settings.sequences
    streams = 1 if server.unified else slots
    context = _padded(max(_padded(capacity) // streams, 1))

    def size(pool: PoolLayout) -> int:
        if pool.kind is PoolKind.RECURRENT:
            return slots * (1 + server.draft_tokens * keeps_draft_states(model))
        window = context if server.swa_full else pool.visibility.limit or context
        return streams * _padded(min(context, window * (slots // streams) + server.ubatch_size))

    keeps_windows = model.family.startswith(_WITH_WINDOWS)
    layers = tuple(_as_stored(layer, keeps_windows) for layer in model.layers)
    apart = CacheLayout(layers, replace(settings, capacity=2**63))  # so that no pools are merged
    pools = [apart.stats(replace(pool, size=size(pool))) for pool in apart.pools]
    if server.draft_tokens and model.drafter:  # in a context of its own, with the default formats
        drafter = CacheLayout((*[None] * len(layers), *model.drafter), Settings(streams * context))
        pools += map(drafter.stats, drafter.pools)
    return plan_of(pools)


def keeps_draft_states(model: Architecture) -> bool:
    return model.family.startswith(_WITH_DRAFT_STATES)


def _require_possible(model: Architecture, k: str, v: str) -> None:
    if model.family in ("dory", "iquestloopcoder", "ouro"):
        raise UnsupportedError(f"llama.cpp cannot run {model.family}'s looped layers")
    if model.compressed:
        raise UnsupportedError(
            f"cannot tell how llama.cpp lays out {model.family}'s compressed rows"
        )
    for name in (k, v):
        if named(name).rotated or named(name).name == "fp8":
            raise UnsupportedError(f"llama.cpp has no {name}")
    if any(layer.latent for layer in attention_layers(model.layers).values()):
        if model.family == "minicpm3":
            raise UnsupportedError("llama.cpp expands MiniCPM3's latent rows; give its GGUF file")
        if named(k) is not named(v):
            raise UnsupportedError(
                f"llama.cpp refuses keys in {k} with values in {v} for {model.family}, whose "
                "latent rows are both; give one --cache-type"
            )


def _as_stored(layer: Any, keeps_windows: bool) -> Layer:
    if isinstance(layer, Parallel):
        parts: list[Any] = [
            _as_stored(x, keeps_windows) for x in (layer.attention, layer.recurrent)
        ]
        return Parallel(*parts)
    if isinstance(layer, Recurrent) and "conv" in layer.shapes:
        channels, width = layer.shapes["conv"]  # less the column that the next token pushes out
        return Recurrent({**layer.shapes, "conv": (channels, max(width - 1, 1))})
    if isinstance(layer, Attention) and not keeps_windows:
        return replace(layer, window=None, chunk=None)
    stored: Layer = layer
    return stored


def _padded(cells: int) -> int:
    return -(-cells // _PADDING) * _PADDING
