"""A tiny model of any type in transformers, and what it really caches."""

import importlib
import re

TOKENS = 12
_SIZES = {
    r"num_hidden_layers|n_layers?|num_layers|layers": 8,
    r"hidden_size|n_embd|d_model|embed_dim|word_embed_proj_dim": 128,
    r"num_attention_heads|n_heads?|num_heads|attention_heads": 4,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|q_lora_rank": 32,
    r"vocab_size.*": 64,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|n_group|topk_group|num_expert_group": 1,
    r"sliding_window(_size)?|attention_chunk_size|(attention_)?window_size": 8,
    r"(pad|bos|eos)_token_id": 1,
}


def all_types():
    """Each causal or vision-language type."""
    from transformers.models.auto import modeling_auto as auto

    return {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }


def tiny_fields(default):
    """Small values for those of a config's sizes that are large."""
    fields = default.to_dict()
    small = {
        name: size
        for name, value in fields.items()
        for pattern, size in _SIZES.items()
        if re.fullmatch(pattern, name) and type(value) is int
    }
    # A type with no such field ignores it, and so must the planner.
    return small | {"num_key_value_heads": 4 if "kv_lora_rank" in fields else 2}


def build(config):
    import torch
    import transformers

    torch.manual_seed(0)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config).eval()
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    kinds = {
        name: each
        for name, each in vars(module).items()
        if getattr(each, "config_class", None) is type(config)
        and re.search("Model$|ForCausalLM$", name)
        and "PreTrained" not in name
    }
    return kinds[min(kinds)]._from_config(config).eval()


def cached(model, start):
    """What each layer keeps of a few tokens at the positions from `start`, by our names."""
    import torch
    import transformers

    positions, ids = torch.arange(start, start + TOKENS)[None], torch.arange(2, 2 + TOKENS)[None]
    kind = model.config.model_type
    makes_none = kind in ("recurrent_gemma", "granite4_vision_text")
    given = {"cache": transformers.DynamicCache(config=model.config)} if makes_none else {}
    with torch.no_grad():
        out = model(input_ids=ids, position_ids=positions, use_cache=True, **given)
    cache = given.get("cache") or out.cache
    layers = [kept(layer) for layer in cache.layers]
    if kind == "minimax":
        layers += [{} for _ in range(len(cache.linear_cache) - len(layers))]
        for layer, state in zip(layers, cache.linear_cache, strict=False):
            layer |= {"state": state[0]} if len(state) else {}
    if kind == "recurrent_gemma":
        for layer, block in zip(layers, model.model.layers, strict=True):
            if hasattr(own := block.temporal_block, "rg_lru"):
                layer |= {"conv": own.conv1d_state[0], "state": own.rg_lru.recurrent_states[0]}
    return layers


def kept(layer):
    """Rows are [tokens, heads, dim]."""
    rows = {half: getattr(layer, half, None) for half in ("keys", "values")}
    found = {half: each[0].transpose(0, 1) for half, each in rows.items() if each is not None}
    others = {"indexer": getattr(layer, "compressed_states", {}).get("indexer")}
    for name, held in (("conv", "conv_states"), ("state", "recurrent_states")):
        for number, each in getattr(layer, held, {}).items():
            others[f"{name}_{number}" if number else name] = each
    return found | {name: each[0] for name, each in others.items() if each is not None}
