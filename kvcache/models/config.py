"""The layers of a model, from a transformers `config.json`."""

from collections.abc import Mapping
from typing import Any

from kvcache._util import inputs
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Rope
from kvcache.models import patterns
from kvcache.models.families import FAMILIES, rotating_layers
from kvcache.models.fields import MAX_LAYERS, Architecture, Fields
from kvcache.models.patterns import CHUNKED, FULL, LINEAR, NOTHING, SLIDING
from kvcache.models.ropes import NO_ROTATION, rope_from

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_SPELLINGS = {"attention": FULL, "mamba": LINEAR, "moe": NOTHING}


def from_config(config: Mapping[str, Any]) -> Architecture:
    name, values = _text_model(config)
    reader = _Reader(name, values)
    fields, kinds = reader.fields, reader.kinds()
    layers = [reader.layer(number, kind, len(kinds)) for number, kind in enumerate(kinds)]
    if "num_kv_shared_layers" in reader.family.defaults:
        layers = patterns.with_sharing(layers, kinds, fields.size("num_kv_shared_layers", least=0))
    if name == "gemma4_text" and values.get("use_bidirectional_attention") == "vision":
        fields.get("use_bidirectional_attention")  # within an image only: the rows are the same
    fields.require_understood(name)
    context = fields.span("max_position_embeddings", "n_positions")
    return Architecture(name, tuple(patterns.without_idle_windows(layers, context)), context)


