"""Tiny transformers models, and the ways to generate with them."""

import contextlib
import math

from tests.integration.test_planner import OPTIONS

SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "tie_word_embeddings": False}
WINDOW = {"sliding_window": 16, "head_dim": 32}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 24}
MAIN = {
    "llama": {"head_dim": 32},
    "mistral": WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 1.0},
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_oss": WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": LINEAR,
    "bamba": {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
    | {"attn_layer_indices": [1], "num_attention_heads": 2},
    "gpt2": {"num_attention_heads": 2},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "deepseek_v3": EXPERTS | LATENT,
}
ONE_OF_EACH = ["llama", "gemma3_text", "qwen3_5_text"]
F32 = {"capacity": 2048, "k": "f32", "v": "f32"}


def tiny(family, seed=0, **changes):
    import torch
    import transformers

    options = MAIN.get(family) or {"num_hidden_layers": 6} | OPTIONS.get(family, {})
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return remembering(model.eval())


def remembering(model):
    """Stock recurrent weights forget at once, which would hide a wrong state."""
    import torch

    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            rates = torch.linspace(math.log(0.002), math.log(0.05), weight.numel())
            weight.data = rates.view(weight.shape)
    return model


def ids(length, seed=0):
    import torch

    return torch.randint(2, 256, (1, length), generator=torch.Generator().manual_seed(seed))


def padded(*rows):
    import torch

    width = max(row.shape[1] for row in rows)
    batch = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return {"input_ids": batch, "attention_mask": (batch != 0).long()}


def generate(model, input_ids, **options):
    import torch

    torch.manual_seed(1)
    options = {"max_new_tokens": 20, "do_sample": False} | options
    return model.generate(input_ids, output_logits=True, return_dict_in_generate=True, **options)


def assert_alike(ours, stock, atol=1e-4):
    import torch

    assert ours.sequences.tolist() == stock.sequences.tolist()
    torch.testing.assert_close(ours.logits, stock.logits, atol=atol, rtol=0)


@contextlib.contextmanager
def reusing(cache, tokens):
    before = cache.stats().reused_tokens
    yield
    assert cache.stats().reused_tokens - before == tokens
    assert not any(pool.used for pool in cache.stats().pools)
    cache.check()
