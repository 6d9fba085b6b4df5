"""Judge a log's requests. A *finding* is what the log bears out; a *guess* is what it suggests."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvcache.servers.logs.llama_tasks import ROUNDING
from kvcache.servers.logs.record import Log, Request

_WORTH_TELLING = 64  # tokens; any two prompts of a chat model share a few
_TEMPLATE_HEAD = 8  # tokens that even unrelated prompts share
_LONG_TAIL = 512  # tokens after a parting; a new question about one document has fewer
_SAME_PLACE = 16  # tokens; a date or an id does not always change in the same digit
_KEEP_THE_PREFIX = (
    "Look there for a time, an id or a list whose order varies, and move it to the end of the "
    "prompt. No setting of the server can reuse what follows it"
)


@dataclass
class Verdict:
    requests: list[Request]
    """Those whose reuse the log shows. They are numbered from 1, in this order."""
    causes: dict[int, str] = field(default_factory=dict)
    """By its number, why a request lost reuse."""
    findings: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)


def judge(log: Log) -> Verdict:
    verdict = Verdict([each for each in log.requests if each.reused_tokens is not None])
    verdict.findings += _incidents(log)
    _judge_partings(verdict)
    _judge_losses(verdict)
    _judge_evictions(verdict, log.evictions)
    suspects = _numbered(verdict, lambda each: each.suspicion and _length(each) >= _WORTH_TELLING)
    if suspects:
        number, first = suspects[0]
        verdict.guesses.append(
            f"request {number:,}{_and_others(len(suspects))} reused nothing, and may be a resend: "
            f"{first.suspicion}"
        )
    return verdict


def _incidents(log: Log) -> Iterator[str]:
    """One finding for each remedy."""
    by_remedy = collections.defaultdict(list)
    for (what, remedy), tally in log.incidents.items():
        details = [tally.example] * bool(tally.example)
        details += [f"logged {tally.count:,} times"] * (tally.count > 1)
        by_remedy[remedy].append(what + f" ({'; '.join(details)})" * bool(details))
    for remedy, incidents in by_remedy.items():
        yield "; ".join(incidents) + f". {remedy}" * bool(remedy)


def _judge_partings(verdict: Verdict) -> None:
    """Find prompts that part from the one before at one place, far from their ends.

    Unlike documents after one system message do that too. What marks one conversation is that
    each prompt is a little longer than the last.
    """
    guesses = []
    for group in _at_one_place(_numbered(verdict, _parts_early)):
        requests = [request for _, request in group]
        place = min(each.parts_at or 0 for each in requests)
        about = "about " * any(each.match_is_rounded for each in requests)
        fact = (
            f"the prompts keep parting at {about}token {place:,} of "
            f"{requests[0].earlier_tokens:,} (request {group[0][0]:,}{_and_others(len(group))})"
        )
        # Chats that take turns look the same, once the prompt cache has evicted them.
        clear = [each for each in requests if not each.eviction_remedy]
        if place >= _WORTH_TELLING and _is_one_conversation(clear):
            cause = f"the client changes its prefix there. {_KEEP_THE_PREFIX}"
            verdict.findings.append(f"{fact} while they grow as one conversation does, so {cause}")
            verdict.causes |= {number: f"{fact}, so {cause}" for number, _ in group}
        elif sum(0.9 <= _growth(each) <= 2 for each in requests) >= max(2, 0.75 * len(requests)):
            guesses.append((len(group), fact))
    if guesses:  # a long log has many such places, so only the most frequent is told
        verdict.guesses.append(
            f"{max(guesses)[1]}. If they are meant to be the same beyond that, the client changes "
            f"its prefix. {_KEEP_THE_PREFIX}"
        )


def _is_one_conversation(requests: list[Request]) -> bool:
    """Whether the prompts grow too steadily for chance. One in eight may begin a new chat.

    Two steps up are enough where reuse was lost as well, which is a finding whatever its cause.
    """
    steps_up = sum(1 < _growth(each) <= 2 for each in requests)
    enough = 2 if all(map(_has_lost, requests)) else 3
    return steps_up >= max(enough, len(requests) - len(requests) // 8)


def _parts_early(request: Request) -> bool:
    shorter = min(_length(request), request.earlier_tokens or 0)
    return _TEMPLATE_HEAD <= (request.parts_at or 0) <= shorter - _LONG_TAIL


def _at_one_place(partings: list[tuple[int, Request]]) -> Iterator[list[tuple[int, Request]]]:
    group: list[tuple[int, Request]] = []
    for number, request in sorted(partings, key=lambda each: each[1].parts_at or 0):
        slack = _SAME_PLACE + 2 * ROUNDING * _length(request) * request.match_is_rounded
        if group and (request.parts_at or 0) - (group[0][1].parts_at or 0) > slack:
            yield sorted(group)
            group = []
        group.append((number, request))
    if group:
        yield sorted(group)


def _judge_losses(verdict: Verdict) -> None:
    """One finding for each obstacle, told by the request that lost the most.

    If nothing was in the way and other requests hit, these seem to have asked for a cold run.
    """
    has_hits = any((each.reused_tokens or 0) >= _WORTH_TELLING for each in verdict.requests)
    by_obstacle = collections.defaultdict(list)
    for number, request in _numbered(verdict, _has_lost):
        if number not in verdict.causes and request.obstacle:
            if not (has_hits and request.may_have_opted_out):
                verdict.causes[number] = request.obstacle
            by_obstacle[request.obstacle].append((number, request))
    for obstacle, lost in by_obstacle.items():
        number, worst = max(lost, key=lambda each: each[1].matched_tokens or 0)
        others = f" ({len(lost):,} requests lost reuse in this way)" * (len(lost) > 1)
        what = "nothing of what was"
        if matched := worst.matched_tokens:
            about = "about " * worst.match_is_rounded
            what = f"{worst.reused_tokens:,} of {about}{matched:,} tokens that were"
        told = verdict.findings if number in verdict.causes else verdict.guesses
        told.append(f"request {number:,} reused {what} cached for it{others}: {obstacle}")


def _has_lost(request: Request) -> bool:
    """Whether it reused under half of a match that is a tenth of its prompt or more."""
    if request.has_lost_match:
        return _length(request) >= _WORTH_TELLING
    matched = request.matched_tokens or 0
    is_large = matched >= max(_WORTH_TELLING, _length(request) / 10)
    return is_large and 2 * (request.reused_tokens or 0) < matched


def _judge_evictions(verdict: Verdict, evictions: int) -> None:
    """Every prompt cache fills up in the end. That is a fault if the requests then miss."""
    later = _numbered(verdict, lambda each: each.eviction_remedy)
    misses = [
        request
        for number, request in later
        if number not in verdict.causes
        and _length(request) >= _WORTH_TELLING
        and 2 * (request.reused_tokens or 0) < _length(request)
    ]
    if not misses:
        return
    text = (
        f"the host's prompt cache was full and evicted {counted(evictions, 'prompt')}, and "
        f"{len(misses):,} of {counted(len(later), 'request')} since reused under half of their "
        f"prompt. A chat that returns after its eviction starts again. {misses[0].eviction_remedy}"
    )
    is_the_rule = len(misses) > 1 and 2 * len(misses) > len(later)
    (verdict.findings if is_the_rule else verdict.guesses).append(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 's')) else 's'}"


def _numbered(verdict: Verdict, test: Callable[[Request], object]) -> list[tuple[int, Request]]:
    return [(number, each) for number, each in enumerate(verdict.requests, 1) if test(each)]


def _length(request: Request) -> int:
    return request.prompt_tokens or 0


def _growth(request: Request) -> float:
    return _length(request) / (request.earlier_tokens or 1)


def _and_others(count: int) -> str:
    return f" and {count - 1:,} more" * (count > 1)
