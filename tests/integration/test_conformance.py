import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvcache import conformance
from tests.integration.vllm_install import ROOT, python_with_vllm

pytestmark = pytest.mark.integration


def stories(report):
    """Each finding as its rule, and the operations that it needs."""
    names = ({operation[0] for operation in each.operations} for each in report.findings)
    return {
        (f.rule, *sorted(n - {"begin", "step"}))
        for f, n in zip(report.findings, names, strict=True)
    }


def test_the_three_faults_of_llama_cpp_are_found():
    assert stories(conformance.check("llama.cpp", examples=150)) - {
        ("isolation", "divide", "fork")
    } == {
        ("isolation", "fork", "shift"),
        ("logits", "restore", "save", "shift"),
        ("logits", "divide"),
    }


def test_llama_cpp_passes_without_the_operations_that_move_keys():
    report = conformance.check("llama.cpp", examples=100, without=["shift", "divide"])
    assert not report.findings, report
    assert all(report.operations[name]["done"] > 50 for name in ("fork", "remove", "restore"))


def test_the_corners_of_llama_cpp_crash_it_and_give_wrong_logits():
    report = conformance.check("llama.cpp-corners", examples=60)
    assert {finding.rule for finding in report.findings} >= {"crash", "logits"}


def test_transformers_goes_wrong_only_in_cropping():
    found = stories(conformance.check("transformers", examples=100))
    assert found >= {("refusal", "truncate"), ("state", "truncate")}
    assert not conformance.check("transformers", examples=48, without=["truncate"]).findings


def test_the_hybrid_memory_of_llama_cpp_goes_wrong_only_in_rolling_back():
    (finding,) = conformance.check("llama.cpp-hybrid", examples=18, max_findings=1).findings
    assert finding.setup.options == {"n_rs_seq": 3}
    without = ["fork", "truncate"]
    assert not conformance.check("llama.cpp-hybrid", examples=18, without=without).findings


def test_a_default_run_finds_that_a_hit_in_mlx_lm_can_lie_behind_a_chunk():
    report = conformance.check("mlx-lm")
    (finding,) = (
        finding
        for finding in report.findings
        if getattr(finding.setup.layers[0], "chunk", None)
        and not any(name == "truncate" for name, *_ in finding.operations)
    )
    assert finding.rule == "attention"
    assert [name for name, *_ in finding.operations].count("begin") == 2


def test_openvino_goes_wrong_only_on_a_hybrid_model_or_in_a_batch():
    (finding,) = conformance.check("openvino", examples=8, max_findings=1).findings
    assert (finding.rule, finding.setup.options["hybrid"]) == ("logits", True)
    assert not conformance.check("openvino-attention", examples=6, without=["batch"]).findings


@pytest.mark.parametrize(
    ("engine", "present", "mended"),
    [
        ("llama_cpp", 8, 0),
        ("llama_cpp_python", 1, 0),
        ("transformers", 4, 0),
        ("mlx_lm", 3, 0),
        ("openvino", 3, 2),
    ],
)
def test_each_listed_fault_is_confirmed_by_the_engine_alone(engine, present, mended):
    script = Path(__file__).parents[2] / "docs" / "findings" / f"{engine}_faults.py"
    assert "kvcache" not in script.read_text()
    out = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout
    assert [line.split()[0] for line in out.splitlines()] == ["present"] * present + [
        "absent"
    ] * mended


def test_sglang_goes_wrong_only_with_mixed_chunks():
    def run(*arguments):
        root = Path(__file__).parents[2]
        environment = os.environ | {"PYTHONPATH": str(root / ".venv" / "sglang")}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=root, env=environment, capture_output=True).stdout

    report = json.loads(run("-m", "kvcache", "check", "sglang", "--examples=20", "--json"))
    assert report["operations"]["step"]["done"] > 500
    assert all("mixed_chunk" in finding["setup"] for finding in report["findings"])
    assert run("docs/findings/sglang_faults.py").startswith(b"present")


def test_nothing_is_found_in_the_manager_of_vllm():
    result = python_with_vllm("-m", "kvcache", "check", "vllm", "--examples=52", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert not report["findings"]
    assert report["operations"]["step"]["done"] > 1000
    assert report["operations"]["speculate"]["done"] > 10


def test_vllm_reuses_the_rows_of_an_adapter_that_was_reloaded_from_its_path():
    assert "kvcache" not in (ROOT / "docs/findings/vllm_faults.py").read_text()
    assert "present an_adapter_reloaded" in python_with_vllm("docs/findings/vllm_faults.py").stdout
    result = python_with_vllm("-m", "kvcache", "check", "vllm-same-path", "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert "reload_weights" in [name for name, *_ in finding["operations"]]
