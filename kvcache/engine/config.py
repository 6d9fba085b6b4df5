"""Read the `config.json` of a Llama-family model, refusing what the engine would get wrong."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import kvcache as kv
from kvcache._util import inputs
from kvcache.models.sources import architecture

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Config:
    layers: list[kv.Attention]
    hidden: int
    heads: int
    epsilon: float
    tied: bool
    max_positions: int | None
    idle_window: int | None


def parse(config: Mapping[str, Any]) -> Config:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise kv.UnsupportedError(
            f"the engine runs the model types {', '.join(FAMILIES)}, but this one is {family!r}"
        )
    for name, only in (("hidden_act", "silu"), ("quantization_config", None)):
        if config.get(name, only) != only:
            raise kv.UnsupportedError(f"the engine cannot run a model with {name}={config[name]!r}")

    scaling = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, Mapping) else None
    if kind not in (None, "default", "linear", "llama3"):
        raise kv.UnsupportedError(f"the engine has default, linear and llama3 RoPE, not {kind!r}")
    model = architecture(config)
    layers = [each for each in model.layers if isinstance(each, kv.Attention)]
    if not (layers and all(each.rope for each in layers)):
        names = "partial_rotary_factor", "rope_parameters", "rope_scaling"
        given = ", ".join(f"{name}={config[name]!r}" for name in names if config.get(name))
        raise kv.UnsupportedError(
            f"the engine rotates whole heads by one RoPE, which this config does not give: {given}"
        )
    return Config(
        layers=layers,
        hidden=inputs.integer("hidden_size", config.get("hidden_size"), 1),
        heads=inputs.integer("num_attention_heads", config.get("num_attention_heads"), 1),
        epsilon=inputs.real("rms_norm_eps", config.get("rms_norm_eps", 1e-6)),
        tied=bool(config.get("tie_word_embeddings")),
        max_positions=config.get("max_position_embeddings"),
        idle_window=model.idle_window,
    )
