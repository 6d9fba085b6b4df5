"""What configs and GGUF files have in common: the kinds of layer, and how each is built."""

from dataclasses import replace

from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Recurrent, Rope, Shared, value_dim

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, NOTHING = "linear_attention", "mlp"
INDEXED = "indexed_attention"
"""Sparse attention. It keeps every row, and a small key from which its indexer picks some."""
HYBRID, HYBRID_SLIDING = "hybrid", "hybrid_sliding"
"""Attention and a state in one layer."""


def delta_rule(key_heads: int, key_dim: int, heads: int, dim: int, width: int) -> Recurrent:
    return Recurrent(
        {"conv": (2 * key_heads * key_dim + heads * dim, width), "state": (heads, key_dim, dim)}
    )


def mamba(inner: int, state: int, width: int) -> Recurrent:
    return Recurrent({"conv": (inner, width), "state": (inner, state)})


def mamba2(heads: int, dim: int, groups: int, state: int, width: int) -> Recurrent:
    return Recurrent(
        {"conv": (heads * dim + 2 * groups * state, width), "state": (heads, dim, state)}
    )


def latent(rank: int, rotated: int, rope: Rope | None) -> Attention:
    if rope and rope.dims is None:
        rope = replace(rope, dims=rotated)
    return Attention(1, rotated + rank, v_head_dim=rank, latent=True, rope=rope)


def with_indexer(layer: Attention, dim: int) -> Attention:
    """The indexer's key is stored as part of the key, with an equal share in each KV head.

    It is rotated apart from the rest, so such keys cannot be moved.
    """
    if dim % layer.kv_heads:
        raise UnsupportedError(
            f"an indexer key of {dim} values cannot be shared among {layer.kv_heads} KV heads"
        )
    wider = layer.head_dim + dim // layer.kv_heads
    return replace(layer, head_dim=wider, v_head_dim=value_dim(layer), rope=None)


def with_sharing(layers: list[Layer], kinds: list[str], shared: int) -> list[Layer]:
    """The last `shared` layers attend on the rows of the last one of their kind before them all."""
    first = max(len(layers) - shared, 0)
    sources = {kind: number for number, kind in enumerate(kinds[:first])}
    if missing := set(kinds[first:]) - set(sources):
        raise InvalidInputError(f"{shared} layers share rows, but no {missing.pop()} layer has any")
    return [*layers[:first], *(Shared(sources[kind]) for kind in kinds[first:])]
