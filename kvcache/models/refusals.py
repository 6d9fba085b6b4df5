"""The types of model that the planner knows and cannot describe, by the reason.

Each list has transformers' names, and then those of GGUF files.
"""

_TYPES = {
    "compresses several tokens into one row in a way that is not described": (
        "deepseek_ref kolibri1_1"
    ),
    "is sized from its config.json, not from a GGUF file": (
        "deepseek4 deepseek41 glm5-next qwen4exp"
    ),
    "has cross-attention, and the cache serves only a sequence's attention on itself": (
        "blip blt evolla idefics mllama musicgen musicgen_melody trocr t5"
    ),
    "is an encoder, in which every token sees all the others, so it caches nothing": (
        "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert "
        "rembert roberta roberta-prelayernorm roc_bert roformer xlm xlm-roberta xlm-roberta-xl "
        "xmod clip eurobert gemma-embedding jina-bert-v2 jina-bert-v3 llama-embed modern-bert "
        "neo-bert nomic-bert nomic-bert-moe t5encoder"
    ),
    "works by denoising, which changes earlier rows": (
        "diffusion_gemma pi0 pi05 dream llada llada-moe rnd1"
    ),
    "is a drafter, which attends on another model's cache": (
        "gemma4_assistant gemma4_unified_assistant gemma4-assistant dflash eagle3"
    ),
    "caches hidden states, or nothing, and no keys and values": "openai-gpt reformer xlnet",
    "keeps rows besides a window or its own tokens, and the cache has no such mask": (
        "cpmant unlimited_ocr"
    ),
    "has a state that the planner does not describe, though a Recurrent of your own can": (
        "rwkv xlstm arwkv7 rwkv6 rwkv6qwen2 rwkv7"
    ),
}

REFUSED = {name: reason for reason, names in _TYPES.items() for name in names.split()}
