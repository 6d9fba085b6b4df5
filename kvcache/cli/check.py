"""Test a running server's cache, or a KV cache against the reference model."""

import argparse
import os
import re
import sys

from kvcache import conformance
from kvcache.cli import check_server, options, output
from kvcache.conformance.targets import BUILT_IN
from kvcache.errors import InvalidInputError

_ORACLE_OPTIONS = "examples", "without", "in_process"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help=f"a server's URL, {', '.join(BUILT_IN)}, or module:name of your own adapter",
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    check_server.add_arguments(parser.add_argument_group("for a server"))
    oracle = parser.add_argument_group("for any other target")
    oracle.add_argument(
        "--examples", type=options.count, metavar="N", help="(default: the adapter's own number)"
    )
    oracle.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="NAMES",
        help="operations to leave out, such as shift,divide",
    )
    oracle.add_argument(
        "--in-process", action="store_true", help="faster, but a crash or a hang ends the run"
    )


def run(arguments: argparse.Namespace) -> int:
    is_url = "://" in arguments.target
    for name in _ORACLE_OPTIONS if is_url else check_server.OPTIONS:
        if getattr(arguments, name):
            what = "is not for a server" if is_url else "is for a server's URL"
            raise InvalidInputError(f"--{name.replace('_', '-')} {what}")
    if is_url:
        return check_server.run(arguments)
    if re.fullmatch(r"[\w.\[\]:-]+:\d+(/.*)?", arguments.target):
        raise InvalidInputError(f"for a server, give its URL: http://{arguments.target}")
    if arguments.target not in BUILT_IN:
        sys.path.insert(0, os.getcwd())  # as `python -m` would
    without = [name for names in arguments.without for name in names.replace(",", " ").split()]
    with output.progress(f"Checking {arguments.target}") as advance:
        report = conformance.check(
            arguments.target,
            seed=arguments.seed,
            examples=arguments.examples,
            without=without,
            isolate=not arguments.in_process,
            progress=advance,
        )
    if arguments.json:
        output.as_json(report.as_json())
    else:
        print(output.plain(str(report)))
    return 1 if report.findings else 0
