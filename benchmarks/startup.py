"""What a new process pays before its first token."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import Table, duration

PROGRAM = """
import numpy as np, kvcache as kv
cache = kv.Cache([kv.Attention(8, 128)], 1024, k="q8_0", v="q8_0")
seq = cache.begin(range(100))
for chunk in seq.chunks():
    with cache.step({seq: chunk}) as step:
        step.write(0, *np.ones((2, len(chunk), 8, 128)))
        step.attend(0, np.ones((len(chunk), 32, 128)))
"""


def startup() -> Table:
    table = Table(
        "Start-up",
        "A whole process that imports kvcache, prefills and decodes in q8_0, from an empty kernel "
        "cache.",
        ["process", "time", "kernels compiled", "kernels loaded"],
    )
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder, "NUMBA_DEBUG_CACHE": "1"}
        for name, code in (
            ("import alone", "import kvcache"),
            ("first", PROGRAM),
            ("second", PROGRAM),
        ):
            started = time.perf_counter()
            log = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
            seconds = time.perf_counter() - started
            table.add(name, duration(seconds), log.count("data saved"), log.count("data loaded"))
    return table
