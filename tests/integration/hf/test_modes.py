"""Every way to generate gives the stock logits, cold and warm."""

import copy
import functools
import threading

import pytest

import kvcache as kv
from kvcache.cli.generate import DEFAULT_MODEL
from tests.integration.hf.models import (
    EXPERTS,
    F32,
    LATENT,
    MAIN,
    ONE_OF_EACH,
    assert_alike,
    generate,
    ids,
    padded,
    reusing,
    tiny,
)
from tests.integration.test_planner import OPTIONS

pytestmark = pytest.mark.integration

MODES = ["greedy", "sampling", "streaming", "batch", "returns", "beams", "beam batch"]
MODES += ["assisted", "lookup"]


@functools.cache
def smollm():
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen += tokens.flatten().tolist()

    def end(self):
        self.seen.append("end")


def draft_for(model):
    """Near enough to be right at times, and sure enough to draft past `rewind`."""
    import torch

    draft = copy.deepcopy(model)
    torch.manual_seed(2)
    for weight in draft.parameters():
        weight.data *= 1 + 0.03 * torch.randn_like(weight)
    draft.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=18)
    return draft


def arguments(mode, model):
    import torch

    rows = [ids(40), ids(23, 1), ids(1, 2)]
    options = {
        "sampling": lambda: {"do_sample": True, "top_k": 20},
        "streaming": lambda: {"streamer": Recorder()},
        "batch": lambda: padded(*rows),
        "returns": lambda: {"do_sample": True, "num_return_sequences": 3},
        "beams": lambda: {"num_beams": 4, "num_return_sequences": 2},
        "beam batch": lambda: padded(*rows[:2]) | {"num_beams": 3},
        "assisted": lambda: {"assistant_model": draft_for(model)},
        "lookup": lambda: {"prompt_lookup_num_tokens": 4},
    }.get(mode, dict)()
    # Not SmolLM2's special tokens: on a run of those, stock is itself 2e-3 from float64.
    prompt = torch.cat([ids(20) % 9 + 200] * 2, 1) if mode == "lookup" else rows[0]
    return {"input_ids": prompt} | options, {"batch": 61, "beam batch": 61}.get(mode, 39)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", [*MAIN, "SmolLM2"])
def test_cold_and_warm_logits_are_stock_and_a_resend_has_the_same_bits(family, mode):
    real = family == "SmolLM2"
    model = smollm() if real else tiny(family)
    options, reusable = arguments(mode, model)
    if real:
        options["max_new_tokens"] = 6
    # Stock Jamba drops its state when it checks a draft, so it is compared without one.
    drafts = family == "jamba" and mode in ("assisted", "lookup")
    stock = generate(model, options["input_ids"]) if drafts else generate(model, **options)
    with kv.hf.attach(model, **F32) as cache:
        with reusing(cache, 0):
            cold = generate(model, **options)
        with reusing(cache, reusable):
            warm = generate(model, **options)
    assert_alike(cold, stock, 1e-3 if real else 1e-4)
    assert_alike(warm, cold, 0)
    if mode == "streaming":
        assert options["streamer"].seen == [*stock.sequences[0].tolist(), "end"] * 3


@pytest.mark.parametrize("family", MAIN)
def test_a_second_turn_reuses_the_first_and_its_answer(family):
    import torch

    model = tiny(family)
    model.generation_config.suppress_tokens = [0]  # which would count as padding
    second = torch.cat([generate(model, ids(40)).sequences, ids(9, 1)], 1)
    batch = padded(second, ids(75, 2))
    stock = generate(model, **batch)
    with kv.hf.attach(model, **F32, max_batch=16) as cache:
        generate(model, ids(40))
        with reusing(cache, 59):  # with padding before it, which it did not have then
            assert_alike(generate(model, **batch), stock)


@pytest.mark.parametrize("family", MAIN)
def test_a_prompt_that_parts_half_way_is_right_whether_or_not_it_can_resume(family):
    import torch

    model = tiny(family)
    prompts = [torch.cat([ids(30), ids(50, seed)], 1) for seed in (1, 2, 3)]
    stock = [generate(model, prompt) for prompt in prompts]
    with kv.hf.attach(model, **F32) as cache:
        for prompt, expected in zip(prompts[:2], stock, strict=False):
            assert_alike(generate(model, prompt), expected)
        with reusing(cache, 30):
            assert_alike(generate(model, prompts[2]), stock[2])


@pytest.mark.parametrize("family", MAIN)
def test_bfloat16_is_as_near_float32_as_stock_bfloat16_is(family):
    import torch

    model = tiny(family).bfloat16()
    batch = padded(ids(40), ids(23, 1)) | {"max_new_tokens": 1}
    exact = generate(copy.deepcopy(model).float(), **batch).logits[0]
    stock = generate(model, **batch).logits[0]
    with kv.hf.attach(model, 512, k="bf16", v="bf16") as cache:
        cold = generate(model, **batch | {"max_new_tokens": 20})
        with reusing(cache, 61):
            assert_alike(generate(model, **batch | {"max_new_tokens": 20}), cold, 0)
    assert torch.dist(cold.logits[0], exact) < 2 * torch.dist(stock, exact)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_window_and_hybrid_models_are_quantised(family):
    import torch

    model, errors = tiny(family), []
    stock = generate(model, ids(60), max_new_tokens=1).logits[0]
    for name in ("q8_0", "q4_0"):
        with kv.hf.attach(model, 512, k=name, v=name) as cache:
            cold, warm = generate(model, ids(60)), generate(model, ids(60))
            assert cache.stats().pools[0].formats == (name,)
        assert_alike(warm, cold, 0)
        errors.append(torch.dist(cold.logits[0], stock) / stock.norm())
    assert 1e-4 < errors[0] < 0.05
    assert errors[1] > 4 * errors[0]


