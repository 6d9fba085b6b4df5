"""Test a KV cache against the reference model, and report its faults."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from kvcache import conformance
from kvcache._util.extras import require
from kvcache.cli import options, output
from kvcache.conformance.targets import BUILT_IN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help=f"{', '.join(BUILT_IN)}, or module:name of your own adapter",
    )
    parser.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    parser.add_argument(
        "--examples", type=options.count, metavar="N", help="(default: what ends within a minute)"
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="NAMES",
        help="operations to leave out, such as shift,divide",
    )
    parser.add_argument(
        "--in-process", action="store_true", help="faster, but a crash or a hang ends the run"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.target not in BUILT_IN:
        sys.path.insert(0, os.getcwd())  # as `python -m` would
    without = [name for names in arguments.without for name in names.replace(",", " ").split()]
    with _tidy_hypothesis(), output.progress(f"Checking {arguments.target}") as advance:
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


@contextlib.contextmanager
def _tidy_hypothesis() -> Iterator[None]:
    """Keep Hypothesis from leaving a folder in the user's working directory."""
    configuration = require("hypothesis.configuration", "conformance")
    with tempfile.TemporaryDirectory() as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(None)
