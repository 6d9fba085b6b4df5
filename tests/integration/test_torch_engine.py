"""The worked engine in docs/, beside transformers' own greedy generation."""

import itertools
import random
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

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
TINY_MODELS = [
    ("llama", {}),
    ("mistral", {"sliding_window": 8}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
]


def engine_for(model, **settings):
    return runpy.run_path(str(SOURCE))["Engine"](model, **settings)


class Overlap:
    """Holds each pass back until its results are asked for, and counts those planned meanwhile."""

    def __init__(self, engine):
        self.engine, self.submit, self.unrun = engine, engine.thread.submit, []
        self.passes = self.planned_early = self.planned_over_drafts = self.most_running = 0
        engine.thread.submit = self.hold

    def hold(self, forward, plan):
        unrun = {job.progress for earlier in self.unrun for job in earlier.jobs}
        early = [job for job in plan.jobs if job.progress in unrun]
        self.passes += 1
        self.planned_early += bool(early)
        self.planned_over_drafts += any(len(job.indices) > job.count > 1 for job in early)
        self.most_running = max(self.most_running, len(self.engine.running))
        self.unrun.append(plan)
        return SimpleNamespace(result=lambda: self.submit(forward, self.unrun.pop(0)).result())


def assert_overlapped_with_drafts(engine, overlap):
    assert overlap.planned_early > overlap.passes / 2
    assert overlap.planned_over_drafts > 0
    assert 0 < engine.accepted_drafts < engine.drafted_tokens
    assert not any(pool.used for pool in engine.cache.stats().pools)
    engine.cache.check()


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
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | options)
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
        engine = engine_for(model, capacity=capacity, page_size=page_size)
        overlap = Overlap(engine)
        assert [request.answer for request in engine.generate(prompts, 24)] == expected
        assert (overlap.most_running, engine.preemptions > 0) == (16, True)
        assert engine.cache.stats().reused_tokens >= 15 * 40  # the system prompt is longer
        assert_overlapped_with_drafts(engine, overlap)
    engine = engine_for(model, capacity=4096)  # with the worker's thread running freely
    assert [request.answer for request in engine.generate(prompts[:2], 24)] == expected[:2]


@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize(("model_type", "options"), TINY_MODELS)
def test_any_number_of_requests_get_the_stock_tokens(model_type, options, page_size):
    model = tiny(model_type, **options)
    prompts = [[*range(3, 30), *[30 + n % 20] * (n % 7)] for n in range(40)]
    engine = engine_for(model, capacity=96, page_size=page_size, max_running=6, max_batch=16)
    answers = [request.answer for request in engine.generate(prompts, 10)]
    assert answers == [stock(model, prompt, 10) for prompt in prompts]
    assert not any(pool.used for pool in engine.cache.stats().pools)


@pytest.mark.parametrize("page_size", [1, 4, 16])
@pytest.mark.parametrize(("model_type", "options"), TINY_MODELS)
def test_overlap_drafts_and_preemption_together_give_the_stock_tokens(
    model_type, options, page_size
):
    model = tiny(model_type, **options, vocab_size=12, eos_token_id=None)  # it repeats itself
    rng = random.Random(0)
    prompts = [[*range(12), *rng.choices(range(12), k=rng.randrange(40))] for _ in range(12)]
    engine = engine_for(model, capacity=160, page_size=page_size, max_running=6, max_batch=32)
    overlap = Overlap(engine)
    # Without a full layer nothing runs short, unless another user of the cache holds the room.
    crowd = []
    while model_type == "mistral" and engine.cache.stats().pools[0].free > 96:
        crowd.append(engine.cache.begin())
        crowd[-1].reserve(16)
    answers = [request.answer for request in engine.generate(prompts, 40)]
    assert answers == [stock(model, prompt, 40) for prompt in prompts]
    assert engine.preemptions > 0
    for seq in crowd:
        seq.release()
    assert_overlapped_with_drafts(engine, overlap)


@pytest.mark.parametrize("drafts", [0, 4, 40])
@pytest.mark.parametrize(("model_type", "options"), TINY_MODELS)
def test_an_answer_ends_at_a_stop_token_and_the_next_turn_reuses_it(model_type, options, drafts):
    model = tiny(model_type, **options, vocab_size=12, eos_token_id=[2, 7])
    engine, rng = engine_for(model, capacity=1024, drafts=drafts), random.Random(0)
    for _ in range(12):
        prompt = rng.choices(range(12), k=30)
        (first,) = engine.generate([prompt], 20)
        (second,) = engine.generate([[*first.tokens, 5]], 20)
        assert first.answer == stock(model, prompt, 20)
        assert second.answer == stock(model, second.prompt, 20)
        assert second.seq.reuse.length == len(first.tokens) - 1
    assert (engine.drafted_tokens > 0) == (drafts > 0)


def test_drafts_and_overlap_need_no_room_beyond_the_answer():
    model, rng = tiny("llama", vocab_size=12), random.Random(0)
    for _ in range(8):
        prompt = rng.choices(range(12), k=20)
        expected = stock(model, prompt, 30)
        engine = engine_for(model, capacity=len(prompt + expected) - 1, page_size=1)
        (request,) = engine.generate([prompt], 30)
        assert (request.answer, request.error) == (expected, None)


@pytest.mark.parametrize("failing", range(1, 6))
def test_a_pass_that_fails_half_way_spoils_nothing(failing):
    model = tiny("llama", eos_token_id=None)
    prompts = [[*range(3, 30), 40 + n] for n in range(3)]
    expected, calls = [stock(model, prompt, 8) for prompt in prompts], itertools.count(1)

    def fail(*_):
        if next(calls) == failing:
            raise MemoryError

    model.model.layers[0].mlp.register_forward_hook(fail)
    engine = engine_for(model, capacity=256, max_batch=16)
    with pytest.raises(MemoryError):
        engine.generate(prompts, 8)
    interrupted = list(engine.waiting)
    assert [request.answer for request in engine.generate(prompts, 8)] == expected
    assert [request.answer for request in interrupted] == expected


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
