"""The layers of a model, from the fields of its config and the description of its family."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvcache._util import inputs
from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.layers import Attention, Layer, Parallel, Rope, Shared
from kvcache.models import compressed, patterns
from kvcache.models.family import SIZES, Family, Positions
from kvcache.models.fields import MAX_LAYERS, POSITION_FIELDS, Compressed, Fields
from kvcache.models.patterns import (
    CHUNKED,
    FULL,
    HYBRID,
    HYBRID_SLIDING,
    INDEXED,
    LINEAR,
    NOTHING,
    SLIDING,
)
from kvcache.models.ropes import NO_ROTATION, rope_from

_SPELLINGS = {"attention": FULL, "mamba": LINEAR, "conv": LINEAR, "moe": NOTHING}
_SPELLINGS["deepseek_sparse_attention"] = INDEXED
_SPELLINGS |= dict.fromkeys([compressed.SPARSE, compressed.HEAVY], SLIDING)
_ROW_SIZES = ("num_key_value_heads", "head_dim", "v_head_dim", "kv_lora_rank", "qk_rope_head_dim")
_QUERY_SIZES = re.compile("num_attention_heads|qk_nope_head_dim|q(k)?_head_dim")
_LOCAL_THETAS = ("rope_local_base_freq", "swa_rope_theta")


class ConfigReader:
    """Owns `fields`, which afterwards knows what was left unread.

    `layers` also finds the `compressed` rows, and the size of each of the `indexers`' keys.
    """

    def __init__(self, name: str, family: Family, values: Mapping[str, Any]) -> None:
        self._name, self._family, self._values = name, family, values
        self.fields = fields = Fields(values, family.defaults)
        fields.skip(_QUERY_SIZES)
        if family.idle:
            fields.skip(family.idle)
        if family.positions in (Positions.FIXED, Positions.NONE):
            fields.skip(POSITION_FIELDS)
        renamed = {usual: fields.get(own) for usual, own in family.names.items() if own in values}
        for usual in {"rope_theta", "partial_rotary_factor"} & family.names.keys() - renamed.keys():
            renamed[usual] = family.defaults.get(usual)  # transformers reads only its own name
        self._model = _with_sizes(name, fields.with_values(renamed), family)
        """The settings under their usual names. A layer may differ from them."""
        self.heads = self._model.size("num_attention_heads")
        self.compressed: list[Compressed] = []
        self.indexers: dict[int, int] = {}
        self._skip_repeats()

    def layers(self) -> list[Layer]:
        kinds, family, model = self._kinds(), self._family, self._model
        rotating = family.rotating(model, kinds) if family.rotating else [True] * len(kinds)
        if "layer_rope_theta" in family.defaults:  # 0 for a layer that does not rotate
            rotating = model.listed("layer_rope_theta", count=len(kinds)) or rotating
        self._indexers = self._layers_with_indexers(len(kinds))
        # So that their fields count as read in a model with no such layer.
        self._rope(model, FULL, model.size("head_dim"))
        if family.state:
            family.state(model)

        layers = [self._layer(n, kind, rotating[n]) for n, kind in enumerate(kinds)]
        if "num_kv_shared_layers" in family.defaults:
            return patterns.with_sharing(layers, kinds, model.size("num_kv_shared_layers", least=0))
        if family.compression:
            layers, self.compressed = family.compression(model, layers, self._indexers)
        return family.loop(model, layers) if family.loop else layers

    def _has(self, feature: str) -> bool:
        return feature in self._family.defaults

    def _skip_repeats(self) -> None:
        """Some configs say a thing twice, or say what changes no row."""
        model, values = self._model, self._values
        window = model.span("sliding_window") if self._has("sliding_window") else None
        rotated = model.size("head_dim") * self._family.defaults.get("partial_rotary_factor", 1)
        harmless = {
            "sliding_window_size": window,
            "attn_rotary_emb": rotated,
            "use_bidirectional_attention": "vision",
            "rope_interleave": self._family.positions is Positions.PAIRS,
        }
        model.get(*(name for name, value in harmless.items() if values.get(name) == value))

    def _kinds(self) -> list[str]:
        model = self._model
        count = inputs.integer("num_hidden_layers", model.size("num_hidden_layers"), 1, MAX_LAYERS)
        implied = self._family.order(model, count)
        lists = "layer_types", "layers_block_type"
        # A list may go on with the MTP layers, which are no part of a decode.
        drafting = model.size("num_nextn_predict_layers", default=0, least=0)
        listed = model.listed(*lists)
        if listed and len(listed) == count + drafting:
            listed = listed[:count]
        elif self._name != "nemotron_h":  # whose list is what counts its layers
            model.listed(*lists, count=count)
        kinds = [_SPELLINGS.get(str(kind), str(kind)) for kind in listed or implied]
        inputs.integer("the number of layers", len(kinds), 1, MAX_LAYERS)
        if self._family.compression:  # whose indexers' keys are no part of the rows
            return [FULL if kind == INDEXED else kind for kind in kinds]
        if {compressed.SPARSE, compressed.HEAVY} & set(map(str, listed or ())):
            raise UnsupportedError(f"layer_types has compressed layers, which {self._name} lacks")
        return [*kinds[:-1], FULL] if self._has("global_head_dim") else kinds

    def _layer(self, number: int, kind: str, rotates: object) -> Layer:
        own, state = self._settings_of(number, kind), self._family.state
        if kind == NOTHING or own is None:
            return None
        if kind == LINEAR and state:
            return state(own)
        window = own.span("sliding_window") if kind in (SLIDING, HYBRID_SLIDING) else None
        chunk = own.span("attention_chunk_size") if kind == CHUNKED else None
        is_full = kind == FULL or (kind, bool(state)) == (HYBRID, True)
        if not (is_full or window or chunk or (kind == INDEXED and self._has("index_head_dim"))):
            raise UnsupportedError(
                f"layer_types has {kind!r}, which is not understood for {self._name} or has no size"
            )
        if not isinstance(rotates, bool):
            own = own.with_values({"layer_rope_theta": rotates})
        rows = replace(self._rows(own, kind, bool(rotates)), window=window, chunk=chunk)
        indexer = own.size("index_head_dim") if kind == INDEXED and self._indexers[number] else 0
        if indexer:
            self.indexers[number] = indexer
        if (source := self._source(number)) != number:
            return patterns.latent(indexer, 0, None) if indexer else Shared(source)
        rows = patterns.with_indexer(rows, indexer) if indexer else rows
        return Parallel(rows, state(own)) if state and kind in (HYBRID, HYBRID_SLIDING) else rows

    def _rows(self, own: Fields, kind: str, rotates: bool) -> Attention:
        if self._has("kv_lora_rank"):
            own.get("v_head_dim")  # a latent layer's heads are never cached
            rotated = own.size("qk_rope_head_dim", least=0) if rotates else 0
            rope = self._rope(own, kind, rotated) if rotated else NO_ROTATION
            return patterns.latent(own.size("kv_lora_rank"), rotated, rope)
        dim = own.size("head_dim")
        value_dim = own.size("v_head_dim", default=dim) if self._has("v_head_dim") else dim
        return Attention(
            own.size("num_key_value_heads"),
            dim,
            v_head_dim=None if value_dim == dim else value_dim,
            rope=self._rope(own, kind, dim) if rotates else NO_ROTATION,
        )

    # How layers differ

    def _settings_of(self, number: int, kind: str) -> Fields | None:
        """One layer's settings; None if it has no attention at all."""
        model, own = self._model, dict[str, Any]()
        if kind in (SLIDING, HYBRID_SLIDING):
            if self._name.startswith("mimo"):
                own["num_key_value_heads"] = 2 * model.size("num_key_value_heads")
            own |= {name: size for name in _ROW_SIZES if (size := model.get(f"swa_{name}"))}
        elif self._has("global_head_dim"):
            dim, heads = model.get("global_head_dim"), model.get("num_global_key_value_heads")
            own = {"head_dim": dim}
            if heads and model.flag("attention_k_eq_v"):
                own["num_key_value_heads"] = heads
        if by_layer := model.mapping("per_layer_config"):
            by_number = {str(key).lstrip("0") or "0": value for key, value in by_layer.items()}
            own = Fields(by_number).mapping(str(number))
            listed = Fields(own)
            listed.skip(_QUERY_SIZES)
            listed.get(*_ROW_SIZES, "sliding_window")
            listed.require_understood(self._name)
        if self._has("block_configs"):
            blocks = model.listed("block_configs", count=model.size("num_hidden_layers"))
            block = Fields({"block": blocks[number] if blocks else None}).mapping("block")
            attention = Fields(Fields(block).mapping("attention"))
            if attention.flag("no_op") or attention.flag("replace_with_linear"):
                return None
            group = attention.size("n_heads_in_group")
            attention.require_understood(self._name)
            own["num_key_value_heads"] = model.size("num_attention_heads") // group
        return model.with_values({name: size for name, size in own.items() if size is not None})

    def _layers_with_indexers(self, count: int) -> list[bool]:
        """A layer without one takes an earlier layer's choice of rows."""
        model = self._model
        if not self._has("index_head_dim"):
            return [False] * count
        model.skip(
            re.compile("^index_(head_dim|topk|n_heads|block|local|share_for)|^sparse_attention_c")
        )
        name = "indexer_types" if model.get("indexer_types") else "index_topk_pattern"
        if isinstance(letters := model.get(name), str):
            model = model.with_values({name: list(letters)})
        every = model.size("index_topk_freq", default=1, least=0) or 1
        first = model.size("index_skip_topk_offset", default=2, least=0) - 1
        if listed := model.listed(name, count=count):
            return [each in ("full", "F") for each in listed]
        return [max(number - first, 0) % every == 0 for number in range(count)]

    def _source(self, number: int) -> int:
        """The layer whose rows this one attends on."""
        if not self._has("kv_source_layers"):
            return number
        sources = self._model.listed("kv_source_layers", count=len(self._indexers))
        return inputs.integer("kv_source_layers", sources[number], 0, number) if sources else number

    def _rope(self, own: Fields, kind: str, dim: int) -> Rope | None:
        positions = self._family.positions
        if positions in (Positions.FIXED, Positions.NONE):
            return NO_ROTATION if positions is Positions.NONE else None
        # A config may say a thing in two places. If it contradicts itself, engines differ.
        names = "rope_parameters", "rope_scaling"
        stated = [own.mapping(name) for name in names if self._values.get(name)]
        usual = own.mapping(*names)
        readings = stated or [usual]
        if trained := own.get("original_max_position_embeddings"):
            readings.append(readings[0] | {"original_max_position_embeddings": trained})
        ropes = {self._rope_by(given, own, kind, dim) for given in readings}
        return ropes.pop() if len(ropes) == 1 else None

    def _rope_by(self, given: dict[str, Any], own: Fields, kind: str, dim: int) -> Rope | None:
        """`given` is the value of `rope_parameters`, or of `rope_scaling`."""
        parameters = {
            "rope_theta": own.get("rope_theta", default=1e4),
            "partial_rotary_factor": own.get("partial_rotary_factor"),
            "original_max_position_embeddings": own.get(
                "original_max_position_embeddings", "max_position_embeddings"
            ),
        }
        if self._has("rotary_dim") and own.get("rotary_dim"):
            parameters["partial_rotary_factor"] = own.size("rotary_dim") / dim
        local = [name for name in _LOCAL_THETAS if self._has(name)]
        local_theta = own.get(*local, default=parameters["rope_theta"])
        if local and kind == SLIDING:
            parameters["rope_theta"] = local_theta
        if FULL in given or SLIDING in given:
            given = Fields(given).mapping(kind)
        elif local and kind == SLIDING:  # these families scale only their full layers
            given = {}
        theta = own.get("layer_rope_theta") if self._has("layer_rope_theta") else None
        if isinstance(theta, int | float):
            given["rope_theta"] = theta
        interleaved = self._family.positions is Positions.PAIRS
        if self._has("kv_lora_rank"):
            given["partial_rotary_factor"] = 1  # `dim` is the rotated part already
            interleaved = own.flag("rope_interleave", interleaved)
        parameters |= given
        rope = rope_from(parameters, dim, interleaved)
        # For most types transformers rotates whole heads, whatever the config says.
        may_be_partial = self._has("partial_rotary_factor") or self._family.defaults.get(
            "rotary_dim"
        )
        return rope if may_be_partial or (rope and rope.dims in (None, dim)) else None


