"""`quantize` and `dequantize`, beside ggml."""

import functools

import numpy as np

import kvcache as kv
from benchmarks import ggml
from benchmarks.harness import Table, in_turns, normal, times
from kvcache.tensors.formats.table import FORMATS

SIZES = {"2 MiB": (512, 8, 128), "64 MiB": (16_384, 8, 128)}
HEADER = ["format", "floats", "kvcache, GB/s", "ggml, GB/s", "ratio"]


def bandwidth() -> Table:
    table = Table(
        "Memory bandwidth",
        "One thread on 512 MiB, with NumPy. It is the limit for whatever does not fit the "
        "processor's caches: a long context is read once for each token.",
        ["work", "GB/s"],
    )
    source, copy = np.ones((2, 1 << 27), np.int32)
    read, copied = in_turns(source.max, functools.partial(np.copyto, copy, source))
    table.add("read", f"{source.nbytes / read / 1e9:.1f}")
    table.add("copy", f"{source.nbytes / copied / 1e9:.1f}")
    return table


def quantise() -> Table:
    method = (
        "Beside the routine that llama.cpp writes its cache with. Ours also checks every value."
    )
    return _compare(Table("Quantising", method, HEADER), True)


def dequantise() -> Table:
    method = "Beside ggml's fastest routine for the format. Speeds count the float32 side."
    return _compare(Table("Dequantising", method, HEADER), False)


def _compare(table, packing):
    for name in [name for name in FORMATS if name != "f32"]:
        for size, shape in SIZES.items():
            floats = normal(*shape)
            packed = kv.quantize(floats, name)
            source, out = (floats, packed) if packing else (packed, floats)
            calls = [
                functools.partial(kv.quantize if packing else kv.dequantize, source, name, out=out)
            ]
            if name in ggml.TYPES:
                calls.append((ggml.quantizer if packing else ggml.dequantizer)(name, source, out))
            seconds = in_turns(*calls, seconds=0.4)
            speeds = [f"{floats.nbytes / time / 1e9:.1f}" for time in seconds]
            ratio = [times(seconds[1] / seconds[0])] if seconds[1:] else ["", ""]
            table.add(name, size, *speeds, *ratio)
    return table
