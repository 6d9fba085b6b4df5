"""llama-server's requests: what they reused, and what befell them."""

# ruff: noqa: E501

import json
import textwrap

import pytest

from kvcache.servers.logs import events
from tests.servers.logs.llama_lines import FORCED, READY, request, start

OLLAMA = 'level=INFO source=llama_server.go:433 msg="starting llama-server" cmd="llama-server --model m --port 1"\n'
TOO_LONG = "E srv    send_error: task id = 5, error: request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it\n"


@pytest.mark.parametrize("matched", [1, 40, 200])
def test_a_forced_restart_after_a_short_match_is_no_finding(read, matched):
    second = request(4000, matched, 2519, reused=0, loud=True, during=[FORCED])
    result = read(request(2500, loud=True), second)
    assert (result.status, result.counts) == (0, [(2500, 0), (4000, 0)])


def test_a_forced_restart_with_no_match_logged_is_no_finding(read):
    result = read(request(4000, loud=True, during=[FORCED]))
    assert (result.status, result.requests[0]["cached_tokens"]) == (0, None)


@pytest.mark.parametrize(
    ("during", "reused"), [(FORCED, 0), ("restored context checkpoint (pos_min = 899)", 900)]
)
def test_a_long_match_without_a_checkpoint_near_is_a_finding(read, during, reused):
    (finding,) = read(request(4100, 3900, 4019, reused=reused, loud=True, during=[during])).findings
    assert f"reused {reused} of 3,900" in finding
    assert "--ctx-checkpoints" in finding


def test_a_high_similarity_and_then_no_reuse_is_a_finding_that_claims_no_cause(read):
    (finding,) = read(request(4000), request(4100, 3895, 4019, reused=0)).findings
    assert "0 of about 3,895" in finding
    assert "does not say why" in finding
    assert "--ctx-checkpoints" in finding


def test_a_window_is_not_blamed_where_the_log_would_have_named_it(read):
    (finding,) = read(request(4100, 3900, 4019, reused=0, loud=True)).findings
    assert ("cache_prompt" in finding, "--ctx-checkpoints" in finding) == (True, False)


def test_a_cold_run_among_hits_is_a_guess_where_nothing_was_in_its_way(read):
    result = read(
        request(4000, 3900, 3919, loud=True), request(4000, 4000, 4019, reused=0, loud=True)
    )
    assert (result.status, "cache_prompt" in result.guesses[0]) == (0, True)


def test_an_embedding_is_not_expected_to_reuse(read):
    lines = request(600, 500, 600, reused=0, loud=True).replace("n_tokens = 619", "n_tokens = 600")
    result = read(*(line for line in lines.splitlines(True) if "print_timing" not in line))
    assert (result.status, result.counts) == (0, [(600, 0)])


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_cache_that_could_not_be_cut_back_reused_nothing(read, is_finished):
    during = [
        "n_tokens = 1800, memory_seq_rm [1800, end)",
        "failed to truncate tokens with position >= 1800 - clearing the memory",
    ]
    log = request(2000, loud=True, during=during)
    result = read(log if is_finished else log.partition("print_timing")[0])
    assert (result.counts, "0 of 1,800" in result.findings[0]) == ([(2000, 0)], True)


@pytest.mark.parametrize("loud", [True, False])
def test_drafts_accepted_past_the_end_are_not_counted_as_reuse(read, loud):
    result = read(request(700, loud=loud, surplus=5), request(900, 700, 724, loud=loud, surplus=3))
    assert result.counts == [(700, 0), (900, 700)]
    assert [each["is_estimate"] for each in result.requests] == [not loud] * 2


def test_counts_that_do_not_add_up_leave_the_reuse_unknown(read):
    result = read(request(500), request(900).replace("n_tokens = 919", "n_tokens = 400"))
    assert (result.counts, "the reuse of 1 other request" in result.summary) == ([(500, 0)], True)


@pytest.mark.parametrize(
    "cells", ["", "E state_read_meta: failed to find 900 available cells in kv cache\n"]
)
def test_a_prompt_that_could_not_be_restored_is_a_finding(read, cells):  # fmt: skip
    failure = "W slot  prompt_load: id  0 | task -1 | failed to load prompt from cache\n"
    result = read(request(900, before=cells + failure))
    assert (result.status, result.requests[0]["cached_tokens"]) == (1, None)
    assert ("free cells" in result.findings[0]) == bool(cells)


