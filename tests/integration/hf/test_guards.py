"""What cannot be done exactly is refused."""

import contextlib
import copy
import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvcache as kv
from tests.integration.hf.models import (
    EXPERTS,
    F32,
    LATENT,
    ONE_OF_EACH,
    assert_alike,
    generate,
    ids,
    padded,
    reusing,
    tiny,
)

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_after_an_exception_the_cache_goes_on_and_the_model_is_as_it_was(family):
    model, failing = tiny(family), []

    def fail(*arguments):
        if failing and not failing.pop():
            raise KeyboardInterrupt

    model.model.layers[2].register_forward_hook(fail)
    stock = generate(model, ids(40))
    before = dict(vars(model)), dict(vars(model.config))
    attached = kv.hf.attach(model, **F32, max_batch=16, reuse_with_hooks=True)
    with pytest.raises(ZeroDivisionError), attached as cache:
        failing += [False, True]
        with reusing(cache, 0), pytest.raises(KeyboardInterrupt):
            generate(model, ids(40))
        assert_alike(generate(model, ids(40)), stock)
        raise ZeroDivisionError
    assert (vars(model), vars(model.config)) == before
    assert_alike(generate(model, ids(40)), stock, 0)


def test_a_full_cache_says_so_and_serves_the_next_call():
    model = tiny("llama")
    stock = generate(model, ids(10))
    with kv.hf.attach(model, **F32 | {"capacity": 32}):
        with pytest.raises(kv.CacheFullError, match="raise capacity"):
            generate(model, ids(30))
        assert_alike(generate(model, ids(10)), stock)


def unfit(kind):
    import transformers

    auto = transformers.AutoConfig.for_model
    if kind == "encoder-decoder":
        config = auto("t5", d_model=16, d_ff=16, num_layers=1, vocab_size=32)
        return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    return {
        "meta device": lambda: tiny("llama").to("meta"),
        "training": lambda: tiny("llama").train(),
        "cannot generate": lambda: tiny("llama").model,
        "takes a transformers model": lambda: "gpt2",
        "sparse attention": lambda: tiny("deepseek_v32", **EXPERTS, **LATENT),
        "BloomForCausalLM cannot be attached": lambda: tiny("bloom"),
        "changes its keys or values": lambda: tiny("diffllama"),
    }[kind]()


@pytest.mark.parametrize(
    "cause",
    [
        *("encoder-decoder", "meta device", "training", "cannot generate", "sparse attention"),
        *("takes a transformers model", "BloomForCausalLM cannot be attached"),
        "changes its keys or values",
    ],
)
def test_a_model_that_cannot_be_served_is_refused_at_once(cause):
    with pytest.raises(kv.KVCacheError, match=cause), kv.hf.attach(unfit(cause)):
        pytest.fail("it was attached")


def test_a_call_that_cannot_be_served_is_refused_by_name():
    import torch
    import transformers

    model = tiny("llama")
    right = {name: each.flip(1) for name, each in padded(ids(9), ids(4)).items()}
    calls = {
        "inputs_embeds": lambda: model.generate(inputs_embeds=torch.zeros(1, 4, 64)),
        "output_attentions": lambda: generate(model, ids(4), output_attentions=True),
        "DynamicCache": lambda: generate(model, ids(4), cache=transformers.DynamicCache()),
        "'static'": lambda: generate(model, ids(4), cache_implementation="static"),
        "assistant_early_exit": lambda: generate(model, ids(4), assistant_early_exit=1),
        "pad on the left": lambda: generate(model, **right),
        "custom attention_mask": lambda: model(ids(4), attention_mask=torch.ones(1, 1, 4, 4)),
        "rise by one": lambda: model(ids(4), position_ids=torch.tensor([[0, 1, 0, 1]])),
        "follows padding": lambda: torch.no_grad()(model)(**right, labels=right["input_ids"]),
        "cannot serve training": lambda: model(ids(4), labels=ids(4)),
        "generate_batch runs on": lambda: model.generate_batch([[1, 2]]),
        "pixel_values is not supported for Llama": lambda: generate(
            model, ids(4), pixel_values=ids(4)
        ),
        "cannot be copied": lambda: copy.deepcopy(model),
        "attached already": lambda: kv.hf.attach(model).__enter__(),
        "training mode": lambda: model.train()(ids(4)),
    }
    with kv.hf.attach(model) as cache:
        for cause, refused in calls.items():
            with reusing(cache, 0), pytest.raises(kv.KVCacheError, match=cause):
                refused()


