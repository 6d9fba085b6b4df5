"""Each type of model that the planner knows, as data. `Family` says what the entries mean.

The defaults are those of transformers' config classes. A test builds a tiny model of each of its
types, and compares what that caches.
"""

from typing import Any

from kvcache.models import compressed, loops, orders, states
from kvcache.models.family import Family, Positions
from kvcache.models.orders import (
    cycle,
    indices,
    no_rope_layers,
    one_window,
    only_windows,
    period,
    qwen,
    where,
    windows_if_any,
)
from kvcache.models.patterns import FULL, HYBRID, HYBRID_SLIDING, INDEXED, LINEAR, SLIDING

PAIRS, NONE, FIXED = Positions.PAIRS, Positions.NONE, Positions.FIXED

_Settings = dict[str, Any]


def _yarn(theta: float, factor: int, trained: int) -> _Settings:
    sizes = {"rope_theta": theta, "factor": factor, "original_max_position_embeddings": trained}
    return {"rope_type": "yarn", **sizes}


def _llama3(theta: float, factor: int) -> _Settings:
    ramp = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    return _yarn(theta, factor, 8192) | ramp


def _proportional(share: float) -> _Settings:
    full = {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": 1e6}
    return {SLIDING: {"rope_theta": 1e4}, FULL: full}


def _latent(rank: int = 512, rotated: int = 64) -> _Settings:
    return {"kv_lora_rank": rank, "qk_rope_head_dim": rotated}


_LATER = qwen(lambda number, edge: number >= edge)
_PATTERN = "sliding_window_pattern", "_sliding_window_pattern"
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_GPT_OSS = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_LAGUNA = {FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}}
_GEMMA_4: _Settings = {
    "order": period(6),
    "global_head_dim": 512,
    "num_kv_shared_layers": 0,
    "rope_parameters": _proportional(0.25),
}
_MUSE: _Settings = {
    "order": where(lambda number, count: (count - 1 - number) % 4 == 0),
    "rotating": only_windows,
    "layer_rope_theta": None,
    "sliding_window": 2048,
}
_MIMO: _Settings = {
    "v_head_dim": 128,
    "sliding_window": 129,
    "rope_theta": 5e6,
    "swa_rope_theta": 1e4,
    "partial_rotary_factor": 0.334,
    "idle": "attention_chunk_size|sliding_window_size",
}
_SPARSE: _Settings = {
    "order": cycle(INDEXED),
    "positions": FIXED,
    "index_head_dim": 128,
    **_latent(),
}
_DOTS_3: _Settings = {
    "order": where(lambda number, count: number < 2 or number % 4 == 1, SLIDING, INDEXED),
    "names": {"sliding_window": "sliding_window_size"},
    "sliding_window": 512,
    "swa_kv_lora_rank": 1024,
}
_QWEN_NEXT: _Settings = {
    "order": period(4, "full_attention_interval", others=LINEAR),
    "state": states.delta_rule,
    "partial_rotary_factor": 0.25,
}
_QWEN_4: _Settings = _QWEN_NEXT | {
    "compression": compressed.qwen4,
    "positions": FIXED,
    "partial_rotary_factor": 1,
    "idle": "indexer_(n_heads|budget)|heads_per_ngram|number_of_conv_states",
}
_DEEPSEEK_4: _Settings = {
    "order": cycle(SLIDING),
    "positions": FIXED,
    "idle": "dspark|engram|candidate|num_hash_layers",
    "sliding_window": 128,
    "index_head_dim": 128,
}
_MAMBA_2: _Settings = {"state": states.mamba2, "mamba_n_groups": 1, "mamba_d_state": 256}
_ZAMBA: _Settings = {
    "attention_hidden_size": None,
    "idle": "kv_channels|mamba_headdim|hidden_mamba_act|shared_.*adapter|use_shared",
}
_LFM: _Settings = {"state": states.short_convolution, "conv_L_cache": 3, "idle": "conv_(dim|use)"}
_INKLING: _Settings = {
    "order": indices(
        "local_layer_ids", HYBRID_SLIDING, HYBRID, period(6, others=HYBRID_SLIDING, full=HYBRID)
    ),
    "state": states.inkling,
    "positions": FIXED,
    "names": {"sliding_window": "sliding_window_size"},
    "idle": "number_of_conv_states|use_sconv|loop_gate_rank",
    "swa_head_dim": 128,
}

