"""Run a finding's script in a new process, as its reader will."""

import subprocess
import sys
from dataclasses import replace

from kvcache.conformance.report import Finding

_RUN_INPUT = "import sys; sys.path[:] = sys.argv[1:]; exec(sys.stdin.buffer.read())"


def confirmed(shrunk: Finding, original: Finding) -> Finding:
    """The first of the two whose script fails, or else the shrunk one, marked as not reproduced.

    They can differ if the engine keeps something from one example to the next.
    """
    for finding in [shrunk] if shrunk == original else [shrunk, original]:
        if _fails(finding):
            return replace(finding, reproduced=True)
    return replace(shrunk, reproduced=False)


def _fails(finding: Finding) -> bool:
    """It needs no time limit, since `replay` has one for each call."""
    command = [sys.executable, "-c", _RUN_INPUT, *sys.path]
    done = subprocess.run(command, input=finding.script.encode(), capture_output=True)
    return f"AssertionError: [{finding.rule}]".encode() in done.stderr
