"""Typed pointers, and the variables that LLVM keeps in registers."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .function import current
from .values import Number, Value, call_named, constant, llvm_type, unify


@dataclass(frozen=True)
class Span:
    """`lanes` neighbouring elements from `start`. At the end of a row, `mask` holds those that exist."""

    start: Number
    lanes: int
    mask: Value | None = None


SCALAR = Span(0, 1)


class Pointer:
    """Arithmetic counts elements of `dtype`."""

    __slots__ = ("dtype", "ref")

    def __init__(self, ref: str, dtype: torch.dtype) -> None:
        self.ref, self.dtype = ref, dtype

    @staticmethod
    def at(address: Value, dtype: torch.dtype) -> Pointer:
        return Pointer(current().assign(f"inttoptr {address} to ptr"), dtype)

    @property
    def address(self) -> Value:
        return Value(current().assign(f"ptrtoint {self} to i64"), torch.int64)

    @property
    def _stored(self) -> torch.dtype:
        return torch.uint8 if self.dtype == torch.bool else self.dtype

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.ref, dtype)

    def __add__(self, offset: Number) -> Pointer:
        (index,) = unify(offset)
        return Pointer(current().assign(f"getelementptr {llvm_type(self._stored)}, {self}, {index}"), self.dtype)

    def __getitem__(self, where: Number | Span) -> Value:
        """Loads one element or a span. Lanes outside the mask are zero."""
        span = where if isinstance(where, Span) else Span(where, 1)
        zero, source = constant(0, self._bits, span.lanes), self + span.start
        if span.mask is None:
            ref = current().assign(f"load {zero.type}, {source}, align 1")
        else:
            ref = call_named(f"llvm.masked.load.{zero.suffix}.p0", zero.type, str(source), str(span.mask), str(zero))
        return self._from_bits(Value(ref, self._bits, span.lanes))

    def __setitem__(self, where: Number | Span, number: Number) -> None:
        """Converts to the pointer's dtype and stores."""
        span = where if isinstance(where, Span) else Span(where, 1)
        value, target = self._to_bits(number).spread(span.lanes), self + span.start
        if span.mask is None:
            current().emit(f"store {value}, {target}, align 1")
        else:
            call_named(f"llvm.masked.store.{value.suffix}.p0", "void", str(value), str(target), str(span.mask))

    def stream(self, vector: Value) -> None:
        """Stores an aligned vector past the caches. The atomic addition that ends every step makes it visible."""
        alignment = vector.lanes * self.dtype.itemsize
        current().emit(f"store {self._to_bits(vector)}, {self}, align {alignment}, !nontemporal !{{i32 1}}")

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """Loads the element at each lane's own offset."""
        if offsets.lanes == 1:
            return self[offsets]
        zero = constant(0, self._bits, offsets.lanes)
        name = f"llvm.masked.gather.{zero.suffix}.v{zero.lanes}p0"
        ref = call_named(name, zero.type, *self._places(offsets, mask), str(zero))
        return self._from_bits(Value(ref, self._bits, zero.lanes))

    def scatter(self, offsets: Value, number: Number, mask: Value | None = None) -> None:
        """Stores each lane at its own offset."""
        value = self._to_bits(number).spread(offsets.lanes)
        name = f"llvm.masked.scatter.{value.suffix}.v{value.lanes}p0"
        call_named(name, "void", str(value), *self._places(offsets, mask))

    def _places(self, offsets: Value, mask: Value | None) -> tuple[str, str]:
        places = current().assign(f"getelementptr {llvm_type(self._stored)}, {self}, {offsets}")
        active = constant(True, torch.bool, offsets.lanes) if mask is None else mask
        return f"<{offsets.lanes} x ptr> {places}", str(active)

    def _to_bits(self, number: Number) -> Value:
        value = number.to(self.dtype) if isinstance(number, Value) else constant(number, self.dtype)
        return value.to(self._stored).bits_as(self._bits)

    @property
    def _bits(self) -> torch.dtype:
        return torch.int16 if self.dtype in (torch.float16, torch.bfloat16) else self._stored

    def _from_bits(self, bits: Value) -> Value:
        return bits.to(torch.bool) if self.dtype == torch.bool else bits.bits_as(self.dtype)

    def prefetch(self, level: int = 2, write: bool = False) -> None:
        """Asks for this cache line in L1 or L2. Any address is safe."""
        call_named("llvm.prefetch.p0", "void", str(self), f"i32 {int(write)}", f"i32 {4 - level}", "i32 1")

    def fetch_add(self, amount: Number) -> Value:
        """Atomically adds to an int64 and gives the old value. Orders the memory around it."""
        return Value(current().assign(f"atomicrmw add {self}, {unify(amount)[0]} acq_rel"), torch.int64)

    def acquire(self) -> Value:
        """Reads an int64 that other threads write."""
        return Value(current().assign(f"load atomic i64, {self} acquire, align 8"), torch.int64)


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Number) -> None:
        (first,) = unify(initial)
        self._like = first
        self._slot = current().allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._like.derive(f"load {self._like.type}, ptr {self._slot}")

    @value.setter
    def value(self, number: Number) -> None:
        current().emit(f"store {unify(number, self._like)[0]}, ptr {self._slot}")


def stack_array(dtype: torch.dtype, count: int) -> Pointer:
    return Pointer(current().allocate(f"[{count * dtype.itemsize} x i8]"), dtype)
