import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvcache.servers import agreement
from tests.servers.toy import Toy, serving
from tests.support import slow

SLOW = 4e-5  # seconds a token: enough to time a prompt


def found(report, rule):
    return {each["probe"] for each in report["findings"] if each["rule"] == rule}


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize(
    ("noise", "seed"), [(0, 0), (0.03, 0), *(slow(0.03, seed) for seed in range(1, 10))]
)
def test_a_healthy_server_passes_though_it_rounds(check, logprobs, noise, seed):
    status, report = check(Toy(noise=noise, logprobs=logprobs), "--seed", seed)
    assert (status, report["findings"]) == (0, [])
    assert report["output_compared_by"] == ("logprobs" if logprobs else "text")
    assert all(each["reused_tokens"] > each["prompt_tokens"] / 2 for each in report["probes"])


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize(
    ("fault", "noise", "probe"),
    [
        ("hybrid", 0, "repeats of 43 + 150 tokens"),
        ("stale state", 0, "shared prefix"),
        slow("hybrid", 0.03, "repeats of 43 + 150 tokens"),
        slow("stale state", 0.03, "shared prefix"),
        slow("batch leak", 0, "side by side"),
    ],
)
def test_wrong_warm_output_is_found(check, fault, noise, probe, logprobs):
    status, report = check(Toy(fault, logprobs, noise=noise))
    assert (status, found(report, "reuse")) == (1, set())
    assert probe in found(report, "logits")


def test_the_hybrid_fault_is_found_with_no_logprobs_and_no_count(check):
    _, report = check(Toy("hybrid", logprobs=False, count=None, base="/v3"), path="/v3")
    assert "repeats of 43 + 150 tokens" in found(report, "logits")
    assert "--enable_prefix_caching false" in report["findings"][0]["message"]


def test_logprobs_show_a_fault_that_seldom_changes_a_word(check):
    assert found(check(Toy("slightly wrong rows"))[1], "logits")


@pytest.mark.slow
@pytest.mark.parametrize("count", ["true", None, slow("zero"), slow("all")])
def test_reuse_that_a_long_answer_loses_is_found(check, count):
    status, report = check(Toy("window", count=count, seconds_a_token=SLOW))
    (finding,) = report["findings"]
    assert (status, finding["rule"], finding["probe"]) == (1, "reuse", "resend after a long answer")
    assert finding["actual"] < 200 < finding["expected"]
    assert "sliding window" in finding["message"]


@pytest.mark.slow
def test_a_cache_that_is_off_is_found_by_timing(check):
    _, report = check(Toy("no cache", seconds_a_token=SLOW))
    assert len(found(report, "reuse")) == 3
    assert all("caching is off" in each["message"] for each in report["findings"])


@pytest.mark.parametrize("count", ["zero", slow("all")])
def test_a_false_count_is_not_believed(check, count):
    status, report = check(Toy(count=count, seconds_a_token=SLOW))
    assert (status, report["reuse_measured_by"]) == (0, "the clock")


def test_reuse_that_can_be_neither_counted_nor_timed_is_not_checked(check):
    status, report = check(Toy("no cache", count=None))
    assert (status, report["not_checked"][0].startswith("reuse:")) == (0, True)


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_server_that_never_repeats_itself_is_not_a_finding(check, logprobs):
    class Sampler(Toy):
        def complete(self, prompt, length, salt):
            other = super().complete(str(len(self.requests)), length, "aside")
            return *other[:2], super().complete(prompt, 0, salt)[2]

        def _lookup(self, prompt, salt):
            return (0, [0]) if salt == "aside" else super()._lookup(prompt, salt)

    status, report = check(Sampler(logprobs=logprobs))
    assert status == 0
    assert any("repeat" in line for line in report["not_checked"])


@pytest.mark.parametrize("path", ["/completions", "/chat/completions"])
@pytest.mark.parametrize("fault", ["window", "hybrid"])
def test_a_findings_script_shows_it_without_kvcache(cli, monkeypatch, fault, path):
    monkeypatch.setenv("KVCACHE_API_KEY", "sesame")
    with serving(Toy(fault, key="sesame", paths=[path])) as url:
        out = cli("check", url, "--json", "--prompt-tokens=600")[1]
        script = json.loads(out)["findings"][0]["script"]
        command = sys.executable, "-I", "-S", "-c", script
        lines = subprocess.check_output(command, text=True).splitlines()
    assert "sesame" not in out
    if fault == "window":
        assert re.search(r"'cached_tokens': \d}", lines[1])
    else:
        assert lines[0].split()[1:] != lines[1].split()[1:]


def test_the_report_is_readable_text(cli):
    with serving(Toy("window", models=["[bold]\x1b[2Jtoy"])) as url:
        status, out, err = cli("check", url, "--prompt-tokens=600")
    assert (status, "\x1b" in out + err, "[bold]" in out) == (1, False, True)
    assert "at most 300 requests" in err
    assert "Finding 1 (reuse): resend after a long answer" in out


def test_the_worst_moment_of_a_long_answer_on_a_4_bit_cache_is_rounding():
    def reply(gaps):
        choices = [agreement.Choice("a", {"a": -gap}) for gap in gaps]
        return SimpleNamespace(choices=choices, text="a" * len(gaps))

    def difference(gaps):
        return agreement.compare(reply([0] * len(gaps)), reply(gaps), 1)

    judge = agreement.ByLogprobs([], [difference([0.16] * 8)])
    assert judge.verdict([difference([0.16] * 70 + [0.34] * 8 + [0.16] * 70)] * 3) == "same"
    assert judge.verdict([difference([0.5] * 150)] * 3) == "wrong"
