"""Turn a function written in `simd` into a numba function, cached on disk.

A kernel is compiled once for each set of compile-time arguments, when it is first called.
Importing this module does not import numba.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeAlias

from kvcache.tensors.kernels import simd

Body: TypeAlias = Callable[..., simd.Value | None]
Compiled: TypeAlias = Callable[..., int]

_bodies: dict[str, Body] = {}
_emit: Any = None  # a global, since numba could not cache a function that had it in a closure


@functools.cache
def compiled(body: Body, *fixed: Hashable) -> Compiled:
    """The kernel `body(*fixed, ...)`, which runs without the GIL and returns an integer.

    C-contiguous arrays reach the body as `Pointer`s, integers as int64 and floats as float32.
    The `repr` of each fixed argument must tell it from every other.
    """
    import numba

    global _emit
    _emit = _emit or _intrinsic()
    name = re.sub(r"\W+", "_", f"{body.__name__}{fixed}").strip("_")
    key = f"{name} {_source_digest()}"
    _bodies[key] = functools.partial(body, *fixed)

    def run(*arguments: Any) -> Any:
        return _emit(key, arguments)

    run.__qualname__ = name  # its own cache files, which no other kernel's compiler can race for
    try:
        kernel: Compiled = numba.njit(nogil=True, cache=True)(run)
    except RuntimeError:  # no folder can be written, so each process compiles for itself
        kernel = numba.njit(nogil=True)(run)
    return kernel


@functools.cache
def _source_digest() -> str:
    """numba notices changes to this file only, but a kernel's code comes from two packages."""
    package = Path(__file__).parent.parent
    files = sorted([*package.glob("kernels/*.py"), *package.glob("formats/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _intrinsic() -> Any:
    from numba import types
    from numba.core import cgutils
    from numba.extending import intrinsic

    def wrap(context: Any, builder: Any, kind: Any, value: Any) -> simd.Pointer | simd.Value:
        if not isinstance(kind, types.Array):
            wanted = types.float32 if isinstance(kind, types.Float) else types.int64
            return simd.Value(context.cast(builder, value, kind, wanted))
        if kind.layout != "C":
            raise TypeError("kernels take C-contiguous arrays")
        array = context.make_array(kind)(context, builder, value)
        shape = tuple(map(simd.Value, cgutils.unpack_tuple(builder, array.shape)))
        return simd.Pointer(array.data, context.get_data_type(kind.dtype), shape)

    def emit(typing_context: Any, key: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            triple, _, features = context.codegen().magic_tuple()
            enabled = {name[1:] for name in features.split(",") if name.startswith("+")}
            simd.target.builder = builder
            simd.target.features = frozenset({triple.split("-")[0], *enabled})
            pairs = zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True)
            result = _bodies[key.literal_value](*(wrap(context, builder, *pair) for pair in pairs))
            return simd.I64(0) if result is None else result.to(simd.I64, signed=False).ir

        return types.int64(key, arguments), generate

    return intrinsic(prefer_literal=True)(emit)
