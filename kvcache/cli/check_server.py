"""`kvcache check URL`: probe a running server, and print what its cache does."""

import argparse
import contextlib
import dataclasses

from kvcache.cli import options, output
from kvcache.errors import InvalidInputError
from kvcache.servers import agenda
from kvcache.servers.client import Client
from kvcache.servers.connection import Budget, Connection, Unreachable
from kvcache.servers.discovery import discover
from kvcache.servers.examination import Examination
from kvcache.servers.meter import COUNT
from kvcache.servers.report import Answer, Report, Result

_TIMEOUT = 60
_COUNTS = {
    "max_requests": f"(default: {Budget.requests})",
    "max_tokens": f"of prompts and answers together (default: {Budget.tokens:,})",
    "max_seconds": f"(default: {Budget.seconds})",
    "timeout": f"seconds to wait beyond a request's expected time (default: {_TIMEOUT})",
    "prompt_tokens": f"the length to begin at (default: {agenda.PROMPT_TOKENS:,}, or what fits)",
    "answer_tokens": f"of the long answer (default: {agenda.ANSWER_TOKENS:,}, likewise)",
}
OPTIONS = "model", *_COUNTS


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--model", help="needed only where the server has several, and no default")
    for name, words in _COUNTS.items():
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=options.count, metavar="N", help=words)


def run(arguments: argparse.Namespace) -> int:
    if arguments.prompt_tokens and arguments.prompt_tokens < 64:
        raise InvalidInputError("--prompt-tokens must be at least 64")
    budget = Budget(
        arguments.max_requests or Budget.requests,
        arguments.max_tokens or Budget.tokens,
        arguments.max_seconds or Budget.seconds,
    )
    with contextlib.ExitStack() as stack:
        connection = Connection(arguments.target, budget, arguments.timeout or _TIMEOUT)
        stack.callback(connection.close)
        server = discover(connection, arguments.model)
        examination = Examination(Client(connection, server, arguments.seed))
        output.note(
            f"Checking {_title(examination.report)} with at most {budget.requests:,} requests, "
            f"{budget.tokens:,} tokens and {budget.seconds:,} s"
        )
        connection.progress = stack.enter_context(output.progress("Requests", budget.requests))
        examination.run(arguments.prompt_tokens, arguments.answer_tokens)
    report, spent = examination.report, connection.spent
    if arguments.json:
        output.as_json(dataclasses.asdict(report) | {"spent": dataclasses.asdict(spent)})
    else:
        _show(report, spent)
    if isinstance(examination.failure, Unreachable) and not report.findings:
        raise examination.failure
    if report.findings:
        return 1
    return 0 if all(each.answer is Answer.SOUND for each in report.questions.values()) else 2


def _title(report: Report) -> str:
    model = f" ({report.model})" if report.model else ""
    return f"{report.server} {report.version}".strip() + model


def _show(report: Report, spent: Budget) -> None:
    """The scripts are long, so they come first, and the verdict is what stays on the screen."""
    for number, finding in enumerate(report.findings, 1):
        print(output.plain(f"# This shows finding {number} without kvcache.\n{finding.script}"))
    output.say(
        f"{_title(report)} at {report.endpoint}: {spent.requests:,} requests, "
        f"{spent.tokens:,} tokens, {spent.seconds:.0f} s. "
        f"Reuse was measured by {report.reuse_measured_by or 'nothing'}, "
        f"and output compared by {report.output_compared_by or 'nothing'}."
    )
    output.say()
    rows = (_row(each, report.reuse_measured_by == COUNT) for each in report.probes)
    output.table(["probe", "warm output", "hits", "prompt", "reused"], rows, left=2)
    output.say("A ? is what could not be told. Output counts only where the cache was seen to hit.")
    for number, finding in enumerate(report.findings, 1):
        output.say()
        output.say(f"Finding {number} ({finding.rule}): {finding.probe}")
        output.say(finding.message, "  ")
        if finding.rule == "logits":
            print(output.plain(f"  cold: {finding.expected!r}\n  warm: {finding.actual!r}"))
        output.say("A script that shows it is printed above.", "  ")
    output.say()
    for line in report.approximations:
        output.say(line)
    for line in report.not_checked:
        output.say(f"Not checked: {line}.")
    if report.approximations or report.not_checked:
        output.say()
    for name, question in report.questions.items():
        advice = f" To settle it, {question.to_settle}." if question.to_settle else ""
        output.say(f"{name.capitalize()}: {question.answer} ({question.reason}).{advice}")
    print(_summary(report))


def _row(result: Result, is_counted: bool) -> list[object]:
    reused: object = "?" if result.reused_tokens is None else result.reused_tokens
    if result.reused_tokens is not None and not is_counted:
        reused = f"about {result.reused_tokens / result.prompt_tokens:.0%}"
    hits = f"{result.hits} of {result.tries}" if result.tries else "?"
    return [result.name, result.output or "?", hits, result.prompt_tokens, reused]


def _summary(report: Report) -> str:
    """The last line, which says what was shown."""
    sentences = []
    for answer in Answer:
        if names := [name for name, each in report.questions.items() if each.answer is answer]:
            label = answer.capitalize() if answer is Answer.UNKNOWN else f"Shown {answer}"
            sentences.append(f"{label}: {', '.join(names)}.")
    if count := len(report.findings):
        sentences.append(f"{count} finding{'s' * (count != 1)}.")
    return " ".join(sentences)
