"""The layers of a model, from its GGUF metadata."""

import re
from dataclasses import replace
from typing import Any

from kvcache._util import inputs
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Parallel, Recurrent, Rope, rope_speeds
from kvcache.models import loops, patterns
from kvcache.models.family import Positions
from kvcache.models.fields import MAX_LAYERS, POSITION_FIELDS, Architecture, Fields
from kvcache.models.gguf_families import GGUF_FAMILIES, GgufFamily
from kvcache.models.gguf_file import GgufModel
from kvcache.models.patterns import CHUNKED, HYBRID, LINEAR, NOTHING, SLIDING
from kvcache.models.refusals import REFUSED
from kvcache.models.ropes import NO_ROTATION, reach_of, rope_from

_IDLE = re.compile(
    r"^(vision|audio|mm|sam)\.|head_dim$|v_head_reordered|rope.scaling_beta|alibi|time_step_rank|"
    r"rope\.scaling\.(m|attn_)scale|rope\.partial_rotary_factor|_length(_mla)?_swa$|dimension_count_swa|freq_base_swa|"
    "shortconv.l_cache"
)
"""Keys that change no row, or are read only where a layer needs them."""


def from_gguf(model: GgufModel) -> Architecture:
    metadata = model.metadata
    name = metadata.get("general.architecture")
    if not isinstance(name, str):
        raise InvalidInputError("the GGUF file names no architecture; of a split one, give part 1")
    if name in REFUSED:
        raise UnsupportedError(f"the architecture {name} {REFUSED[name]}")
    prefix, assumed = f"{name}.", name not in GGUF_FAMILIES
    fields = Fields(
        {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    )
    if not fields.flag("attention.causal", True):
        raise UnsupportedError(f"this {name} model {REFUSED['bert']}")
    family = GgufFamily(positions=Positions.FIXED) if assumed else GGUF_FAMILIES[name]
    reader = _Reader(name, family, fields, model)
    kinds = reader.kinds()
    layers = [reader.layer(number, kind) for number, kind in enumerate(kinds)]
    shared = fields.get("attention.shared_kv_layers", "num_kv_shared_layers", default=0)
    if isinstance(shared, float) and shared.is_integer():  # as some converters write it
        shared = int(shared)
    layers = patterns.with_sharing(layers, kinds, inputs.integer("shared_kv_layers", shared))
    if name == "nanbeige":
        fields.get("skip_loop_final_norm")
        layers = loops.repeated(layers, layers, fields.size("num_loops", default=1))
    context = fields.span("context_length")
    reach = reach_of(reader.rope_parameters, context)
    fields.skip_if_at_least("attention.sliding_window", reach)
    fields.require_understood(name, assumed)
    drafting = min(fields.size("nextn_predict_layers", default=0, least=0), MAX_LAYERS)
    return Architecture(
        name, tuple(layers), context, reach, model.nbytes, assumed, mtp_layers=drafting
    )


class _Reader:
    def __init__(self, name: str, family: GgufFamily, fields: Fields, model: GgufModel) -> None:
        self._name, self._family, self._fields = name, family, fields
        self._model, self.rope_parameters = model, self._rope_parameters()
        fields.skip(_IDLE)
        if family.positions in (Positions.FIXED, Positions.NONE):
            fields.skip(POSITION_FIELDS)
        self._count = inputs.integer("block_count", fields.size("block_count"), 1, MAX_LAYERS)
        heads = self._each("attention.head_count", [0] * self._count)
        self._heads, self._kv_heads = max(heads), self._each("attention.head_count_kv", heads)
        self._dim = fields.size("embedding_length") // max(self._heads, 1)
        self._window, names = family.window, ("attention.sliding_window", "attention.chunk_size")
        if family.period > 1 and fields.get(*names) is not None:
            self._window = fields.span(*names)

    def _each(self, name: str, default: list[int]) -> list[int]:
        """A number that may be given once or for each layer."""
        if not isinstance(value := self._fields.get(name), list):
            return default if value is None else [inputs.integer(name, value)] * self._count
        return [
            inputs.integer(name, n) for n in self._fields.listed(name, count=self._count) or default
        ]

    def kinds(self) -> list[str]:
        fields, family = self._fields, self._family
        drafting = fields.size("nextn_predict_layers", default=0, least=0)  # not part of a decode
        count = max(self._count - drafting, 1)
        names = ("attention.sliding_window_pattern",)
        if family.others == LINEAR:
            names = ("attention.recurrent_layers",)
        period = fields.size("full_attention_interval", default=family.period)
        if isinstance(given := fields.get(*names), list):
            is_other = fields.listed(*names, count=count if len(given) == count else self._count)
        else:
            period = fields.size(*names, default=period)
            is_other = [(n + (not family.full_first)) % period for n in range(count)]
        has_others = family.others == LINEAR or self._window
        kinds = [family.others if each and has_others else family.full for each in is_other or ()]
        widths = self._each("feed_forward_length", [0] * self._count)
        for number in (n for n in range(len(kinds)) if not self._kv_heads[n]):
            is_mlp = self._name == "deci" or (widths[number] and "nemotron" in self._name)
            kinds[number] = NOTHING if is_mlp else LINEAR
        return kinds[:count]

    def layer(self, number: int, kind: str) -> Layer:
        if kind in (LINEAR, NOTHING):
            return self._recurrent() if kind == LINEAR else None
        rows = replace(
            self._rows(number, kind),
            window=self._window if kind == SLIDING else None,
            chunk=self._window if kind == CHUNKED else None,
        )
        if indexer := self._indexer(number, kind):
            rows = patterns.with_indexer(rows, indexer)
        return Parallel(rows, self._recurrent()) if kind == HYBRID else rows

    def _size(self, name: str, kind: str, default: int | None = None, least: int = 1) -> int:
        """A size of which window layers may have their own."""
        own = self._fields.get(f"{name}_swa")
        names = [f"{name}_swa"] * (kind == SLIDING and own is not None)
        return self._fields.size(*names, name, default=default, least=least)

    def _rows(self, number: int, kind: str) -> Attention:
        fields, family = self._fields, self._family
        dim, value_dim = (
            self._size(f"attention.{x}_length", kind, self._dim) for x in ("key", "value")
        )
        if family.latent or self._name == "minicpm3":  # llama.cpp expands MiniCPM3's rows
            rank = self._size("attention.kv_lora_rank", kind)
            if fields.get("attention.key_length_mla", "attention.value_length_mla"):
                rotated = self._size("rope.dimension_count", kind)
                return patterns.latent(rank, rotated, self._rope(kind, rotated))
        rope = self._rope(kind, dim)
        # With no window at all, the small models of a family rotate in every layer.
        if family.unrotated and (number + 1) % family.unrotated == 0:
            rope = NO_ROTATION if self._window or family.period == 1 else rope
        return Attention(
            self._kv_heads[number],
            dim,
            v_head_dim=None if value_dim == dim else value_dim,
            rope=None if family.latent else rope,  # an older file, with the rotated part last
        )

    def _indexer(self, number: int, kind: str) -> int:
        """The size of the layer's indexer key; 0 if it has none."""
        fields, is_dense = self._fields, False
        if self._name == "minimax-m3":
            is_dense = number < fields.size("leading_dense_block_count", default=0, least=0)
        elif not self._family.latent:
            return 0
        fields.skip(re.compile(r"indexer\.(head_count|top_k|block_size|local_blocks)"))
        if self._name == "glm-dsa" and (fields.span("context_length") or 0) >= 1 << 20:
            is_dense = number > 1 and number % 4 != 2  # GLM-5.2's first files do not say so
        own = fields.get("attention.indexer.types")
        if isinstance(own, list) and number < len(own):
            is_dense = not own[number]
        size = fields.size("attention.indexer.key_length", default=0, least=0)
        return 0 if is_dense or kind == SLIDING else size

    def _recurrent(self) -> Recurrent:
        size, kind = self._fields.size, self._family.state
        if kind == "convolution":
            return Recurrent({"conv": (size("embedding_length"), size("shortconv.l_cache"))})
        if kind == "lightning":
            dim = size("attention.key_length", default=self._dim)
            return Recurrent({"state": (self._heads, dim, dim)})
        width = size("ssm.conv_kernel")
        if kind == "kimi":
            dim = size("kda.head_dim")
            return patterns.delta_rule(self._heads, dim, self._heads, dim, width)
        inner, state = size("ssm.inner_size"), size("ssm.state_size")
        if kind == "mamba":
            return patterns.mamba(inner, state, width)
        heads, groups = size("ssm.time_step_rank"), size("ssm.group_count")
        if kind == "delta rule":
            return patterns.delta_rule(groups, state, heads, inner // heads, width)
        return patterns.mamba2(heads, inner // heads, groups, state, width)

    def _rope(self, kind: str, dim: int) -> Rope | None:
        fields, positions = self._fields, self._family.positions
        dims = self._size("rope.dimension_count", kind, dim, least=0)
        parameters = self.rope_parameters | {"partial_rotary_factor": dims / dim}
        is_gemma = self._name.startswith("gemma")
        local = fields.get(
            "rope.freq_base_swa",
            "rope.local.freq_base",
            "rope.freq_base_local",
            default=1e4 if is_gemma else parameters["rope_theta"],
        )
        if self._family.local_rope and kind == SLIDING:
            return rope_from({"rope_theta": local, "partial_rotary_factor": dims / dim}, dim)
        if self._family.local_rope and is_gemma and fields.get("rope.freq_base") is None:
            return None  # Ollama's older files leave the scaling out
        unused = self._name.startswith("granite") and not fields.flag(
            "rope.scaling.finetuned", True
        )
        if positions is Positions.NONE or not dims or unused:
            return NO_ROTATION
        if positions is Positions.FIXED or not self._has_known_speeds(kind):
            return None
        rope = rope_from(parameters, dim, positions is Positions.PAIRS)
        if rope is None or (factors := self._model.rope_tensors.get("rope_freqs")) is None:
            return rope
        if inputs.finite("rope_freqs", factors).shape != (dims // 2,) or not factors.all():
            raise InvalidInputError(f"rope_freqs must have a factor for each of {dims // 2} pairs")
        return replace(rope, frequencies=rope_speeds(rope, dims) / factors)

    def _has_known_speeds(self, kind: str) -> bool:
        """Whether the file settles how fast each pair turns, once and for all."""
        get, tensors = self._fields.get, self._model.rope_tensors
        theta = self.rope_parameters["rope_theta"]
        # Long RoPE's speeds change with the context.
        if not theta or "rope_factors_long" in tensors:
            return False
        if self._name in ("phi3", "minicpm") and get("rope.scaling.attn_factor"):
            return False
        # Of the families with one RoPE, llama.cpp heeds a window's own base in some but not all.
        if kind in (SLIDING, CHUNKED) and get("rope.freq_base_swa", default=theta) != theta:
            return False
        if "rope_freqs" in tensors:
            return True
        # The factors may be in a part that is missing. Gemma 4 always needs them.
        if self._model.nbytes is None or self._name == "gemma4":
            return False
        return bool(get("rope.dimension_count")) or get("rope.partial_rotary_factor") in (
            None,
            0,
            1,
        )

    def _rope_parameters(self) -> dict[str, Any]:
        """In transformers' words. Ollama writes a zero or an empty string for what is not set."""
        get = self._fields.get
        factor = get("rope.scaling.factor", "rope.scale_linear")
        implied = "yarn" if self._name == "gptoss" else "linear"  # as Ollama and llama.cpp take it
        scaling = get("rope.scaling.type") or ("none" if factor in (None, 0, 1) else implied)
        context, trained = get("context_length"), get("rope.scaling.original_context_length")
        return {
            "rope_type": "default" if scaling == "none" else scaling,
            "rope_theta": get("rope.global.freq_base", "rope.freq_base", default=1e4),
            "factor": factor,
            "original_max_position_embeddings": trained or context,
            "beta_fast": get("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast") or None,
            "beta_slow": get("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow") or None,
        }
