"""What a model's layers must have in common with those that a calibration was learnt on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, attention_layers, rope_speeds, rotated_dims, value_dim


def calibratable(layers: Iterable[Layer]) -> dict[int, Attention]:
    """The layers that store rows, unless a calibration cannot follow one of them."""
    if not (found := attention_layers(layers)):
        raise UnsupportedError("no layer stores keys and values, so there is nothing to calibrate")
    for number, layer in found.items():
        if layer.latent:
            raise UnsupportedError(
                f"layer {number} is latent, and a calibration needs keys and values apart; "
                "use a format without one, such as q8_0"
            )
    return found


def require_known_ropes(layers: Iterable[Layer]) -> None:
    """For learning. A cache may leave out the `rope` of a layer that was learnt not to turn."""
    for number, layer in attention_layers(layers).items():
        if layer.rope is None:
            raise UnsupportedError(
                f"a calibration follows each key's RoPE, and that of layer {number} is unknown or "
                "changes with the text's length; give the layer its Rope, or Rope(dims=0) if its "
                "keys do not turn, or use a format without a calibration"
            )


def describe(layers: tuple[Layer, ...]) -> list[dict[str, Any]]:
    """As JSON, for the file. Formats are left out: one calibration serves them all."""
    described: list[dict[str, Any]] = [{"kind": type(layer).__name__} for layer in layers]
    for number, layer in calibratable(layers).items():
        rope, dims = layer.rope, rotated_dims(layer)
        described[number] |= {
            "kv_heads": layer.kv_heads,
            "head_dim": layer.head_dim,
            "v_head_dim": value_dim(layer),
            "window": layer.window,
            "chunk": layer.chunk,
            "interleaved": bool(rope and dims and rope.interleaved),
            "frequencies": rope_speeds(rope, dims).tolist() if rope and dims else [],
        }
    return described


def require_same(learnt_on: list[dict[str, Any]], layers: tuple[Layer, ...]) -> None:
    """Name the first difference."""
    ours = describe(layers)
    if len(learnt_on) != len(ours):
        raise _other(f"{len(learnt_on)} layers, and this one has {len(ours)}")
    for number, (theirs, own) in enumerate(zip(learnt_on, ours, strict=True)):
        for name, value in own.items():
            saved = theirs.get(name)
            if name != "frequencies" and saved != value:
                raise _other(f"{name}={saved!r:.50} in layer {number}, and this one has {value!r}")
            # The last digits may depend on the machine.
            if name == "frequencies" and not (
                np.shape(theirs[name]) == np.shape(value)
                and np.allclose(theirs[name], value, 1e-5, 0)
            ):
                raise _other(f"another RoPE in layer {number}")


def _other(difference: str) -> InvalidInputError:
    return InvalidInputError(
        f"the calibration is for a model with {difference}; calibrate this model"
    )
