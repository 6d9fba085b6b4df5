import json

import pytest

from tests.models import samples
from tests.tensors.kernels.test_compiler import python

GIB = 2**30


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(samples.LLAMA_8B))
    return path


@pytest.fixture
def plan(cli, config):
    return lambda *arguments: json.loads(cli("plan", config, "--json", *arguments)[1])


@pytest.mark.parametrize("context", ["32k", "32K", "32,768", "32_768", " 32768 "])
def test_a_context_as_people_type_it(plan, context):
    result = plan("--context", context, "--cache-type", "Q8_0")
    assert (result["total_bytes"], result["bytes_per_token"]) == (32_768 * 69_632, 69_632)


@pytest.mark.parametrize(
    ("budget", "nbytes"),
    [("12GB", 12 * 10**9), ("12 GiB", 12 * GIB), ("7.5g", 7.5 * GIB), ("12,288 MiB", 12 * GIB)],
)
def test_a_budget_gives_the_longest_context_and_the_spill(plan, budget, nbytes):
    result = plan("--budget", budget, "--weights", "4GiB")["budget"]
    room = nbytes - 4 * GIB
    assert result["formats"]["f16"] == {
        "longest_context": room // 2**17,
        "spill_bytes": 16 * GIB - room,
    }


def test_a_ggufs_weights_count_against_the_budget(cli, tmp_path):
    path = samples.write_gguf(tmp_path / "blob", "gemma3", samples.GEMMA3_4B_GGUF)
    result = json.loads(cli("plan", path, "--budget", "1GiB", "--json")[1])
    assert result["budget"]["weight_bytes"] == path.stat().st_size
    assert result["checkpoint_bytes"] == 8 * 1040 * 29 * 4096


def test_with_no_format_there_is_a_table_within_80_columns(cli, config, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = cli("plan", config, "--budget", "12GiB", "--context", "1m")
    assert status == 0
    assert "q8_0 272.0 MiB 1.1 GiB 4.2 GiB 17.0 GiB 68.0 GiB" in " ".join(out.split())
    assert max(len(line) for line in out.splitlines() if "config.json" not in line) <= 80


@pytest.mark.slow
def test_a_plot_is_written(plan, tmp_path):
    plan("--plot", tmp_path / "memory.png", "--budget", "8GiB")
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


def test_planning_never_loads_numba(config):
    command = f"kvcache.cli.main(['plan', {str(config)!r}])"
    code = f"import sys, kvcache.cli; {command}; print('numba' in sys.modules)"
    assert python("-c", code).endswith("False\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--context", "9" * 19], "at most"),
        (["--context", "1e999"], "not a whole number"),
        (["--budget", "12"], "not a size"),
        (["--budget", "1,5GB"], "not a size"),
        (["--weights", "4GB"], "--budget"),
        (["--engine", "llama.cpp", "-k", "tq4"], "has no tq4"),
        (["--plot", "plot.txt"], ".png"),
        (["--plot", "/no/such/folder/plot.png"], "cannot write"),
        (["--log", "x"], "takes no MODEL"),
    ],
)
def test_bad_options_get_one_line(cli, config, arguments, message):
    status, out, err = cli("plan", config, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"GGUF\x03\0\0\0", "truncated GGUF"),
        (b'{"tokenizer_class": "X"}', "tokenizer's config"),
        (b'{"model_type": "\\u001b[31m[bold]"}', r"'\x1b[31m[bold]'"),
        (b"", "not valid JSON"),
    ],
)
def test_a_file_that_is_no_model_gets_one_line(cli, tmp_path, content, message):
    (tmp_path / "model").write_bytes(content)
    status, _, err = cli("plan", tmp_path / "model")
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


@pytest.mark.parametrize(
    ("options", "cells"),
    [
        ("--sequences 4", [32_768, 4608]),
        ("--slots 4", [32_768, 4 * 1536]),
        ("--sequences 4 --no-kv-unified", [32_768, 4 * 1536]),
        ("--slots 3", [3 * 11_008, 3 * 1536]),
        ("--slots 4 --kv-unified --ubatch-size 2k", [32_768, 6144]),
        ("--swa-full", [32_768, 32_768]),
    ],
)
def test_llama_cpp_as_people_run_it(plan, config, options, cells):
    config.write_text(json.dumps(samples.GEMMA3_4B))
    pools = plan("--engine", "llama.cpp", "--context", "32k", *options.split())["pools"]
    assert [pool["size"] for pool in pools] == cells


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--swa-full", "--swa-full needs --engine llama.cpp"),
        ("--engine llama.cpp --slots 2 --sequences 2", "give one"),
        ("--engine llama.cpp -k q8_0 -v f16", "llama.cpp refuses keys in q8_0 with values in f16"),
    ],
)
def test_what_llama_cpp_cannot_be_asked(cli, config, options, message):
    config.write_text(json.dumps(samples.DEEPSEEK_V3))
    status, _, err = cli("plan", config, *options.split())
    assert (status, message in err) == (2, True)


def test_the_output_says_when_a_type_was_assumed(cli, plan, config):
    assert not plan()["assumed"]
    config.write_text(json.dumps(samples.LLAMA_8B | {"model_type": "novel"}))
    assert (plan()["assumed"], plan()["total_bytes"]) == (True, 16 * GIB)
    assert "novel is not a known type. Its layers are assumed" in cli("plan", config)[1]
