"""Configs of every kind of cache. Rows and states have real sizes; the rest is small."""

SMALL = {
    "vocab_size": 256,
    "hidden_size": 1024,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LATENT = EXPERTS | {
    "num_key_value_heads": 16,
    "head_dim": 64,
    "kv_lora_rank": 512,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "num_nextn_predict_layers": 1,
}
INDEXER = {"index_head_dim": 128, "index_n_heads": 16, "index_topk": 512}
DELTA_RULE = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "num_experts": 16,
}
GEMMA = {"head_dim": 256, "sliding_window": 1024, "hidden_activation": "gelu_pytorch_tanh"}
KDA = {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}


def config(kind, architecture, *parts, **fields):
    merged = SMALL | {"model_type": kind, "architectures": [architecture]}
    for part in (*parts, fields):
        merged |= part
    return merged


def inside(kind, text, **fields):
    """A language model inside a model that also takes images."""
    return {
        "model_type": kind,
        "architectures": text["architectures"],
        "text_config": text,
    } | fields


def pattern(letters):
    kinds = {
        "F": "full_attention",
        "S": "sliding_attention",
        "C": "conv",
        "M": "mamba",
        "A": "attention",
    }
    return {"num_hidden_layers": len(letters), "layer_types": [kinds[each] for each in letters]}


CONFIGS = {
    "llama": config("llama", "LlamaForCausalLM"),
    "qwen3": config("qwen3", "Qwen3ForCausalLM"),
    "mistral": config("mistral", "MistralForCausalLM", sliding_window=4096),
    "cohere2": config(
        "cohere2", "Cohere2ForCausalLM", pattern("SSSF" * 2), sliding_window=4096, head_dim=64
    ),
    "gemma2": config("gemma2", "Gemma2ForCausalLM", GEMMA, pattern("SF" * 4 + "S")),
    "gemma3": config("gemma3_text", "Gemma3ForCausalLM", GEMMA, pattern("SSSSSF" * 2 + "SSS")),
    "gemma4": config(
        "gemma4_text",
        "Gemma4ForCausalLM",
        GEMMA,
        pattern("SSSSSF" * 2),
        global_head_dim=512,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
    ),
    "gemma4, shared rows": config(
        "gemma4_text",
        "Gemma4ForCausalLM",
        GEMMA,
        pattern("SSSSF" * 4),
        global_head_dim=512,
        num_kv_shared_layers=10,
    ),
    "gpt-oss": config(
        "gpt_oss",
        "GptOssForCausalLM",
        pattern("SF" * 4),
        head_dim=64,
        sliding_window=128,
        num_local_experts=8,
    ),
    "llama4": config(
        "llama4_text", "Llama4ForCausalLM", attention_chunk_size=8192, num_local_experts=4
    ),
    "deepseek-v3": config("deepseek_v3", "DeepseekV3ForCausalLM", LATENT),
    "deepseek-v3.2": config("deepseek_v32", "DeepseekV32ForCausalLM", LATENT, INDEXER),
    "glm-5, shared indexers": config(
        "glm_moe_dsa", "GlmMoeDsaForCausalLM", LATENT, INDEXER, index_topk_freq=4
    ),
    "deepseek-v4": config(
        "deepseek_v4",
        "DeepseekV4ForCausalLM",
        EXPERTS,
        INDEXER,
        num_key_value_heads=1,
        head_dim=512,
        qk_rope_head_dim=64,
        compress_ratios=[0, 0, 4, 128, 4, 128, 4, 128],
        sliding_window=128,
        num_hash_layers=0,
    ),
    "qwen3-next": config(
        "qwen3_next", "Qwen3NextForCausalLM", DELTA_RULE, num_nextn_predict_layers=1
    ),
    "qwen3.5": config(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        DELTA_RULE,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
    ),
    "nemotron-h": config(
        "nemotron_h",
        "NemotronHForCausalLM",
        hybrid_override_pattern="M-M*M-M*M-M",
        num_hidden_layers=11,
        mamba_num_heads=64,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=8,
    ),
    "granite-4": config(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        pattern("MMAMMMMM"),
        head_dim=64,
        mamba_n_heads=32,
        mamba_d_head=64,
        mamba_d_state=128,
        mamba_n_groups=1,
        num_local_experts=0,
    ),
    "falcon-h1": config(
        "falcon_h1", "FalconH1ForCausalLM", mamba_d_ssm=2048, mamba_n_heads=32, mamba_d_head=64
    ),
    "lfm2": config(
        "lfm2",
        "Lfm2ForCausalLM",
        pattern("CCFCCFCF"),
        head_dim=64,
        conv_L_cache=3,
        block_dim=1024,
        conv_dim=1024,
    ),
    "kimi-linear": config(
        "kimi_linear",
        "KimiLinearForCausalLM",
        LATENT,
        mla_use_nope=True,
        q_lora_rank=None,
        num_nextn_predict_layers=0,
        linear_attn_config=KDA | {"full_attn_layers": [4, 8], "kda_layers": [1, 2, 3, 5, 6, 7]},
    ),
    "loop coder": config(
        "iquestloopcoder",
        "IQuestLoopCoderForCausalLM",
        head_dim=64,
        loop_num=2,
        loop_window_size=64,
    ),
    "dory": config(
        "dory",
        "DoryForCausalLM",
        num_hidden_layers=16,
        n_input_layers=4,
        n_output_layers=4,
        n_recurrent_loops=3,
        layer_types=["sliding_attention", "mlp", "full_attention", "mlp"] * 4,
    ),
    "qwen4-exp": inside(
        "qwen4_exp",
        config(
            "qwen4_exp_text",
            "Qwen4ExpForConditionalGeneration",
            DELTA_RULE,
            output_gate_type="silu",
            indexer_n_heads=4,
            indexer_kv_heads=1,
            indexer_head_dim=128,
            indexer_budget=2048,
            indexer_compress_ratio=4,
            ple_layer_ids=[2],
            rope_parameters={
                "rope_type": "default",
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
            },
        ),
    ),
    "glm-5.3": inside(
        "glm5_next",
        config(
            "glm5_next_text",
            "Glm5NextForConditionalGeneration",
            LATENT,
            INDEXER,
            qk_rope_head_dim=0,
            head_dim=0,
            index_kpool=4,
            mhc=True,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
            indexer_rope_interleave=True,
            mla_use_nope=True,
            layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 2,
            linear_attn_config=KDA | {"full_attn_layers": [3, 7], "kda_layers": [0, 1, 2, 4, 5, 6]},
        ),
    ),
}
