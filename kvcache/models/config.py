"""Find the language model in a transformers `config.json`, and the family to read it by."""

import re
from collections.abc import Mapping
from typing import Any

from kvcache.errors import InvalidInputError, UnsupportedError
from kvcache.models.config_layers import ConfigReader
from kvcache.models.families import FAMILIES
from kvcache.models.family import Family, Positions
from kvcache.models.fields import MAX_LAYERS, Architecture
from kvcache.models.refusals import REFUSED
from kvcache.models.ropes import reach_of

_INSIDE = ("thinker_config", "text_config", "llm_config", "language_config")
_STATE_DTYPES = ("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
_NOT_A_DECODER = re.compile("Masked|Classification|QuestionAnswering|(?i:bert)|ViT|VisionModel")


def from_config(config: Mapping[str, Any]) -> Architecture:
    name, values = _text_model(config)
    assumed = name not in FAMILIES
    family = _assumed(name, values) if assumed else FAMILIES[name]
    reader = ConfigReader(name, family, values)
    layers, fields = reader.layers(), reader.fields
    context = fields.span(
        "max_position_embeddings", "n_positions", "max_seq_len", "model_max_length"
    )
    scaling = values.get("rope_scaling") or values.get("rope_parameters")
    reach = reach_of(scaling, context) if isinstance(scaling, Mapping) else context
    fields.skip_if_at_least("sliding_window", reach)  # then it does not matter which layers have it
    fields.require_understood(name, assumed)
    unstated = 1 if name == "qwen3_next" else 0  # its weights have one, which its config omits
    mtp_layers = fields.size(
        "num_nextn_predict_layers", "mtp_num_hidden_layers", default=unstated, least=0
    )
    quantization = config.get("quantization_config") or values.get("quantization_config")
    return Architecture(
        name,
        tuple(layers),
        context,
        None if family.streams else reach,
        assumed=assumed,
        compressed=tuple(reader.compressed),
        mtp_layers=min(mtp_layers, MAX_LAYERS),
        heads=reader.heads,
        indexers=reader.indexers,
        state_dtypes={key: values[key] for key in _STATE_DTYPES if values.get(key)},
        quantization=quantization if isinstance(quantization, Mapping) else {},
    )


def _text_model(config: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The type and the settings of the language model, which may sit inside a larger one."""
    name = config.get("model_type")
    if config.get("is_encoder_decoder"):
        raise UnsupportedError(f"{name} is an encoder-decoder, and only decoders are covered")
    reason = REFUSED.get(str(name).removesuffix("_model").removesuffix("_text"))
    if reason and not (reason == REFUSED["bert"] and config.get("is_decoder")):
        raise UnsupportedError(f"{name} {reason}")
    for key in _INSIDE:
        if isinstance(inner := config.get(key), Mapping):
            if name == "paligemma":  # only its prompt is bidirectional, and its rows are the same
                inner = {**inner, "use_bidirectional_attention": None}
            return _text_model({**inner, "model_type": inner.get("model_type") or name})
    if not isinstance(name, str):
        what = "a tokenizer's config" if _is_tokenizers(config) else "not a model's config"
        raise InvalidInputError(
            f"this is {what}: it has no model_type; give the model's config.json"
        )
    return f"{name}_text" if f"{name}_text" in FAMILIES else name, config


def _assumed(name: str, values: Mapping[str, Any]) -> Family:
    """A family with no defaults, which understands the fields whose meaning never varies."""
    classes = str(values.get("architectures"))
    if _NOT_A_DECODER.search(classes) and not values.get("is_decoder"):
        raise UnsupportedError(f"{name} is not a known type, and {classes} is not a decoder")
    known: dict[str, Any] = dict.fromkeys(["v_head_dim"])
    if values.get("kv_lora_rank"):
        known["kv_lora_rank"] = None
    # A window alone does not say which layers have it.
    if values.get("layer_types") or values.get("use_sliding_window") is False:
        known |= {"sliding_window": None, "idle": "max_window_layers|use_sliding_window"}
    return Family(positions=Positions.FIXED, **known)


def _is_tokenizers(config: Mapping[str, Any]) -> bool:
    return any(
        word in str(key) for key in config for word in ("tokenizer", "added_tokens", "chat_")
    )
