"""Chats as templates really write them reuse their history, and give the stock logits."""

import pytest

import kvcache as kv
from tests.integration.hf.models import F32, assert_alike, generate, ids, reusing, tiny

pytestmark = pytest.mark.integration

BOUNDED = ["gemma3_text", "qwen3_5_text"]
END, TAG = 256, [5, 6, 7, 8]
SETTINGS = F32 | {"capacity": 16_384}


def model_of(family):
    model = tiny(family, vocab_size=257)
    model.generation_config.eos_token_id = END
    model.generation_config.suppress_tokens = [END]
    return model


def message(length, seed):
    return [*ids(length, seed)[0].tolist(), END]


def ask(model, prompt, **options):
    import torch

    return generate(model, torch.tensor([prompt]), **options)


def reused_by(cache, model, prompt, **options):
    before = cache.stats().reused_tokens
    return ask(model, prompt, **options), cache.stats().reused_tokens - before


@pytest.mark.parametrize("family", BOUNDED)
def test_a_thinking_chat_among_side_requests(family):
    model, chat = model_of(family), message(300, 0)
    with kv.hf.attach(model, **SETTINGS) as cache:
        for turn in range(4):
            known = len(chat) - 41 if turn else 0
            chat += message(30, 10 + turn)
            out, reused = reused_by(cache, model, prompt := chat + TAG)
            assert known - 16 <= reused <= known
            chat += message(40, 20 + turn)
            for title in range(4):
                ask(model, message(70, 100 + 4 * turn + title), max_new_tokens=2)
        assert ask(model, prompt).sequences.tolist() == out.sequences.tolist()
    assert_alike(out, ask(model, prompt))


@pytest.mark.parametrize("family", BOUNDED)
def test_a_tool_loop_whose_thoughts_are_then_dropped(family):
    model, start = model_of(family), message(600, 0) + message(50, 1)
    prompt, history = start.copy(), start.copy()
    with kv.hf.attach(model, **SETTINGS) as cache:
        for call in range(10):
            known = len(prompt) - 62 if call else 0
            out, reused = reused_by(cache, model, prompt + TAG)
            assert reused >= known
            prompt = out.sequences[0].tolist() + message(60, 10 + call)
            history += prompt[-66:]
        out, reused = reused_by(cache, model, prompt := history + message(20, 2) + TAG)
    assert reused >= len(start) - 16
    assert_alike(out, ask(model, prompt))


@pytest.mark.parametrize("family", BOUNDED)
def test_it_finds_the_system_prompts_end_and_the_last_message(family):
    model, system, earlier = model_of(family), message(200, 0), message(90, 1) + message(90, 2)
    with kv.hf.attach(model, **SETTINGS) as cache:
        first = ask(model, system + earlier + message(100, 3) + TAG)
        with reusing(cache, len(system + earlier)):
            edited = ask(model, prompt := system + earlier + message(100, 4) + TAG)
        with reusing(cache, len(system)):
            ask(model, system + message(50, 5) + TAG)
        again = ask(model, system + earlier + message(100, 3) + TAG)
    assert_alike(again, first, atol=0)
    assert_alike(edited, ask(model, prompt))


@pytest.mark.parametrize("family", BOUNDED)
def test_the_caller_may_give_the_boundaries(family):
    model, prompt = model_of(family), message(300, 0)
    with kv.hf.attach(model, **SETTINGS) as cache:
        ask(model, prompt, checkpoint_at=[77])
        with reusing(cache, 77):
            out = ask(model, other := prompt[:77] + message(30, 1))
        with pytest.raises(kv.InvalidInputError, match="checkpoint_at"):
            ask(model, prompt, checkpoint_at=[-1])
        with pytest.raises(kv.UnsupportedError, match="only generate"):
            model(ids(5), checkpoint_at=[2])
    assert_alike(out, ask(model, other))
