import json
import re

import pytest

from tests.integration.vllm_install import ROOT, python_with_vllm

pytestmark = pytest.mark.integration


def test_the_schedulers_of_vllm_run_on_the_glue():
    cases = (f"tests/integration/vllm_engine/{name}.py" for name in ("cases", "events"))
    result = python_with_vllm("-m", "pytest", "-m", "integration", "--tb=short", *cases)
    assert result.returncode == 0, result.stdout + result.stderr


def test_its_own_scheduler_goes_wrong_without_priorities_only_after_a_whole_prompt_is_loaded():
    arguments = "check", "vllm-scheduler", "--examples=40", "--without=priority", "--json"
    result = python_with_vllm("-m", "kvcache", *arguments)
    assert result.returncode == 1, result.stdout + result.stderr
    report = json.loads(result.stdout)
    (finding,) = report["findings"]
    assert finding["reproduced"]
    assert "window=7" in finding["setup"]
    assert "options={'connector': 'remote'}" in finding["setup"]
    assert not [gap for gap in report["not_checked"] if "never" in gap]


def test_the_faults_of_its_scheduler_are_confirmed_by_vllm_alone():
    script = ROOT / "docs" / "findings" / "vllm_scheduler_faults.py"
    assert "kvcache" not in script.read_text()
    result = python_with_vllm(script)
    assert re.findall(r"^(present|absent) ", result.stdout, re.M) == ["present"] * 2, result.stderr
