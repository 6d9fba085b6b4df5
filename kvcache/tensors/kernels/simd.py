"""A small language for writing SIMD kernels as ordinary arithmetic.

A kernel is a Python function that runs once, at compile time. Its `Value`s stand for what the
machine will hold, and each operation on them emits one LLVM instruction. So a Python `for` is
unrolled and a Python `if` is decided while compiling; `loop` and `when` are their run-time twins.
Nothing is reordered or fused unless the kernel says `fma`, which keeps quantisers exact.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

LANES = 8
"""Floats in a vector, unless a kernel asks for more. LLVM splits one that is wider than a register.

Quantisers always use this many, so that their sums, and hence their bytes, are the same everywhere.
"""
MOST_LANES = 16

Kind: TypeAlias = Any
F16, F32 = ir.HalfType(), ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


@dataclass
class Target:
    """Where instructions go, and what the processor can do. numba compiles one kernel at a time."""

    builder: Any = None
    features: frozenset[str] = frozenset()

    @property
    def lanes(self) -> int:
        """Floats in the widest vector that is worth using."""
        return MOST_LANES if "avx512f" in self.features else LANES

    @property
    def registers(self) -> int:
        """How many such vectors the processor holds."""
        return 32 if "avx512f" in self.features else 16


target = Target()


def _operator(on_floats: str, on_ints: str, swap: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = _alike(other, self) if swap else _alike(self, other)
        emit = getattr(target.builder, on_floats if left.kind == F32 else on_ints)
        return Value(emit(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[..., Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = _alike(self, other)
        emit = target.builder.fcmp_ordered if left.kind == F32 else target.builder.icmp_signed
        return Value(emit(symbol, left.ir, right.ir))

    return apply


class Value:
    """A number, or a vector of them. A scalar that meets a vector is spread over its lanes."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.kind: Kind = value.type.element if is_vector else value.type
        self.lanes: int = value.type.count if is_vector else 0

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swap=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")  # of counts, never < 0
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known while compiling; use `when` or `where`")

    def __abs__(self) -> Value:
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def __getitem__(self, lane: Operand) -> Value:
        return Value(target.builder.extract_element(self.ir, _value(lane, I32).ir))

    def shifted_right(self, bits: int) -> Value:
        """`self >> bits`, but keeping the sign."""
        return Value(target.builder.ashr(self.ir, constant(bits, self.kind, self.lanes).ir))

    def to(self, kind: Kind, *, signed: bool = True) -> Value:
        """Convert each lane. Floats become integers by truncation."""
        if kind == self.kind:
            return self
        if F16 in (kind, self.kind):
            how = "fpext" if kind == F32 else "fptrunc"
        elif F32 in (kind, self.kind):
            how = "sitofp" if kind == F32 else "fptosi"
        else:
            how = "trunc" if kind.width < self.kind.width else "sext" if signed else "zext"
        return Value(getattr(target.builder, how)(self.ir, _type(kind, self.lanes)))

    def view(self, kind: Kind) -> Value:
        """The same bits, read as another kind."""
        lanes = self.lanes * _bits(self.kind) // _bits(kind)
        if _bits(self.kind) == 1:  # comparisons, as the bits of one integer
            lanes = 0
        return Value(target.builder.bitcast(self.ir, _type(kind, lanes)))

    def pick(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """A vector of the given lanes. Those past the end come from `other`, or are zero."""
        second = ir.Constant(self.ir.type, None) if other is None else other.ir
        order = [min(lane, 2 * self.lanes - 1) for lane in lanes]
        mask = ir.Constant(_type(I32, len(order)), order)
        return Value(target.builder.shuffle_vector(self.ir, second, mask))

    def replaced(self, lane: int, scalar: Value) -> Value:
        return Value(target.builder.insert_element(self.ir, scalar.ir, I32(lane)))

    def spread(self, lanes: int = LANES) -> Value:
        """A scalar in every lane of a vector."""
        return constant(0, self.kind, 1).replaced(0, self).pick([0] * lanes)


Operand: TypeAlias = Value | int | float

NEVER, ALWAYS = (Value(ir.IntType(1)(truth)) for truth in (0, 1))
"""Conditions that are known while compiling."""


class Pointer:
    """An address. Offsets count elements of its kind; `shape` is that of the array passed in."""

    def __init__(self, address: Any, kind: Kind, shape: tuple[Value, ...] = ()) -> None:
        self.ir = target.builder.bitcast(address, kind.as_pointer())
        self.kind, self.shape = kind, shape

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(target.builder.gep(self.ir, [_value(offset, I64).ir]), self.kind)

    def __sub__(self, offset: int) -> Pointer:
        return self + -offset

    def __getitem__(self, offset: Operand) -> Value:
        return (self + offset).load(0)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        (self + offset).store(_value(value, self.kind))

    def cast(self, kind: Kind) -> Pointer:
        return Pointer(self.ir, kind)

    def load(self, lanes: int = LANES) -> Value:
        return Value(target.builder.load(self.cast(_type(self.kind, lanes)).ir, align=1))

    def store(self, value: Value) -> None:
        target.builder.store(value.ir, self.cast(value.ir.type).ir, align=1)

    def store_uncached(self, value: Value) -> None:
        """Store floats at a multiple of 16 bytes, without first reading their cache line."""
        hint = target.builder.module.add_metadata([I32(1)])
        for at in range(0, value.lanes, 4):
            four = value.pick(range(at, at + 4)).ir
            store = target.builder.store(four, (self + at).cast(four.type).ir, align=16)
            store.set_metadata("nontemporal", hint)

    def prefetch(self) -> None:
        """Ask for this cache line ahead of its use. Any address is safe."""
        hints = (constant(hint, I32) for hint in (0, 3, 1))  # to read; keep near; data
        call("llvm.prefetch.p0", ir.VoidType(), Value(self.cast(I8).ir), *hints)

    def aligned(self) -> Pointer:
        """The first start of a 64-byte cache line at or after this address."""
        address = (Value(target.builder.ptrtoint(self.ir, I64)) + 63) & -64
        return Pointer(target.builder.inttoptr(address.ir, self.ir.type), self.kind)


class Variable:
    """A value that changes from one turn of a `loop` to the next. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        with target.builder.goto_entry_block():
            self._slot = target.builder.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(target.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        target.builder.store(new.ir, self._slot)


def temporary(count: int, kind: Kind = F32) -> Pointer:
    """Room for `count` numbers, until the kernel returns."""
    with target.builder.goto_entry_block():
        slot = target.builder.alloca(kind, count)
    slot.align = 64
    return Pointer(slot, kind)


def constant(number: float | list[int] | list[float], kind: Kind = F32, lanes: int = 0) -> Value:
    """A scalar, a scalar in each of `lanes` lanes, or a vector from a list."""
    if isinstance(number, list):
        return Value(ir.Constant(_type(kind, len(number)), number))
    return constant([number] * lanes, kind) if lanes else Value(ir.Constant(kind, number))


def loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """`for i in loop(a, b)` runs its body at run time, as `range` would."""
    counter = Variable(_value(start, I64))
    for _ in _while(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def claim(counter: Pointer, count: Value) -> Iterator[Value]:
    """Loop over the numbers below `count`, each taken by one of the threads sharing `counter`."""
    item = Variable(count)

    def take_next() -> Value:
        item.value = Value(target.builder.atomic_rmw("add", counter.ir, I64(1), "monotonic"))
        return item.value < count

    for _ in _while(take_next):
        yield item.value


def _while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = target.builder
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(end)


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """Run the block only if the condition holds at run time."""
    with target.builder.if_then(condition.ir):
        yield


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """Choose lane by lane. At least one choice must be a `Value`."""
    first, second = _alike(yes, no)
    if condition.lanes and not first.lanes:
        first, second = first.spread(condition.lanes), second.spread(condition.lanes)
    return Value(target.builder.select(condition.ir, first.ir, second.ir))


def bits_of(word: Value, first: int, lanes: int) -> Value:
    """A condition whose lane `i` is bit `first + i` of an int32."""
    if "avx512f" in target.features:  # its conditions are bits already
        bits = (word >> first).to(ir.IntType(lanes)).ir
        return Value(target.builder.bitcast(bits, _type(ir.IntType(1), lanes)))
    own = constant([1 << first + lane for lane in range(lanes)], I32)
    return (word.spread(lanes) & own).equals(own)


def maximum(a: Value, b: Operand) -> Value:
    return where(a > b, a, b)


def minimum(a: Value, b: Operand) -> Value:
    return where(a < b, a, b)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, in one instruction where the processor has it."""
    a, b = _alike(a, b)
    a, c = _alike(a, c)
    a, b = _alike(a, b)
    return call(f"llvm.fmuladd.{f'v{a.lanes}' if a.lanes else ''}f32", a.ir.type, a, b, c)


def fence() -> None:
    """Let other threads see every store so far, uncached ones included."""
    target.builder.fence("seq_cst")


def call(name: str, result: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic."""
    module, values = target.builder.module, [argument.ir for argument in arguments]
    signature = ir.FunctionType(result, [value.type for value in values])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(target.builder.call(function, values))


def _type(kind: Kind, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


def _bits(kind: Kind) -> int:
    return 32 if kind == F32 else 16 if kind == F16 else int(kind.width)


def _value(operand: Operand, kind: Kind) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, kind)


def _alike(a: Operand, b: Operand) -> tuple[Value, Value]:
    kind = next(operand.kind for operand in (a, b) if isinstance(operand, Value))
    a, b = _value(a, kind), _value(b, kind)
    if a.lanes != b.lanes:
        return (a, b.spread(a.lanes)) if a.lanes else (a.spread(b.lanes), b)
    return a, b