def _text_model(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The type and the settings of the language model, which may sit inside a larger one."""
    outer = config.get("model_type")
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(f"{outer} is an encoder-decoder, and only decoders are covered")
    inner = config.get("text_config")
    values = inner if isinstance(inner, Mapping) else config
    given = values.get("model_type") or outer
    if not isinstance(given, str):
        what = "a tokenizer's config" if _is_tokenizers(config) else "not a model's config"
        raise InvalidInputError(
            f"this is {what}: it has no model_type; give the model's config.json"
        )
    for name in (given, f"{given}_text"):
        if name in FAMILIES:
            return name, values
    raise UnsupportedError(
        f"model_type={given!r} is not covered; the types are {', '.join(FAMILIES)}"
    )


def _is_tokenizers(config: Mapping[str, Any]) -> bool:
    return any(
        word in str(key) for key in config for word in ("tokenizer", "added_tokens", "chat_")
    )


class _Reader:
    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        self.name, self.family = name, FAMILIES[name]
        defaults: dict[str, Any] = dict(zip(_SIZES, self.family.sizes, strict=True)) | dict(
            self.family.defaults
        )
        self.fields = fields = Fields(values, defaults)
        self._heads = fields.size("num_attention_heads", "n_head")
        hidden = fields.size("hidden_size", "n_embd")
        self._head_dim = fields.size(
            "head_dim", "attention_head_dim", default=hidden // self._heads
        )
        self._kv_heads = fields.size("num_key_value_heads", default=self._heads)
        if "sliding_window" in defaults:
            window = fields.span("sliding_window")
            if values.get("sliding_window_size") == window:
                fields.get("sliding_window_size")  # an older name, which Gemma 2 carries too
        if values.get("attn_rotary_emb") == self._head_dim * defaults.get(
            "partial_rotary_factor", 1
        ):
            fields.get("attn_rotary_emb")  # Bamba's configs say again what the model implies
        self._recurrent = self.family.recurrent(fields) if self.family.recurrent else None
        self._ropes: dict[tuple[str, int], Rope | None] = {}
        self._rope(FULL, self._head_dim)  # so that its fields count as read with no such layer

    def kinds(self) -> list[str]:
        fields, lists = self.fields, ("layer_types", "layers_block_type")
        count = inputs.integer(
            "num_hidden_layers", fields.size("num_hidden_layers", "n_layer"), 1, MAX_LAYERS
        )
        implied = self.family.pattern(fields, count)
        listed = fields.listed(*lists, count=None if self.name == "nemotron_h" else count)
        kinds = [_SPELLINGS.get(str(kind), str(kind)) for kind in listed or implied]
        inputs.integer("the number of layers", len(kinds), 1, MAX_LAYERS)
        return [*kinds[:-1], FULL] if self.name == "gemma4_text" else kinds

    def layer(self, number: int, kind: str, count: int) -> Layer:
        fields = self.fields
        if kind == NOTHING or (kind == LINEAR and self._recurrent):
            return self._recurrent if kind == LINEAR else None
        window = fields.span("sliding_window") if kind == SLIDING else None
        chunk = fields.span("attention_chunk_size") if kind == CHUNKED else None
        if kind != FULL and not (window or chunk):
            raise UnsupportedError(
                f"layer_types has {kind!r}, which is not understood for {self.name} or has no size"
            )
        if "kv_lora_rank" in self.family.defaults:
            fields.get("qk_nope_head_dim", "qk_head_dim", "v_head_dim")  # these are not cached
            rotated = fields.size("qk_rope_head_dim")
            return patterns.latent(fields.size("kv_lora_rank"), rotated, self._rope(kind, rotated))
        kv_heads, dim = self._shape(number, kind)
        rotates = self.name != "llama4_text" or rotating_layers(fields, count)[number]
        rope = self._rope(kind, dim) if rotates else NO_ROTATION
        return Attention(kv_heads, dim, window=window, chunk=chunk, rope=rope)

    def _shape(self, number: int, kind: str) -> tuple[int, int]:
        """KV heads and head size. Only Gemma 4 has them differ between layers."""
        fields, own = self.fields, {}
        if self.name == "gemma4_text":
            global_heads, global_dim = (
                fields.get("num_global_key_value_heads"),
                fields.get("global_head_dim"),
            )
            if by_layer := fields.mapping("per_layer_config"):
                by_number = {str(key).lstrip("0") or "0": value for key, value in by_layer.items()}
                own = Fields(by_number).mapping(str(number))
            elif kind == FULL:
                shared = fields.flag("attention_k_eq_v")
                own = {
                    "head_dim": global_dim,
                    "num_key_value_heads": global_heads if shared else None,
                }
        override = Fields(own)
        shape = (
            override.size("num_key_value_heads", default=self._kv_heads),
            override.size("head_dim", default=self._head_dim),
        )
        override.require_understood(self.name)
        return shape

    def _rope(self, kind: str, dim: int) -> Rope | None:
        if (kind, dim) not in self._ropes:
            self._ropes[kind, dim] = self._read_rope(kind, dim)
        return self._ropes[kind, dim]

    def _read_rope(self, kind: str, dim: int) -> Rope | None:
        fields, positions = self.fields, self.family.positions
        if self.name == "granitemoehybrid" and fields.get("position_embedding_type") == "rope":
            positions = "rope"
        parameters = {
            "rope_theta": fields.get("rope_theta", default=1e4),
            "partial_rotary_factor": fields.get("partial_rotary_factor"),
            "original_max_position_embeddings": fields.get(
                "original_max_position_embeddings", "max_position_embeddings"
            ),
        }
        given = fields.mapping("rope_parameters", "rope_scaling")
        local = (
            fields.get("rope_local_base_freq")
            if "rope_local_base_freq" in self.family.defaults
            else None
        )
        if FULL in given or SLIDING in given:
            given = Fields(given).mapping(kind)
        elif local and kind == SLIDING:  # Gemma 3 scales only its full layers
            given = {}
        if local and kind == SLIDING:
            parameters["rope_theta"] = local
        if positions in ("learned", "none"):
            return None if positions == "learned" else NO_ROTATION
        interleaved = positions == "interleaved"
        if self.name == "deepseek_v3":
            interleaved = fields.flag("rope_interleave", True)
        return rope_from(parameters | given, dim, interleaved)
