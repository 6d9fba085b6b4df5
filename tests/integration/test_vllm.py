import pytest

from tests.integration.vllm_install import python_with_vllm

pytestmark = pytest.mark.integration


def test_the_schedulers_of_vllm_run_on_the_glue():
    cases = "tests/integration/vllm_engine/cases.py"
    result = python_with_vllm("-m", "pytest", "-m", "integration", "--tb=short", cases)
    assert result.returncode == 0, result.stdout + result.stderr
