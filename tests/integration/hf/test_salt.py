"""Prompts with different salts share no rows."""

import pytest

import kvcache as kv
from tests.integration.hf.models import F32, ONE_OF_EACH, assert_alike, generate, ids, reusing, tiny
from tests.integration.hf.test_images import request, tiny_vision
from tests.integration.hf.test_modes import arguments, draft_for

pytestmark = pytest.mark.integration

SALTS = [None, "a", b"a", "", 0, 7, "7"]


@pytest.mark.parametrize("mode", ["greedy", "beams", "beam batch", "assisted", "lookup"])
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_only_the_same_salt_reuses_in_memory_and_from_a_store(family, mode, tmp_path):
    model = tiny(family)
    options, reusable = arguments(mode, model)
    options["max_new_tokens"] = 4
    stock = generate(model, **options)
    for calls in (
        [("a", 0), ("b", 0), ("a", reusable), (None, 0)],
        [("c", 0), ("b", reusable), (None, reusable)],
    ):
        with kv.hf.attach(model, **F32, store=tmp_path, checkpoints=32) as cache:
            for salt, reused in calls:
                with reusing(cache, reused):
                    assert_alike(generate(model, **options, salt=salt), stock)


def test_no_salt_passes_for_another_or_for_a_first_position():
    import torch

    model = tiny("llama")
    with kv.hf.attach(model, **F32) as cache:
        for salt in SALTS:
            for first in (0, 7):
                positions = torch.arange(first, first + 9)[None]
                with reusing(cache, 0):
                    generate(model, ids(9), max_new_tokens=1, salt=salt, position_ids=positions)
        with pytest.raises(kv.InvalidInputError, match="salt must be a string"):
            generate(model, ids(9), salt=["a"])


@pytest.mark.parametrize("how", ["an attached draft", "itself", "guidance", "no cache"])
def test_the_calls_that_generate_makes_have_its_salt(how):
    model = tiny("llama")
    draft = draft_for(model)
    options = {
        "an attached draft": {"assistant_model": draft},
        "itself": {"assistant_model": model},
        "guidance": {"guidance_scale": 1.5, "negative_prompt_ids": ids(20, 1)},
        "no cache": {"use_cache": False},
    }[how]
    with kv.hf.attach(model, **F32) as cache, kv.hf.attach(draft, **F32) as drafts:
        generate(model, ids(30), salt="a", max_new_tokens=4, **options)
        for each, its_cache in ((model, cache), (draft, drafts)):
            for prompt in (ids(30), ids(20, 1)):
                with reusing(its_cache, 0):
                    generate(each, prompt, max_new_tokens=1)


def test_a_returned_cache_keeps_its_salt():
    model = tiny("llama")
    with kv.hf.attach(model, **F32) as cache:
        used = model(ids(30)[:, :20], salt="a").cache
        generate(model, ids(30), cache=used)
        for salt, reused in ((None, 0), ("a", 29)):
            with reusing(cache, reused):
                generate(model, ids(30), salt=salt)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_an_image_is_reused_only_under_its_salt(family):
    model, batch = tiny_vision(family), request(family, [ids(5), 1, ids(6, 1)])
    stock = generate(model, **batch)
    with kv.hf.attach(model, **F32) as cache:
        for salt, reused in (("a", 0), ("b", 0), ("a", batch["input_ids"].shape[1] - 1)):
            with reusing(cache, reused):
                assert_alike(generate(model, **batch, salt=salt), stock)
