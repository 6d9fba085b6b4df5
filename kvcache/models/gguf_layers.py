"""The layers of a model, from its GGUF metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvcache._util import inputs
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Recurrent, Rope, rope_speeds
from kvcache.models import patterns
from kvcache.models.fields import MAX_LAYERS, Architecture, Fields
from kvcache.models.patterns import CHUNKED, FULL, LINEAR, NOTHING, SLIDING, every
from kvcache.models.ropes import NO_ROTATION, rope_from


@dataclass(frozen=True)
class _Kind:
    """What llama.cpp knows of an architecture, and the file therefore need not say."""

    period: int = 1
    others: str = SLIDING
    window: int | None = None
    positions: str = "rope"


_KINDS = {
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma", "phi2"), _Kind()),
    **dict.fromkeys(("llama", "mistral3", "deepseek2"), _Kind(positions="interleaved")),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _Kind(4, LINEAR)),
    **dict.fromkeys(("mamba2", "nemotron_h", "nemotron_h_moe"), _Kind(positions="none")),
    "granitehybrid": _Kind(positions="interleaved"),
    "gemma2": _Kind(2, window=4096),
    "gemma3": _Kind(6),
    "gemma3n": _Kind(5),
    "gemma4": _Kind(6),
    **dict.fromkeys(("gpt-oss", "gptoss"), _Kind(2)),
    "llama4": _Kind(4, CHUNKED, 8192, "interleaved"),
    "phi3": _Kind(MAX_LAYERS + 1),
    "gpt2": _Kind(positions="learned"),
}


def from_gguf(metadata: Mapping[str, Any], weight_bytes: int | None) -> Architecture:
    name = metadata.get("general.architecture")
    if name is None:
        raise InvalidInputError("the GGUF file names no architecture; of a split one, give part 1")
    if not isinstance(name, str) or name not in _KINDS:
        raise UnsupportedError(
            f"the architecture {name!r} is not covered; those that are: {', '.join(_KINDS)}"
        )
    own = {
        key.removeprefix(f"{name}."): value
        for key, value in metadata.items()
        if key.startswith(f"{name}.")
    }
    fields = Fields(
        {
            key: value
            for key, value in own.items()
            if not key.startswith(("vision.", "audio.", "mm."))
        }
    )
    reader = _Reader(name, fields, metadata.get("rope_freqs"))
    kinds = reader.kinds()
    layers = [reader.layer(number, kind) for number, kind in enumerate(kinds)]
    shared = fields.get("attention.shared_kv_layers", default=0)
    if isinstance(shared, float) and shared.is_integer():  # as some converters write it
        shared = int(shared)
    layers = patterns.with_sharing(layers, kinds, inputs.integer("shared_kv_layers", shared))
    fields.require_understood(name)
    context = fields.span("context_length")
    return Architecture(
        name, tuple(patterns.without_idle_windows(layers, context)), context, weight_bytes
    )


class _Reader:
    def __init__(self, name: str, fields: Fields, rope_factors: Any) -> None:
        self._name, self._kind, self._fields, self._rope_factors = (
            name,
            _KINDS[name],
            fields,
            rope_factors,
        )
        self._count = inputs.integer("block_count", fields.size("block_count"), 1, MAX_LAYERS)
        heads = self._each("attention.head_count", [0] * self._count)
        self._kv_heads = self._each("attention.head_count_kv", heads)
        self._dim = fields.size("embedding_length") // max(*heads, 1)
        self._window = self._kind.window
        if self._kind.period > 1 and fields.get("attention.sliding_window") is not None:
            self._window = fields.span("attention.sliding_window")

    def _each(self, name: str, default: list[int]) -> list[int]:
        """A number that may be given once or for each layer."""
        if not isinstance(value := self._fields.get(name), list):
            return default if value is None else [inputs.integer(name, value)] * self._count
        return [
            inputs.integer(name, n) for n in self._fields.listed(name, count=self._count) or default
        ]

    def kinds(self) -> list[str]:
        fields, kind = self._fields, self._kind
        names = "attention.sliding_window_pattern", "full_attention_interval"
        if isinstance(fields.get(*names), list):
            kinds = [
                kind.others if each else FULL
                for each in fields.listed(*names, count=self._count) or ()
            ]
        else:
            kinds = every(fields.size(*names, default=kind.period), kind.others, self._count)
        if kind.others != LINEAR and not self._window:
            kinds = [FULL] * self._count
        widths = self._each("feed_forward_length", [0] * self._count)
        for number in (n for n in range(len(kinds)) if not self._kv_heads[n]):
            kinds[number] = NOTHING if widths[number] and "nemotron" in self._name else LINEAR
        drafting = fields.size("nextn_predict_layers", default=0, least=0)  # not part of a decode
        return kinds[: max(self._count - drafting, 1)]

    def layer(self, number: int, kind: str) -> Layer:
        fields = self._fields
        if kind in (LINEAR, NOTHING):
            return self._recurrent() if kind == LINEAR else None
        swa = ["_swa"] * (kind == SLIDING)
        fields.get(
            "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
        )
        dim, value_dim = (
            fields.size(*(f"attention.{half}_length{end}" for end in (*swa, "")), default=self._dim)
            for half in ("key", "value")
        )
        if self._name == "deepseek2":
            rank = fields.size("attention.kv_lora_rank")
            if fields.get("attention.key_length_mla", "attention.value_length_mla"):
                rotated = fields.size("rope.dimension_count")
                return patterns.latent(rank, rotated, self._rope(kind, rotated))
        unrotated = self._name == "llama4" and (number + 1) % 4 == 0 and self._window
        rope = NO_ROTATION if unrotated else self._rope(kind, dim)
        return Attention(
            self._kv_heads[number],
            dim,
            v_head_dim=None if value_dim == dim else value_dim,
            window=self._window if kind == SLIDING else None,
            chunk=self._window if kind == CHUNKED else None,
            rope=None if self._name == "deepseek2" else rope,  # an older file: rotated part last
        )

    def _recurrent(self) -> Recurrent:
        names = "inner_size", "time_step_rank", "group_count", "state_size", "conv_kernel"
        inner, heads, groups, state, width = (self._fields.size(f"ssm.{name}") for name in names)
        if self._kind.others == LINEAR:
            return patterns.delta_rule(groups, state, heads, inner // heads, width)
        return patterns.mamba2(heads, inner // heads, groups, state, width)

    def _rope(self, kind: str, dim: int) -> Rope | None:
        fields, positions = self._fields, self._kind.positions
        dims = fields.size(
            *["rope.dimension_count_swa"] * (kind == SLIDING),
            "rope.dimension_count",
            default=dim,
            least=0,
        )
        scaling = fields.get("rope.scaling.type", default="none")
        parameters = {
            "rope_type": "default" if scaling == "none" else scaling,
            "rope_theta": fields.get("rope.freq_base", default=1e4),
            "partial_rotary_factor": dims / dim,
            "factor": fields.get("rope.scaling.factor"),
            "original_max_position_embeddings": fields.get(
                "rope.scaling.original_context_length", "context_length"
            ),
            "beta_fast": fields.get("rope.scaling.yarn_beta_fast"),
            "beta_slow": fields.get("rope.scaling.yarn_beta_slow"),
        }
        local = fields.get("rope.freq_base_swa", "rope.local.freq_base", default=1e4)
        parameters["rope_theta"] = fields.get(
            "rope.global.freq_base", default=parameters["rope_theta"]
        )
        if self._name in ("gemma3", "gemma3n", "gemma4"):
            if kind == SLIDING:
                return rope_from({"rope_theta": local, "partial_rotary_factor": dims / dim}, dim)
            if fields.get("rope.freq_base") is None:  # Ollama's older files leave the scaling out
                return None
        if (
            positions == "none"
            or not dims
            or (self._name == "granitehybrid" and not fields.flag("rope.scaling.finetuned", True))
        ):
            return NO_ROTATION
        if positions == "learned" or (
            fields.get("rope.scaling.attn_factor") and self._name == "phi3"
        ):
            return None  # long RoPE's speeds change with the context
        rope = rope_from(parameters, dim, positions == "interleaved")
        if rope is None or self._rope_factors is None:
            return rope
        if (
            inputs.finite("rope_freqs", self._rope_factors).shape != (dims // 2,)
            or not self._rope_factors.all()
        ):
            raise InvalidInputError(f"rope_freqs must have a factor for each of {dims // 2} pairs")
        return replace(rope, frequencies=rope_speeds(rope, dims) / self._rope_factors)
