import json
import os

import numpy as np
import pytest

from kvcache.engine.weights import Weights
from tests.engine.folders import write_model


@pytest.fixture
def generate(cli, tmp_path):
    return lambda *arguments: cli("generate", "--model", write_model(tmp_path), *arguments)


def test_a_repeat_reuses_the_prompt_and_gives_the_same_tokens(generate):
    status, out, _ = generate("hello", "--repeat", 2, "--max-tokens", 6, "--json")
    first, second = json.loads(out)["runs"]
    assert (status, first["reused_tokens"], second["reused_tokens"]) == (0, 0, 6)
    assert len(first["tokens"]) == 6
    assert (first["tokens"], first["text"]) == (second["tokens"], second["text"])


def test_it_says_which_formats_and_bytes_were_allocated(generate):
    _, _, err = generate("hello", "--cache-type", "Q8_0", "-v", "q4_0", "--context", "1k")
    assert f"1,024 cells in q8_0 and q4_0, 104.0 KiB ({1024 * 2 * (34 + 18):,} bytes)" in err
    assert "tokens a second" in err


def test_a_full_context_ends_the_answer_and_says_so(generate):
    _, out, _ = generate("hello", "--raw", "--context", 8, "--repeat", 2, "--json")
    runs = json.loads(out)["runs"]
    assert [(len(run["tokens"]), run["stopped_by"]) for run in runs] == [(4, "context")] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--cache-type", "q9"], "unknown format 'q9'"),
        (["hi", "--context", "2"], "--context is 2"),
        (["hi", "--context", "1.000"], "not a whole number"),
        (["hi", "--context", "999999999k"], "this machine has"),
        (["hi", "--max-tokens", "0"], "above 0"),
        (["hi", "--model", "/no/such/folder"], "no folder"),
        (["x" * 600], "at most 512"),
        (["\udcff"], "not valid Unicode"),
        ([""], "empty"),
        ([], "PROMPT"),
    ],
)
def test_bad_input_gets_one_line(generate, arguments, message):
    status, out, err = generate(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_exact_recent_adds_its_pool(generate):
    _, out, _ = generate(
        "hello", "--cache-type=tq4", "--exact-recent=8", "--max-tokens=2", "--json"
    )
    assert [pool["formats"] for pool in json.loads(out)["cache"]["pools"]] == [["tq4"], ["f16"]]


@pytest.fixture
def stored(cli, tmp_path):
    """Run on the model in `tmp_path`, and give the tokens from the store and the answer."""

    def run():
        arguments = "--model", tmp_path, "--store", tmp_path / "s", "--max-tokens", 4, "--json"
        (result,) = json.loads(cli("generate", "hello", *arguments)[1])["runs"]
        return result["store_tokens"], result["tokens"]

    write_model(tmp_path)
    return run


def change_one_byte(folder):
    """The file keeps its size and its times."""
    path = folder / "model.safetensors"
    data, status = bytearray(path.read_bytes()), path.stat()
    data[-5000] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "a tensor": lambda at: write_model(at, {"model.norm.weight": np.ones(64, np.float16)}),
    "one byte": change_one_byte,
    "the config": lambda at: write_model(at, rms_norm_eps=0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_store_serves_the_next_run_until_the_model_changes(stored, tmp_path, change):
    (cold, tokens), again = stored(), stored()
    assert (cold, again) == (0, (6, tokens))
    CHANGES[change](tmp_path)
    assert stored()[0] == 0


@pytest.mark.parametrize("change", CHANGES)
def test_files_replaced_during_a_run_do_not_name_its_rows(stored, tmp_path, monkeypatch, change):
    with monkeypatch.context() as patch:
        patch.setattr(Weights, "require_all_taken", lambda _: CHANGES[change](tmp_path))
        stored()
    assert stored()[0] == 0
    write_model(tmp_path)
    assert stored()[0] == 6
