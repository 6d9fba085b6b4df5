"""Take a measurement with each set of vector instructions that the processor has."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable

from llvmlite.binding import get_host_cpu_features

from benchmarks.harness import MissingPeer

AS_AVX2 = {
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
}


def on_each(measure: Callable[[], object]) -> dict[str, object]:
    """What a module's function returns, by the name of the instructions that it ran with.

    numba picks its processor once, so AVX2 on a processor with AVX-512 takes a child process.
    """
    features = get_host_cpu_features()
    if not features.get("avx512f"):
        return {"AVX2" if features.get("avx2") else "this processor": measure()}
    peer = {"IK_LLAMA_GGML": os.environ.get("IK_LLAMA_GGML_AVX2", "")}
    results = {"AVX-512": measure()}
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps(measure),
        env=os.environ | AS_AVX2 | peer,
        stdout=subprocess.PIPE,
        check=True,
    )
    results["AVX2"] = pickle.loads(child.stdout)
    if isinstance(results["AVX2"], MissingPeer):
        raise MissingPeer("a peer for AVX2 (set IK_LLAMA_GGML_AVX2 to the path of its libggml)")
    return results


if __name__ == "__main__":
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a peer prints stays out of the result
    try:
        result = pickle.load(sys.stdin.buffer)()
    except MissingPeer as missing:
        result = missing
    with output:
        pickle.dump(result, output)
