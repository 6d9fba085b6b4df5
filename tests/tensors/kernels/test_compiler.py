import os
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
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
def test_kernels_for_another_processor_are_kept_apart(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    other = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    logs = [python("-c", QUANTISE, **cache, **processor) for processor in ({}, other, {})]
    assert [log.count("data saved") for log in logs] == [1, 1, 0]


QUANTISE = """
import kvcache as kv
print(kv.quantize([1.0], "bf16").tobytes().hex())
"""
FULL_DISK = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # room for an index, and not for code
"""


@pytest.fixture(scope="module")
def warm_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numba")
    python("-c", QUANTISE, NUMBA_CACHE_DIR=str(folder))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbc", lambda data: b""),
        ("nbi", lambda data: data[:40]),
        ("nbc", lambda d: d[:900] + bytes(900) + d[1800:]),
    ],
    ids=["empty code", "short index", "changed code"],
)
def test_a_damaged_cache_costs_one_compilation(warm_folder, tmp_path, suffix, damage):
    (file,) = shutil.copytree(warm_folder, tmp_path / "numba").rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "numba"), "NUMBA_DEBUG_CACHE": "1"}
    logs = [python("-c", QUANTISE, **environment) for _ in range(2)]
    assert [(log.count("data saved"), log[-5:]) for log in logs] == [(1, "803f\n"), (0, "803f\n")]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_folder_that_cannot_be_written_costs_only_the_compilation(tmp_path, fault):
    refusing = """
import errno, os
def refuse(*arguments, **options): raise OSError(errno.EROFS, "Read-only file system")
os.makedirs = refuse
"""
    code = (FULL_DISK if fault == "full" else refusing) + QUANTISE
    assert python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)) == "803f\n"
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.slow
@pytest.mark.parametrize("when", ["on a full disk", "under a running process"])
def test_an_upgrade_never_leaves_the_old_kernel_in_use(tmp_path, when):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "kvcache", tmp_path / "kvcache", ignore=ignored)
    upgrade = f"""
import pathlib
file = pathlib.Path({str(package / "tensors/formats/codec.py")!r})
file.write_text(file.read_text().replace("return across(", "packed[0] = 7; return across("))
"""

    def run(code):
        code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{code}"
        return python("-Bc", code, NUMBA_CACHE_DIR=str(tmp_path / "numba"))

    if when == "on a full disk":
        assert run(QUANTISE + upgrade) == "803f\n"
        assert run(FULL_DISK + QUANTISE) == "073f\n"
    else:
        assert run("import kvcache" + upgrade + QUANTISE) == "803f\n"
    assert run(QUANTISE) == "073f\n"


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+ssse3,+sse4.1,+avx,+avx2,+fma,+f16c"])
def test_the_kernels_pass_on_a_processor_with_fewer_extensions(features):
    """That takes the portable twins of instructions, and the narrower vectors."""
    host = llvm.get_host_cpu_features()
    usable = ",".join(name for name in features.split(",") if host.get(name[1:]))
    chosen = "not any_number and not any_row and not threads and not memory"
    tests = ["tests/tensors/formats", "tests/tensors/kernels/test_attention.py", "-k", chosen]
    if "avx2" in usable:  # integer products, in their narrower form
        tests.insert(0, "tests/tensors/kernels/test_error_bound.py")
    processor = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": usable}
    assert " passed" in python("-m", "pytest", "-q", *tests, **processor)


LOAD_NUMBA = """
import sys, numba
from numba.core import caching
numba.njit(lambda: 0)()  # so that numba's own modules have imported what they need
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "del caching.FunctionCache",
        "sys.modules['numba.core.caching'] = None",
        "caching.Cache.__init__ = lambda self, function: None",
        "caching.Cache.__init__ = lambda self, function, options: None",
        "del caching.Cache.load_overload, caching._Cache.load_overload",
        "caching.Cache._load_overload = lambda self, *_: self._cache_file.load_entry()",
        "caching.Cache._save_overload = lambda self, *_: self._cache_file.save(1, 2, 3)",
    ],
)
def test_a_numba_with_another_cache_compiles_without_one(tmp_path, change):
    code = f"{LOAD_NUMBA}{change}{QUANTISE}"
    assert python("-c", code, NUMBA_CACHE_DIR=str(tmp_path)) == "803f\n"


@pytest.mark.slow
def test_a_disabled_compiler_is_named_and_the_sequence_is_left_as_it_was():
    code = """
import numpy as np, kvcache as kv, pytest
named = pytest.raises(kv.UnsupportedError, match="NUMBA_DISABLE_JIT is set")
with named:
    kv.quantize([1.0], "bf16")
cache = kv.Cache([kv.Attention(1, 32)], 8)
seq = cache.begin()
with named, cache.step({seq: [1]}) as step:
    step.write(0, *np.ones((2, 1, 1, 32)))
    step.attend(0, np.ones((1, 1, 32)))
cache.check()
print(len(seq.fork()))
"""
    assert python("-c", code, NUMBA_DISABLE_JIT="1") == "0\n"
