import json
from pathlib import Path

import numpy as np
import pytest

import kvcache as kv
from kvcache import engine
from kvcache.cli import main
from kvcache.cli.generate import DEFAULT_MODEL
from tests.engine.folders import MESSAGE, TEMPLATES, write_tokenizer

pytestmark = pytest.mark.integration

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_same_logits(source, prompt, tolerance):
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([prompt])).logits[0, -9:].numpy()
    model, _ = engine.load(source)
    cache = kv.Cache(model.layers, 1024, k="f32", v="f32", max_batch=20)
    with cache.begin(prompt[:-8]) as seq:
        logits = [model.prefill(cache, seq)]
        logits += [model.forward(cache, {seq: [token]})[0] for token in prompt[-8:]]
    np.testing.assert_allclose(logits, expected, atol=tolerance)


def test_smollm2_matches_transformers():
    import transformers

    message = "Explain, in two sentences, why the sky is blue. 天空为什么是蓝色的"
    prompt = engine.Tokenizer(DEFAULT_MODEL).chat(message)
    theirs = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, return_dict=True
    )
    assert prompt == theirs["input_ids"]
    assert_same_logits(DEFAULT_MODEL, prompt, 1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("mistral", {"sliding_window": 16}),
        ("qwen2", {"sliding_window": 16}),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    ],
)
def test_each_family_matches_transformers(tmp_path, family, options):
    import torch
    import transformers

    sizes = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        family, num_attention_heads=4, num_key_value_heads=2, **sizes, **options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="60KB")
    write_tokenizer(tmp_path)
    assert_same_logits(tmp_path, list(range(3, 63)), 1e-4)


def test_q8_0_gives_sensible_text_and_a_repeat_is_reused(capsys):
    question = "What is the capital of France?"
    assert (
        main(["generate", question, "--cache-type=q8_0", "--repeat=2", "--max-tokens=12", "--json"])
        == 0
    )
    first, second = json.loads(capsys.readouterr().out)["runs"]
    assert "Paris" in first["text"]
    assert (second["tokens"], second["reused_tokens"]) == (
        first["tokens"],
        first["prompt_tokens"] - 1,
    )


@pytest.mark.parametrize(("template", "text"), TEMPLATES)
def test_the_expected_texts_of_chat_templates_are_those_of_transformers(template, text):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    chat = [{"role": "user", "content": MESSAGE}]
    assert tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False) == text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float32", "float64"])
def test_a_step_takes_torch_tensors_of_any_float_type(dtype):
    import torch

    cache = kv.Cache([kv.Attention(1, 32)], 8)
    rows = (torch.arange(32.0).reshape(1, 1, 32) // 4).requires_grad_().to(getattr(torch, dtype))
    with cache.step({(seq := cache.begin()): torch.tensor([5])}) as step:
        step.write(0, rows, rows)
        assert step.attend(0, rows).tolist() == rows.tolist()
    assert seq.read(0)[0].tolist() == rows.tolist()


@pytest.mark.parametrize("name", ["f16", "q8_0"])
def test_smollm2_streams_through_a_small_cache_with_sinks(name):
    """A first layer's key depends only on its token and position, so a cold run has the truth."""
    model, tokenizer = engine.load(DEFAULT_MODEL)
    text = tokenizer.encode((Path(kv.__file__).parent.parent / "docs" / "api.md").read_text())[
        :3000
    ]
    assert len(text) == 3000
    cache, losses = kv.Cache(model.layers, 256, k=name, v=name), []
    logits = model.prefill(cache, seq := cache.begin(text[:256]))
    for token in text[256:]:
        losses.append(np.logaddexp.reduce(logits) - logits[token])
        seq.remove(4, 5)
        seq.shift(5, None, -1)
        logits = model.forward(cache, {seq: [token]})[0]
    assert seq.tokens.tolist() == text[:4] + text[-252:]
    assert np.mean(losses[-1000:]) < 5  # it still reads the text; chance would be 10.8

    cold = kv.Cache(model.layers, 256, k="f32")
    model.prefill(cold, twin := cold.begin(seq.tokens))
    exact = twin.read(0)[0]
    once = kv.dequantize(kv.quantize(exact, name), name)
    streamed, packed = (np.linalg.norm(each - exact) for each in (seq.read(0)[0], once))
    print(f"{name}: {streamed / packed:.2f} times the error of packing once")
    assert streamed <= 2 * packed
