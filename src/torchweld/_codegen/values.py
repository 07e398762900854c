"""Scalars and vectors with Python's operators. A scalar that meets a vector is spread over its lanes."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from .function import current

# bfloat16 travels as its bits, since most CPUs can only widen and narrow it.
_LLVM_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "i16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}
_UNSIGNED = (torch.uint8, torch.bool)
_MANGLED = {"double": "f64", "float": "f32", "half": "f16"}

Number: TypeAlias = "Value | int | float"


def llvm_type(dtype: torch.dtype, lanes: int = 1) -> str:
    return _LLVM_TYPES[dtype] if lanes == 1 else f"<{lanes} x {_LLVM_TYPES[dtype]}>"


def _arithmetic(floating: str, integer: str, swap: bool = False) -> Callable[[Value, Number], Value]:
    def operator(self: Value, other: Number) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        name = floating if a.dtype.is_floating_point else integer
        if a.dtype in _UNSIGNED:
            name = {"sdiv": "udiv", "srem": "urem", "ashr": "lshr"}.get(name, name)
        return a.derive(f"{name} {a}, {b.ref}")

    return operator


def _comparison(floating: str, integer: str) -> Callable[[Value, Number], Value]:
    def operator(self: Value, other: Number) -> Value:
        a, b = unify(self, other)
        sign = "" if integer in ("eq", "ne") else "u" if a.dtype in _UNSIGNED else "s"
        test = f"fcmp {floating}" if a.dtype.is_floating_point else f"icmp {sign}{integer}"
        return a.derive(f"{test} {a}, {b.ref}", torch.bool)

    return operator


class Value:
    """One SSA value. `//` and `%` truncate, as in C."""

    __slots__ = ("dtype", "lanes", "ref")

    def __init__(self, ref: str, dtype: torch.dtype, lanes: int = 1) -> None:
        self.ref, self.dtype, self.lanes = ref, dtype, lanes

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as it is spelt in an intrinsic's name."""
        scalar = _LLVM_TYPES[self.dtype]
        return ("" if self.lanes == 1 else f"v{self.lanes}") + _MANGLED.get(scalar, scalar)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only at run time: use when() or where()")

    def derive(self, instruction: str, dtype: torch.dtype | None = None, lanes: int | None = None) -> Value:
        return Value(current().assign(instruction), dtype or self.dtype, lanes or self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "sdiv"), _arithmetic("frem", "srem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _comparison("olt", "lt"), _comparison("ole", "le")
    __gt__, __ge__ = _comparison("ogt", "gt"), _comparison("oge", "ge")
    eq, ne = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> Value:
        return self.derive(f"fneg {self}") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.dtype.is_floating_point else where(self < 0, -self, self)

    def __getitem__(self, lane: int) -> Value:
        return self.derive(f"extractelement {self}, i32 {lane}", lanes=1)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        first = self.derive(f"insertelement {llvm_type(self.dtype, lanes)} poison, {self}, i32 0", lanes=lanes)
        return shuffle(first, first, [0] * lanes)

    def bits_as(self, dtype: torch.dtype) -> Value:
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.derive(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes)

    def to(self, dtype: torch.dtype) -> Value:
        """Converts as torch does."""
        source = self.dtype
        if source == dtype:
            return self
        if source == torch.bfloat16:
            return (
                (self.derive(f"zext {self} to {llvm_type(torch.int32, self.lanes)}", torch.int32) << 16)
                .bits_as(torch.float32)
                .to(dtype)
            )
        if dtype == torch.bfloat16:
            return _round_to_bfloat16(self.to(torch.float32))
        if {source, dtype} == {torch.float16, torch.float64}:  # x86 has no one instruction for it
            return self.to(torch.float32).to(dtype)
        if dtype == torch.bool:
            return self.ne(0)
        if source.is_floating_point and not dtype.is_floating_point:
            return _truncate_to_integer(self, dtype)
        if source.is_floating_point:
            cast = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        elif dtype.is_floating_point:
            cast = "uitofp" if source in _UNSIGNED else "sitofp"
        elif source == torch.bool or dtype.itemsize > source.itemsize:
            cast = "zext" if source in _UNSIGNED else "sext"
        else:
            cast = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        return self.derive(f"{cast} {self} to {llvm_type(dtype, self.lanes)}", dtype)


def _round_to_bfloat16(x: Value) -> Value:
    bits = x.bits_as(torch.int32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(x.ne(x), 0x7FC0, nearest_even).to(torch.int16).bits_as(torch.bfloat16)


def _truncate_to_integer(x: Value, dtype: torch.dtype) -> Value:
    # Out of range, LLVM's result is poison, which could defeat a later bounds check.
    # Eager gives what the CPU does: Arm saturates, and x86 gives the least integer.
    wide = torch.int64 if dtype == torch.int64 else torch.int32
    x = x.to(torch.float32) if x.dtype == torch.float16 else x
    if current().runs_on_arm:
        result = constant(0, wide, x.lanes)
        saturated = call_named(f"llvm.fptosi.sat.{result.suffix}.{x.suffix}", result.type, str(x))
        return Value(saturated, wide, x.lanes).to(dtype)
    least = torch.iinfo(wide).min
    return where(abs(x) < -least, whole(x, wide), least).to(dtype)


def whole(x: Value, dtype: torch.dtype = torch.int32) -> Value:
    """A float as an integer, with no range check: out of range, any value may come."""
    cast = x.derive(f"fptosi {x} to {llvm_type(dtype, x.lanes)}", dtype)
    return cast.derive(f"freeze {cast}")


def _literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        half = 1 << (8 * dtype.itemsize - 1)
        return str((int(number) + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        exact = float(np.float32(number)) if dtype == torch.float32 else float(number)
    return "0x" + struct.pack(">d", exact).hex()


def constant(number: float, dtype: torch.dtype = torch.int64, lanes: int = 1) -> Value:
    if dtype in (torch.float16, torch.bfloat16):
        return constant(number, torch.float32, lanes).to(dtype)
    literal = _literal(number, dtype)
    return Value(literal if lanes == 1 else f"splat ({_LLVM_TYPES[dtype]} {literal})", dtype, lanes)


def constants(numbers: Sequence[float], dtype: torch.dtype) -> Value:
    return Value(f"<{', '.join(str(constant(n, dtype)) for n in numbers)}>", dtype, len(numbers))


@functools.lru_cache(maxsize=1024)
def _integers(numbers: tuple[int, ...], dtype: torch.dtype) -> Value:
    return constants(numbers, dtype)


def iota(lanes: int, dtype: torch.dtype = torch.int64) -> Value:
    return _integers(tuple(range(lanes)), dtype)


def unify(*numbers: Number) -> list[Value]:
    """The numbers at one dtype and width. Python numbers take the others' dtype, or int64."""
    values = [n for n in numbers if isinstance(n, Value)]
    dtype, lanes = values[0].dtype if values else torch.int64, 1
    for value in values:
        if value.dtype is not dtype:
            raise TypeError(f"mixed dtypes in a kernel: {[value.dtype for value in values]}")
        if value.lanes > lanes:
            lanes = value.lanes
    return [n.spread(lanes) if isinstance(n, Value) else constant(n, dtype, lanes) for n in numbers]


def where(condition: Value, if_true: Number, if_false: Number) -> Value:
    a, b = unify(if_true, if_false)
    lanes = max(a.lanes, condition.lanes)
    a, b = a.spread(lanes), b.spread(lanes)
    return a.derive(f"select {condition}, {a}, {b}")


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Lanes picked from `a` followed by `b`."""
    return a.derive(f"shufflevector {a}, {b}, {_integers(tuple(picks), torch.int32)}", lanes=len(picks))


def call_named(name: str, result: str, *arguments: str) -> str:
    """Calls an intrinsic or a C function. Each argument is its type, a space and its name."""
    types = ", ".join(a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
    current().declarations[name] = f"declare {result} @{name}({types})"
    call = f"call {result} @{name}({', '.join(arguments)})"
    if result != "void":
        return current().assign(call)
    current().emit(call)
    return ""


def intrinsic(name: str, *numbers: Number) -> Value:
    """An LLVM intrinsic whose operands and result share one type."""
    values = unify(*numbers)
    first = values[0]
    return Value(call_named(f"llvm.{name}.{first.suffix}", first.type, *map(str, values)), first.dtype, first.lanes)


def fma(a: Number, b: Number, c: Number) -> Value:
    return intrinsic("fma", a, b, c)


def larger(a: Number, b: Number) -> Value:
    """One instruction. If either is NaN, gives `b`."""
    a, b = unify(a, b)
    return where(a > b, a, b)


def smaller(a: Number, b: Number) -> Value:
    """One instruction. If either is NaN, gives `b`."""
    a, b = unify(a, b)
    return where(a < b, a, b)


def any_lane(condition: Value) -> Value:
    if condition.lanes == 1:
        return condition
    return Value(call_named(f"llvm.vector.reduce.or.{condition.suffix}", "i1", str(condition)), torch.bool)


def count_lanes(condition: Value) -> Value:
    """In how many lanes of a vector it holds."""
    bits = current().assign(f"bitcast {condition} to i{condition.lanes}")
    return intrinsic("ctpop", Value(current().assign(f"zext i{condition.lanes} {bits} to i32"), torch.int32))


def nearest_integer(x: Value) -> Value:
    """Rounds to even, as int32. NaN gives any number."""
    result = constant(0, torch.int32, x.lanes)
    return Value(call_named(f"llvm.lrint.{result.suffix}.{x.suffix}", result.type, str(x)), torch.int32, x.lanes)


def nearest_byte(x: Value) -> Value:
    """Rounds to even and saturates at 0 and 255. NaN gives any byte."""
    # Past int32, Arm gives 0x7FFFFFFF and x86 0x80000000, which as unsigned numbers both saturate.
    return intrinsic("umin", nearest_integer(larger(x, 0.0)), 255).to(torch.uint8)


def joined(vectors: Sequence[Value]) -> Value:
    """One after another, as one wide vector."""
    lanes, wide = vectors[0].lanes, vectors[0]
    for vector in vectors[1:]:
        as_wide = shuffle(vector, vector, [at % lanes for at in range(wide.lanes)])
        wide = shuffle(wide, as_wide, range(wide.lanes + lanes))
    return wide


def split(wide: Value, lanes: int) -> list[Value]:
    return [shuffle(wide, wide, range(at, at + lanes)) for at in range(0, wide.lanes, lanes)]


def side_by_side(function: Callable[[Value], Value], vectors: Sequence[Value]) -> list[Value]:
    """The function of each vector, as one wide vector. LLVM then interleaves their chains of dependent instructions."""
    return split(function(joined(vectors)), vectors[0].lanes)


def fold_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Combines all lanes into one scalar, as a tree."""
    while vector.lanes > 2:
        half = vector.lanes // 2
        vector = combine(shuffle(vector, vector, range(half)), shuffle(vector, vector, range(half, 2 * half)))
    return combine(vector[0], vector[1]) if vector.lanes == 2 else vector