@pytest.mark.parametrize("change", [{"sliding_window": 8}, {"is_causal": False}])
def test_a_mask_that_is_not_the_layers_rule_is_refused(change):
    model = tiny("mistral")
    with kv.hf.attach(model), pytest.raises(kv.UnsupportedError, match="mask in layer 0"):
        model.config.update(change)
        generate(model, ids(30))


def test_a_rope_that_changes_with_length_is_served_only_while_it_does_not():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=32)
    stock = generate(model, ids(10))
    with kv.hf.attach(model, **F32):
        assert_alike(generate(model, ids(10)), stock)
        with pytest.raises(kv.UnsupportedError, match="past 32 tokens"):
            generate(model, ids(40))


def test_each_adapter_has_its_own_rows():
    import peft

    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama"), lora, "one")
    model.add_adapter("two", copy.deepcopy(lora))
    model.eval()

    def answer(name):
        if name:
            model.set_adapter(name)
            return generate(model, ids(30))
        with model.disable_adapter():
            return generate(model, ids(30))

    stock = {name: answer(name) for name in ("one", "two", None)}
    with kv.hf.attach(model, **F32) as cache:
        for reused in (0, 29):
            for name, expected in stock.items():
                with reusing(cache, reused):
                    assert_alike(answer(name), expected)


