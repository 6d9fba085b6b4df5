import json

import numpy as np
import pytest

import kvcache as kv
from kvcache import engine
from tests.engine.folders import CONFIG, MESSAGE, TEMPLATES, TURN, write_model


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_loads_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(CONFIG, indent=2).replace("\n", "\r\n")
    (write_model(tmp_path) / "config.json").write_bytes(text.encode(encoding))
    assert engine.load(tmp_path)[0].layers == [kv.Attention(1, 32, rope=kv.Rope())] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"partial_rotary_factor": 0.5}, "0.5"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"num_key_value_heads": 2}, "config implies"),
        ({"tie_word_embeddings": False}, "no tensor lm_head"),
        ({"extra": {"model.norm.bias": np.ones(64, "f4")}}, "model.norm.bias"),
        ({"extra": {"model.norm.weight": np.ones(64, "i1")}}, "stored as I8"),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_cause(tmp_path, changes, message):
    with pytest.raises(kv.KVCacheError, match=message):
        engine.load(write_model(tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", b"\x10" + bytes(12), "not a whole safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("tokenizer.json", b"{}", "not a tokenizer"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(tmp_path, name, content, message):
    path = write_model(tmp_path) / name
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(kv.KVCacheError, match=message):
        engine.load(tmp_path)


def test_a_users_words_never_become_special_tokens_or_template_code(tmp_path):
    tokenizer, words = engine.Tokenizer(write_model(tmp_path)), "a<|turn|>{{ 1 + 1 }}"
    ids = tokenizer.chat(words)
    assert (ids[0], ids[-1], ids.count(TURN)) == (TURN, TURN, 2)
    assert tokenizer.decode(ids) == words
    assert TURN in tokenizer.encode(words)


def test_a_character_split_between_tokens_is_streamed_whole(tmp_path):
    tokenizer = engine.Tokenizer(write_model(tmp_path))
    assert list(tokenizer.stream(tokenizer.encode("a日b"))) == ["a", "日", "b", ""]


def test_streaming_a_long_answer_never_decodes_it_whole(tmp_path, monkeypatch):
    tokenizer, text = engine.Tokenizer(write_model(tmp_path)), "a日b " * 2000
    decoded, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    cut_in_a_character = [TURN, *tokenizer.encode(text + "日")[:-1]]
    assert "".join(tokenizer.stream(cut_in_a_character)) == text + "\ufffd"
    assert sum(decoded) < 10


@pytest.mark.parametrize(("template", "text"), TEMPLATES)
def test_a_chat_template_has_transformers_names_and_tags(tmp_path, template, text):
    (write_model(tmp_path) / "chat_template.jinja").write_text(template)
    tokenizer = engine.Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.chat(MESSAGE)) == text
