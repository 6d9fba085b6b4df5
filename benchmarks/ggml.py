"""Through ctypes: the ggml that llama-cpp-python built for this processor, and ik_llama.cpp's."""

import ctypes as c
import functools
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.harness import MissingPeer

TYPES = {
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
}
POINTER, SIZE = c.c_void_p, c.c_int64


class _Memory(c.Structure):
    _fields_ = (("size", c.c_size_t), ("buffer", POINTER), ("no_alloc", c.c_bool))


@functools.cache
def _libraries() -> list[c.CDLL]:
    spec = find_spec("llama_cpp")
    if spec is None:
        raise MissingPeer("llama-cpp-python")
    folder = Path(spec.origin).parent / "lib"
    paths = [min(folder.glob(f"*ggml-{part}.*")) for part in ("base", "cpu")]
    libraries = [c.CDLL(str(path), c.RTLD_GLOBAL) for path in paths]
    libraries[1].ggml_cpu_init()
    return libraries


@functools.cache
def _ik_libraries() -> list[c.CDLL]:
    if not (path := os.environ.get("IK_LLAMA_GGML")):
        raise MissingPeer("ik_llama.cpp (set IK_LLAMA_GGML to the path of its libggml)")
    # Its functions have the names of llama.cpp's, which may be loaded too.
    return [c.CDLL(path, getattr(os, "RTLD_DEEPBIND", 0))]


def _function(name: str, *argument_types: type, ik: bool = False):
    library = next(
        each for each in (_ik_libraries() if ik else _libraries()) if hasattr(each, name)
    )
    return c.CFUNCTYPE(POINTER, *argument_types)((name, library))


def _row_routine(name: str, source: np.ndarray, out: np.ndarray, count: int):
    routine = _function(name, POINTER, POINTER, SIZE)
    return functools.partial(routine, source.ctypes.data, out.ctypes.data, count)


def quantizer(name: str, values: np.ndarray, out: np.ndarray):
    """A call to the routine that llama.cpp writes its cache with."""
    routine = f"ggml_cpu_fp32_to_{name.replace('f16', 'fp16') if name == 'f16' else name}"
    return _row_routine(
        routine if "f16" in name else f"quantize_row_{name}", values, out, values.size
    )


def reference_bytes(name: str, values: np.ndarray, row_bytes: int) -> np.ndarray:
    """What the routine that defines the format makes of rows of values."""
    out = np.zeros((len(values), row_bytes), np.uint8)
    _row_routine(f"quantize_row_{name}_ref", values, out, values.size)()
    return out


def dequantizer(name: str, packed: np.ndarray, out: np.ndarray):
    """A call to ggml's fastest routine for unpacking the format."""
    routines = {"f16": "ggml_cpu_fp16_to_fp32", "bf16": "ggml_cpu_bf16_to_fp32"}
    return _row_routine(routines.get(name, f"dequantize_row_{name}"), packed, out, out.size)


class FlashAttention:
    """One query, [heads, dim], on packed keys and values, each [kv_heads, tokens, row bytes]."""

    def __init__(
        self, name: str, query: np.ndarray, keys: np.ndarray, values: np.ndarray, ik: bool = False
    ) -> None:
        dim, function = query.shape[-1], functools.partial(_function, ik=ik)
        memory = _Memory(keys.nbytes + values.nbytes + (1 << 33), None, False)
        self._context, self._free = (
            function("ggml_init", _Memory)(memory),
            function("ggml_free", POINTER),
        )
        data_of = function("ggml_get_data", POINTER)

        def tensor(kind: str, array: np.ndarray, width: int = dim) -> int:
            make = function("ggml_new_tensor_3d", POINTER, c.c_int, SIZE, SIZE, SIZE)
            made = make(self._context, TYPES[kind], width, array.shape[1], array.shape[0])
            array = np.ascontiguousarray(array)
            c.memmove(data_of(made), array.ctypes.data, array.nbytes)
            return made

        operands = tensor("f32", query[:, None]), tensor(name, keys), tensor(name, values)
        tokens = keys.shape[1]  # ik_llama.cpp's fast path needs a mask, padded to 16 queries
        mask = tensor("f16", np.zeros((1, 16, tokens), np.float16), tokens) if ik else None
        attend = function("ggml_flash_attn_ext", *[POINTER] * 5, *[c.c_float] * 3)
        result = attend(self._context, *operands, mask, dim**-0.5, 0, 0)
        self._graph = function("ggml_new_graph", POINTER)(self._context)
        function("ggml_build_forward_expand", POINTER, POINTER)(self._graph, result)
        self._compute = function("ggml_graph_compute_with_ctx", POINTER, POINTER, c.c_int)
        self._out = np.ctypeslib.as_array(
            c.cast(data_of(result), c.POINTER(c.c_float)), query.shape
        )

    def __call__(self) -> np.ndarray:
        self._compute(self._context, self._graph, 1)
        return self._out

    def close(self) -> None:
        self._free(self._context)