def test_an_older_transformers_is_refused_and_a_newer_one_warns(monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(kv.UnsupportedError, match=r"not 4\.57\.1"), kv.hf.attach(model):
        pass
    monkeypatch.setattr("transformers.__version__", "5.99.0.dev0")
    with pytest.warns(UserWarning, match="untested"), kv.hf.attach(model):
        pass


def test_the_versions_that_are_tested_are_the_ends_of_the_supported_range():
    root = Path(__file__).parents[3]
    for file, version in (("run", kv.hf._OLDEST), ("peers.txt", kv.hf._NEWEST)):
        assert "transformers=={}.{}.".format(*version) in (root / ".ci" / file).read_text()


def test_clear_forgets_the_last_plain_call_too():
    model = tiny("llama")
    with kv.hf.attach(model, **F32) as cache:
        model(ids(30))
        cache.clear()
        with reusing(cache, 0):
            generate(model, ids(30))


def test_an_untested_transformers_spares_no_family_its_trial(monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    monkeypatch.setattr("kvcache.hf.layer_view.LayerView.get_query_offset", lambda *_: 0)
    with pytest.warns(match="untested"), pytest.raises(kv.UnsupportedError, match="be attached"):
        kv.hf.attach(model).open()


@pytest.mark.parametrize("how", ["meta", "one buffer", "disk"])
def test_the_advice_for_weights_that_are_not_in_memory_works(how, tmp_path):
    import transformers

    tiny("llama").save_pretrained(tmp_path)
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path)
    if how == "disk":
        places = {"model": "disk", "lm_head": "cpu"}
        model = load(device_map=places, offload_folder=tmp_path / "offloaded")
    else:
        model = load()
        (model if how == "meta" else model.model.rotary_emb).to("meta")
    with pytest.raises(kv.UnsupportedError, match=r"from_pretrained\(\), without device_map"):
        kv.hf.attach(model).open()
    with kv.hf.attach(model := load(), **F32):
        assert_alike(generate(model, ids(9)), generate(tiny("llama"), ids(9)))


def test_one_dropout_in_training_mode_is_refused():
    model = tiny("gpt2")
    with kv.hf.attach(model), pytest.raises(kv.UnsupportedError, match="drop is in training mode"):
        model.transformer.drop.train()
        generate(model, ids(9))


@pytest.mark.parametrize("cause", ["activated LoRA", "adapter_names", "prefix tuning"])
def test_adapters_that_act_within_a_call_are_refused(cause):
    import peft

    lora = {"task_type": "CAUSAL_LM", "target_modules": ["k_proj"]}
    config = {
        "activated LoRA": peft.LoraConfig(**lora, alora_invocation_tokens=ids(9)[0, 4:6].tolist()),
        "adapter_names": peft.LoraConfig(**lora),
        "prefix tuning": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }[cause]
    model = peft.get_peft_model(tiny("llama"), config).eval()
    options = {"adapter_names": ["default"]} if cause == "adapter_names" else {}
    with pytest.raises(kv.UnsupportedError, match=cause), kv.hf.attach(model):
        generate(model, ids(9), **options)


def test_two_models_with_one_config_in_two_threads():
    first = tiny("llama")
    second = type(first)(first.config).eval()
    stock = [generate(model, ids(30)) for model in (first, second)]
    with kv.hf.attach(first, **F32), kv.hf.attach(second, **F32), ThreadPoolExecutor() as pool:
        for ours, expected in zip(
            pool.map(generate, (first, second), [ids(30)] * 2), stock, strict=True
        ):
            assert_alike(ours, expected)
    assert first.config._attn_implementation == "eager"


def test_a_large_batch_is_resent_whole_or_told_what_to_set():
    model = tiny("qwen3_5_text")
    with kv.hf.attach(model) as cache:
        for reused in (0, 5 * 19):
            with reusing(cache, reused):
                generate(model, **padded(*(ids(20, seed) for seed in range(5))), max_new_tokens=3)
        with pytest.raises(kv.CacheFullError, match="sequences=10"):
            generate(model, ids(20), num_beams=10)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", ["jamba", "mamba", "falcon_mamba"])
def test_a_model_that_drops_its_state_on_a_second_turn_is_refused(family, dtype, monkeypatch):
    """These do, unless the cache has them scan token by token."""
    import torch

    model = tiny(family).to(getattr(torch, dtype))
    with kv.hf.attach(model):
        generate(model, ids(9), max_new_tokens=2)
    monkeypatch.setattr(
        "kvcache.hf.layer_view.LayerView.get_recurrent_states_to_keep", lambda *_: 0
    )
    with pytest.raises(kv.UnsupportedError, match=r"several tokens.*ignores the recurrent state"):
        kv.hf.attach(model).open()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", [None, "outside the cache", "ignores the keys and values"])
def test_a_changed_class_of_a_known_family_has_a_trial_too(fault, dtype):
    import torch

    stock = tiny("llama")

    class Changed(type(stock)):
        last = 0

        def forward(self, input_ids=None, cache=None, **options):
            out = super().forward(input_ids=input_ids, cache=cache, **options)
            if fault == "outside the cache":
                out.logits, self.last = out.logits + self.last / 500, int(input_ids[0, -1])
            return out

    model = Changed(stock.config).eval().to(getattr(torch, dtype))
    for block in model.model.layers if fault == "ignores the keys and values" else ():
        block.self_attn.o_proj.weight.data *= 0
    with pytest.raises(kv.UnsupportedError, match=fault) if fault else contextlib.nullcontext():
        kv.hf.attach(model).open()


def test_open_attaches_until_close_with_or_without_a_reference():
    model = tiny("llama")
    stock, before = generate(model, ids(30)), dict(vars(model))
    attached = kv.hf.attach(model, **F32)
    assert attached.open() is attached.open()
    attached.close()
    attached.close()
    assert vars(model) == before
    cache = kv.hf.attach(model, **F32).open()
    gc.collect()
    for reused in (0, 29):
        with reusing(cache, reused):
            assert_alike(generate(model, ids(30)), stock)


def test_an_attach_that_is_never_opened_warns():
    with pytest.warns(UserWarning, match=r"did nothing; use `with .* open\(\)"):
        kv.hf.attach(tiny("llama"))
