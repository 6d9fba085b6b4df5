"""The variants of RoPE, each as the speeds at which its pairs turn."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvcache._util.arrays import Array
from kvcache._util.inputs import MAX_ID
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Rope, rope_speeds
from kvcache.models.fields import Fields

NO_ROTATION = Rope(dims=0)


def rope_from(
    parameters: Mapping[str, Any], head_dim: int, interleaved: bool = False
) -> Rope | None:
    """From parameters in transformers' words. None where the speeds change with the context."""
    given = Fields(parameters)
    kind, theta = given.get("rope_type", "type", default="default"), given.number("rope_theta")
    kind = "yarn" if kind == "deepseek_yarn" else kind
    dims = round(head_dim * given.number("partial_rotary_factor", default=1.0), 6)
    is_odd = int(dims) % 2
    if not 2 <= (dims := int(dims) // 2 * 2) <= head_dim or theta <= 1:
        raise InvalidInputError(
            f"RoPE with a base of {theta:g} on {dims} of {head_dim} values makes no sense"
        )
    if is_odd and kind != "proportional":  # engines differ over the value that has no partner
        return None
    if kind in ("default", "mrope"):
        return Rope(theta, dims=None if dims == head_dim else dims, interleaved=interleaved)
    if kind in ("dynamic", "longrope", "su", "xdrope") or "long_factor" in parameters:
        return None
    speeds = rope_speeds(Rope(theta), dims)
    if kind == "proportional":  # the whole head's first pairs, and the rest stand still
        pairs = np.arange(head_dim // 2)
        speeds = np.where(pairs < dims // 2, theta ** (-2 * pairs / head_dim), 0)
    elif kind not in ("linear", "llama3", "yarn"):
        raise UnsupportedError(f"rope_type={kind!r} is not understood")
    kept = (
        _llama3(given, speeds) if kind == "llama3" else _yarn(given, dims) if kind == "yarn" else 0
    )
    factor = given.number("factor", default=1.0 if kind == "proportional" else None)
    return Rope(theta, frequencies=speeds * (kept + (1 - kept) / factor), interleaved=interleaved)


def reach_of(parameters: Mapping[str, Any], context: int | None) -> int | None:
    """The longest text that a model is meant for. RoPE is often scaled with `context` unchanged."""
    factor = parameters.get("factor")
    trained = parameters.get("original_max_position_embeddings") or context
    if not (context and isinstance(factor, int | float) and isinstance(trained, int)):
        return context
    return int(max(context, min(factor * trained, MAX_ID)))


def _llama3(given: Fields, speeds: Array) -> Array:
    """How much of its speed each pair keeps: fast ones all, slow ones none, and a ramp between."""
    turns = speeds * given.number("original_max_position_embeddings") / (2 * math.pi)
    ramp = [given.number("low_freq_factor"), given.number("high_freq_factor")]
    return np.asarray(np.interp(turns, ramp, [0, 1]))


def _yarn(given: Fields, dims: int) -> Array:
    """As `_llama3`, but the ramp is straight in the number of the pair."""

    def pair_that_makes(turns: float) -> float:
        trained = given.number("original_max_position_embeddings")
        return dims / 2 * math.log(trained / (2 * math.pi * turns), given.number("rope_theta"))

    fast = pair_that_makes(given.number("beta_fast", default=32))
    slow = pair_that_makes(given.number("beta_slow", default=1))
    if given.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, dims - 1)
    return np.asarray(np.interp(np.arange(dims // 2), [fast, max(slow, fast + 1e-3)], [1, 0]))
