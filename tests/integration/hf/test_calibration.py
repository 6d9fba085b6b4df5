"""`calibrate`, and `attach` with what it gives."""

import pytest

import kvcache as kv
from kvcache import engine
from kvcache.cli.generate import DEFAULT_MODEL
from kvcache.engine import quality
from tests.engine.folders import write_model
from tests.integration.hf.models import generate, ids, padded, tiny
from tests.integration.hf.test_images import request, tiny_vision

pytestmark = pytest.mark.integration
TQ4 = {"capacity": 1024, "k": "tq4", "v": "tq4"}


def pieces():
    return ids(256, seed=9).view(2, 128)


def biased(family, **changes):
    """Random keys have no mean, so give them one."""
    import torch

    model = tiny(family, **changes)
    for name, module in model.named_modules():
        if name.endswith(("k_proj", "v_proj", "c_attn")):
            size = module.nf if name.endswith("c_attn") else module.out_features
            module.bias = torch.nn.Parameter(2 * torch.randn(size))
    return model


def errors(model, calibration, **arguments):
    """Of the logits, with the calibration and without."""
    exact = model(**arguments).logits.detach()
    for each in (calibration, None):
        with kv.hf.attach(model, **TQ4, calibration=each):
            yield float((model(**arguments).logits - exact)[:, -100:].norm())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((name, {}) for name in ("llama", "gemma3_text", "gpt_oss", "qwen3_5_text", "gpt2")),
        ("cohere", {"num_attention_heads": 2, "num_hidden_layers": 2}),
    ],
)
def test_it_helps_far_beyond_its_pieces_and_a_resend_gives_the_same_bits(family, changes):
    model = biased(family, **changes)
    calibration = kv.hf.calibrate(model, pieces())
    calibrated, plain = errors(model, calibration, input_ids=ids(600))
    assert calibrated < 0.75 * plain
    with kv.hf.attach(model, **TQ4, exact_recent=4, calibration=calibration) as cache:
        cold, warm = (generate(model, ids(40)) for _ in range(2))
        assert cache.stats().reused_tokens == 39
    assert all(a.equal(b) for a, b in zip(cold.logits, warm.logits, strict=True))


def test_it_helps_where_padding_has_moved_the_positions():
    model = biased("llama")
    calibration = kv.hf.calibrate(model, pieces())
    with kv.hf.attach(model, **TQ4, calibration=calibration):
        together = model(**padded(ids(200), ids(130, seed=1))).logits[1, -130:]
        alone = model(input_ids=ids(130, seed=1)).logits[0]
    rounding = (alone - model(input_ids=ids(130, seed=1)).logits[0]).norm()
    assert (together - alone).norm() < rounding


def test_other_weights_refuse_it_and_another_dtype_does_not():
    import torch

    model = tiny("llama")
    calibration = kv.hf.calibrate(model, pieces())
    other = tiny("llama")
    other.model.layers[2].self_attn.k_proj.weight.data *= 1.1
    with pytest.raises(kv.InvalidInputError, match="other weights"):
        kv.hf.attach(other, **TQ4, calibration=calibration).open()
    assert "generate" not in vars(other)
    with kv.hf.attach(model.to(torch.bfloat16), **TQ4, calibration=calibration):
        generate(model, ids(9))
        model.load_state_dict(other.state_dict())
        with pytest.raises(kv.InvalidInputError, match="other weights"):
            generate(model, ids(9))


def test_the_engine_and_transformers_take_each_others(tmp_path):
    import transformers

    ours, _ = engine.load(write_model(tmp_path, vocab_size=257, intermediate_size=64))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with kv.hf.attach(theirs, **TQ4, calibration=ours.calibrate(pieces())):
        theirs(input_ids=ids(9))
    cache = kv.Cache(ours.layers, **TQ4, calibration=kv.hf.calibrate(theirs, pieces()))
    ours.prefill(cache, cache.begin([1, 2]))


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("family", "changes", "given", "message"),
    [
        ("deepseek_v3", {}, [[5] * 20], "latent"),
        ("llama", DYNAMIC, [[5] * 20], "changes with the text's length"),
        ("llama", {}, [[5] * 3], "at least 16 tokens"),
        ("llama", {}, [[256] * 20], "outside the model's vocabulary"),
        ("llama", {}, "some text", "must be numbers"),
        ("gpt2", {}, [[5] * 2000], "at most 1,024"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(family, changes, given, message):
    model = tiny(family, **changes)
    with pytest.raises(kv.KVCacheError, match=message):
        kv.hf.calibrate(model, given)
    assert "generate" not in vars(model)


def test_an_image_with_positions_on_several_axes_is_refused():
    model = tiny_vision("qwen3_vl")
    calibration = kv.hf.calibrate(model, pieces() % 200)
    with kv.hf.attach(model, k="fp8", v="fp8", calibration=calibration):
        with pytest.raises(kv.UnsupportedError, match="several axes"):
            model(**request("qwen3_vl", [ids(3), 1, ids(3)]))
        model(input_ids=ids(9) % 200)


def test_on_real_weights_tq4_has_a_fraction_of_rq4_0s_divergence():
    """It is learnt from code, and tried on a longer chat, which begins with another token."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = engine.Tokenizer(DEFAULT_MODEL)
    code = quality.calibration_pieces(tokenizer, quality.default_calibration_text(), 128)
    chat = torch.tensor([tokenizer.chat(quality.default_text()[:4000])[:400]])

    def log_probabilities():
        with torch.no_grad():
            return model(chat, logits_to_keep=200).logits.log_softmax(-1)

    def divergence(name, calibration=None):
        with kv.hf.attach(model, 512, k=name, v=name, calibration=calibration):
            return float((exact.exp() * (exact - log_probabilities())).sum(-1).mean())

    exact = log_probabilities()
    assert divergence("tq4", kv.hf.calibrate(model, code)) < divergence("rq4_0") / 4
