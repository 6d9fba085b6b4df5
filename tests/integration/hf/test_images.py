"""Vision-language models give the stock logits, and reuse a picture only for the same picture."""

import functools

import pytest

import kvcache as kv
from tests.integration.hf.models import (
    F32,
    LINEAR,
    MAIN,
    SIZES,
    assert_alike,
    generate,
    ids,
    padded,
    remembering,
    reusing,
)

pytestmark = pytest.mark.integration

IMAGE = 256
FAMILIES = ["gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
every_family = pytest.mark.parametrize("family", FAMILIES)


@functools.cache
def tiny_vision(family):
    import torch
    import transformers

    vision = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}
    text, more = SIZES | {"vocab_size": 260}, {"image_token_id": IMAGE}
    if family in ("gemma3", "llava"):
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 20}
        text |= MAIN["gemma3_text"] if family == "gemma3" else {}
        more = {"mm_tokens_per_image": 25, "image_token_index": IMAGE}  # more than the window
    else:
        vision |= {
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": 64,
            "deepstack_visual_indexes": [0],
        }
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
        text |= LINEAR if family == "qwen3_5" else {"head_dim": 32, "num_attention_heads": 2}
        text |= {"rope_parameters": rope | {"partial_rotary_factor": 1.0}}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, **more
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.update(suppress_tokens=[0, IMAGE], pad_token_id=0, eos_token_id=None)
    if family == "gemma3":  # it starts as zeros, which would make all pictures alike
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    return remembering(model)


def request(family, *rows):
    """What a processor would give. In a row, a number is a picture's seed; with Qwen, below 0 it is
    the same pixels on another grid. Each picture has 25 tokens in Gemma, and 24 in Qwen.
    """
    import torch

    is_gemma, pixels, grids = family == "gemma3", [], []

    def tokens(part):
        if not isinstance(part, int):
            return part
        shape = (1, 3, 20, 20) if is_gemma else (96, 96)
        pixels.append(torch.randn(shape, generator=torch.Generator().manual_seed(abs(part))))
        grids.append([1, 8, 12] if part > 0 else [1, 12, 8])
        return torch.full((1, size(family)), IMAGE)

    batch = padded(*(torch.cat([tokens(part) for part in row], 1) for row in rows))
    batch["token_type_ids" if is_gemma else "mm_token_type_ids"] = (
        batch["input_ids"] == IMAGE
    ).long()
    if pixels:
        batch["pixel_values"] = torch.cat(pixels)
        batch |= {} if is_gemma else {"image_grid_thw": torch.tensor(grids)}
    return batch


def size(family):
    return 25 if family == "gemma3" else 24


@every_family
@pytest.mark.parametrize("max_batch", [7, 512])
def test_cold_resent_on_a_second_turn_and_with_the_picture_changed(family, max_batch, monkeypatch):
    model, first = tiny_vision(family), [ids(10), 1, ids(9, 1)]
    length = 19 + size(family)
    answer = generate(model, **request(family, first)).sequences[:, length:]
    rows = first, first, [*first, answer, ids(5, 2), 2, ids(3, 3)], [ids(10), 3, ids(9, 1)]
    stock = [generate(model, **request(family, row)) for row in rows]
    assert (stock[0].logits[0] - stock[3].logits[0]).abs().max() > 0.01

    encoded, encode = [], model.model.get_image_features
    counting = functools.wraps(encode)(lambda *a, **k: encoded.append(1) or encode(*a, **k))
    monkeypatch.setattr(model.model, "get_image_features", counting)
    with kv.hf.attach(model, reuse_with_hooks=True, **F32, max_batch=max_batch) as cache:
        for row, expected, reused in zip(
            rows, stock, (0, length - 1, length + 19, 10), strict=True
        ):
            with reusing(cache, reused):
                assert_alike(generate(model, **request(family, row), checkpoint_at=[10]), expected)
    assert len(encoded) == 3


