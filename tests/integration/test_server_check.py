"""`kvcache check URL` on real servers."""

import json
import re
import subprocess
import sys

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.integration.model_servers import (
    TEMPLATES,
    check,
    llama_server,
    mlx_lm_server,
    ollama,
    ollama_0_9_6,
    transformers_serve,
)
from tests.integration.stale_proxy import stale_llama_server

pytestmark = pytest.mark.integration

# A busy machine must not change which probes run.
PATIENT = "--max-seconds", 3600
# The main questions, and only as many of the later probes as fit.
BRIEF = *PATIENT, "--prompt-tokens", 600, "--answer-tokens", 64, "--max-requests", 140
ALL_SOUND = dict.fromkeys(["resend", "next turn", "warm output"], "sound")


def answers(report):
    return {name: each["answer"] for name, each in report["questions"].items()}


def causes(report):
    return [(each["rule"], each["probe"], each["cause"]) for each in report["findings"]]


def most_reused_in_script(finding):
    """Run a finding's script, with the standard library alone, and read llama-server's counts."""
    command = sys.executable, "-IS", "-c", finding["script"]
    shown = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return max(map(int, re.findall(r"a cached one.*'cache_n': (\d+)", shown)))


def test_llama_server_is_sound_in_every_probe(cli, tmp_path):  # noqa: F811
    with llama_server(tmp_path, "llama") as url:
        report = check(url, *PATIENT)
    assert (report["server"], report["status"], answers(report)) == ("llama-server", 0, ALL_SOUND)
    assert (report["not_checked"], report["approximations"]) == ([], [])
    assert not json.loads(cli("plan", "--log", tmp_path / "log", "--json")[1])["findings"]


def test_llama_servers_checkpoints_keep_a_window_models_resends(tmp_path):
    with llama_server(tmp_path, "gemma3") as url:
        assert answers(check(url, *BRIEF, "--answer-tokens", 1024)) == ALL_SOUND


def test_without_checkpoints_a_long_answer_loses_a_window_models_resend(cli, tmp_path):  # noqa: F811
    with llama_server(tmp_path, "gemma3", "--ctx-checkpoints", 0, "-lv", 4) as url:
        report = check(url, *BRIEF, "--answer-tokens", 1024)
        assert causes(report) == [("reuse", "resend after a long answer", "no checkpoint")]
        assert most_reused_in_script(report["findings"][0]) < 50
    assert "--ctx-checkpoints" in report["findings"][0]["message"]
    status, out, _ = cli("plan", "--log", tmp_path / "log", "--json")
    assert (status, any("window" in each for each in json.loads(out)["findings"])) == (1, True)


def test_llama_server_with_caching_off_has_one_finding(tmp_path):
    with llama_server(tmp_path, "llama", "--no-cache-prompt") as url:
        assert [cause for *_, cause in causes(check(url, *BRIEF))] == ["no cache"]


def test_llama_servers_cache_reuse_is_an_approximation_and_no_finding(tmp_path):
    with llama_server(tmp_path, "llama", "--cache-reuse", 64) as url:
        report = check(url, *BRIEF, "--max-requests", 200)
    assert (report["status"], len(report["approximations"])) == (0, 1)


def test_mistral_nemos_template_loses_the_next_turn(tmp_path):
    """It moves the system text, and the tools, to the user's last message."""
    template = TEMPLATES / "mistral_nemo.jinja"
    with llama_server(tmp_path, "llama", "--chat-template-file", template) as url:
        report = check(url, *BRIEF)
        assert causes(report) == [("reuse", "next turn", "template")]
        assert most_reused_in_script(report["findings"][0]) < 50
    assert (report["status"], answers(report)) == (1, ALL_SOUND | {"next turn": "faulty"})


def test_qwen_3s_template_keeps_the_next_turn_though_it_drops_thoughts(tmp_path):
    with llama_server(tmp_path, "llama", "--chat-template-file", TEMPLATES / "qwen3.jinja") as url:
        assert answers(check(url, *BRIEF, "--prompt-tokens", 2000)) == ALL_SOUND


def test_mlx_lm_server_is_sound_by_its_counts_and_logprobs(tmp_path):
    with mlx_lm_server(tmp_path) as url:
        report = check(url, *BRIEF, "--max-requests", 110)
    assert (report["status"], answers(report)) == (0, ALL_SOUND)
    methods = report["reuse_measured_by"], report["output_compared_by"]
    assert methods == ("the server's count", "logprobs")


# The next servers give no count. Ollama's own prefill times are clear even on a busy machine. The
# clock may leave a question open there, and the tests of transformers serve allow that.
TIMED = *PATIENT, "--answer-tokens", 64, "--max-requests", 110


@pytest.mark.parametrize("server", [ollama, ollama_0_9_6])
def test_ollama_reuses_a_llamas_prompts(tmp_path, server):
    with server(tmp_path, "llama") as url:
        report = check(url, *TIMED)
    assert (report["server"], report["findings"]) == ("Ollama", [])
    assert "sound" in answers(report).values()


@pytest.mark.parametrize("server", [ollama, ollama_0_9_6])
def test_ollama_loses_a_window_models_resend(tmp_path, server):
    with server(tmp_path, "gemma3") as url:
        report = check(url, *TIMED, "--max-requests", 200)
    assert [(rule, cause) for rule, _, cause in causes(report)] == [("reuse", "no checkpoint")]
    assert "0.30" in report["findings"][0]["message"]


def test_transformers_serve_is_not_accused_with_continuous_batching(tmp_path):
    options = "--continuous-batching", "--cb-num-blocks", 256, "--cb-max-batch-tokens", 512
    with transformers_serve(tmp_path, *options) as url:
        report = check(url, *TIMED)
    assert (report["endpoint"], report["findings"]) == ("/v1/chat/completions", [])
    assert report["reuse_measured_by"] in ("the clock", None)


def test_transformers_serve_is_not_passed_without_continuous_batching(tmp_path):
    with transformers_serve(tmp_path) as url:
        report = check(url, *TIMED)
    assert "sound" not in answers(report).values()
    assert {cause for *_, cause in causes(report)} <= {"no cache", None}


def test_stale_hits_are_a_finding(tmp_path):
    with stale_llama_server(tmp_path, "llama") as url:
        report = check(url, *BRIEF)
    assert (report["status"], answers(report)) == (1, ALL_SOUND | {"warm output": "faulty"})
