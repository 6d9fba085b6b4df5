"""The verdicts. The servers that give no count take their time by a clock that the test owns."""

import json
import re
import subprocess
import sys

import pytest

from tests.servers.cases import BLOCKS, BY_THE_CLOCK, COUNTED, QUANTISED, TIMED
from tests.servers.toy import Toy, serving

CASES = COUNTED | {f"timed, {name}": case for name, case in BY_THE_CLOCK.items()}
MAIN_PROBES = "--max-requests", 120


def answers(report):
    return [report["questions"][name]["answer"] for name in ("resend", "next turn", "warm output")]


def probe(report, name):
    return next(each for each in report["probes"] if each["name"] == name)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_server_gets_its_verdict_and_one_cause_one_finding(check, name):
    settings, rule, cause = CASES[name]
    status, report = check(Toy(**settings))
    found = [(each["rule"], each["cause"]) for each in report["findings"]]
    assert (status, found) == ((1, [(rule, cause)]) if rule else (0, []))
    assert ("faulty" in answers(report)) if rule else (answers(report) == ["sound"] * 3)
    assert report["reuse_measured_by"] == (
        "the clock" if "timed" in name or cause == "no cache" else "the server's count"
    )


def test_a_templates_fault_names_the_part_of_the_chat_that_it_moves(check):
    _, report = check(Toy(template="moves the system text"), *MAIN_PROBES, path="/v1/completions")
    assert answers(report)[:2] == ["sound", "faulty"]
    message = report["findings"][0]["message"]
    assert ("chat template" in message, "Without a system message, the" in message) == (True, True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"template": "moves the system text", "paths": ["/chat/completions"]}, "template"),
        ({"template": "moves the system text", "raw_bypasses_cache": True}, "template"),
        ({"template": "tells the time"}, "template"),
        ({"fault": "no way back"}, "no checkpoint"),
        ({"fault": "tight window"}, "no checkpoint"),
        ({"fault": "checkpoint on a miss"}, "no checkpoint"),
        ({"template": "flickers"}, None),
        ({"replicas": 2, "is_round_robin": True}, "replicas"),
        ({"fault": "no cache", "context": 4096, "seconds_a_token": 3e-5}, None),
    ],
    ids=str,
)
def test_a_cause_is_named_only_if_a_probe_told_it_from_the_others(check, settings, cause):
    status, report = check(Toy(**settings), *MAIN_PROBES)
    assert (status, [each["cause"] for each in report["findings"]]) == (1, [cause])
    assert "caching is off" not in report["findings"][0]["message"]


def test_a_miss_in_a_whole_small_context_says_how_to_turn_caching_on(check):
    _, report = check(Toy("no cache", context=4096, seconds_a_token=3e-5), *MAIN_PROBES)
    assert "--continuous-batching" in report["findings"][0]["message"]


def test_with_chat_alone_a_template_is_not_ruled_out_as_why_nothing_hits(check):
    toy = Toy(template="tells the time", paths=["/chat/completions"], context=32768, **TIMED)
    assert "chat template" in check(toy)[1]["findings"][0]["message"]


def test_a_limit_on_answers_is_answered_with_the_option_that_keeps_to_it(check):
    toy = Toy(refuses=lambda _, body: body["max_tokens"] > 512)
    assert "--answer-tokens" in check(toy, *MAIN_PROBES)[1]["questions"]["resend"]["to_settle"]


@pytest.mark.parametrize(
    ("wrong_as", "logprobs"), [("nothing", True), ("nothing", False), ("NaN", True)]
)
def test_a_warm_answer_that_is_empty_or_nan_is_wrong(check, wrong_as, logprobs):
    status, report = check(Toy("hybrid", wrong_as=wrong_as, logprobs=logprobs), *MAIN_PROBES)
    assert (status, answers(report)) == (1, ["sound", "sound", "faulty"])


@pytest.mark.parametrize("block", [1600, 4160])
def test_prompts_grow_until_they_span_enough_blocks(check, block):
    status, report = check(Toy(**BLOCKS | {"block": block}), "--max-requests", 140)
    assert (status, probe(report, "next turn")["prompt_tokens"] > 2 * block) == (0, True)


def test_a_probe_that_did_not_hit_is_never_the_same(check):
    _, report = check(Toy(**BLOCKS | {"block": 1600, "fault": "corrupt hits"}))
    (finding,) = report["findings"]
    assert (finding["rule"], "turn prefix caching off" in finding["message"]) == ("logits", True)
    assert probe(report, "repeats of 43 + 150 tokens")["output"] is None
    assert "same" not in {each["output"] for each in report["probes"]}


def test_a_fault_does_not_raise_the_limit_that_it_is_judged_by(check):
    faults = None, "5% stale", "corrupt hits"
    toys = [Toy(**QUANTISED | {"noise": 0.06, "fault": each}) for each in faults]
    limits = [check(each, "--max-requests", 80)[1]["logprob_limit"] for each in toys]
    assert 0.12 < max(limits) < 0.3


def test_rounding_that_would_hide_a_small_fault_is_not_known_rather_than_sound(check):
    status, report = check(Toy(**QUANTISED | {"noise": 0.4, "fault": "5% stale"}), *MAIN_PROBES)
    assert (status, answers(report)) == (2, ["sound", "sound", "not known"])


def test_a_stale_stretch_that_a_long_prompts_answer_ignores_is_not_passed(check):
    toy = Toy(**BLOCKS | {"block": 1600, "fault": "5% stale", "heeds": 400})
    status, report = check(toy, "--max-requests", 140)
    assert (status, answers(report)) == (2, ["sound", "sound", "not known"])
    assert "only long prompts" in report["questions"]["warm output"]["reason"]