@pytest.mark.parametrize(
    ("line", "what", "setting"),
    [
        (TOO_LONG, "refused as too long", "--ctx-size"),
        ("E srv    send_error: task id = 5, error: input (900 tokens) is too large to process. increase the physical batch size (current batch size: 512)", "refused", "--ubatch-size"),
        ("E srv    send_error: task id = 5, error: Context size has been exceeded.", "lack of room", "--parallel"),
        ("W srv  try_clear_id: purging slot 1 with 3000 tokens", "evicted", "--parallel"),
        ("W srv        decode: failed to find free space in the KV cache, retrying with smaller batch size", "no room", "--ctx-size"),
        ("I slot      release: id  1 | task 0 | stop processing: n_tokens = 8191, truncated = 1", "cut off", "--ctx-size"),
        ("W slot   operator(): id  1 | task 0 | slot context shift, n_keep = 1, n_left = 8190, n_discard = 4095", "dropped", "--ctx-size"),
        ("slot update_slots: id  1 | task 0 | input truncated, n_ctx = 4096, n_keep = 0, n_left = 4096, n_prompt_tokens = 2300", "was cut", "--ctx-size"),
    ],
)  # fmt: skip
def test_a_request_that_was_refused_cut_or_evicted_is_a_finding(read, line, what, setting):
    (finding,) = read(start(), READY, request(100), line).findings
    assert (what in finding, setting in finding) == (True, True)


def test_an_error_that_is_not_about_the_cache_is_no_finding(read):
    error = "E srv    send_error: task id = 5, error: Failed to parse grammar\n"
    assert read(request(100), error).status == 0


def test_under_ollama_the_advice_names_ollamas_settings(read):
    findings = read(OLLAMA, TOO_LONG, request(900, 800, 819, reused=0, during=[FORCED])).findings
    assert ["num_ctx" in findings[0], "LLAMA_ARG_CTX_CHECKPOINTS" in findings[1]] == [True, True]
    assert "--" not in " ".join(findings)


def test_a_routers_models_are_kept_apart(read):
    one = request(700, 600, 619).splitlines(True)
    other = [line.replace("  100 tok", "  300 tok") for line in one]  # the same slot and task
    pairs = zip(one, other, strict=True)
    result = read(*(f"[40001] {first}[40002] {second}" for first, second in pairs))
    assert result.counts == [(700, 600), (700, 400)]


def _docker(log):
    lines = (json.dumps({"log": line, "stream": "stderr"}, separators=",:") for line in log)
    return "\n".join(lines).replace(">", "\\u003e")


@pytest.mark.parametrize(
    "captured",
    [
        lambda log: textwrap.indent(log, "Mar 04 09:00:01 box llama-server[48211]: "),
        lambda log: textwrap.indent(log, "llm-1  | 2026-03-04T09:00:01.5Z \x1b[32m"),
        lambda log: _docker(log.splitlines(True)),
        lambda log: "\n".join(textwrap.fill(line, 60) for line in log.splitlines()),
        lambda log: "x" * (events._BLOCK - events._LONGEST_EVENT - 400) + "\n" + log + "x" * 9000,
    ],
    ids=["journald", "compose", "docker's JSON", "wrapped", "across blocks"],
)
def test_requests_however_they_were_captured(read, captured):
    log = request(900, loud=True) + request(1000, 900, 919, reused=0, loud=True, during=[FORCED])
    clean, result = read(log, TOO_LONG), read(captured(log + TOO_LONG))
    assert (result.requests, len(result.findings)) == (clean.requests, 2)


def test_a_log_that_is_cut_anywhere_gives_no_finding_and_no_wrong_count(read):
    log = request(1234, loud=True) + request(2345, 1234, 1253, loud=True)
    for cut in range(0, len(log), 37):
        for result in (read(log[:cut]), read(log[cut:])):
            assert result.status in (0, 2)
            assert result.status or {reused for _, reused in result.counts} <= {0, 1234}
