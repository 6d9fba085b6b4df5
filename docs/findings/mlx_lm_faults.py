"""Show each fault that is listed for mlx-lm, with mlx-lm alone."""

import mlx.core as mx
from mlx_lm.generate import BatchGenerator
from mlx_lm.models import llama4, qwen2
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

SIZES = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "rms_norm_eps": 1e-5}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
TOKENS = list(range(1, 41))


def tiny_qwen2():
    return qwen2.Model(
        qwen2.ModelArgs.from_dict(SIZES | {"model_type": "qwen2", "num_hidden_layers": 1})
    )


def tiny_llama4():
    """Three layers with chunks of 16, and a full one."""
    text = SIZES | {"model_type": "llama4_text", "num_hidden_layers": 4, "attention_chunk_size": 16}
    text |= {"attention_bias": False, "use_qk_norm": False, "intermediate_size_mlp": 64}
    text |= {"interleave_moe_layer_step": 8, "num_experts_per_tok": 1, "num_local_experts": 2}
    text |= {"max_position_embeddings": 4096, "rope_scaling": None, "rope_theta": 1e4}
    return llama4.Model(llama4.ModelArgs(text_config=text, model_type="llama4"))


def logits(model, cache, *pieces):
    for piece in pieces:
        out = model(mx.array([piece]), cache=cache)
    return out[0, -1]


def differ(a, b):
    return mx.abs(a - b).max().item() > 1e-3


def a_hit_behind_a_chunk_gives_wrong_logits():
    model, prompts, prompt = tiny_llama4(), LRUPromptCache(), [*TOKENS[:10], 50, 51, 52]
    logits(model, cache := make_prompt_cache(model), TOKENS[:-1], TOKENS[-1:])
    prompts.insert_cache("model", TOKENS, cache)
    cache, rest = prompts.fetch_nearest_cache("model", prompt)
    cold = logits(model, make_prompt_cache(model), prompt)
    return cache is not None and differ(logits(model, cache, rest), cold)


def a_prompt_that_is_cached_whole_cannot_be_served():
    """The steps of the server: a request ends, and the next is all of its tokens."""
    generator, prompts = BatchGenerator(tiny_qwen2()), LRUPromptCache()
    generator.insert([TOKENS], [1])
    (ended,) = generator.next_generated()
    prompts.insert_cache("model", ended.all_tokens, ended.prompt_cache)
    cache, rest = prompts.fetch_nearest_cache("model", ended.all_tokens)
    try:
        generator.insert([rest], [1], caches=[cache])
    except ValueError as error:
        return "empty prompt" in str(error)
    finally:
        generator.close()
    return False


def kept_tokens_are_seen_only_by_steps_of_one_token():
    model = tiny_qwen2()

    def last(first_token, size):
        tokens = [first_token, *TOKENS[1:]]
        pieces = [tokens[start : start + size] for start in range(0, len(tokens), size)]
        return logits(model, make_prompt_cache(model, max_kv_size=12), *pieces)

    return differ(last(1, size=1), last(2, size=1)) and not differ(last(1, 20), last(2, 20))


mx.random.seed(0)
for fault in (
    a_hit_behind_a_chunk_gives_wrong_logits,
    a_prompt_that_is_cached_whole_cannot_be_served,
    kept_tokens_are_seen_only_by_steps_of_one_token,
):
    print("present" if fault() else "absent ", fault.__name__)
