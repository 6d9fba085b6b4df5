"""`kvcache plan` beside what real servers allocate and log."""

import json
import re

import httpx
import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.integration.model_servers import llama_server, ollama

pytestmark = pytest.mark.integration


@pytest.fixture
def run(cli):  # noqa: F811
    def run(*arguments):
        status, out, err = cli(*arguments, "--json")
        assert out, err
        return status, json.loads(out)

    return run


@pytest.mark.parametrize(("flash", "status"), [("on", 0), ("off", 1)])
def test_llama_servers_log_with_q8_0_granted_and_refused(run, tmp_path, flash, status):
    options = "-lv", 4, "-ctk", "q8_0", "-ctv", "q8_0", "-fa", flash
    for _ in range(30):  # it crashes after a refusal, sometimes before its log is written
        with llama_server(tmp_path, "llama", *options):
            pass
        if re.search("listening|failed to create context", (tmp_path / "log").read_text()):
            break
    found, log = run("plan", "--log", tmp_path / "log", "--cache-type", "q8_0")
    assert found == status
    if status:
        assert "flash" in log["findings"][0].lower()
    else:
        assert log["total_bytes"] == pytest.approx(8192 * 2 * 2 * 64 * 34 / 32, rel=0.01)


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
@pytest.mark.parametrize(("flash", "format"), [(1, "q8_0"), (0, "f16")])
def test_ollamas_log_with_q8_0_granted_and_refused(run, tmp_path, architecture, flash, format):
    with ollama(tmp_path, architecture, KV_CACHE_TYPE="q8_0", FLASH_ATTENTION=flash) as url:
        body = {"model": "tiny", "prompt": "Hi", "raw": True, "options": {"num_predict": 1}}
        httpx.post(f"{url}/api/generate", json=body, timeout=60, trust_env=False).raise_for_status()
    status, log = run("plan", "--log", tmp_path / "log")
    assert (status, [load["k"] for load in log["loads"]]) == (1 - flash, [[format]])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("", "--sequences 4"),
        ("-np 3", "--slots 3"),
        ("-np 3 --kv-unified -ub 128", "--slots 3 --kv-unified --ubatch-size 128"),
        ("-np 2 -ub 1024", "--slots 2 --ubatch-size 1k"),
        ("-np 3 --swa-full", "--slots 3 --swa-full"),
    ],
)
def test_llama_server_allocates_what_was_planned(run, tmp_path, theirs, ours):
    with llama_server(tmp_path, "gemma3", "-lv", 4, *theirs.split()):
        pass
    (load,) = run("plan", "--log", tmp_path / "log")[1]["loads"]
    options = "--engine", "llama.cpp", "--context", 8192, *ours.split()
    planned = run("plan", tmp_path / "model.gguf", *options)[1]["pools"]
    assert [each["nbytes"] for each in load["pools"]] == [
        pytest.approx(each["nbytes"], abs=0.006 * 2**20) for each in planned
    ]


@pytest.mark.parametrize(
    ("architecture", "flag"), [("llama", "--slots"), ("gemma3", "--sequences")]
)
def test_ollama_allocates_what_was_planned(run, tmp_path, architecture, flag):
    """It runs a Llama through llama.cpp, and a Gemma on its own engine."""
    with ollama(tmp_path, architecture, NUM_PARALLEL=3, CONTEXT_LENGTH=3000) as url:
        body = {"model": "tiny", "prompt": "Hi", "raw": True, "options": {"num_predict": 1}}
        httpx.post(f"{url}/api/generate", json=body, timeout=60, trust_env=False).raise_for_status()
    options = "--engine", "llama.cpp", "--context", 9000, flag, 3
    planned = run("plan", tmp_path / "model.gguf", *options)[1]["total_bytes"]
    logged = run("plan", "--log", tmp_path / "log")[1]["total_bytes"]
    assert logged == pytest.approx(planned, abs=0.051 * 2**20)
