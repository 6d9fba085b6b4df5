"""Read the `config.json` of a Llama-family model, refusing what the engine would get wrong."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import kvcache as kv
from kvcache import inputs

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Config:
    layers: list[kv.Attention]
    hidden: int
    heads: int
    epsilon: float
    tied: bool
    max_positions: int | None


def parse(config: Mapping[str, Any]) -> Config:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise kv.UnsupportedError(
            f"the engine runs the model types {', '.join(FAMILIES)}, but this one is {family!r}"
        )
    for name, only in (("hidden_act", "silu"), ("quantization_config", None)):
        if config.get(name, only) != only:
            raise kv.UnsupportedError(f"the engine cannot run a model with {name}={config[name]!r}")

    def count(name: str, default: int | None = None) -> int:
        value = config.get(name)
        return inputs.integer(f"the config's {name}", default if value is None else value, 1)

    hidden, heads = count("hidden_size"), count("num_attention_heads")
    head_dim = count("head_dim", 128 if family == "qwen3" else hidden // heads)
    kv_heads, rope = count("num_key_value_heads", heads), _rope(config, head_dim)
    windows = _windows(
        config, inputs.integer("num_hidden_layers", count("num_hidden_layers"), 1, 4096)
    )
    return Config(
        layers=[kv.Attention(kv_heads, head_dim, window=window, rope=rope) for window in windows],
        hidden=hidden,
        heads=heads,
        epsilon=inputs.real("the config's rms_norm_eps", config.get("rms_norm_eps", 1e-6)),
        tied=bool(config.get("tie_word_embeddings")),
        max_positions=count("max_position_embeddings", inputs.MAX_ID),
    )


def _windows(config: Mapping[str, Any], count: int) -> list[int | None]:
    if config["model_type"] == "mistral":
        return [config.get("sliding_window", 4096)] * count
    if config["model_type"] == "llama" or not config.get("use_sliding_window"):
        return [None] * count
    first = inputs.integer("the config's max_window_layers", config.get("max_window_layers", 28))
    if not isinstance(kinds := config.get("layer_types") or [], list):
        raise kv.InvalidInputError(f"the config's layer_types must be a list, not {kinds!r}")
    slides = [kind == "sliding_attention" for kind in kinds]
    slides = slides or [number >= first for number in range(count)]
    return [config.get("sliding_window", 4096) if each else None for each in slides]


def _rope(config: Mapping[str, Any], dim: int) -> kv.Rope:
    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(scaling, Mapping):
        raise kv.InvalidInputError(f"the config's RoPE scaling must be an object, not {scaling!r}")
    settings = {"rope_theta": 1e4, "partial_rotary_factor": 1, **config, **scaling}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or settings["partial_rotary_factor"] != 1:
        raise kv.UnsupportedError(
            f"the engine has default, linear and llama3 RoPE on whole heads, but not {kind!r} "
            f"on a share of {settings['partial_rotary_factor']}"
        )

    def number(name: str) -> float:
        return inputs.real(f"the config's {name}", settings.get(name), positive=True)

    if kind == "default":
        return kv.Rope(number("rope_theta"))
    frequencies = number("rope_theta") ** (-np.arange(0, dim, 2) / dim)
    kept: Any = 0.0
    if kind == "llama3":  # fast pairs keep their speed, slow ones are slowed, and between is a ramp
        turns = frequencies * number("original_max_position_embeddings") / (2 * math.pi)
        kept = np.interp(turns, [number("low_freq_factor"), number("high_freq_factor")], [0, 1])
    return kv.Rope(frequencies=frequencies * (kept + (1 - kept) / number("factor")))