@every_family
def test_a_second_question_reuses_the_picture(family):
    model = tiny_vision(family)
    first, second = (request(family, [ids(10), 1, ids(40, seed)]) for seed in (1, 2))
    stock = generate(model, **second)
    with kv.hf.attach(model, **F32) as cache:
        generate(model, **first)
        with reusing(cache, 10 + size(family)):
            assert_alike(generate(model, **second), stock)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_the_same_pixels_on_another_grid_are_another_picture(family):
    model = tiny_vision(family)
    wide, tall = (request(family, [1 * sign, ids(9)]) for sign in (1, -1))
    stock = generate(model, **tall)
    with kv.hf.attach(model, **F32) as cache:
        generate(model, **wide)
        with reusing(cache, 0):
            assert_alike(generate(model, **tall), stock)


@every_family
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"use_cache": False, "max_new_tokens": 3}]
)
def test_a_padded_batch_with_two_pictures_one_and_none(family, options):
    model = tiny_vision(family)
    rows = [ids(4), 1, ids(3, 1), 2, ids(5, 2)], [ids(6, 3), 3, ids(2, 4)], [ids(12, 5)]
    stock = generate(model, **request(family, *rows), **options)
    with kv.hf.attach(model, **F32, sequences=8):
        for _ in range(2):
            assert_alike(generate(model, **request(family, *rows), **options), stock)


@every_family
def test_plain_calls_and_a_picture_that_comes_with_a_used_cache(family):
    import torch

    model, rest = tiny_vision(family), [ids(2, 1), 1, ids(4, 2)]
    with torch.no_grad():
        stock = model(**request(family, [ids(8), *rest])).logits
        blind = model(input_ids=(plain := request(family, [ids(8), *rest])["input_ids"])).logits
    with kv.hf.attach(model, **F32):
        for keep in (0, 0, 9):  # 9 begins inside the picture
            ours = model(**request(family, [ids(8), *rest]), logits_to_keep=keep).logits
            torch.testing.assert_close(ours, stock[:, -keep:], atol=1e-4, rtol=0)
        ours = model(input_ids=plain, logits_to_keep=1).logits
        torch.testing.assert_close(ours, blind[:, -1:], atol=1e-4, rtol=0)
        used = model(input_ids=ids(8)).cache
        ours = model(**request(family, rest) | {"attention_mask": None}, cache=used).logits
        torch.testing.assert_close(ours, stock[:, 8:], atol=1e-4, rtol=0)
        with pytest.raises(kv.UnsupportedError, match="middle of an image"):
            used.crop(-9)
        used.crop(-3)
        torch.testing.assert_close(
            model(plain[:, -3:], cache=used).logits, stock[:, -3:], atol=1e-4, rtol=0
        )


def test_a_prompt_that_ends_in_a_picture_and_drafts_after_one():
    model = tiny_vision("gemma3")
    ends, repeats = request("gemma3", [ids(5), 1]), request("gemma3", [ids(5), 1, *[ids(6, 1)] * 2])
    stock = generate(model, **ends), generate(model, **repeats)
    with kv.hf.attach(model, **F32):
        for _ in range(2):
            assert_alike(generate(model, **ends), stock[0])
            assert_alike(generate(model, **repeats, prompt_lookup_num_tokens=3), stock[1])


def test_what_is_refused_is_named_as_the_caller_named_it():
    model, given = tiny_vision("qwen3_vl"), request("qwen3_vl", [ids(5), 1, ids(5)])
    video = {
        "pixel_values_videos": given["pixel_values"],
        "video_grid_thw": given["image_grid_thw"],
    }
    with kv.hf.attach(model):
        with pytest.raises(kv.UnsupportedError, match=r"^pixel_values_videos .*video"):
            generate(model, ids(9), **video)
        with pytest.raises(kv.InvalidInputError, match="do not match the 0 image tokens"):
            model(**given | {"input_ids": ids(34)})
    model = tiny_vision("llava")
    with kv.hf.attach(model), pytest.raises(kv.UnsupportedError, match=r"^pixel_values .* Llava"):
        generate(model, ids(9), pixel_values=given["pixel_values"])
