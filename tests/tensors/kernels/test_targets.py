"""Every kernel becomes machine code for other processors than the one that runs the tests."""

import functools

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from kvcache.tensors.formats import code_search, codec
from kvcache.tensors.formats.table import FORMATS
from kvcache.tensors.kernels import basis, calibrated, decode, means, merge, prefill, simd
from kvcache.tensors.kernels.packed import RowType

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {  # the triple, the processor, its features, and a register that only it has
    "aarch64": ("aarch64-unknown-linux-gnu", "neoverse-n1", {"aarch64"}, "v16.4s"),
    "AVX-512": (X86, "skylake-avx512", {"ssse3", "f16c", "avx2", "avx512f", "avx512bw"}, "%zmm"),
    "AVX2": (X86, "haswell", {"ssse3", "f16c", "avx2"}, "%ymm"),
}
KINDS = {"f": simd.F32, "b": simd.I8, "w": simd.I32, "i": simd.I64}


def kernels(format):
    """Each with its arguments: an array's kind and dimensions, or "s" for a float."""
    rows, block = RowType(format, 64), format.blocking(64)[0]
    attention = "f3 b3 b3 i1 {} s s f3 i1 f1"
    yield functools.partial(decode.decode, rows, rows, 4), attention.format("i2")
    yield functools.partial(decode.decode_shared, rows, rows, 4), attention.format("i2 i1")
    yield functools.partial(prefill.prefill, rows, rows), attention.format("i2")
    yield functools.partial(codec._encode, format, block), "f1 b1"
    yield functools.partial(codec._decode, format, block, not format.rotated), "b1 f1"
    if format.rotated:
        yield functools.partial(basis._rotate, format, 64, True), "f2"
    if format.name == "tq3":  # the calibrated kernels are alike for every format
        later = "i1 f3 f3 f3 " + attention.format("i2")
        yield functools.partial(calibrated._calibrated_decode, rows, rows, 3), later
        yield functools.partial(code_search.search, format, 64), "f3 b3 i1 w1 f3"
        yield functools.partial(means.centre, 64), "f3 i1 f3 f3"
    if format.name == "f16":
        yield merge.merge, "f3 i2 f1 f3 f3"


def emit(module, body, signature):
    kinds = signature.split()
    types = [simd.F32 if kind == "s" else KINDS[kind[0]].as_pointer() for kind in kinds]
    function_type = ir.FunctionType(ir.VoidType(), [*types, *[simd.I64] * 3])
    function = ir.Function(module, function_type, module.get_unique_name("kernel"))
    builder = simd.target.builder = ir.IRBuilder(function.append_basic_block())
    shape = tuple(map(simd.Value, function.args[-3:]))
    body(
        *(
            simd.Value(given)
            if kind == "s"
            else simd.Pointer(given, KINDS[kind[0]], shape[: int(kind[1])])
            for kind, given in zip(kinds, function.args, strict=False)
        )
    )
    builder.ret_void()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "tq4")) for name in FORMATS]
)
def test_the_kernels_compile_for(target, name, monkeypatch):
    triple, processor, features, register = TARGETS[target]
    monkeypatch.setattr(simd.target, "features", frozenset(features))
    module = ir.Module()
    module.triple = triple
    for body, signature in kernels(FORMATS[name]):
        emit(module, body, signature)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=1)
    assembly = machine.emit_assembly(parsed)
    assert register in assembly
    assert "\tcall" not in assembly and "\tbl\t" not in assembly  # numba links no helper library
