"""Turn a function written in `simd` into a numba function, cached on disk.

A kernel is compiled once for each set of compile-time arguments, when it is first called. Its
name has a digest of the source, so no upgrade can leave an older kernel in use.
Importing this module does not import numba.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Hashable
from importlib import resources
from operator import attrgetter
from typing import Any, TypeAlias

from kvcache.errors import UnsupportedError
from kvcache.tensors.kernels import disk_cache, simd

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

    if numba.config.DISABLE_JIT:
        raise UnsupportedError(
            "NUMBA_DISABLE_JIT is set, but the kernels are machine code that numba has to compile; "
            "unset it"
        )
    global _emit
    _emit = _emit or _intrinsic()
    name = re.sub(r"\W+", "_", f"{body.__name__}{fixed}{_SOURCE_DIGEST}")
    _bodies[name] = functools.partial(body, *fixed)

    def run(*arguments: Any) -> Any:
        return _emit(name, arguments)

    run.__qualname__ = name  # numba names the cache files after it
    kernel: Compiled = numba.njit(nogil=True)(run)
    disk_cache.enable(kernel)
    return kernel


def _source_digest() -> str:
    """numba notices changes to this file only, but a kernel's code comes from two packages."""
    tensors, digest = resources.files("kvcache.tensors"), hashlib.sha256()
    for package in ("kernels", "formats"):
        for file in sorted((tensors / package).iterdir(), key=attrgetter("name")):
            digest.update(file.read_bytes() if file.name.endswith((".py", ".pyc")) else b"")
    return digest.hexdigest()[:16]


# Taken on import: after an upgrade, the files would no longer be the code that is running.
_SOURCE_DIGEST = _source_digest()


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
