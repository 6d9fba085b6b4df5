"""A model that changes reuses nothing stale, and hooks and patches give the stock results."""

import contextlib
import functools
import sys
from unittest import mock

import pytest

import kvcache as kv
from tests.integration.hf.models import F32, assert_alike, generate, ids, padded, reusing, tiny

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:the model has a")]


def one_value(model, by=1):
    model.model.layers[0].self_attn.v_proj.weight.data[1, 1] += by


def changes():
    """Each is made to a Llama, given with its first layer."""
    import torch

    def counted(model, layer):
        with torch.no_grad():
            layer.self_attn.v_proj.weight[1, 1] += 1

    def replaced(model, layer):
        weight = layer.self_attn.v_proj.weight.detach().clone()
        weight[1, 1] += 1
        layer.self_attn.v_proj.weight = torch.nn.Parameter(weight)

    def transposed(weight):
        weight.data = weight.data.view(64, 128).T  # the same bytes, in the same shape

    def reordered(model, layer):
        other = model.model.layers[1]
        layer.mlp, other.mlp = other.mlp, layer.mlp

    return {
        "one value": counted,
        "one value through data": lambda m, _: one_value(m),
        "one value through numpy": lambda _, at: at.mlp.up_proj.weight.detach().numpy().put(3, 1),
        "a new parameter": replaced,
        "a transposed view": lambda _, at: transposed(at.self_attn.q_proj.weight),
        "a state dict": lambda m, _: m.load_state_dict(tiny("llama", seed=5).state_dict()),
        "a buffer": lambda m, _: m.model.rotary_emb.inv_freq.data[1:2].mul_(2),
        "a scalar": lambda m, _: setattr(m.model.rotary_emb, "attention_scaling", 1.5),
        "a layer's scale": lambda _, at: setattr(at.self_attn, "scaling", 1.0),
        "a module": lambda _, at: setattr(at.mlp, "act_fn", torch.nn.Tanh()),
        "the order of modules": reordered,
    }


CHANGES = [
    *("one value", "one value through data", "one value through numpy", "a new parameter"),
    *("a transposed view", "a state dict", "a buffer", "a scalar", "a layer's scale", "a module"),
    "the order of modules",
]


@pytest.mark.parametrize("inference_mode", [False, True])
@pytest.mark.parametrize("how", CHANGES)
def test_a_model_that_changes_reuses_nothing_from_before(how, inference_mode):
    import torch

    def change(model):
        changes()[how](model, model.model.layers[0])
        return model

    with torch.inference_mode(inference_mode):
        model, stock = tiny("llama"), generate(change(tiny("llama")), ids(30))
        with kv.hf.attach(model, **F32) as cache:
            before = generate(model, ids(30))
            change(model)
            for reused in (0, 29):
                with reusing(cache, reused):
                    assert_alike(generate(model, ids(30)), stock)
    assert torch.dist(before.logits[0], stock.logits[0]) > 1e-3


@pytest.mark.parametrize("how", ["a plain tensor", "a config field", "a function"])
def test_a_change_to_what_is_neither_parameter_nor_buffer_is_seen(how):
    import torch

    model = tiny("granite" if how == "a config field" else "llama")
    rotary, mlp = model.model.rotary_emb, model.model.layers[0].mlp
    vars(rotary)["inv_freq"] = rotary._buffers.pop("inv_freq")
    del mlp.act_fn
    mlp.act_fn = torch.relu
    with kv.hf.attach(model, **F32) as cache:
        generate(model, ids(30))
        if how == "a plain tensor":
            rotary.inv_freq.data[1] *= 2
        elif how == "a config field":
            model.config.logits_scaling = 2.0
        else:
            mlp.act_fn = torch.tanh
        with reusing(cache, 0):
            ours = generate(model, ids(30))
    assert_alike(ours, generate(model, ids(30)))


