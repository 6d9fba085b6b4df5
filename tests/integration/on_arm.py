"""Run the kernels on the arrays in one file, and save what they give in another.

`test_arm.py` runs this under an emulator, where even an import is slow. So it checks nothing.
"""

import platform
import sys

import numpy as np

import kvcache as kv
from kvcache.tensors.formats.table import FORMATS

ATTENDED = ("f16", "q8_0", "q4_0", "tq4")
PREFILLED = "q8_0"


def attended(name, q, k, v):
    """The attention of the last rows, which are as many as the queries."""
    cache = kv.Cache([kv.Attention(*k.shape[1:])], len(k), k=name, v=name, threads=1)
    seq, first = cache.begin(), len(k) - len(q)
    with cache.step({seq: [0] * first}) as step:
        step.write(0, k[:first], v[:first])
    with cache.step({seq: [0] * len(q)}) as step:
        step.write(0, k[first:], v[first:])
        return step.attend(0, q)


def results(rows, q, k, v):
    yield "machine", platform.machine()
    for name in FORMATS:
        yield f"{name} bytes", (packed := kv.quantize(rows, name))
        yield f"{name} values", kv.dequantize(packed, name)
    for name in ATTENDED:
        yield f"{name} decode", attended(name, q[-1:], k, v)
    yield "prefill", attended(PREFILLED, q, k, v)


if __name__ == "__main__":
    np.savez(sys.argv[2], **dict(results(**np.load(sys.argv[1]))))