# fmt: off
FAMILIES = {
    # Full attention in every layer
    "apertus": Family(32, 4096, 32, rope_parameters=_llama3(12e6, 8), rope_theta=12e6),
    "apertus1p5_text": Family(32, 4096, 32, rope_parameters=_llama3(12e6, 8), rope_theta=12e6),
    "arcee": Family(32, 2560, 32),
    "aria_text": Family(32, 4096, 32),
    "biogpt": Family(24, 1024, 16, 0, positions=FIXED),
    "bitnet": Family(30, 2560, 20, 5, rope_theta=5e5),
    "bloom": Family(2, 64, 8, 0, positions=FIXED, idle="alibi"),
    "chameleon": Family(32, 4096, 32, 32),
    "codegen": Family(28, 4096, 16, 0, positions=PAIRS, rotary_dim=64),
    "cohere": Family(40, 8192, 64, positions=PAIRS, rope_theta=5e5),
    "cosmos3_edge_text": Family(28, 2048, 16, 8, 128, rope_parameters={"rope_theta": 1e8},
        rope_theta=1e8),
    "ctrl": Family(48, 1280, 16, 0, positions=FIXED),
    "dbrx": Family(24, 2048, 16, 1, positions=FIXED, attn_config={}),
    "deepseek_ocr2_text": Family(32, 4096, 32),
    "diffllama": Family(16, 2048, 32),
    "emu3_text_model": Family(32, 4096, 32, 8, rope_theta=1e6),
    "ernie4_5": Family(18, 1024, 16, 2, 128, positions=PAIRS, rope_theta=5e5),
    "ernie4_5_moe": Family(28, 2560, 20, 4, positions=PAIRS, rope_theta=5e5),
    "ernie4_5_vl_moe_text": Family(28, 2560, 20, 4, positions=FIXED),
    "exaone": Family(32, 4096, 32, 8, names={"num_hidden_layers": "num_layers"}, rope_theta=5e5),
    "falcon": Family(32, 4544, 71, rotating=orders.unless_alibi, multi_query=True),
    "flex_olmo": Family(32, 4096, 32, rope_theta=5e5),
    "gemma": Family(28, 3072, 16, 16, 256),
    "git": Family(6, 768, 12, 0, positions=FIXED),
    "glm": Family(40, 4096, 32, 2, 128, positions=PAIRS, partial_rotary_factor=0.5),
    "glm4": Family(40, 4096, 32, 2, 128, positions=PAIRS, partial_rotary_factor=0.5),
    "glm4_moe": Family(46, 4096, 96, 8, partial_rotary_factor=0.5),
    "glm4v_moe_text": Family(46, 4096, 96, 8, partial_rotary_factor=0.5),
    "glm4v_text": Family(40, 4096, 32, 2, positions=PAIRS, partial_rotary_factor=1),
    "glm_ocr_text": Family(16, 1024, 16, 8, positions=PAIRS, partial_rotary_factor=1),
    "gpt2": Family(12, 768, 12, 0, positions=FIXED),
    "gpt_bigcode": Family(12, 768, 12, positions=FIXED, multi_query=True),
    "gpt_neox": Family(44, 6144, 64, 0, names=_NEOX, partial_rotary_factor=0.25),
    "gpt_neox_japanese": Family(32, 2560, 32, 0, names=_NEOX, partial_rotary_factor=1),
    "gptj": Family(28, 4096, 16, 0, positions=PAIRS, rotary_dim=64),
    "granite": Family(32, 4096, 32),
    "granite4_vision_text": Family(32, 4096, 32),
    "granite_docling_text": Family(28, 1024, 16, 4),
    "granitemoe": Family(32, 4096, 32),
    "granitemoeshared": Family(32, 4096, 32),
    "helium": Family(24, 2560, 20, 20, 128, positions=PAIRS, rope_theta=1e5),
    "hrm_text": Family(16, 1536, 12, 0, 128, order=orders.hrm, idle="num_layers_per_stack|_cycles"),
    "hunyuan_v1_dense": Family(32, 4096, 32),
    "hunyuan_v1_moe": Family(32, 4096, 32),
    "hunyuan_vl_text": Family(32, 4096, 32, positions=FIXED),
    "hy_v3": Family(80, 4096, 64, 8, 128, rope_theta=11_158_840),
    "hyperclovax": Family(32, 4096, 32),
    "internlm3": Family(48, 4096, 32, 2, 128),
    "iquestcoder": Family(80, 5120, 40, 8, 128),
    "jais2": Family(32, 3328, 26),
    "jetmoe": Family(12, 2048, 32, 16, 128, names={"head_dim": "kv_channels"}),
    "kosmos_2_5_text_model": Family(24, 1536, 16, 0, positions=FIXED),
    "kosmos_2_text_model": Family(24, 2048, 32, 0, positions=FIXED),
    "llama": Family(32, 4096, 32),
    "minicpm5_moe": Family(28, 2048, 32, 2, 128, rope_theta=5e6),
    "minimax_m2": Family(62, 3072, 48, 8, 128, rotary_dim=None, partial_rotary_factor=1,
        rope_theta=5e6),
    "molmo2_text": Family(36, 4096, 32, 8, 128, positions=FIXED),
    "molmo3_text": Family(36, 2560, 32, 8, 128, rope_theta=5e6),
    "mpt": Family(24, 2048, 16, 0, positions=FIXED, attn_config={}),
    "nanochat": Family(12, 768, 6, positions=FIXED),
    "nemotron": Family(32, 6144, 48, partial_rotary_factor=0.5),
    "olmo": Family(32, 4096, 32),
    "olmo2": Family(32, 4096, 32),
    "olmoe": Family(16, 2048, 16),
    "opt": Family(12, 768, 12, 0, positions=FIXED),
    "paddleocr_vl_text": Family(18, 1024, 16, 2, 128, rope_theta=5e5),
    "param2moe": Family(21, 2048, 32, 8, 64, rope_theta=5e5),
    "persimmon": Family(36, 4096, 64, 0, partial_rotary_factor=0.5),
    "phi": Family(24, 2048, 32, partial_rotary_factor=0.5),
    "qwen3_vl_text": Family(32, 4096, 32, 32, 128, rope_theta=5e5),
    "sarvam_moe": Family(19, 4096, 64, 4, 64, rope_theta=8e6),
    "seed_oss": Family(64, 4096, 80, 8, 128),
    "solar_open": Family(48, 4096, 64, 8, 128, partial_rotary_factor=1, rope_theta=1e6),
    "stablelm": Family(32, 2560, 32, 32, partial_rotary_factor=0.25),
    "xglm": Family(24, 1024, 16, 0, positions=FIXED),
    # Windows and chunks
    "afmoe": Family(32, 2048, 16, None, 128, order=period(4, "global_attn_every_n_layers"),
        rotating=only_windows, sliding_window=1024),
    "beam": Family(52, 5120, 48, 8, 128, order=where(lambda n, count: n % 6 == 5 or n == count - 1),
        rotating=only_windows, sliding_window=512),
    "cohere2": Family(40, 8192, 64, order=period(4, *_PATTERN), positions=PAIRS,
        rotating=only_windows, idle="rotary_pct|layer_switch", sliding_window=4096),
    "cohere2_moe": Family(40, 8192, 64, None, 128, order=orders.cohere2_moe, positions=FIXED,
        sliding_window=4096),
    "cohere_compass_text": Family(40, 8192, 64, positions=FIXED, idle="pattern",
        sliding_window=4096),
    "cwm": Family(64, 6144, 48, 8, 128, order=period(4, at=0), rope_parameters=_llama3(1e6, 16),
        sliding_window=8192, rope_theta=1e6),
    "doge": Family(32, 1024, 8, order=one_window, idle="keep_window_size"),
    "dots1": Family(62, 4608, 32, 32, order=qwen(lambda n, edge: n >= edge, by_default=True),
        max_window_layers=62, sliding_window=4096),
    "ergo": Family(64, 8192, 64, 8, order=period(4, "global_attention_every_n_layers"),
        positions=PAIRS, rotating=only_windows, names={"sliding_window": "local_attention_window"},
        idle="global_attention_scale", sliding_window=512, rope_theta=1e6),
    "exaone4": Family(32, 4096, 32, 32, order=period(4, *_PATTERN), rotating=windows_if_any,
        idle="sliding_windows", sliding_window=4096),
    "exaone_moe": Family(32, 4096, 32, 32, order=period(4, *_PATTERN), rotating=windows_if_any,
        idle="sliding_windows", sliding_window=4096),
    "flint": Family(49, 2048, 32, 4, 128,
        order=where(lambda n, count: n < 2 or n % 4 == 1 or n == count - 1), rotating=only_windows,
        sliding_window=513),
    "gemma2": Family(26, 2304, 8, 4, 256, order=period(2), sliding_window=4096),
    "gemma3_text": Family(26, 2304, 8, 4, 256, order=period(6, *_PATTERN), rope_local_base_freq=1e4,
        max_position_embeddings=131_072, sliding_window=4096, rope_theta=1e6),
    "gemma3n_text": Family(35, 2048, 8, 2, 256, order=period(5), rope_local_base_freq=1e4,
        num_kv_shared_layers=15, sliding_window=512, rope_theta=1e6),
    "gemma4_text": Family(30, 2304, 8, 4, 256, sliding_window=512, **_GEMMA_4),
    "gemma4_unified_text": Family(30, 2304, 8, 4, 256, sliding_window=1024, **_GEMMA_4),
    "gpt_neo": Family(24, 2048, 16, 0, order=orders.gpt_neo, positions=FIXED,
        names={"sliding_window": "window_size"}, sliding_window=256),
    "gpt_oss": Family(36, 2880, 64, 8, 64, order=period(2), rope_parameters=_GPT_OSS,
        sliding_window=128, rope_theta=1.5e5),
    "granite_swa": Family(24, 2560, 20, 4, order=period(4, at=0), layer_rope_theta=None,
        sliding_window=128),
    "granitemoe_swa": Family(32, 4096, 32, order=period(4, at=0), layer_rope_theta=None,
        sliding_window=128),
    "kolibri1": Family(50, 2560, 48, 4, 128, order=period(5), rotating=windows_if_any,
        sliding_window=513),
    "laguna": Family(40, 2048, 48, 8, 128, rope_parameters=_LAGUNA, idle="heads_per_layer",
        partial_rotary_factor=1, sliding_window=512),
    "llama4_text": Family(48, 5120, 40, 8, 128, order=orders.llama4, positions=PAIRS,
        rotating=no_rope_layers, attention_chunk_size=8192, rope_theta=5e5),
    "mellum": Family(28, 2304, 32, 4, 128, swa_rope_theta=1e4, idle="window_layers|use_sliding",
        sliding_window=1024, rope_theta=5e5),
    "mimo_v2_flash": Family(48, 4096, 64, 4, 192, order=orders.mimo, **_MIMO),
    "ministral": Family(32, 4096, 32, 8, order=one_window, sliding_window=4096),
    "ministral3": Family(34, 4096, 32, 8, 128, order=one_window,
        rope_parameters=_yarn(1e6, 16, 16_384)),
    "mistral": Family(32, 4096, 32, 8, order=one_window, sliding_window=4096),
    "mixtral": Family(32, 4096, 32, 8, order=one_window, rope_theta=1e6),
    "modernbert-decoder": Family(22, 768, 12, 0, order=period(3, "global_attn_every_n_layers",
        at=0),
        positions=FIXED, idle="local_attention", sliding_window=64),
    "moshi": Family(32, 4096, 32, order=one_window, streams=True, sliding_window=3000),
    "muse_glimmer_text": Family(52, 6656, 32, 2, 128, **_MUSE),
    "muse_spark_text": Family(62, 8192, 128, 16, 64, **_MUSE,
        rope_parameters={"rope_theta": 5e5}),
    "olmo3": Family(32, 4096, 32, order=period(4), swa_rope_theta=None, sliding_window=4096,
        rope_theta=5e5),
    "phi3": Family(32, 3072, 32, order=one_window, partial_rotary_factor=1),
    "phi4_multimodal": Family(32, 3072, 32, 8, order=one_window, partial_rotary_factor=1),
    "phimoe": Family(32, 4096, 32, 8, order=one_window, rope_theta=1e6),
    "qwen2": Family(32, 4096, 32, 32, order=_LATER, sliding_window=4096),
    "qwen2_5_omni_text": Family(28, 3584, 28, 4, order=_LATER, sliding_window=32768,
        rope_theta=1e6),
    "qwen2_5_vl_text": Family(80, 8192, 64, 8, order=_LATER, sliding_window=4096,
        max_window_layers=80, rope_theta=1e6),
    "qwen2_moe": Family(24, 2048, 16, 16, order=qwen(lambda n, edge: n % 2 == 0 and n < edge),
        sliding_window=4096),
    "qwen2_vl_text": Family(80, 8192, 64, 8, order=_LATER, sliding_window=4096,
        max_window_layers=80, rope_theta=1e6),
    "qwen3": Family(32, 4096, 32, 32, 128, order=_LATER, sliding_window=4096),
    "qwen3_moe": Family(24, 2048, 32, 4, order=qwen(lambda n, edge: True), sliding_window=4096),
    "qwen3_omni_moe_text": Family(28, 2048, 28, 4, order=one_window, rope_theta=1e6),
    "qwen3_vl_moe_text": Family(24, 2048, 16, 16, idle="window", rope_theta=5e5),
    "smollm3": Family(36, 2048, 16, 4, order=orders.smollm3, rotating=no_rope_layers,
        rope_theta=2e6),
    "starcoder2": Family(30, 3072, 24, 2, order=one_window),
    "step3p5": Family(45, 4096, 64, 8, 128, positions=FIXED,
        names={"num_key_value_heads": "num_attention_groups"},
        idle="sliding_attention_heads|swiglu", sliding_window=None),
    "vaultgemma": Family(26, 2304, 8, 4, 256, order=period(2), sliding_window=4096),
    # Latent and sparse attention
    "axk1": Family(61, 7168, 64, positions=PAIRS, **_latent()),
    "axk2": Family(48, 2048, 32, **_SPARSE | _latent(128, 32)),
    "deepseek_v2": Family(32, 4096, 32, positions=PAIRS, **_latent()),
    "deepseek_v3": Family(61, 7168, 128, positions=PAIRS, **_latent()),
    "deepseek_v32": Family(61, 7168, 128, **_SPARSE),
    "dots3_note_text": Family(46, 5120, 128, **_SPARSE | _DOTS_3),
    "glm4_moe_lite": Family(47, 2048, 20, positions=PAIRS, **_latent()),
    "glm_moe_dsa": Family(78, 6144, 64, **_SPARSE),
    "hy_v4": Family(34, 2816, 32, **_SPARSE, index_topk_freq=4),
    "hy_v4_vl_text": Family(78, 6144, 64, **_SPARSE, index_topk_freq=4),
    "longcat_flash": Family(56, 6144, 64, order=orders.longcat, positions=PAIRS, num_layers=28,
        **_latent(), rope_theta=1e7),
    "minicpm3": Family(62, 2560, 40, **_latent(256, 32)),
    "minimax_m3_vl_text": Family(60, 6144, 64, 4, 128, order=orders.minimax_m3, positions=FIXED,
        index_head_dim=128),
    "mistral4": Family(36, 4096, 32, positions=PAIRS, **_latent(256),
        rope_parameters=_yarn(1e4, 128, 8192)),
    "mistral_large4_text": Family(72, 6144, 64, **_SPARSE, rotating=no_rope_layers,
        kv_source_layers=None),
    "sarvam_mla": Family(32, 4096, 64, positions=PAIRS, **_latent()),
    "youtu": Family(32, 2048, 16, positions=PAIRS, **_latent()),
    # One row for several tokens
    "deepseek_v4": Family(43, 4096, 64, 1, 512, compression=compressed.deepseek_v4, **_DEEPSEEK_4),
    "glm5_next_text": Family(45, 4096, 64, order=period(4, others=LINEAR),
        state=states.kimi_delta_rule, compression=compressed.glm5_next, positions=NONE,
        names={"head_dim": "qk_nope_head_dim"}, idle="linear_lower_bound|always_select_tail",
        **_latent(512, 0), index_head_dim=128, index_kpool=16, linear_num_heads=64),
    "qwen4_exp_text": Family(40, 2048, 16, 2, 256, **_QWEN_4),
    "qwen4_moe_text": Family(40, 2048, 16, 2, 256, **_QWEN_4, indexer_head_dim=256,
        indexer_compress_ratio=4),
    "qwen4_text": Family(40, 2048, 16, 2, 256, **_QWEN_4, indexer_head_dim=256,
        indexer_compress_ratio=4),
    # Layers that run several times
    "dory": Family(36, 2560, 16, 4, 256, order=period(4), loop=loops.dory, positions=FIXED,
        sliding_window=1024),
    "inkling2_loop_text": Family(24, 2304, 24, 8, 128, loop=loops.inkling,
        **_INKLING,
        swa_num_key_value_heads=8, sliding_window=1024),
    # Recurrent layers
    "bailing_hybrid": Family(42, 2560, 32, None, 128,
        order=period(6, "layer_group_size", others=LINEAR), state=states.bailing_delta_rule,
        positions=PAIRS, **_latent(), rope_theta=6e6),
    "bamba": Family(32, 4096, 32, 8,
        order=indices("attn_layer_indices", FULL, LINEAR, cycle(LINEAR)), **_MAMBA_2,
        partial_rotary_factor=0.5),
    "falcon_h1": Family(32, 4096, 32, 8, order=cycle(HYBRID), idle="multiplier|mamba_use_mlp",
        mamba_d_ssm=1024, **_MAMBA_2),
    "falcon_mamba": Family(32, 768, 1, order=cycle(LINEAR), state=states.pure_mamba,
        positions=NONE),
    "granitemoehybrid": Family(32, 4096, 32, order=cycle(LINEAR), rotating=orders.if_asked,
        **_MAMBA_2),
    "inkling2_text": Family(48, 4608, 48, 8, 128, **_INKLING, swa_num_key_value_heads=8,
        sliding_window=1024),
    "inkling_text": Family(66, 6144, 64, 8, 128, **_INKLING, swa_num_key_value_heads=16,
        sliding_window=512),
    "jamba": Family(32, 4096, 32, 8, order=orders.jamba, state=states.mamba, positions=NONE,
        attn_layer_period=8, attn_layer_offset=4),
    "kimi_linear": Family(27, 2304, 32, order=orders.kimi_linear, state=states.kimi_delta_rule,
        positions=NONE, **_latent()),
    "lara_mini": Family(34, 1024, 16, 4, 128, order=cycle(LINEAR, SLIDING, LINEAR, FULL, SLIDING),
        state=states.delta_rule, rotating=only_windows, linear_num_key_heads=8,
        linear_num_value_heads=16, sliding_window=512),
    "lfm2": Family(32, 2560, 32, 8, order=indices("full_attn_idxs", FULL, LINEAR, cycle(FULL)),
        **_LFM, rope_theta=1e6),
    "lfm2_moe": Family(32, 2048, 32, 8, order=indices("full_attn_idxs", FULL, LINEAR, cycle(FULL)),
        **_LFM, rope_theta=1e6),
    "lfm3": Family(24, 2048, 16, 4, 128, order=orders.lfm3, state=states.short_convolution,
        conv_L_cache=7, rope_parameters=_proportional(0.5), sliding_window=256),
    "mamba": Family(32, 768, 1, order=cycle(LINEAR), state=states.pure_mamba, positions=NONE),
    "mamba2": Family(64, 4096, 1, None, 64, order=cycle(LINEAR), state=states.pure_mamba2,
        n_groups=8, state_size=128),
    "minimax": Family(32, 4096, 32, 8, order=orders.minimax, state=states.lightning,
        idle="_factor$|_alpha$|_beta$", rotary_dim=None, rope_theta=1e6),
    "nemotron_h": Family(4, 4096, 32, 8, 128, order=orders.nemotron_h, state=states.mamba2,
        positions=NONE, n_groups=8, ssm_state_size=128, mamba_head_dim=64),
    "olmo_hybrid": Family(32, 3840, 30, order=period(4, others=LINEAR),
        state=states.olmo_delta_rule, positions=FIXED, idle="linear_(a_log|dt|allow|use)"),
    "qwen3_5_moe_text": Family(40, 2048, 16, 2, 256, **_QWEN_NEXT),
    "qwen3_5_text": Family(32, 4096, 16, 4, 256, **_QWEN_NEXT),
    "qwen3_next": Family(48, 2048, 16, 2, 256, **_QWEN_NEXT),
    "recurrent_gemma": Family(26, 2560, 10, order=orders.recurrent_gemma,
        state=states.gated_linear_unit, names={"sliding_window": "attention_window_size"},
        sliding_window=2048, partial_rotary_factor=0.5),
    "zamba": Family(76, 3712, 16, 16, order=orders.zamba, state=states.zamba, positions=NONE,
        **_ZAMBA, n_mamba_heads=2, attn_layer_period=6, attn_layer_offset=4),
    "zamba2": Family(54, 2560, 32,
        order=where(lambda n, count: n in (*range(6, 43, 6), 47, 51), LINEAR, HYBRID),
        state=states.mamba2, positions=FIXED, **_ZAMBA, n_mamba_heads=8, mamba_ngroups=1,
        mamba_d_state=64),
    "zaya": Family(40, 2048, 8, 2, 128, order=cycle(HYBRID), state=states.zaya, positions=FIXED,
        sliding_window=None),
}
# fmt: on

# Published with code of their own, and so not in transformers
FAMILIES |= {
    "deepseek": Family(30, 4096, 32),
    "deepseek_v41_text": Family(
        43, 4096, 64, 1, 512, compression=compressed.deepseek_v41, **_DEEPSEEK_4
    ),
    "iquestloopcoder": Family(80, 5120, 40, 8, 128, loop=loops.loop_coder, positions=FIXED),
    "nanbeige": Family(
        32,
        4096,
        32,
        loop=loops.whole("num_loops"),
        positions=FIXED,
        idle="loop_loss_weights|skip_loop_final_norm",
    ),
    "ouro": Family(
        32,
        4096,
        32,
        order=_LATER,
        loop=loops.whole("total_ut_steps"),
        positions=FIXED,
        sliding_window=4096,
        total_ut_steps=4,
    ),
    "internlm2": Family(32, 4096, 32),
    "kimi_k2": FAMILIES["deepseek_v3"],
    "mimo_v2": FAMILIES["mimo_v2_flash"],
    "minimax_m3": FAMILIES["minimax_m3_vl_text"],
    "minicpm": Family(32, 4096, 32),
    "nemotron-nas": Family(32, 4096, 32, block_configs=None),
}
