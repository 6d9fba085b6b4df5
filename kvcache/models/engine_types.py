"""The families that each serving engine runs, and whose cache there the planner describes.

A family is left out if the engine has no code for it, or lays its cache out in a way of its own.
"""

_VLLM = (
    "afmoe apertus arcee aria_text beam bloom cohere cohere2 cohere2_moe cosmos3_edge_text cwm "
    "deepseek deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dory emu3_text_model ernie4_5 "
    "ernie4_5_moe ernie4_5_vl_moe_text exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo gemma "
    "gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe "
    "glm4_moe_lite glm4v_moe_text glm4v_text glm5_next_text glm_moe_dsa glm_ocr_text gpt2 "
    "gpt_bigcode gpt_neox gpt_oss gptj granite granite4_vision_text granite_docling_text "
    "granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_dense "
    "hunyuan_v1_moe hunyuan_vl_text hy_v3 hyperclovax internlm2 internlm3 iquestcoder "
    "iquestloopcoder jais2 kimi_k2 kimi_linear laguna lfm2 lfm2_moe lfm3 llama llama4_text "
    "longcat_flash mamba2 mellum mimo_v2 mimo_v2_flash minicpm minicpm5_moe minimax_m2 ministral "
    "ministral3 mistral mistral4 mixtral molmo2_text muse_glimmer_text nemotron nemotron-nas "
    "nemotron_h olmo olmo2 olmo3 olmoe opt paddleocr_vl_text param2moe phi phi3 phi4_multimodal "
    "phimoe qwen2 qwen2_5_omni_text qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 "
    "qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_text qwen3_vl_moe_text "
    "qwen3_vl_text qwen4_exp_text sarvam_moe seed_oss smollm3 stablelm starcoder2 step3p5 "
    "vaultgemma zamba2"
)
_SGLANG = (
    "afmoe apertus arcee beam cohere cohere2 cohere2_moe cosmos3_edge_text dbrx deepseek "
    "deepseek_v2 deepseek_v3 deepseek_v32 ergo ernie4_5 ernie4_5_moe ernie4_5_vl_moe_text exaone "
    "exaone4 exaone_moe falcon_h1 flint gemma gemma2 gemma3_text gemma4_text gemma4_unified_text "
    "glm4 glm4_moe glm4_moe_lite glm4v_moe_text glm4v_text glm5_next_text glm_moe_dsa "
    "glm_ocr_text gpt2 gpt_bigcode gpt_oss gptj granite granite_swa granitemoe granitemoe_swa "
    "granitemoehybrid granitemoeshared hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 internlm2 "
    "internlm3 iquestcoder kimi_k2 kimi_linear laguna lfm2 lfm2_moe lfm3 llama llama4_text "
    "longcat_flash mellum mimo_v2 mimo_v2_flash minicpm minicpm3 minimax_m2 ministral3 mistral "
    "mistral4 mixtral muse_glimmer_text nemotron_h olmo olmo2 olmo3 olmoe opt paddleocr_vl_text "
    "param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_5_vl_text qwen2_moe "
    "qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl_moe_text "
    "qwen3_vl_text qwen4_exp_text sarvam_mla sarvam_moe stablelm starcoder2 step3p5"
)

VLLM_TYPES, SGLANG_TYPES = frozenset(_VLLM.split()), frozenset(_SGLANG.split())
