"""The planner beside every causal and vision-language type in transformers."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import kvcache as kv
from kvcache.layers import attention_layers, recurrent_layers, value_dim
from kvcache.models.families import FAMILIES
from kvcache.models.sources import any_architecture
from tests.integration.test_planner import OPTIONS
from tests.integration.tiny_types import TOKENS, all_types, build, cached, tiny_fields
from tests.support import rotated

pytestmark = pytest.mark.integration

OWN_CODE = {"deepseek", "internlm2", "kimi_k2", "mimo_v2", "minicpm", "minimax_m3", "nemotron-nas"}
OWN_CODE |= {"deepseek_v41_text", "iquestloopcoder", "nanbeige", "ouro"}
COMPRESSING = {name for name, family in FAMILIES.items() if family.compression}
"""plans/test_compressed.py has these."""
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 4, "sliding_window": 8}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 4}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
WIDE = {"hidden_size": 512}  # the default sections of M-RoPE need heads of 128
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 1, "n_shared_experts": 1}
CHANGES = {
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "helium"], WIDE),
    **dict.fromkeys(["glm4v_moe_text", "ernie4_5_vl_moe_text"], WIDE),
    "glm4v_text": {"hidden_size": 256},
    "glm_ocr_text": {"hidden_size": 256},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hunyuan_vl_text": {"head_dim": 32, "rope_parameters": {"mrope_section": [4] * 4}},
    **dict.fromkeys(["deepseek_v2", "dots1"], ROUTED),
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 8},
    "chameleon": {"vocabulary_map": {"<image>": 63}},
    "dbrx": {
        "num_key_value_heads": 2,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "laguna": MIXED,
    "mellum": MIXED,
    "step3p5": MIXED,
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": CONVOLUTIONS,
    "olmo3": {"rope_scaling": YARN},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 4},
    "dory": {
        "n_input_layers": 4,
        "n_output_layers": 2,
        "n_recurrent_layers": 2,
        "n_recurrent_loops": 3,
    },
    "inkling2_loop_text": {
        "loop_config": {"core_start": 2, "core_end": 6},
        "n_layers_per_attn_res_block": 2,
    },
    "phi4_multimodal": {  # its towers are never run, and at full size take long to build
        "vision_config": {"num_hidden_layers": 1},
        "audio_config": {"num_blocks": 1},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 4]]},
    "gptj": {"rotary_dim": 16},
    "codegen": {"rotary_dim": 16},
    "glm_moe_dsa": {"index_topk_freq": 3},
    "smollm3": {"use_sliding_window": True, "sliding_window": 8},
    "starcoder2": {"sliding_window": 8},
    "granite_swa": {"layer_rope_theta": [0, 100.0, 1e4, 1e4] * 2},
    "mistral_large4_text": {
        "kv_source_layers": [0, 0, 0, 3, 4, 4, 4, 7],
        "index_topk_pattern": "FSFFFSSF",
    },
    "minimax_m3_vl_text": {
        "sparse_attention_config": {"sparse_attention_freq": [0, 1] * 4},
        "index_n_heads": 2,
    },
}


def test_every_type_is_planned_or_refused_for_a_reason_of_its_own():
    import transformers

    faults = {}
    for name in sorted(all_types()):
        can_be_made = name not in (
            "gemma4_assistant",
            "vision-encoder-decoder",
            "musicgen",
            "musicgen_melody",
        )
        config = (
            transformers.AutoConfig.for_model(name).to_dict()
            if can_be_made
            else {"model_type": name, "is_encoder_decoder": "encoder" in name}
        )
        try:
            if any_architecture(config).assumed:
                faults[name] = "assumed"
        except kv.KVCacheError as error:
            if not isinstance(error, kv.UnsupportedError) or "understood" in str(error):
                faults[name] = str(error)
    assert faults == {}
    assert FAMILIES.keys() - transformers.CONFIG_MAPPING.keys() == OWN_CODE


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - OWN_CODE - COMPRESSING))
def test_a_family_has_the_defaults_and_the_cache_of_transformers(family, tmp_path):
    import transformers

    kind = transformers.CONFIG_MAPPING[family]
    assert kv.layers_from_config({"model_type": family}) == kv.layers_from_config(kind())
    if family in OPTIONS:  # test_planner has a model of it, with less common settings
        return
    fields = tiny_fields(kind()) | CHANGES.get(family, {})
    config = kind(**copy.deepcopy(fields))
    config.save_pretrained(tmp_path)
    layers = kv.layers_from_config(config)
    assert layers == kv.layers_from_config(tmp_path)
    assert layers == kv.layers_from_config({"model_type": family} | fields)

    now, with_rows, with_states = (
        cached(build(config), 1),
        attention_layers(layers),
        recurrent_layers(layers),
    )
    later = cached(build(config), 41) if any(each.rope for each in with_rows.values()) else now
    assert len(now) == len(layers)
    for number, (kept, moved) in enumerate(zip(now, later, strict=True)):
        rows = {
            name: kept.pop(name).numpy() for name in ("keys", "values", "indexer") if name in kept
        }
        shapes = {name: tuple(each.shape) for name, each in kept.items()}
        assert shapes == (with_states[number].shapes if number in with_states else {})
        assert bool(rows) == (number in with_rows)
        if rows:
            assert_rows(with_rows[number], rows, moved)


def assert_rows(layer, rows, moved):
    """transformers caches a latent layer's latent part as keys, and the rotated part as values."""
    (count,) = {len(each) for each in rows.values()}
    assert count == TOKENS if not layer.window else count in (layer.window - 1, TOKENS)
    stored = layer.kv_heads * (layer.head_dim + (0 if layer.latent else value_dim(layer)))
    assert sum(each[0].size for each in rows.values()) == stored
    if "keys" in rows:
        assert rows["keys" if layer.latent else "values"].shape[1:] == (
            layer.kv_heads,
            value_dim(layer),
        )
    if layer.rope and (keys := rows[half := "values" if layer.latent else "keys"]).size:
        # The same text 40 positions on has the same keys, turned. Of latent ones, transformers
        # may put the pairs in another order first.
        orders = (False, True) if layer.latent else (layer.rope.interleaved,)
        turned = (rotated(keys, [40] * count, replace(layer.rope, interleaved=x)) for x in orders)
        error = min(np.abs(each - moved[half].numpy()).max() for each in turned)
        assert error <= 2e-3 * np.abs(keys).max()
