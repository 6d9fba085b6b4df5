import subprocess
import sys
from pathlib import Path

import pytest

from kvcache import conformance

pytestmark = pytest.mark.integration


def stories(report):
    """Each finding as its rule, and the operations that it needs."""
    names = ({operation[0] for operation in each.operations} for each in report.findings)
    return {
        (f.rule, *sorted(n - {"begin", "step"}))
        for f, n in zip(report.findings, names, strict=True)
    }


def test_the_three_faults_of_llama_cpp_are_found():
    assert stories(conformance.check("llama.cpp", examples=400)) - {
        ("isolation", "divide", "fork")
    } == {
        ("isolation", "fork", "shift"),
        ("logits", "restore", "save", "shift"),
        ("logits", "divide"),
    }


def test_llama_cpp_passes_without_the_operations_that_move_keys():
    report = conformance.check("llama.cpp", examples=300, without=["shift", "divide"])
    assert not report.findings, report
    assert all(report.operations[name]["done"] > 50 for name in ("fork", "remove", "restore"))


def test_the_corners_of_llama_cpp_crash_it_and_give_wrong_logits():
    report = conformance.check("llama.cpp-corners", examples=150)
    assert {finding.rule for finding in report.findings} >= {"crash", "logits"}


def test_transformers_goes_wrong_only_in_cropping():
    found = stories(conformance.check("transformers", examples=200))
    assert found >= {("refusal", "truncate"), ("state", "truncate")}
    assert not conformance.check("transformers", examples=100, without=["truncate"]).findings


@pytest.mark.parametrize(("engine", "count"), [("llama_cpp", 5), ("transformers", 4)])
def test_each_listed_fault_is_confirmed_by_the_engine_alone(engine, count):
    script = Path(__file__).parents[2] / "docs" / "findings" / f"{engine}_faults.py"
    assert "kvcache" not in script.read_text()
    out = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout
    assert [line.split()[0] for line in out.splitlines()] == ["present"] * count