def _with_sizes(name: str, fields: Fields, family: Family) -> Fields:
    """The fields with each of `SIZES` settled, under its usual name."""

    def size(usual: str, default: int | None = None) -> int:
        names = usual, *SIZES[usual]
        if fields.get(*names, default=(default := default or family.defaults.get(usual))) is None:
            raise InvalidInputError(f"{name!r} is not a known type, and its config has no {usual}")
        return fields.size(*names, default=default)

    sizes = {usual: size(usual) for usual in list(SIZES)[:3]}
    heads, width = sizes["num_attention_heads"], sizes["hidden_size"]
    if "attention_hidden_size" in family.defaults:  # Zamba attends on its input and its embedding
        width = fields.size("attention_hidden_size", default=2 * width)
    sizes["head_dim"] = size("head_dim", width // heads)
    if family.defaults.get("num_key_value_heads") == 0:
        fields = fields.with_values({"num_key_value_heads": heads})
    sizes["num_key_value_heads"] = size("num_key_value_heads", heads)
    if "attn_config" in family.defaults:
        inner = Fields(fields.mapping("attn_config"))
        heads = (
            1 if inner.get("attn_type") == "multiquery_attention" else sizes["num_key_value_heads"]
        )
        sizes["num_key_value_heads"] = inner.size("kv_n_heads", default=heads)
    if "multi_query" in family.defaults:
        several = fields.size("num_kv_heads", "n_head_kv", default=heads)
        single = fields.flag("multi_query") and not fields.flag("new_decoder_architecture")
        sizes["num_key_value_heads"] = 1 if single else several
    return fields.with_values(sizes)
