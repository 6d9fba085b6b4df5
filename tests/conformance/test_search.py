import itertools
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import kvcache as kv
from kvcache import conformance
from kvcache.conformance.adapters.external import ExternalCache
from kvcache.conformance.adapters.own import OwnCache
from kvcache.conformance.adapters.spec import SpecCache
from tests.conformance import adapters
from tests.support import slow


def names(finding):
    return [operation[0] for operation in finding.operations]


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [OwnCache, ExternalCache, SpecCache])
def test_the_library_passes_in_every_mix_of_layers_formats_and_pages(adapter):
    report = conformance.check(adapter, examples=len(adapter.setups), isolate=False)
    assert not report.findings, report
    assert not [gap for gap in report.not_checked if "never succeeded" in gap]


@pytest.mark.parametrize(
    ("target", "examples"), [slow("self", 15), ("self-external", 8), ("spec", 4)]
)
def test_the_library_passes_a_short_run(target, examples):
    report = conformance.check(target, seed=2, examples=examples, isolate=False)
    assert not report.findings, report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "rule"),
    [
        ("table", lambda table: replace(table, copies=table.copies[:0]), "attention"),
        ("state_slots", lambda slots: (slots[1], slots[1]), "state"),
    ],
)
def test_a_wrong_table_or_slot_would_be_found(name, fault, rule, monkeypatch):
    right = getattr(kv.Step, name)
    monkeypatch.setattr(kv.Step, name, lambda step, layer: fault(right(step, layer)))
    (finding,) = conformance.check("self-external", max_findings=1, isolate=False).findings
    assert finding.rule == rule


@pytest.mark.slow
def test_a_run_goes_on_and_reports_each_fault_once():
    report = conformance.check(adapters.ThreeFaults, examples=60, isolate=False)
    # Another adapter's rows show as "rows" if the right ones were committed too.
    rules = sorted(finding.rule.replace("rows", "hit") for finding in report.findings)
    assert rules in (
        ["hit", "leak", "state"],
        ["hit", "leak", "room", "state"],
    )  # a leak costs room


@pytest.mark.slow
def test_a_seed_gives_the_same_report_however_slow_the_machine(monkeypatch):
    class Brief(adapters.ThreeFaults):
        examples = 8

    first, other = (conformance.check(Brief, seed=seed) for seed in (1, 2))
    for clock in ("monotonic", "perf_counter", "time"):
        monkeypatch.setattr(time, clock, itertools.count(step=3600.0).__next__)
    assert first.findings
    assert conformance.check(Brief, seed=1) == first
    assert first.operations != other.operations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "rule"), [(adapters.OnlyHits, "hit"), (adapters.OnlyLogits, "logits")]
)
def test_an_engine_that_shows_only_hits_or_only_logits_is_checked(adapter, rule):
    assert [finding.rule for finding in conformance.check(adapter).findings] == [rule]


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "rule"), [(adapters.Dies, "crash"), (adapters.Hangs, "hang")])
def test_a_crash_or_a_hang_is_a_finding_and_the_run_goes_on(adapter, rule):
    report = conformance.check(adapter, examples=20)
    (finding,) = report.findings
    assert (finding.rule, names(finding), report.examples) == (rule, ["begin", "fork"], 20)


@pytest.mark.slow
def test_a_findings_script_fails_by_itself(tmp_path):
    (finding,) = conformance.check(adapters.OnlyLogits).findings
    done = subprocess.run(
        [sys.executable, "-c", finding.script],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert f"AssertionError: [logits] {finding.message}" in done.stderr
    assert finding.reproduced


@pytest.mark.slow
def test_a_script_that_does_not_fail_in_a_new_process_is_said_not_to():
    (finding,) = conformance.check(adapters.WearsOut, max_findings=1).findings
    assert finding.reproduced is False
    assert "does NOT fail in a new process" in str(finding)


def test_an_operation_that_was_steered_round_is_listed_with_its_counts():
    report = conformance.check(type("Local", (adapters.CannotBatch,), {}))
    (line,) = (line for line in report.not_checked if "steered round" in line)
    assert line.startswith("batch in ")
    done = report.operations.get("batch", {}).get("done", 0)
    assert f"of 20 examples ({done} done in all)" in line
    (line,) = (line for line in report.not_checked if "cut short by a finding" in line)
    assert "of 20 examples" in line and "of 10 further short ones" in line
    assert [finding.reproduced for finding in report.findings] == [None]


def test_what_was_not_checked_is_listed():
    report = conformance.check(adapters.OnlyLogits, without=["fork"])
    assert not report.findings
    assert "fork: left out" in report.not_checked
    assert "truncate, remove, shift" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "message"),
    [
        (adapters.CannotBeBuilt, "no model file"),
        (adapters.DiesWhileBuilt, "could not be set up"),
        (adapters.ShowsNonsense, "read returned the wrong thing"),
        (adapters.WrongSignature, r"truncate must take \(self, seq, length\)"),
        (conformance.Adapter, "needs the methods begin and step"),
        (dict, "not a subclass"),
        ("nowhere:Adapter", "No module named 'nowhere'"),
        ("ollama", "unknown target"),
    ],
)
def test_a_failure_of_the_set_up_is_an_error_and_never_a_finding(target, message):
    with pytest.raises(kv.InvalidInputError, match=message):
        conformance.check(target)


def test_the_reference_model_shares_nothing_with_the_fast_path():
    folder = Path(conformance.__file__).parent
    source = (folder / "reference.py").read_text() + (folder / "fingerprints.py").read_text()
    imported = {line.split()[1] for line in source.splitlines() if line.startswith("from kvcache")}
    assert imported == {"kvcache.layers", "kvcache._util.arrays", "kvcache.conformance.reference"}


def test_no_room_is_owed_to_a_hit_that_brings_repeated_positions():
    setup = conformance.Setup(
        [kv.Attention(1, 32, chunk=8)], sequences=1, checkpoints=2, max_batch=12, promises=["room"]
    )
    image = {"positions": [0] * 31}
    script = [("begin", 0, [0] * 31, image), ("step", 0, [0] * 30), ("release", 0)]
    script += [("begin", 1, [0] * 31, image), ("step", 1, [0] * 12)]
    assert conformance.replay("self", setup, script, isolate=False) is None


def test_check_needs_no_hypothesis():
    code = "import sys; sys.modules['hypothesis'] = None; from kvcache.cli import main; "
    code += "sys.exit(main(['check', 'self-external', '--examples=2', '--in-process']))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
