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
_METHOD = (
    f"`kvcache check URL` with its default options, {RUNS} times on each toy server of "
    "`tests/servers/cases.py`, over HTTP on loopback. *Accused* is a finding on a healthy server, "
    "*passed* is status 0 on a faulty one, and a *wrong cause* is a finding of another rule or "
    "cause than the planted one. A *verdict* is status 0 or 1."
)


def verdicts() -> Table:
    table = _table("Verdicts on servers that count their hits", _METHOD)
    _add_rows(table, COUNTED, at_once=3)
    return table


def timed_verdicts() -> Table:
    table = _table(
        "Verdicts on servers that must be timed",
        "The same, on servers that give no count and take 30 µs a token by the real clock. Twelve "
        "checks run at once, which adds to the noise.",
    )
    _add_rows(table, BY_THE_CLOCK, at_once=12)
    return table


def busy_verdicts() -> Table:
    table = _table(
        "Verdicts beside a busy process",
        "The same healthy servers, with eight checks at once and a process that never sleeps.",
    )
    healthy = {f"counted, {name}": COUNTED[name] for name in ("healthy", "healthy, no logprobs")}
    healthy |= {f"timed, {name}": case for name, case in BY_THE_CLOCK.items() if not case.rule}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            _add_rows(table, healthy, at_once=8)
        finally:
            busy.kill()
    return table


def _table(title: str, method: str) -> Table:
    peer("httpx")
    return Table(title, method, ["server", "runs", *COLUMNS])


def _add_rows(table: Table, cases: dict[str, Case], at_once: int) -> None:
    runs = [(case, seed) for seed in range(RUNS) for case in cases.values()]
    with multiprocessing.get_context("fork").Pool(at_once) as pool:
        outcomes = pool.starmap(_check, runs, chunksize=1)
    for index, (name, case) in enumerate(cases.items()):
        counts = collections.Counter(each for run in outcomes[index :: len(cases)] for each in run)
        absent = ("accused",) if case.rule else ("passed", "wrong cause")
        table.add(name, RUNS, *("" if each in absent else counts[each] for each in COLUMNS))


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