LATENT_ONES = ["deepseek_v2", "glm4_moe_lite", "minicpm3", "youtu"]
TRIED = ["olmo2", "granite", "gpt_neox", "opt", "starcoder2", "cohere2", "lfm2", "mamba"]
TRIED += ["falcon_mamba", "smollm3", "olmo3", *LATENT_ONES]


def test_a_family_that_skips_the_trial_is_compared_here():
    from kvcache.hf.survey import WITHOUT_TRIAL

    assert {*OPTIONS, *MAIN} >= WITHOUT_TRIAL


def test_a_latent_model_stores_only_its_latent_rows_with_or_without_an_adapter():
    import peft

    lora = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    for model in (tiny("deepseek_v3"), peft.get_peft_model(tiny("deepseek_v3"), lora).eval()):
        stock = generate(model, ids(30))
        with kv.hf.attach(model, **F32) as cache:
            assert cache.stats().nbytes == F32["capacity"] * 4 * (32 + 8) * 4
            assert_alike(generate(model, ids(30)), stock)


@pytest.mark.parametrize("family", [*sorted(set(OPTIONS) - set(MAIN)), *TRIED])
def test_other_families_give_the_stock_logits(family):
    changes = {
        **dict.fromkeys(LATENT_ONES, EXPERTS | LATENT),
        "cohere2": {"sliding_window": 8},
        "lfm2": {"layer_types": ["conv", "full_attention"] * 3},
        "gemma3n_text": {"vocab_size_per_layer_input": 256},
        "gemma4_text": {"vocab_size_per_layer_input": 256},
    }
    model = tiny(family, **changes.get(family, {}))
    rows = [ids(30), ids(21, 1)]
    stock = [generate(model, row, max_new_tokens=5) for row in rows]
    with kv.hf.attach(model, **F32) as cache:
        for reused in (0, 49):
            with reusing(cache, reused):
                ours = generate(model, **padded(*rows), max_new_tokens=5)
            for at, alone in enumerate(stock):
                for together, expected in zip(ours.logits, alone.logits, strict=True):
                    assert (together[at] - expected[0]).abs().max() < 2e-4


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize(
    "settings", [{"checkpoints": 0, "rewind": 0}, {"prefix_caching": False}, {"max_batch": 3}]
)
def test_drafts_are_rejected_exactly_under_any_settings(family, settings):
    model = tiny(family)
    draft, stock = draft_for(model), generate(model, ids(40))
    with kv.hf.attach(model, **F32, **settings), kv.hf.attach(draft, **F32, **settings):
        assert_alike(generate(model, ids(40), assistant_model=draft), stock)
        assert_alike(generate(model, ids(40), assistant_model=model), stock)


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"guidance_scale": 1.5}, {"prefill_chunk_size": 7}]
)
def test_rarer_options_of_generate(family, options):
    model = tiny(family)
    stock = generate(model, ids(40), **options)
    with kv.hf.attach(model, **F32) as cache:
        for _ in range(2):
            ours = generate(model, ids(40), **options)
            assert_alike(ours, stock)
        assert cache.stats().reused_tokens >= 39


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_prompt_resent_with_its_used_cache_is_right(family):
    model = tiny(family)
    stock = generate(model, ids(40))
    with kv.hf.attach(model, **F32) as cache:
        used = generate(model, ids(40)).cache
        with reusing(cache, 39):
            assert_alike(generate(model, ids(40), cache=used), stock)


def test_threads_take_turns():
    model, results = tiny("qwen3_5_text"), {}
    stock = [generate(model, ids(30, seed)) for seed in range(3)]

    def work(seed):
        results[seed] = generate(model, ids(30, seed))

    with kv.hf.attach(model, **F32):
        threads = [threading.Thread(target=work, args=[seed]) for seed in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for seed, expected in enumerate(stock):
        assert_alike(results[seed], expected)


def test_a_chat_through_a_pipeline_reuses_its_earlier_turns():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    pipe = transformers.pipeline("text-generation", smollm(), tokenizer=tokenizer, device="cpu")

    def converse():
        chat = []
        for question in ("Name a colour.", "And another?"):
            chat.append({"role": "user", "content": question})
            chat = pipe(chat, max_new_tokens=6, do_sample=False)[0]["generated_text"]
        return chat

    stock = converse()
    with kv.hf.attach(pipe.model, **F32) as cache:
        assert converse() == stock
        first = tokenizer.apply_chat_template(stock[:1], add_generation_prompt=True)["input_ids"]
        assert cache.stats().reused_tokens >= len(first) + 5
