"""The kernels on an emulated ARM processor, with the Python that .ci/run installs for it."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kvcache as kv
from kvcache.tensors.formats.table import FORMATS
from tests.integration.on_arm import ATTENDED, PREFILLED
from tests.support import FULL, attention, normal, visible
from tests.tensors.formats.test_formats import awkward_rows
from tests.tensors.kernels.test_error_bound import allowed_error

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".venv" / "arm"
PROCESSOR = "neoverse-n1"  # Graviton 2. Apple's have all of its extensions.
EMULATOR = "qemu-aarch64-static", "-cpu", PROCESSOR, "-L", "/usr/aarch64-linux-gnu"
SETTINGS = {
    "PYTHONPATH": os.pathsep.join(map(str, (ROOT, FOLDER / "packages"))),
    # LLVM would look for the processor in the host's /proc/cpuinfo.
    "NUMBA_CPU_NAME": PROCESSOR,
    "NUMBA_CPU_FEATURES": "+neon,+fp-armv8,+fullfp16,+dotprod",
}


def test_arm_gives_the_same_bytes_in_every_format_and_the_right_attention(tmp_path):
    rows = np.delete(awkward_rows(), slice(90, 97), axis=0)[:, :64]  # all that fp8 can hold
    q, k, v = 2 * normal(40, 8, 64), normal(230, 2, 64, seed=1), normal(230, 2, 64, seed=2)
    files = tmp_path / "given.npz", tmp_path / "results.npz"
    np.savez(files[0], rows=rows, q=q, k=k, v=v)
    subprocess.run(
        [*EMULATOR, FOLDER / "bin" / "python3", "-m", "tests.integration.on_arm", *files],
        env=os.environ | SETTINGS | {"NUMBA_CACHE_DIR": str(tmp_path)},
        check=True,
    )
    with np.load(files[1]) as file:
        arm = dict(file)

    assert arm["machine"] == "aarch64"
    for name in FORMATS:
        packed = kv.quantize(rows, name)
        assert arm[f"{name} bytes"].tobytes() == packed.tobytes(), name
        assert arm[f"{name} values"].tobytes() == kv.dequantize(packed, name).tobytes(), name
    mask = visible(FULL, range(len(k) - len(q), len(k)), range(len(k)))
    unrounded = attention(q, k, v, mask)
    for name in ATTENDED:
        expected = attention(q, *(kv.dequantize(kv.quantize(x, name), name) for x in (k, v)), mask)
        bound = 2e-5 if name == "f16" else allowed_error(expected[-1], unrounded[-1])
        np.testing.assert_allclose(arm[f"{name} decode"], expected[-1:], atol=bound, err_msg=name)
        if name == PREFILLED:
            np.testing.assert_allclose(arm["prefill"], expected, atol=2e-5)
