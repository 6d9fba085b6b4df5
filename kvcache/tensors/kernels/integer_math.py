"""The x86 instructions behind integer products. Other processors multiply floats instead."""

from collections.abc import Sequence

from llvmlite import ir

from kvcache.tensors.kernels.simd import I8, I16, I32, I64, LANES, Value, call, constant, target
from kvcache.tensors.kernels.vector_math import join


def has_integer_products() -> bool:
    return ("avx2" if target.lanes == LANES else "avx512bw") in target.features


def dot_pairs(a: Value, b: Value) -> Value:
    """`a[2i] × b[2i] + a[2i + 1] × b[2i + 1]` as int32, with `a` and `b` read as int16.

    Where there is VNNI, LLVM makes one instruction of this and the addition that follows.
    """
    name = "avx2.pmadd.wd" if target.lanes == LANES else "avx512.pmaddw.d.512"
    return call(f"llvm.x86.{name}", a.view(I32).ir.type, a.view(I16), b.view(I16))


def even_and_odd_bytes(x: Value) -> list[Value]:
    """The signed bytes at the even places of `x`, and those at the odd ones, as int16."""
    name = "avx2.pmadd.ub.sw" if target.lanes == LANES else "avx512.pmaddubs.w.512"
    words = x.view(I16)
    # Multiplying by 1 and 0 and adding each two is one instruction. Shifting would take two.
    even = call(f"llvm.x86.{name}", words.ir.type, constant([1, 0] * words.lanes, I8), x.view(I8))
    return [even, words.shifted_right(8)]


def levels_of(levels: Sequence[int], x: Value) -> Value:
    """For each byte of `x`, the one of 16 `levels` that its low four bits name."""
    name = "avx2.pshuf.b" if target.lanes == LANES else "avx512.pshuf.b.512"
    table = constant(list(levels) * (target.lanes // 4), I8)
    return call(f"llvm.x86.{name}", table.ir.type, table, x.view(I8) & 15)


def interleave(a: Value, b: Value) -> list[Value]:
    """Lanes of `a` and `b` in turns: from the first half of each 16 bytes, then from the second."""
    count = a.lanes * 16 // a.view(I8).lanes
    firsts = [at for at in range(a.lanes) if at % count < count // 2]
    return [
        a.pick((at + half + other for at in firsts for other in (0, a.lanes)), b)
        for half in (0, count // 2)
    ]


def interleave_words(a: Value, b: Value) -> Value:
    """Eight int16 of `a` and eight of `b` in turns, in two shuffles where LLVM takes three."""
    a, b = (in_order(join([x, x]).view(I64)) for x in (a, b))  # a load does this for nothing
    halves = in_order(a.pick((0, 4, 3, 7), b)).view(I16)
    return halves.pick(first + at for first in (0, 8) for at in (0, 4, 1, 5, 2, 6, 3, 7))


def in_order(x: Value) -> Value:
    """`x`, worked out here. LLVM would regroup integer sums, and then run out of registers.

    This is a piece of assembly with no instructions, which LLVM can neither move nor look through.
    """
    nothing = ir.InlineAsm(ir.FunctionType(x.ir.type, [x.ir.type]), "", "=v,0", side_effect=True)
    return Value(target.builder.call(nothing, [x.ir]))
