import gzip
import json

import numpy as np
import pytest

import kvcache as kv
from kvcache import engine
from kvcache.engine import quality
from tests.engine.folders import write_model

TEXT = "\n".join(f"Line {n} says that {n} squared is {n * n}. é" for n in range(4))


@pytest.fixture
def measure(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(quality, "PIECE_TOKENS", 64)
    (tmp_path / "text").write_text(TEXT, "utf-8")
    (folder := tmp_path / "model").mkdir()
    write_model(folder)
    return lambda *arguments: cli("measure", "model", "--text", "text", *arguments)


def by_setting(out):
    return {row["setting"]: row for row in json.loads(out)["settings"]}


def test_its_figures_are_those_of_the_logits_and_the_bytes(measure):
    status, out, _ = measure("--settings", "f32, TQ4,tq4+8", "--json")
    model, tokenizer = engine.load("model")
    tokens, logits = tokenizer.encode(TEXT), []
    for name in ("f32", "tq4"):
        cache = kv.Cache(model.layers, 256, k=name, v=name)
        every = model.forward(cache, {cache.begin(): tokens}, every_token=True)
        logits.append(every[len(tokens) // 2 :].astype(float))
    p, q = (np.exp(x) / np.exp(x).sum(axis=1, keepdims=True) for x in logits)
    rows = by_setting(out)
    assert (status, rows["f32"]["kl"], rows["f32"]["top1"], rows["f32"]["bits"]) == (0, 0, 1, 32)
    assert rows["tq4"]["kl"] == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), rel=0.05)
    assert rows["tq4"]["top1"] == pytest.approx((p.argmax(1) == q.argmax(1)).mean(), abs=0.03)
    assert rows["tq4"]["bits"] == 4 + 16 / 32
    assert rows["tq4+8"]["bits"] == pytest.approx(4.5 + 16 * (12 * 24 + 512) / len(tokens))


def test_it_names_the_smallest_setting_within_a_kl_or_exits_with_1(measure, tmp_path):
    status, out, _ = measure("--settings", "f32,f16,tq4", "--max-kl", "1e-4", "--plot", "p.svg")
    assert status == 0
    assert "is f16. For generate: -k f16 -v f16" in out
    assert "<svg" in (tmp_path / "p.svg").read_text("utf-8")
    status, out, _ = measure("--settings", "tq4", "--max-kl", "1e-9", "--json")
    assert (status, json.loads(out)["smallest"]) == (1, None)


def test_a_saved_calibration_serves_measure_and_generate_on_its_own_model_only(
    measure, cli, tmp_path
):
    common = "--settings", "tq4:calibrated", "--json"
    first, second = (
        by_setting(measure(*common, flag, "c")[1])["tq4:calibrated"]["kl"]
        for flag in ("--save-calibration", "--calibration")
    )
    assert first == second
    generate = "generate", "hi", "--max-tokens", 2, "--calibration", "c", "--model"
    assert cli(*generate, "model", "--cache-type", "tq4")[0] == 0
    assert "add --cache-type" in cli(*generate, "model")[2]
    (other := tmp_path / "other").mkdir()
    write_model(other, {"model.norm.weight": np.ones(64, np.float16)})
    assert "other weights" in cli(*generate, other, "--cache-type", "tq4")[2]
    assert "other weights" in cli("measure", other, "--calibration", "c")[2]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n",
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=["Windows", "UTF-16", "gzip"],
)
def test_a_text_gives_one_result_however_it_was_saved(measure, tmp_path, saved):
    clean = by_setting(measure("--settings", "tq4", "--json")[1])
    (tmp_path / "text").write_bytes(saved)
    assert by_setting(measure("--settings", "tq4", "--json")[1])["tq4"]["kl"] == clean["tq4"]["kl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--settings", "q9"], "unknown format 'q9'"),
        (["--settings", "tq4,"], "is not a setting"),
        (["--settings", "f16:calibrated"], "quantises nothing"),
        (["--tokens", "600"], "at most 512"),
        (["--tokens", "400"], "give a longer --text"),
        (["--tokens", "8"], "at least 64"),
        (["--max-kl", "nan"], "not a KL divergence"),
        (["--text", "missing"], "cannot read missing"),
        (["--text", "model/model.safetensors"], "is not"),
        (["--calibration-text", "text"], "would flatter"),
        (["--calibration", "text"], "not saved by kvcache"),
        (["--save-calibration", "text"], "would be overwritten"),
        (["--save-calibration", "model/config.json"], "is not overwritten"),
        (["--settings", "q8_0+500"], "--tokens 2000 or more"),
        (["--plot", "no/such.png"], "a folder that exists"),
    ],
)
def test_bad_input_gets_one_line(measure, arguments, message):
    status, out, err = measure(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
