"""A window that is as long as the model's whole context hides nothing, so it is no window.

Phi-3.5-MoE gives each layer one of 131,072 tokens. A window pool for that would hold a whole
window for each sequence and checkpoint, however small the capacity.
"""

from dataclasses import replace

from kvcache.layers import Attention, Layer, Parallel, attention_layers


def shortest_idle(layers: tuple[Layer, ...], context: int | None) -> int | None:
    """The shortest window or chunk that covers the `context`, if there is one to leave out.

    Beside a full layer there is none: such a window shares the full pool, and costs nothing.
    """
    limits = [each.window or each.chunk or 0 for each in attention_layers(layers).values()]
    if not (context and all(limits)):
        return None
    return min((limit for limit in limits if limit >= context), default=None)


def without_windows(layer: Layer, shortest: int) -> Layer:
    """The layer with full attention, if its window or chunk is at least that long."""
    if isinstance(layer, Parallel):
        return replace(layer, attention=_as_full(layer.attention, shortest))
    return _as_full(layer, shortest) if isinstance(layer, Attention) else layer


def _as_full(layer: Attention, shortest: int) -> Attention:
    is_idle = (layer.window or layer.chunk or 0) >= shortest
    return replace(layer, window=None, chunk=None) if is_idle else layer