def test_replicas_are_reported_as_hits_out_of_tries(check):
    _, report = check(Toy(replicas=2, seed=1), *MAIN_PROBES)
    hits, tries = map(int, re.search(r"(\d+) of (\d+)", report["findings"][0]["message"]).groups())
    assert 0 < hits < tries - 2


def test_an_estimate_looks_like_one(cli, clock):
    with serving(Toy(**TIMED, seconds_a_request=(0.5, 0.51), clock=clock)) as url:
        status, out, _ = cli("check", url, *MAIN_PROBES)
    assert (status, bool(re.search(r"next turn .* about \d+%\n", out))) == (0, True)
    assert out.splitlines()[-1] == "Shown sound: resend, next turn, warm output."


def test_logprobs_are_asked_for_in_the_form_that_the_server_wants(check):
    def refuses(_, body):
        return type(body.get("logprobs", True)) is not bool or body.get("top_logprobs", 0) > 11

    _, report = check(Toy(refuses=refuses, paths=["/completions"]), *MAIN_PROBES)
    assert report["output_compared_by"] == "logprobs"


def test_a_miss_on_the_short_prompts_that_a_budget_allows_proves_nothing(check):
    toy = Toy(least_cached=1024, seconds_a_token=1e-4)
    status, report = check(toy, "--max-tokens", 12_000)
    assert (status, report["findings"], answers(report)) == (2, [], ["not known"] * 3)
    assert "--max-tokens" in report["questions"]["resend"]["to_settle"]
    assert check(toy, "--max-tokens", 50_000)[1]["findings"] == []


@pytest.mark.parametrize("field", ["max_tokens", "temperature", "tools", "ignore_eos"])
def test_a_server_that_refuses_a_field_is_checked_without_it(check, field):
    assert check(Toy(refuses=lambda _, body: field in body), *MAIN_PROBES)[0] == 0


def test_retry_after_is_honoured_within_the_budget(check):
    status, report = check(toy := Toy(requests_a_minute=30, **TIMED))
    assert (status, toy.too_soon < len(toy.requests) / 10, report["spent"]["seconds"] <= 300) == (
        0,
        True,
        True,
    )


def test_the_main_questions_come_first_and_a_slow_server_is_not_passed(check):
    status, report = check(Toy(seconds_a_request=(6, 6)))
    assert (status, answers(report)) == (2, ["not known", "sound", "not known"])
    assert "--max-seconds" in report["questions"]["warm output"]["reason"]


def test_reuse_past_a_lost_middle_is_an_approximation_and_no_finding(check):
    status, report = check(Toy("cache reuse"))
    assert (status, "approximation" in report["approximations"][0]) == (0, True)
    assert check(Toy(), "--max-requests", 160)[1]["approximations"] == []


@pytest.mark.parametrize("count", ["zero", "all"])
def test_a_false_count_is_not_believed(check, count):
    status, report = check(Toy(**TIMED | {"count": count}), *MAIN_PROBES)
    assert (status, report["reuse_measured_by"]) == (0, "the clock")


@pytest.mark.parametrize(("fault", "status"), [(None, 2), ("no cache", 2), ("hybrid", 1)])
def test_hits_that_cannot_be_seen_are_never_sound_but_may_be_wrong(check, fault, status):
    found, report = check(Toy(fault, count=None, logprobs=False, base="/v3"), path="/v3")
    assert (found, "sound" in answers(report)) == (status, False)


@pytest.mark.parametrize("logprobs", [True, False])
def test_a_server_that_never_repeats_itself_is_not_accused(check, logprobs):
    status, report = check(Toy(samples=True, logprobs=logprobs), *MAIN_PROBES)
    assert (status, answers(report)) == (2, ["sound", "sound", "not known"])


@pytest.mark.parametrize(
    "settings",
    [
        {"fault": "window", "paths": ["/completions"]},
        {"template": "moves the system text"},
        {"fault": "hybrid", "paths": ["/completions"]},
        {"fault": "stale state"},
    ],
    ids=str,
)
def test_a_findings_script_shows_it_without_kvcache(cli, monkeypatch, settings):
    monkeypatch.setenv("KVCACHE_API_KEY", "sesame")
    with serving(toy := Toy(**settings, key="sesame")) as url:
        out = cli("check", url, "--json", *MAIN_PROBES)[1]
        (finding,) = json.loads(out)["findings"]
        toy.intercept = lambda number: number % 4 == 0 and (429, {"Retry-After": 0}, b"")
        command = sys.executable, "-I", "-S", "-c", finding["script"]
        lines = subprocess.check_output(command, text=True).splitlines()
    assert "sesame" not in out
    if finding["rule"] == "reuse":
        assert all(int(re.search(r"'cached_tokens': (\d+)", each)[1]) < 300 for each in lines)
    else:
        assert lines[0].split()[1:] != lines[1].split()[1:]


def test_the_report_is_readable_text(cli):
    with serving(Toy("window", models=["[bold]\x1b[2Jtoy"])) as url:
        status, out, err = cli("check", url)
    assert (status, "\x1b" in out + err, "[bold]" in out) == (1, False, True)
    assert "at most 300 requests" in err
    assert "Finding 1 (reuse): resend after a long answer" in out
    assert out.endswith("Shown sound: next turn, warm output. Shown faulty: resend. 1 finding.\n")
