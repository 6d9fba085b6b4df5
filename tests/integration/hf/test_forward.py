"""Calls of the model itself, outside `generate`, run on the cache too."""

import copy

import pytest

import kvcache as kv
from tests.integration.hf.models import (
    F32,
    ONE_OF_EACH,
    assert_alike,
    generate,
    ids,
    padded,
    reusing,
    tiny,
)

pytestmark = pytest.mark.integration


def assert_close(ours, stock):
    import torch

    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_logits_loss_and_hidden_states_of_every_token(family):
    import torch

    model = tiny(family)
    with torch.no_grad():
        stock = model(ids(50), labels=ids(50), output_hidden_states=True)
        with kv.hf.attach(model, **F32, max_batch=16):
            for _ in range(2):
                ours = model(ids(50), labels=ids(50), output_hidden_states=True)
                for name in ("logits", "loss", "hidden_states"):
                    assert_close(ours[name], stock[name])
            picked = torch.tensor([3, 20])
            assert_close(model(ids(50), logits_to_keep=picked).logits, stock.logits[:, picked])
            assert_close(model(ids(50), return_dict=False)[0], stock.logits)


def test_a_format_is_not_ignored_outside_generate():
    model = tiny("llama")
    stock = model(ids(30)).logits
    with kv.hf.attach(model, 512, k="q4_0", v="q4_0"):
        assert (model(ids(30)).logits - stock).abs().max() > 1e-2


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_two_hand_written_loops_can_interleave_copy_and_crop(family):
    model, texts = tiny(family), [ids(50), ids(50, 1)]
    stock = [model(text).logits for text in texts]
    with kv.hf.attach(model, **F32):
        caches = [model(text[:, :45]).cache for text in texts]
        saved = copy.deepcopy(caches[0])
        for at in range(45, 50):
            for text, cache, expected in zip(texts, caches, stock, strict=True):
                assert_close(model(text[:, [at]], cache=cache).logits[:, 0], expected[:, at])
        assert_close(model(texts[0][:, 45:], past_key_values=saved).logits, stock[0][:, 45:])
        saved.crop(-45)
        assert_close(model(texts[0][:, 5:], cache=saved).logits, stock[0][:, 5:])
    with pytest.raises(kv.InvalidInputError, match="inside its attach"):
        model(ids(1), cache=saved)


@pytest.mark.parametrize("family", [*ONE_OF_EACH, "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_with_their_default_positions(family, side):
    model, batch = tiny(family), padded(ids(30), ids(12), ids(21, 1))
    if side == "right":
        batch = {name: each.flip(1) for name, each in batch.items()}
    real, stock = batch["attention_mask"].bool(), model(**batch).logits
    with kv.hf.attach(model, **F32):
        assert_close(model(**batch).logits[real], stock[real])


def test_rows_at_other_positions_are_not_reused():
    import torch

    model, later = tiny("gpt2"), {"position_ids": torch.arange(7, 37)[None]}
    stock = generate(model, ids(30), **later)
    with kv.hf.attach(model, **F32) as cache:
        generate(model, ids(30))
        with reusing(cache, 0):
            assert_alike(generate(model, ids(30), **later), stock)


def test_padding_between_tokens_is_skipped_in_full_attention_and_refused_elsewhere():
    model, mask = tiny("llama"), (ids(30) % 5 > 0).long()
    mask[0, -1] = 1
    stock = generate(model, ids(30), attention_mask=mask)
    with kv.hf.attach(model, **F32):
        assert_alike(generate(model, ids(30), attention_mask=mask), stock)
    for model in map(tiny, ONE_OF_EACH[1:]):
        with kv.hf.attach(model), pytest.raises(kv.UnsupportedError, match="between tokens"):
            generate(model, ids(30), attention_mask=mask)


def test_hidden_states_in_generate_turn_reuse_off_and_say_so():
    model = tiny("llama")
    stock = generate(model, ids(30), output_hidden_states=True)
    with kv.hf.attach(model, **F32) as cache:
        generate(model, ids(30))
        with reusing(cache, 0), pytest.warns(UserWarning, match="reuse is off"):
            ours = generate(model, ids(30), output_hidden_states=True)
    assert_close(ours.hidden_states, stock.hidden_states)


def test_a_crop_goes_by_columns_and_earlier_padding_cannot_change():
    import torch

    model, text = tiny("llama"), torch.cat([ids(10), ids(10, 1)])
    mask, stock = torch.ones_like(text), model(text).logits
    mask[1, 4:] = 0
    with kv.hf.attach(model, **F32):
        cache = model(text, attention_mask=mask).cache
        with pytest.raises(kv.UnsupportedError, match="mark earlier tokens"):
            model(text[:, :1], cache=cache)
        cache.crop(-6)
        assert_close(model(text[:, 4:], cache=cache).logits, stock[:, 4:])
    with kv.hf.attach(model), pytest.raises(kv.InvalidInputError, match="another attach"):
        model(text, cache=cache)


def test_a_compiled_wrapper_runs_on_the_cache():
    import torch

    model = tiny("llama")
    stock, compiled = model(ids(20)).logits, torch.compile(model, backend="eager")
    with kv.hf.attach(compiled, **F32) as cache:
        assert_close(compiled(ids(20)).logits, stock)
        assert cache.stats().pools[0].used == 20


def test_float16():
    model = tiny("gemma3_text").half()
    stock = generate(model, ids(40), max_new_tokens=1)
    with kv.hf.attach(model):
        assert_alike(generate(model, ids(40), max_new_tokens=1), stock, 0.02)
