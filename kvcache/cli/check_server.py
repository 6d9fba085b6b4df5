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
from kvcache.servers.report import Report

_TIMEOUT = 60
_COUNTS = {
    "max_requests": f"(default: {Budget.requests})",
    "max_tokens": f"of prompts and answers together (default: {Budget.tokens:,})",
    "max_seconds": f"(default: {Budget.seconds})",
    "timeout": f"seconds to wait beyond a request's expected time (default: {_TIMEOUT})",
    "prompt_tokens": f"(default: {agenda.PROMPT_TOKENS:,}, or what the server allows)",
    "answer_tokens": f"of the long answer (default: {agenda.ANSWER_TOKENS:,}, likewise)",
}
OPTIONS = "model", *_COUNTS


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--model", help="needed only where the server has several")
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
    if not report.probes:
        raise examination.failure or InvalidInputError(f"no probe ran: {report.not_checked[-2]}")
    if arguments.json:
        output.as_json(dataclasses.asdict(report) | {"spent": dataclasses.asdict(spent)})
    else:
        _show(report, spent)
    if isinstance(examination.failure, Unreachable) and not report.findings:
        raise examination.failure
    return 1 if report.findings else 0


def _title(report: Report) -> str:
    model = f" ({report.model})" if report.model else ""
    return f"{report.server} {report.version}".strip() + model


def _show(report: Report, spent: Budget) -> None:
    output.say(
        f"{_title(report)}: {spent.requests:,} requests, {spent.tokens:,} tokens, "
        f"{spent.seconds:.0f} s. Reuse was measured by {report.reuse_measured_by or 'nothing'}, "
        f"and output compared by {report.output_compared_by}."
    )
    output.say()
    rows = (
        [each.name, each.output or "?", each.prompt_tokens, _or_unknown(each.reused_tokens)]
        for each in report.probes
    )
    output.table(["probe", "warm output", "prompt", "reused"], rows, left=2)
    for number, finding in enumerate(report.findings, 1):
        output.say()
        output.say(f"Finding {number} ({finding.rule}): {finding.probe}")
        output.say(finding.message, "  ")
        if finding.rule == "logits":
            print(output.plain(f"  cold: {finding.expected!r}\n  warm: {finding.actual!r}"))
        print(output.plain(f"\n# This shows it without kvcache.\n{finding.script}"), end="")
    output.say()
    for line in report.not_checked:
        output.say(f"Not checked: {line}.")
    count = len(report.findings)
    output.say(f"{count or 'No'} finding{'s' * (count != 1)}.")


def _or_unknown(count: int | None) -> int | str:
    return "?" if count is None else count
