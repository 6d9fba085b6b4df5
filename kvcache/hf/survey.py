"""Whether a model can be attached, and which layers its cache needs."""

import contextlib
import re
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import cache_utils

from kvcache.errors import InvalidInputError, KVCacheError, UnsupportedError
from kvcache.hf import trial
from kvcache.hf.attachment import Attachment
from kvcache.hf.call import require_runnable
from kvcache.hf.cleanup import within
from kvcache.layers import Attention, Layer, Recurrent, Rope
from kvcache.models.sources import architecture

WITHOUT_TRIAL = {
    *("gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "gpt2", "gpt_oss", "llama"),
    *("llama4_text", "ministral", "ministral3", "mistral", "mixtral", "phi", "phi3", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe"),
}
"""Families with no recurrent layers, whose logits the tests compare with the stock ones."""


def language_model(given: Any) -> Any:
    """The transformers model itself, from inside a PEFT or `torch.compile` wrapper if need be."""
    modules = given.modules() if isinstance(given, torch.nn.Module) else ()
    model = next((m for m in modules if isinstance(m, transformers.PreTrainedModel)), None)
    if model is None:
        raise InvalidInputError(
            f"attach takes a transformers model, not a {type(given).__name__}; "
            "for a pipeline, give its .model"
        )
    if any(each.is_prompt_learning for each in getattr(given, "peft_config", {}).values()):
        raise UnsupportedError("prompt and prefix tuning add rows that no token ids name")
    name = type(model).__name__
    if model.config.is_encoder_decoder or getattr(model.config, "add_cross_attention", False):
        raise UnsupportedError(f"{name} is an encoder-decoder, and the cache serves only decoders")
    if not model.can_generate():
        raise UnsupportedError(f"{name} cannot generate; load it with AutoModelForCausalLM")
    if Attachment.is_on(model):
        raise InvalidInputError(
            "the model is attached already; leave that `with`, or close() it, first"
        )
    require_runnable(model)
    return model


def layers(model: Any, always_try: bool = False) -> list[Layer]:
    """From the config if the planner knows it, and otherwise from what a first call caches.

    It then has a trial, unless it is one of the `WITHOUT_TRIAL` and `always_try` is false.
    """
    name, text = type(model).__name__, model.config.get_text_config(decoder=True)
    if "indexed_attention" in (getattr(text, "layer_types", None) or ()):
        raise UnsupportedError(
            f"{name} has sparse attention, in which an indexer picks the rows that a token sees, "
            "and the cache's attention sees them all"
        )
    planned: list[Layer] = []
    with contextlib.suppress(KVCacheError):
        if not (known := architecture(model.config)).assumed:
            planned = list(map(_as_transformers_caches, known.layers))
            is_stock = type(model).__module__.startswith("transformers.models.")
            if known.family in WITHOUT_TRIAL and is_stock and not always_try:
                return planned
    try:
        stock = transformers.DynamicCache(config=text)
        arguments = {"input_ids": trial.PROMPT, "cache": stock, "use_cache": True}
        logits = within(torch.no_grad(), lambda: model(**arguments)).logits[0, -1]
        found = planned or [_layer(model, n, layer) for n, layer in enumerate(stock.layers)]
        if not any(found):
            raise UnsupportedError("it keeps nothing in a transformers cache")
        trial.run(model, found, logits)
    except Exception as error:  # an unknown model can fail in any way
        raise UnsupportedError(f"{name} cannot be attached: {error}") from error
    return found


def with_still_keys(model: Any, found: tuple[Layer, ...]) -> list[Layer]:
    """For a calibration: if the model has no RoPE, layers that say that their keys do not turn.

    With learnt positions, as in GPT-2, they otherwise have no `rope`, since keys cannot be moved.
    """
    config = model.config.get_text_config(decoder=True)
    names = [name for name, value in vars(config).items() if value]
    names += [type(module).__name__ for module in model.modules()]
    if re.search(r"(?<![a-z])rope|rotary|RoPE|Rope|Rotary", " ".join(names)):
        return list(found)
    still = Rope(dims=0)
    return [replace(each, rope=still) if isinstance(each, Attention) else each for each in found]


def _as_transformers_caches(layer: Layer) -> Layer:
    """It may reorder a latent row's rotated pairs, which the planned `rope` does not say."""
    return replace(layer, rope=None) if isinstance(layer, Attention) and layer.latent else layer


def _layer(model: Any, number: int, stock: Any) -> Layer:
    kind = type(stock)
    if kind is cache_utils.LinearAttentionLayer and stock.number_of_states == 1:
        states = {"conv": stock.conv_states[0], "state": stock.recurrent_states[0]}
        shapes = {name: each.shape[1:] for name, each in states.items() if each is not None}
        return Recurrent(shapes) if shapes else None
    plain = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer
    if kind not in plain:
        raise UnsupportedError(f"layer {number} is of an unknown kind, {kind.__name__}")
    if stock.keys is None:
        return None
    (_, heads, _, dim), size = stock.keys.shape, getattr(stock, "sliding_window", None)
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None)
    window, chunk = (None, size) if kinds and kinds[number] == "chunked_attention" else (size, None)
    return Attention(heads, dim, window=window, chunk=chunk, v_head_dim=stock.values.shape[-1])
