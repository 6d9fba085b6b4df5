"""What each GPU keeps of a layer under tensor parallelism, and how serving engines store it."""

import math
from dataclasses import replace

from kvcache.errors import UnsupportedError
from kvcache.layers import Attention, Layer, Parallel, Recurrent, value_dim
from kvcache.models import states
from kvcache.models.families import FAMILIES
from kvcache.models.fields import Architecture


def shard(model: Architecture, gpus: int) -> Architecture:
    """The model as one of `gpus` sees it. Latent rows and indexers' keys are whole on each."""
    if gpus == 1:
        return model
    if model.heads is None:
        raise UnsupportedError("tensor parallelism is planned from a config.json, not a GGUF file")
    layers = [_shard(model, number, each, gpus) for number, each in enumerate(model.stated_layers)]
    return replace(model, stated_layers=tuple(layers))


def state_kind(model: Architecture) -> states.State | None:
    return FAMILIES[model.family].state if model.family in FAMILIES else None


def row_bytes(layer: Attention, fp8: bool) -> int:
    """One token's rows in vLLM or SGLang, whose fp8 has one scale for a whole layer."""
    values = layer.head_dim + (0 if layer.latent else value_dim(layer))
    return layer.kv_heads * values * (1 if fp8 else 2)


def sparse_row_bytes(layer: Attention, indexer: int, fp8: bool) -> int:
    """A sparse latent row without its `indexer` values. In fp8 its rotated part has 16 bits."""
    rotated = layer.head_dim - indexer - value_dim(layer)
    return 2 * rotated + (scaled_bytes(value_dim(layer)) if fp8 else 2 * value_dim(layer))


def scaled_bytes(dim: int) -> int:
    """In fp8 with a float32 scale for each 128 values, as an indexer's key always is."""
    return dim + dim // 128 * 4


def state_bytes(layer: Recurrent, state_size: int, extra_columns: int = 0) -> int:
    """A 16-bit convolution without the column that the next token pushes out, and the state."""
    channels, width = layer.shapes.get("conv", (0, 1))
    state = math.prod(layer.shapes.get("state", (0,)))
    return 2 * channels * (width - 1 + extra_columns) + state_size * state


def dtype_size(name: object, default: int) -> int:
    sizes = {None: default, "auto": default, "float32": 4, "bfloat16": 2, "float16": 2}
    if not isinstance(name, str | None) or name not in sizes:
        raise UnsupportedError(
            f"the config's type for recurrent states, {name!r}, is not understood"
        )
    return sizes[name]


def _shard(model: Architecture, number: int, layer: Layer, gpus: int) -> Layer:
    if isinstance(layer, Parallel):
        rows = _shard_rows(model, number, layer.attention, gpus)
        return Parallel(rows, _shard_state(model, layer.recurrent, gpus))
    if isinstance(layer, Attention):
        return _shard_rows(model, number, layer, gpus)
    return _shard_state(model, layer, gpus) if isinstance(layer, Recurrent) else layer


def _shard_rows(model: Architecture, number: int, layer: Attention, gpus: int) -> Attention:
    """With fewer KV heads than GPUs, each GPU keeps a copy of one."""
    _split(model.heads or gpus, gpus, "attention heads")
    if number in model.indexers and not layer.latent:
        raise UnsupportedError(f"how {model.family}'s indexer is split among GPUs is not known")
    if gpus % layer.kv_heads == 0:
        return replace(layer, kv_heads=1)
    return replace(layer, kv_heads=_split(layer.kv_heads, gpus, "KV heads"))


def _shard_state(model: Architecture, layer: Recurrent, gpus: int) -> Recurrent:
    """Heads and channels are split. Tails and n-gram states are whole on each GPU."""
    kind, shapes = state_kind(model), dict(layer.shapes)
    if kind in (states.inkling, states.zaya):
        raise UnsupportedError(f"how {model.family}'s state is split among GPUs is not known")
    if kind in (states.mamba2, states.pure_mamba2):
        (channels, width), (heads, dim, size) = shapes["conv"], shapes["state"]
        if channels == heads * dim + 2 * size:  # one group, of which each GPU keeps a copy
            shapes["conv"] = (heads * dim + 2 * size * gpus, width)
        else:
            _split((channels - heads * dim) // (2 * size), gpus, "groups of its state")
    for name, what in (("state", "heads of its state"), ("conv", "channels of its convolution")):
        if name in shapes:
            shapes[name] = (_split(shapes[name][0], gpus, what), *shapes[name][1:])
    return Recurrent(shapes)


def _split(count: int, gpus: int, what: str) -> int:
    if count % gpus:
        raise UnsupportedError(f"the model's {count} {what} cannot be split among {gpus} GPUs")
    return count // gpus