def test_what_calls_leave_on_a_model_is_no_change():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "factor": 2.0}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=128)
    with kv.hf.attach(model, **F32) as cache:
        generate(model, ids(30))
        model.model(ids(3), output_hidden_states=True)
        model.generation_config.top_k = 3
        mlp = model.model.layers[0].mlp
        mlp.forward = mlp.forward
        with reusing(cache, 29):
            generate(model, ids(30))


def decode(model, text, start, after=lambda at: None):
    """A hand-written loop. Its last logits."""
    out = model(text[:, :start])
    for at in range(start, text.shape[1]):
        after(at)
        out = model(text[:, [at]], cache=out.cache)
    return out.logits[0, -1]


@pytest.mark.parametrize(("check_weights", "reads"), [(True, [2, 4, 7]), (False, [1, 1, 1])])
def test_the_weights_are_read_for_a_prompt_and_not_for_each_token(check_weights, reads):
    from kvcache.hf.snapshot import Snapshot

    model, counts = tiny("llama"), []
    watched = mock.patch.object(Snapshot, "contents", autospec=True, side_effect=Snapshot.contents)
    with watched as read, kv.hf.attach(model, check_weights=check_weights):
        for _ in range(2):
            generate(model, ids(30), num_beams=2)
            counts.append(read.call_count)
        decode(model, ids(50), 20)
    assert [*counts, read.call_count] == reads


@pytest.mark.parametrize("undone", ["afterwards", "in another process"])
@pytest.mark.parametrize("where", ["generate", "a loop's start", "a loop's middle"])
def test_tokens_decoded_after_a_change_are_not_kept_for_the_model_before(where, undone, tmp_path):
    import torch

    model, text = tiny("llama"), ids(40)
    weight = model.model.layers[0].self_attn.v_proj.weight
    original = weight.detach().clone()

    def change(tokens, scores):
        one_value(model)
        return scores

    with kv.hf.attach(model, **F32, store=tmp_path):
        if where == "generate":
            text = generate(model, text, logits_processor=[change]).sequences
        else:
            when = 20 if where == "a loop's start" else 25
            decode(model, text, 20, lambda at: at == when and one_value(model))
        if undone == "afterwards":
            model(ids(3, 1))
            weight.data.copy_(original)
            ours = model(text, logits_to_keep=1).logits
    if undone == "in another process":
        with kv.hf.attach(model := tiny("llama"), **F32, store=tmp_path):
            ours = model(text, logits_to_keep=1).logits
    torch.testing.assert_close(ours, tiny("llama")(text).logits[:, -1:], atol=1e-4, rtol=0)


def test_a_loop_in_which_a_whole_tensor_changes_gives_a_cold_runs_logits():
    import torch

    model = tiny("llama")
    weight = model.model.layers[0].self_attn.v_proj.weight
    with kv.hf.attach(model, **F32):
        ours = decode(model, ids(30), 20, lambda at: at == 25 and weight.data.mul_(2))
    torch.testing.assert_close(ours, model(ids(30)).logits[0, -1], atol=1e-4, rtol=0)


def steered(out):
    out = out.clone()
    out[:, -1] += 1
    return out


@contextlib.contextmanager
def steering(model, how):
    """Code that acts on the last token of each call, put in the model in one of many ways."""
    import torch

    layer = model.model.layers[0]
    mlp, home = layer.mlp, sys.modules[type(layer).__module__]

    def wrapped(function):
        return functools.wraps(function)(lambda *given, **more: steered(function(*given, **more)))

    class Steered(torch.nn.Module):
        def forward(self, x):
            return steered(x)

    def everywhere(module, given, out):
        return steered(out) if module is mlp else None

    with {
        "hook": lambda: mlp.register_forward_hook(lambda module, given, out: steered(out)),
        "pre-hook": lambda: mlp.register_forward_pre_hook(lambda module, given: steered(*given)),
        "global hook": lambda: torch.nn.modules.module.register_module_forward_hook(everywhere),
        "forward": lambda: mock.patch.object(mlp, "forward", wrapped(mlp.forward)),
        "class": lambda: mock.patch.object(type(mlp), "forward", wrapped(type(mlp).forward)),
        "function": lambda: mock.patch.object(home, "rotate_half", wrapped(home.rotate_half)),
        "module": lambda: mock.patch.dict(mlp._modules, act_fn=Steered()),
    }[how]():
        yield


