"""How a type of model is described. `families` has the descriptions, and `config` reads by them."""

import re
from enum import Enum, auto
from typing import Any

from kvcache.models import orders
from kvcache.models.compressed import Compression
from kvcache.models.loops import Loop
from kvcache.models.patterns import FULL
from kvcache.models.states import State

SIZES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "layers", "decoder_layers"),
    "hidden_size": ("n_embd", "n_embed", "d_model", "embed_dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": (),
    "head_dim": ("attention_head_dim",),
}
"""The sizes that every model has, each with the other names that it goes by."""


class Positions(Enum):
    HALVES = auto()
    """RoPE, in which value `i` of a head pairs with `i + dims/2`."""
    PAIRS = auto()
    """RoPE on neighbouring values."""
    NONE = auto()
    """Keys do not depend on their position."""
    FIXED = auto()
    """Keys depend on it in a way that a `Rope` does not describe, so they cannot be moved."""


class Family:
    """What a type of model means where its config is silent.

    Args:
        sizes: the defaults of `SIZES`, in that order. Those left out follow from the others.
            KV heads of 0 mean that each head has its own, whatever the config says.
        order: the kinds of its layers, unless the config has `layer_types`.
        state: what its recurrent layers keep.
        loop: how it runs layers more than once.
        compression: its rows that stand for several tokens.
        rotating: which layers apply RoPE, if not all do.
        names: its own name for a field, by the usual one.
        idle: a pattern for its fields that look as if they bear on the cache, and do not.
        streams: whether it is made to run on past its context, so that any window counts.
        defaults: for its other fields. One that only some types have, such as `kv_lora_rank` or
            `partial_rotary_factor`, is understood only where it is named here.
    """

    def __init__(
        self,
        *sizes: int | None,
        order: orders.Order | None = None,
        state: State | None = None,
        loop: Loop | None = None,
        compression: Compression | None = None,
        positions: Positions = Positions.HALVES,
        rotating: orders.Rotation | None = None,
        names: dict[str, str] | None = None,
        idle: str | None = None,
        streams: bool = False,
        **defaults: Any,
    ) -> None:
        self.order, self.state = order or orders.cycle(FULL), state
        self.loop, self.compression = loop, compression
        self.positions, self.rotating, self.streams = positions, rotating, streams
        self.names, self.idle = names or {}, idle and re.compile(idle)
        self.defaults: dict[str, Any] = dict(zip(SIZES, sizes, strict=False)) | defaults
