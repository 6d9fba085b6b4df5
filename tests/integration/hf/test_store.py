"""A store gives a model its own rows and no other's, and what a release stored still hits."""

import hashlib
import json
from unittest import mock

import pytest

import kvcache as kv
from tests.integration.hf.models import (
    F32,
    MAIN,
    ONE_OF_EACH,
    assert_alike,
    generate,
    ids,
    reusing,
    tiny,
)

pytestmark = pytest.mark.integration

PROMPT = 100
with_and_without_an_id = pytest.mark.parametrize("model_id", [None, "mine"])


def serve(model, store, reused, **settings):
    settings = F32 | {"store": store, "store_timeout": 60} | settings
    with kv.hf.attach(model, **settings) as cache, reusing(cache, reused):
        return generate(model, ids(PROMPT), max_new_tokens=3)


def store_as_738cd01(model, store, **settings):
    """It took a caller's `model_id` to name the weights, as it took its own."""
    from kvcache.hf.identity import Identity

    init = Identity.__init__

    def trusting(*arguments, **options):
        init(*arguments, **options | {"has_own_id": False})

    with mock.patch.object(Identity, "__init__", trusting):
        return serve(model, store, 0, **settings)


def other(how):
    import torch

    model = tiny("llama", seed=how == "seed")
    rotary, layers = model.model.rotary_emb, model.model.layers

    class Shifted(type(model)):
        def forward(self, input_ids, cache=None, logits_to_keep=0, position_ids=None, **more):
            more |= {"logits_to_keep": logits_to_keep, "position_ids": position_ids}
            return super().forward((input_ids + 1) % 256, cache=cache, **more)

    {
        "seed": lambda: None,
        "one value": lambda: layers[2].self_attn.v_proj.weight.data[1, 1].add_(0.1),
        "one embedding": lambda: model.model.embed_tokens.weight.data[ids(PROMPT)[0, 50]].mul_(-1),
        "inv_freq": lambda: rotary.inv_freq.data[-1].mul_(1.001),
        "attention_scaling": lambda: setattr(rotary, "attention_scaling", 1.01),
        "a module": lambda: setattr(layers[0].mlp, "act_fn", torch.nn.Tanh()),
        "its class": lambda: setattr(model, "__class__", Shifted),
    }[how]()
    return model


OTHERS = ["seed", "one value", "one embedding", "inv_freq", "attention_scaling", "a module"]
OTHERS += ["its class"]


@with_and_without_an_id
@pytest.mark.parametrize("how", OTHERS)
def test_two_models_never_get_each_others_rows(how, model_id, tmp_path):
    makers = (lambda: other(how), lambda: tiny("llama"))
    for store, order in (("one", makers), ("two", makers[::-1])):
        for reused in (0, PROMPT - 1):
            for make in order:
                ours = serve(make(), tmp_path / store, reused, model_id=model_id)
                assert_alike(ours, generate(make(), ids(PROMPT), max_new_tokens=3))


@with_and_without_an_id
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_store_serves_the_same_weights_bit_for_bit(family, model_id, tmp_path):
    cold, warm = (serve(tiny(family), tmp_path, n, model_id=model_id) for n in (0, PROMPT - 1))
    assert_alike(warm, cold, 0)


@pytest.mark.parametrize("how", ["built", "loaded", "cast", "loaded in bfloat16"])
@pytest.mark.parametrize("family", MAIN)
def test_an_unchanged_model_keeps_the_names_of_the_releases(family, how, tmp_path):
    import torch

    from kvcache.hf import survey

    model = tiny(family).bfloat16() if how == "cast" else tiny(family)
    if how.startswith("loaded"):
        model.save_pretrained(tmp_path / "model")
        dtype = torch.bfloat16 if "bfloat16" in how else torch.float32
        model = type(model).from_pretrained(tmp_path / "model", dtype=dtype, device_map="cpu")
    state = torch.get_rng_state()
    with kv.hf.attach(model, **F32, store=tmp_path / "store"):
        assert torch.equal(torch.get_rng_state(), state)
        generate(model, ids(20), max_new_tokens=1)

    config = json.loads(model.config.to_json_string(use_diff=False))
    kept = {k: v for k, v in config.items() if k not in ("_name_or_path", "transformers_version")}
    digest = hashlib.sha256(json.dumps(kept, sort_keys=True).encode())
    for name, weight in model.state_dict().items():
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        digest.update(weight.flatten().view(torch.uint8).numpy())
    settings = F32 | {"model_id": f"transformers:{digest.hexdigest()}", "store": tmp_path / "store"}
    adapter = None if model.dtype is torch.float32 else hashlib.sha256(b"[torch.bfloat16]").digest()
    with kv.Cache(survey.layers(model), **settings) as cache:
        assert cache.begin(ids(20)[0], adapter=adapter).reuse.from_store == 19


@pytest.mark.parametrize("format", ["f32", "f16", "q4_0"])
@pytest.mark.parametrize("family", [*ONE_OF_EACH, "mistral"])
def test_older_rows_under_a_callers_id_serve_the_model_that_made_them(family, format, tmp_path):
    settings = {"model_id": "mine", "k": format, "v": format}
    cold = store_as_738cd01(tiny(family), tmp_path, **settings)
    serve(tiny(family, seed=1), tmp_path, 0, **settings)
    assert_alike(serve(tiny(family), tmp_path, PROMPT - 1, **settings), cold, 0)


@pytest.mark.parametrize("how", OTHERS)
def test_older_rows_under_a_callers_id_serve_no_other_model(how, tmp_path):
    store_as_738cd01(tiny("llama"), tmp_path, model_id="mine")
    serve(other(how), tmp_path, 0, model_id="mine")


def test_older_rows_that_cannot_be_checked_are_computed_once_more(tmp_path):
    store_as_738cd01(tiny("bamba"), tmp_path, model_id="mine")  # its last layers are recurrent
    for reused in (0, PROMPT - 1):
        serve(tiny("bamba"), tmp_path, reused, model_id="mine")
