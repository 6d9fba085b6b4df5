import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ATTEND = """
import numpy as np, kvcache as kv
cache = kv.Cache([kv.Attention(1, 32)], 8, k="q8_0", v="q8_0")
with cache.step({cache.begin(): [1]}) as step:
    step.write(0, *np.ones((2, 1, 1, 32)))
    step.attend(0, np.ones((1, 1, 32)))
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_bookkeeping_never_imports_numba():
    code = (
        "import sys, kvcache as kv\n"
        "cache = kv.Cache([kv.Attention(1, 32)], 8, tensors=False)\n"
        "cache.step({cache.begin(): [1]}).commit()\n"
        "print('numba' in sys.modules)"
    )
    assert python("-c", code) == "False\n"


def test_a_first_process_compiles_what_it_uses_and_a_second_nothing(tmp_path):
    first, second = (
        python("-c", ATTEND, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2)
    )
    assert first.count("data saved") == 3  # the quantiser, the decode kernel and the merge
    assert second.count("data saved") == 0
    assert second.count("data loaded") == 3


@pytest.mark.slow
def test_the_kernels_pass_on_a_processor_without_extensions():
    chosen = "not any_number and not any_row and not threads and not memory"
    tests = ["tests/tensors/formats", "tests/tensors/kernels/test_attention.py", "-k", chosen]
    assert " passed" in python("-m", "pytest", "-q", *tests, NUMBA_CPU_NAME="generic")
