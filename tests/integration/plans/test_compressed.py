"""Models that keep one row for several tokens, or loop, beside what tiny ones really cache."""

import copy

import pytest

import kvcache as kv
from kvcache.layers import attention_layers, recurrent_layers, value_dim
from kvcache.models.sources import any_architecture
from tests.integration.tiny_types import build, kept, tiny_fields

pytestmark = pytest.mark.integration

TOKENS = 131  # more than the largest group, and a multiple of none
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
QWEN = {"head_dim": 32, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
QWEN |= {"indexer_budget": 8, "indexer_compress_ratio": 4, "rope_parameters": ROPE}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "hc_lowrank": 8}
NGRAMS = {
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 64,
    "split_ngram_parts": 1,
    "eos_token_id": 1,
}
V4 = {
    "num_key_value_heads": 1,
    "head_dim": 32,
    "index_head_dim": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
}
GLM = {"index_kpool": 8, "index_topk": 16, "linear_num_heads": 2, "kv_lora_rank": 64}
SPARSE = ["linear_attention", "linear_attention", "full_attention", "full_attention"] * 2
CASES = [
    ("deepseek_v4", V4),
    ("deepseek_v4", V4 | {"compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 0]}),
    ("deepseek_v4", V4 | {"compress_rate_csa": 2, "compress_rate_hca": 16}),
    ("glm5_next_text", GLM),
    ("glm5_next_text", GLM | {"index_topk_pattern": "FFFSFFFS", "layer_types": SPARSE}),
    ("qwen4_exp_text", QWEN | NGRAMS),
    ("qwen4_moe_text", QWEN | NGRAMS),
    ("qwen4_text", QWEN | {"head_dim": 16, "rope_parameters": None}),
]


def tiny(family, changes):
    import transformers

    kind = transformers.CONFIG_MAPPING[family]
    fields = tiny_fields(kind()) | changes
    return kind(**copy.deepcopy(fields)), fields


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_rows_tails_and_states_are_what_a_tiny_model_caches(family, changes):
    import torch

    config, fields = tiny(family, changes)
    model = any_architecture(config)
    assert model.compressed
    terse = any_architecture({"model_type": family} | fields)
    assert (model.layers, model.compressed) == (terse.layers, terse.compressed)
    with torch.no_grad():
        cache = build(config)(input_ids=torch.arange(TOKENS)[None] % 60, use_cache=True).cache
    with_rows, with_states = attention_layers(model.layers), recurrent_layers(model.layers)
    assert len(cache.layers) == len(model.layers)
    for number, theirs in enumerate(cache.layers):
        names = {"compressor": "tail", "indexer": "indexer_tail"}
        assert {
            n: tuple(x.shape[1:]) for n, x in getattr(theirs, "compressed_states", {}).items()
        } == {
            "indexer" if each.is_indexer else "compressor": (-(-TOKENS // each.tokens), each.dim)
            for each in model.compressed
            if each.layer == number
        }
        found = kept(theirs)
        found.pop("indexer", None)
        keys, values = found.pop("keys", None), found.pop("values", None)
        found |= {names[n]: x[0] for n, x in getattr(theirs, "compression_tails", {}).items()}
        shapes = with_states[number].shapes if number in with_states else {}
        assert {name: tuple(each.shape) for name, each in found.items()} == shapes
        assert (keys is not None) == (number in with_rows)
        if layer := with_rows.get(number):
            rows = layer.window - 1 if layer.window else TOKENS
            assert keys.shape == (rows, layer.kv_heads, layer.head_dim)
            if layer.latent:  # its keys are its values
                assert not values.numel() or torch.equal(keys, values)
            else:
                assert values.shape == (rows, layer.kv_heads, value_dim(layer))


def test_attach_refuses_a_model_with_compressed_rows():
    model = build(tiny(*CASES[0])[0])
    with pytest.raises(kv.UnsupportedError, match="cannot be attached"), kv.hf.attach(model):
        pass


def test_a_looped_model_gives_its_own_answer_when_attached():
    import torch

    changes = {"n_input_layers": 2, "n_output_layers": 2, "n_recurrent_layers": 4}
    model = build(tiny("dory", changes)[0])
    prompt = torch.arange(2, 40)[None]
    stock = model.generate(prompt, max_new_tokens=6, do_sample=False)
    with kv.hf.attach(model, k="f32", v="f32") as cache:
        answers = [model.generate(prompt, max_new_tokens=6, do_sample=False) for _ in range(2)]
        assert cache.stats().reused_tokens
    assert all(torch.equal(each, stock) for each in answers)