PATCHES = ["hook", "pre-hook", "global hook", "forward", "class", "function", "module"]


@pytest.mark.parametrize("how", PATCHES)
def test_code_that_acts_on_the_last_token_gives_the_stock_logits(how):
    import torch

    model, batch = tiny("llama"), padded(ids(30), ids(12, 1))
    plain = generate(model, **batch)
    with steering(model, how):
        stock = generate(model, **batch), decode(model, ids(30), 25)
    with kv.hf.attach(model, **F32, max_batch=16) as cache:
        generate(model, **batch)
        with steering(model, how), reusing(cache, 0), pytest.warns(match="reuse_with_hooks=True"):
            assert_alike(generate(model, **batch, salt="a", checkpoint_at=[3]), stock[0], 0)
            assert torch.equal(decode(model, ids(30), 25), stock[1])
        with reusing(cache, 40):
            assert_alike(generate(model, **batch), plain)


def test_a_class_from_the_models_own_file_is_a_patch_if_it_came_after_the_trial():
    stock = tiny("llama")
    model = type("Own", (type(stock),), {"__module__": __name__})(stock.config).eval()
    with kv.hf.attach(model, **F32), steering(model, "module"), pytest.warns(match="class Steered"):
        generate(model, ids(9))


def test_a_loop_goes_on_when_its_hook_is_removed_and_is_refused_when_one_is_added():
    import torch

    model, text = tiny("llama"), ids(21)

    def steer_the_prompt():
        with steering(model, "hook"):
            cache = model(text[:, :20]).cache
        return model(text[:, 20:], cache=cache).logits

    stock = steer_the_prompt()
    with kv.hf.attach(model, **F32):
        assert torch.equal(steer_the_prompt(), stock)
        cache = model(text[:, :20]).cache
        with steering(model, "hook"), pytest.raises(kv.UnsupportedError, match="hook on model"):
            model(text[:, 20:], cache=cache)


def test_a_hook_on_the_model_itself_sees_each_call_whole_and_costs_no_reuse():
    model, widths = tiny("llama"), []
    model.register_forward_pre_hook(
        lambda _, given, named: widths.append(named["input_ids"].shape[1]), with_kwargs=True
    )
    with kv.hf.attach(model, **F32) as cache:
        for reused in (0, 29):
            with reusing(cache, reused):
                generate(model, ids(30), max_new_tokens=2)
    assert widths == [30, 1] * 2


def test_those_who_ask_get_reuse_and_each_hook_has_its_own_rows():
    model = tiny("llama")

    def adding(amount):
        return model.model.layers[0].mlp.register_forward_hook(lambda _, given, out: out + amount)

    with adding(1):
        stock = generate(model, ids(30))
    with kv.hf.attach(model, **F32, reuse_with_hooks=True) as cache:
        with adding(3):
            generate(model, ids(30))
        with adding(1):
            for reused in (0, 29):
                with reusing(cache, reused):
                    assert_alike(generate(model, ids(30)), stock)


def test_a_compiled_forward_is_no_patch():
    import torch

    model = tiny("llama")
    model.forward = torch.compile(model.forward, backend="eager")
    with kv.hf.attach(model, **F32) as cache:
        model(ids(5))
        assert cache.stats().pools[0].used == 5


@pytest.mark.parametrize("option", ["check_weights", "reuse_with_hooks"])
def test_an_option_that_is_no_flag_is_refused(option):
    with pytest.raises(kv.InvalidInputError, match=f"{option} must be True or False"):
        kv.hf.attach(None, **{option: "no"})
