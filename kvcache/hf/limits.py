"""What a model and the settings of its cache allow a batch to do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvcache.core.settings import Settings
from kvcache.layers import Layer, attention_layers, recurrent_layers


@dataclass(frozen=True)
class Limits:
    piece: int
    """The most tokens in one pass."""
    all_full: bool
    """Whether no layer has a window or a state."""
    attends: bool
    """Whether any layer looks back at earlier tokens, and so at their padding."""
    rewind: float
    """How far back every layer can go."""
    longest: float
    """Up to which length a key does not depend on how long the text is."""


def limits(config: Any, layers: tuple[Layer, ...], settings: Settings) -> Limits:
    recurrent, attention = recurrent_layers(layers), attention_layers(layers).values()
    windows = any(each.window or each.chunk for each in attention)
    bounded = recurrent or windows or settings.exact_recent
    return Limits(
        piece=settings.max_batch,
        all_full=not (recurrent or windows),
        attends=bool(attention),
        rewind=0 if recurrent else settings.rewind if bounded else math.inf,
        longest=_steady_length(config),
    )


def _steady_length(config: Any) -> float:
    ropes = getattr(config, "rope_parameters", None) or {}
    lengths = [math.inf]
    for rope in [ropes, *(each for each in ropes.values() if isinstance(each, Mapping))]:
        if rope.get("rope_type") == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            lengths.append(config.max_position_embeddings)
    return min(lengths)
