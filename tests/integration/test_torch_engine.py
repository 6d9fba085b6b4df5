"""The worked engine in docs/, beside transformers' own greedy generation."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from kvcache.cli.generate import DEFAULT_MODEL

pytestmark = pytest.mark.integration

SOURCE = Path(__file__).parents[2] / "docs" / "torch_engine.py"
SYSTEM = (
    "You are the guide of a small museum of natural history. Answer every visitor in two or three "
    "plain sentences, and say in which room they can see the thing that they ask about."
)
THINGS = (
    "whale owl fern beetle volcano glacier comet coral spider oak fossil desert bee eel moss fox"
)


def engine_for(model, **settings):
    return runpy.run_path(str(SOURCE))["Engine"](model, **settings)


def stock(model, prompt, count):
    import torch

    ids = torch.tensor([prompt], device=model.device)
    out = model.generate(ids, attention_mask=ids >= 0, max_new_tokens=count, do_sample=False)
    return out[0, len(prompt) :].tolist()


def on_the_best_device(model):
    import torch

    return model.eval().to("cuda" if torch.cuda.is_available() else "cpu")


def tiny(model_type, **options):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, **options)
    return on_the_best_device(transformers.AutoModelForCausalLM.from_config(config))


def test_smollm2_gives_the_stock_tokens_for_16_requests_through_a_small_cache():
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    model = on_the_best_device(model)
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is a {thing}?"}]
        for thing in THINGS.split()
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    expected = [stock(model, prompt, 24) for prompt in prompts]
    for page_size, capacity in ((1, 320), (16, 480)):
        engine, running = engine_for(model, capacity=capacity, page_size=page_size), []
        forward = engine.worker.forward
        engine.worker.forward = lambda step: running.append(len(engine.running)) or forward(step)  # noqa: B023
        assert [request.answer for request in engine.generate(prompts, 24)] == expected
        assert (max(running), engine.preemptions > 0) == (16, True)
        assert engine.cache.stats().reused_tokens >= 15 * 40  # the system prompt is longer
        engine.cache.check()


@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    ],
)
def test_any_number_of_requests_get_the_stock_tokens(model_type, options, page_size):
    model = tiny(model_type, **options)
    prompts = [[*range(3, 30), *[30 + n % 20] * (n % 7)] for n in range(40)]
    engine = engine_for(model, capacity=96, page_size=page_size, max_running=6, max_batch=16)
    answers = [request.answer for request in engine.generate(prompts, 10)]
    assert answers == [stock(model, prompt, 10) for prompt in prompts]
    assert not any(pool.used for pool in engine.cache.stats().pools)


def test_64_requests_compute_their_system_prompt_once():
    engine = engine_for(tiny("llama"), capacity=100_000, max_running=64)
    engine.generate([[*[5] * 1000, 10 + n, 7, 7] for n in range(64)], 1)
    assert engine.computed_tokens == 1000 + 64 * 3


def test_a_request_that_can_never_fit_fails_alone():
    model = tiny("llama")
    long, short = engine_for(model, capacity=32).generate([[5] * 40, [6] * 4], 3)
    assert (long.answer, long.error.pool) == ([], "full")
    assert (short.answer, short.error) == (stock(model, [6] * 4, 3), None)


def test_it_runs_as_a_script():
    command = [sys.executable, SOURCE, "What is the capital of France?", "--max-tokens=12"]
    assert "Paris" in subprocess.check_output(command, text=True)
