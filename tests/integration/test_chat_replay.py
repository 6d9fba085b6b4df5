"""`kvcache replay` on chats, beside transformers' templates and a real llama-server."""

import itertools
import random
import shutil

import gguf
import httpx
import numpy as np
import pytest

from kvcache.replay import trace
from kvcache.replay.chats import prompts, vocabulary
from kvcache.replay.chats.breaks import Traffic
from kvcache.replay.runs import Replay
from tests import chat_traffic
from tests.integration import model_servers, real_weights

pytestmark = pytest.mark.integration

AWKWARD = "naïve 😀 <b>&'\"\n\n  indented\nNext line.\n<|im_end|> 12345\r\n中文\n"


def traffic(path, model, template=None):
    log = trace.read(str(path), None, lambda count: None)
    return Traffic(log, prompts.Tokens(vocabulary.load(str(model)), template), lambda: None)


@pytest.fixture(scope="module")
def with_qwens_tokens(tmp_path_factory):
    """SmolLM2's tokenizer, with the added tokens and the splitting rule of Qwen3's."""
    import tokenizers
    from tokenizers import pre_tokenizers

    folder, real = tmp_path_factory.mktemp("qwen"), real_weights.download()
    shutil.copyfile(real / "config.json", folder / "config.json")
    tokenizer = tokenizers.Tokenizer.from_file(str(real / "tokenizer.json"))
    rule = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = pre_tokenizers.Split(tokenizers.Regex(rule), "isolated")
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, in_bytes])
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.add_tokens([f"<{end}{tag}>" for tag in ("think", "tool_call") for end in ("", "/")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_our_ids_are_those_of_apply_chat_template(tmp_path, with_qwens_tokens, name):
    import transformers

    records = chat_traffic.requests("time", "tool order", count=4)
    for number, each in enumerate(records):
        each["messages"][1]["content"] += AWKWARD
        each["chat_template_kwargs"] = {"enable_thinking": number % 2 == 0}
    if name == "smollm2":
        model, template = real_weights.REPOSITORY, None
        theirs = transformers.AutoTokenizer.from_pretrained(model)
    else:
        model, template = with_qwens_tokens, (model_servers.TEMPLATES / "qwen3.jinja").read_text()
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(model / "tokenizer.json"))
    ours = traffic(chat_traffic.write(tmp_path / "log", records), model, template).trace.requests
    for each, request in zip(records, ours, strict=True):
        options = {"tools": each["tools"], "chat_template": template, "add_generation_prompt": True}
        ids = theirs.apply_chat_template(
            each["messages"], **options, **each["chat_template_kwargs"]
        )
        assert request.ids.tolist() == ids["input_ids"]


@pytest.mark.parametrize("replies", [False, True])
@pytest.mark.parametrize(
    ("name", "drops_thinking"),
    [("qwen3", True), ("gptoss", True), ("qwen3_8", False), ("glm5_3", False), ("llama3_1", False)],
)
def test_a_real_template_is_blamed_only_for_the_thinking_that_it_drops(
    tmp_path, with_qwens_tokens, name, drops_thinking, replies
):
    path = chat_traffic.write(tmp_path / "log", chat_traffic.requests(count=2, replies=replies))
    template = (model_servers.TEMPLATES / f"{name}.jinja").read_text()
    found = traffic(path, with_qwens_tokens, template)

    def replay(requests):
        return Replay(requests, None, 0, lambda: None).run("lru", None)

    breaks, _ = found.breaks(replay, replay(found.trace), lambda: None)
    assert [(e.cause, len(e.requests)) for e in breaks] == [("template", 4)] * drops_thinking


def write_model(path, template):
    """One layer of random weights, with SmolLM2's tokenizer."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    settings = real_weights._tokenizer(real_weights.download())
    settings |= {"context_length": 8192, "block_count": 1, "head_count": 1, "eos_token_id": 2}
    settings |= {"embedding_length": 32, "feed_forward_length": 32, "layer_norm_rms_eps": 1e-5}
    if template != "smollm2":
        settings["chat_template"] = (model_servers.TEMPLATES / f"{template}.jinja").read_text()
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)
    shapes = {"token_embd": (len(settings["token_list"]), 32), "output_norm": (32,)}
    shapes |= {f"blk.0.{name}_norm": (32,) for name in ("attn", "ffn")}
    shapes |= {f"blk.0.attn_{name}": (32, 32) for name in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{name}": (32, 32) for name in ("gate", "up", "down")}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 0.1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("template", ["smollm2", "qwen3"])
def test_the_predicted_reuse_of_each_request_is_llama_servers(tmp_path, template):
    """Three conversations take turns, with the server's own answers. One has a time in its system
    prompt, and one drops old messages."""
    model = write_model(tmp_path / "model.gguf", template)
    rng, records, histories = random.Random(0), [], [[], [], []]
    options = {"max_tokens": 6, "temperature": 0, "logit_bias": [["The", 100]]}
    options |= {"tools": chat_traffic.TOOLS[:1]} if template == "qwen3" else {}
    with (
        model_servers.llama_server(tmp_path, model, "-np", 1) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):
        for turn, who in itertools.product(range(4), range(3)):
            histories[who].append({"role": "user", "content": chat_traffic.sentence(rng, 100)})
            system = f"{'ABC'[who]}. {chat_traffic.RULES * 8}" + f"At 10:0{turn}." * (who == 1)
            kept = histories[who][-3:] if who == 2 else histories[who]
            body = {"messages": [{"role": "system", "content": system}, *kept], **options}
            reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            histories[who].append(reply["choices"][0]["message"])
            records.append({"request": body, "response": reply})
    ours = traffic(chat_traffic.write(tmp_path / "log", records), model).trace
    lengths = [each["response"]["usage"]["prompt_tokens"] for each in records]
    reused = [each["response"]["timings"]["cache_n"] for each in records]
    assert [each.length for each in ours.requests] == pytest.approx(
        lengths, abs=2
    )  # it writes 1.0 as 1
    assert ours.seen == pytest.approx(reused, rel=0.02)
    assert max(reused) > 800
