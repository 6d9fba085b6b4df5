"""How often `kvcache check URL` is wrong about servers whose faults are known."""

import collections
import contextlib
import io
import json
import multiprocessing
import subprocess
import sys

from benchmarks.harness import Table, peer
from kvcache.cli import main
from tests.servers.cases import BY_THE_CLOCK, COUNTED, Case
from tests.servers.toy import Toy, serving

RUNS = 20
COLUMNS = "accused", "passed", "wrong cause", "reached a verdict"


def verdicts() -> Table:
    peer("httpx")
    table = Table(
        "Verdicts on toy servers",
        f"`kvcache check URL` with its defaults, {RUNS} times on each server of "
        "`tests/servers/cases.py`, several at once. Some count their hits, and the others must be "
        "timed, at 30 µs a token. *Accused* is a finding on a healthy server, *passed* is status 0 "
        "on a faulty one, and a *wrong cause* is another than the planted one. A *verdict* is "
        "status 0 or 1.",
        ["servers", "checks", *COLUMNS],
    )
    for name, cases, at_once in ("counted", COUNTED, 3), ("timed", BY_THE_CLOCK, 12):
        _add_row(table, f"{name}, healthy", _healthy(cases), at_once)
        _add_row(table, f"{name}, faulty", [each for each in cases.values() if each.rule], at_once)
    healthy = [COUNTED["healthy"], COUNTED["healthy, no logprobs"], *_healthy(BY_THE_CLOCK)]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            _add_row(table, "healthy, beside a busy process", healthy, at_once=8)
        finally:
            busy.kill()
    return table


def _healthy(cases: dict[str, Case]) -> list[Case]:
    return [each for each in cases.values() if not each.rule]


def _add_row(table: Table, name: str, cases: list[Case], at_once: int) -> None:
    runs = [(case, seed) for seed in range(RUNS) for case in cases]
    with multiprocessing.get_context("fork").Pool(at_once) as pool:
        outcomes = pool.starmap(_check, runs, chunksize=1)
    counts = collections.Counter(each for run in outcomes for each in run)
    absent = ("accused",) if cases[0].rule else ("passed", "wrong cause")
    table.add(name, len(runs), *("" if each in absent else counts[each] for each in COLUMNS))


def _check(case: Case, seed: int) -> list[str]:
    """The columns that one check counts in."""
    out = io.StringIO()
    with (
        serving(Toy(**case.settings, seed=seed)) as url,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        status = main(["check", url, "--json", "--seed", str(seed)])
    findings = json.loads(out.getvalue() or "{}").get("findings", [])
    right = (case.rule, case.cause), (case.rule, None)
    is_wrong = any((each["rule"], each["cause"]) not in right for each in findings)
    holds = status == 1, status == 0, is_wrong, status != 2
    return [column for column, does in zip(COLUMNS, holds, strict=True) if does]
