"""The bytes of published models, and GGUF files as converters write them."""

import runpy
import struct
from pathlib import Path

import pytest

import kvcache as kv
from tests.models.samples import GEMMA3_4B_GGUF, LLAMA_8B, sized, write_gguf

LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
MIMO = {"hybrid_layer_pattern": [0, 1, 1, 1, 1] + [0, 1, 1, 1, 1, 1] * 7 + [0]}
MIMO |= {"sliding_window": 128, "sliding_window_size": 128, "attention_chunk_size": 128}
MIMO |= {"swa_num_key_value_heads": 8, "swa_head_dim": 192, "swa_rope_theta": 1e4}
GEMMA_4 = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "sliding_window": 1024}
KIMI = {"full_attn_layers": [4, 8], "kda_layers": [1, 2, 3, 5, 6, 7], "num_heads": 96}
BLOCKS = [{"attention": {"n_heads_in_group": 8}}, {"attention": {"no_op": True}}]
UNUSED_WINDOW = {"sliding_window": 32_768, "use_sliding_window": False, "max_window_layers": 28}
TOKEN = 2 * 32_768  # one f16 value for each token


@pytest.mark.parametrize(
    ("config", "nbytes"),
    [
        (sized("glm4_moe", 92, 96, 8, head_dim=128), 12_348_030_976),
        (
            {"model_type": "qwen3_vl", "text_config": sized("qwen3_vl_text", 36, 32, 8)},
            4_831_838_208,
        ),
        (sized("qwen2_5_vl", 28, 28, 4, hidden_size=3584, **UNUSED_WINDOW), 1_879_048_192),
        (sized("granite", 40, 32, 8), 5_368_709_120),
        (sized("smollm3", 36, 16, 4), 2_415_919_104),
        (sized("olmo3", 64, 40, 8, hidden_size=5120), 8_589_934_592),
        (sized("cohere2", 32, 32, 8, hidden_size=4096, rotary_pct=1.0), 4_294_967_296),
        (sized("internlm2", 32, 32, 8), 4_294_967_296),
        (sized("kimi_k2", 61, 64, 64, **LATENT), 2_302_672_896),
        (sized("mistral4", 36, 32, 32, kv_lora_rank=256), 754_974_720),
        (sized("deepseek_v32", 61, 128, 128, **LATENT, **INDEXER), 2_814_377_984),
        (sized("glm_moe_dsa", 78, 64, 64, **INDEXER, indexer_rope_interleave=True), 3_598_712_832),
        (sized("gemma4_unified", 48, 16, 8, **GEMMA_4), 3_771_727_872),
        (sized("mimo_v2_flash", 48, 64, 4, **MIMO), 1_115_996_160),
        (
            sized("lfm2", 16, 16, 8, hidden_size=1024, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
            403_881_984,
        ),
        (sized("jamba", 32, 32, 8), 4 * 2048 * TOKEN + 10 * 28 * 8192 * (16 + 4) * 4),
        (sized("nemotron-nas", 2, 64, None, hidden_size=8192, block_configs=BLOCKS), 2048 * TOKEN),
        (
            sized("kimi_linear", 8, 96, 96, linear_attn_config=KIMI),
            2 * 576 * TOKEN + 10 * 6 * 96 * 128 * (128 + 3 * 4) * 4,
        ),
        (LLAMA_8B | {"for_llm_compressor": True, "compression_config": {"a": 1}}, 4_294_967_296),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_the_bytes_at_32k(config, nbytes):
    assert kv.plan(kv.layers_from_config(config), 32_768, sequences=1).nbytes == nbytes


def test_an_unlisted_type_is_planned_from_its_fields_with_no_rope():
    novel = LLAMA_8B | {"model_type": "novel", "rope_scaling": {"type": "new"}, "use_cache": True}
    assert kv.layers_from_config(novel) == [kv.Attention(8, 128)] * 32
    mixed = {"layer_types": ["sliding_attention", "full_attention"] * 16, "sliding_window": 9}
    assert kv.layers_from_config(novel | mixed)[0] == kv.Attention(8, 128, window=9)
    assert kv.layers_from_config(novel | LATENT)[0] == kv.Attention(
        1, 576, v_head_dim=512, latent=True
    )


@pytest.mark.parametrize(
    "field",
    [
        {"sliding_window": 4096},
        {"attn_type_list": [0, 1]},
        {"num_loops": 2},
        {"ssm_cfg": {"d_state": 16}},
        {"num_attention_groups": 2},
        {"index_head_dim": 128},
        {"num_hidden_layers": None},
    ],
    ids=min,
)
def test_an_unlisted_type_with_anything_else_is_refused_by_name(field):
    with pytest.raises(kv.KVCacheError, match=min(field)):
        kv.layers_from_config(LLAMA_8B | {"model_type": "novel"} | field)


def test_an_unlisted_encoder_is_refused():
    with pytest.raises(kv.UnsupportedError, match="not a decoder"):
        kv.layers_from_config(LLAMA_8B | {"model_type": "x", "architectures": ["XForMaskedLM"]})


def test_the_docs_list_the_types():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "list_models.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"]()


SMALL = {"block_count": 4, "embedding_length": 512, "context_length": 131_072}
SMALL |= {"attention.head_count": 8, "attention.head_count_kv": 2}
SSM = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.inner_size": 64}
SSM |= {"ssm.group_count": 2, "ssm.time_step_rank": 4}
MLA = {"attention.kv_lora_rank": 512, "attention.key_length_mla": 192, "rope.dimension_count": 64}
SECTIONS = [11, 11, 10]


@pytest.fixture
def from_gguf(tmp_path):
    return lambda name, fields: kv.layers_from_config(
        write_gguf(tmp_path / "a", name, SMALL | fields)
    )


@pytest.mark.parametrize(
    ("name", "plain", "ollamas"),
    [
        ("qwen35", SSM, {"mrope_sections": SECTIONS, "rope.mrope_section": SECTIONS}),
        ("qwen35", SSM, {"rope.mrope_interleaved": 1, "ssm.v_head_reordered": 1}),
        ("gemma3n", GEMMA3_4B_GGUF, {"head_dim": 256, "rope.freq_base_local": 1e4}),
        (
            "gemma3n",
            GEMMA3_4B_GGUF | {"attention.shared_kv_layers": 4},
            {"num_kv_shared_layers": 4},
        ),
        ("llama4", {}, {"attention.chunk_size": 8192}),
        ("mistral3", {}, {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}),
        ("mistral3", {}, {"rope.scaling_beta": 0.1}),
        ("llama", {}, {"attention.head_dim": 64}),
        ("llama", {}, {"rope.scaling.factor": 0.0, "rope.scaling.original_context_length": 0}),
    ],
)
def test_the_keys_that_ollama_adds_change_nothing(from_gguf, name, plain, ollamas):
    assert from_gguf(name, plain | ollamas) == from_gguf(name, plain)


@pytest.mark.parametrize(
    ("name", "key", "kind"),
    [
        ("gptoss", "scaling.factor", "yarn"),
        ("llama", "scaling.factor", "linear"),
        ("llama", "scale_linear", "linear"),
    ],
)
def test_a_factor_with_no_type_of_scaling(from_gguf, name, key, kind):
    stated = from_gguf(name, {"rope.scaling.factor": 32.0, "rope.scaling.type": kind})
    assert from_gguf(name, {f"rope.{key}": 32.0}) == stated != from_gguf(name, {})


def test_a_list_of_recurrent_layers_is_read(from_gguf):
    layers = from_gguf("qwen35", SSM | {"attention.recurrent_layers": [False, True, True, False]})
    assert [isinstance(each, kv.Recurrent) for each in layers] == [False, True, True, False]


def test_a_tensor_of_a_newer_type_is_passed_over(tmp_path):
    path = write_gguf(tmp_path / "a", "llama", SMALL)
    expected, shape = kv.layers_from_config(path), struct.pack("<QQ", 64, 64)
    whole = path.read_bytes()
    path.write_bytes(newer := whole.replace(shape + bytes(4), shape + struct.pack("<I", 4242)))
    assert newer != whole
    assert kv.layers_from_config(path) == expected


SECOND = {"attention.head_count_kv": [0, 1, 0, 0]}
MAMBA_2 = kv.Recurrent({"conv": (128, 4), "state": (4, 16, 16)})


@pytest.mark.parametrize(
    ("name", "fields", "first"),
    [
        ("falcon-h1", SSM, kv.Parallel(kv.Attention(2, 64, rope=kv.Rope()), MAMBA_2)),
        ("lfm2", SECOND | {"shortconv.l_cache": 3}, kv.Recurrent({"conv": (512, 3)})),
        ("minimax-01", {}, kv.Recurrent({"state": (8, 64, 64)})),
        (
            "kimi-linear",
            SECOND | MLA | {"kda.head_dim": 32, "ssm.conv_kernel": 4},
            kv.Recurrent({"conv": (768, 4), "state": (8, 32, 32)}),
        ),
        (
            "deepseek32",
            MLA | {"attention.indexer.key_length": 128, "attention.indexer.top_k": 2048},
            kv.Attention(1, 704, v_head_dim=512, latent=True),
        ),
        ("novel", {"rope.freq_base": 1e6}, kv.Attention(2, 64)),
    ],
)
def test_other_architectures(from_gguf, name, fields, first):
    assert from_gguf(name, fields)[0] == first
