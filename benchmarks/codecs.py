"""`quantize` and `dequantize`, beside ggml."""

import functools

import numpy as np

import kvcache as kv
from benchmarks import ggml
from benchmarks.harness import Table, in_turns, normal, times

FORMATS = "f16", "bf16", "q8_0", "fp8", "q5_0", "q4_0", "iq4_nl", "tq4", "rq4_0"
"""The others have the kernels of one of these, with small changes."""

SIZES = {"2 MiB": (512, 8, 128), "64 MiB": (16_384, 8, 128)}


def codecs() -> Table:
    source, copy = np.ones((2, 1 << 27), np.int32)
    seconds = in_turns(source.max, functools.partial(np.copyto, copy, source))
    read, copied = (source.nbytes / time / 1e9 for time in seconds)
    table = Table(
        "Quantising and dequantising",
        "Each cell is our speed in GB/s of float32, and how many times as fast as ggml's routine "
        "that is. Ours also checks every value. The sizes are those of the floats. One thread "
        f"reads 512 MiB of memory at {read:.0f} GB/s, and copies it at {copied:.0f}.",
        ["format", *(f"{verb}, {size}" for verb in ("quantise", "dequantise") for size in SIZES)],
    )
    inputs = [normal(*shape) for shape in SIZES.values()]
    for name in FORMATS:
        table.add(name, *(_cell(name, x, packing) for packing in (True, False) for x in inputs))
    return table


def _cell(name, floats, packing):
    packed = kv.quantize(floats, name)
    source, out = (floats, packed) if packing else (packed, np.empty_like(floats))
    calls = [functools.partial(kv.quantize if packing else kv.dequantize, source, name, out=out)]
    if name in ggml.TYPES:
        calls.append((ggml.quantizer if packing else ggml.dequantizer)(name, source, out))
    ours, *theirs = in_turns(*calls, seconds=0.3)
    return ", ".join(
        [f"{floats.nbytes / ours / 1e9:.1f}", *(times(each / ours) for each in theirs)]
    )
