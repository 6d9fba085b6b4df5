"""What several requests show together, and what they only suggest."""

import io
import random

import pytest

from kvcache.servers.logs import read_log
from kvcache.servers.logs.verdict import judge
from tests.servers.logs.llama_lines import EVICTION, FORCED, parting, request


def test_a_changing_prefix_is_named_and_checkpoints_are_not_advised(read):
    result = read(parting([30_000, 30_900, 32_000], 4000, reused=0, loud=True, during=[FORCED]))
    (finding,) = result.findings
    assert "parting at token 4,000 of 30,000" in finding
    assert ("client changes its prefix" in finding, "--ctx" in finding) == (True, False)
    assert [each["cached_tokens"] for each in result.requests] == [None, 4000, 4000]


@pytest.mark.parametrize(("at", "loud"), [(300, True), (300, False), (7000, False)])
def test_a_changing_prefix_is_found_where_all_that_matched_was_reused(read, at, loud):
    (finding,) = read(parting([9000, 9400, 10_100, 10_300], at, loud=loud)).findings
    assert "client changes its prefix" in finding


def test_prompts_of_one_length_that_part_at_one_place_are_a_guess(read):
    result = read(parting([9000] * 5, 2000))
    assert (result.status, "changes its prefix" in result.guesses[0]) == (0, True)


def test_documents_after_one_system_message_are_not_a_changing_prefix():
    for seed in range(10):
        lengths = random.Random(seed).sample(range(5000, 8000), 12)
        assert judge(read_log(io.StringIO(parting(lengths, 2000)))).findings == []


def test_questions_about_one_document_and_a_healthy_chat_give_not_even_a_guess(read):
    chat = [request(n + 900, n, n + 19) for n in range(1000, 9000, 900)]
    result = read(parting([9010, 9020, 9030, 9040], 9000), *chat)
    assert (result.findings, result.guesses) == ([], [])


@pytest.mark.parametrize("shared", [0, 1500])
def test_chats_that_are_evicted_before_they_return_are_a_finding(read, shared):
    (finding,) = read(parting([9000, 9300, 9500, 9900, 10_200], shared, before=EVICTION)).findings
    assert ("evicted 4 prompts" in finding, "--cache-ram" in finding) == (True, True)


def test_evictions_are_no_finding_while_requests_hit(read):
    chat = [request(n + 100, n, n + 19) for n in range(5000, 5500, 100)]
    result = read(request(5000, before=EVICTION), *chat)
    assert (result.status, "1 eviction" in result.summary) == (0, True)


def test_evictions_that_a_changing_prefix_causes_are_not_a_second_finding(read):
    later = [request(n + 200, 2000, n + 19, before=EVICTION) for n in (9900, 10_100, 10_300)]
    (finding,) = read(parting([9000, 9300, 9500, 9900], 2000), *later).findings
    assert "client changes its prefix" in finding
