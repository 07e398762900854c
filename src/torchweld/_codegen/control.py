"""Loops, branches and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from .function import current
from .memory import Pointer, Span, Variable
from .values import Number, Value, any_lane, call_named, iota, smaller, unify


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    function = current()
    head, body, after = function.fresh(), function.fresh(), function.fresh()
    function.emit(f"br label {head}")
    function.start_block(head)
    function.emit(f"br {condition()}, label {body}, label {after}")
    function.start_block(body)
    yield
    function.emit(f"br label {head}")
    function.start_block(after)


@contextmanager
def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """Like `range`, for a positive step."""
    counter = Variable(start)
    with repeat_while(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index.derive(f"add nsw {index}, {unify(step)[0].ref}")


@contextmanager
def blocks(start: Number, stop: Number, size: Number) -> Iterator[tuple[Value, Value]]:
    """Cuts a range into blocks. Gives each one's start and length; the last may be short."""
    with loop(start, stop, size) as first:
        yield first, smaller(size, stop - first)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    function = current()
    body, after = function.fresh(), function.fresh()
    function.emit(f"br {condition}, label {body}, label {after}")
    function.start_block(body)
    yield
    function.emit(f"br label {after}")
    function.start_block(after)


def fault_if(condition: Value, mask: Value | None) -> None:
    """Voids the call if the condition holds in any lane that exists."""
    with when(any_lane(condition if mask is None else condition & mask)):
        Pointer(current().fault_flag, torch.int64)[0] = 1


def lanes() -> int:
    """How many 32-bit values a vector of the current instruction set holds."""
    return current().isa.lanes


def partial_span(start: Number, count: Value) -> Span:
    """A span of which the first `count` lanes exist."""
    return Span(start, lanes(), iota(lanes(), torch.int32) < smaller(count, lanes()).to(torch.int32))


def spans(start: Number, stop: Value) -> Iterator[Span]:
    """Walks a range in vectors. The caller's body is emitted twice: for whole vectors, and for the masked tail."""
    tail = stop - ((stop - start) & (lanes() - 1))
    with loop(start, tail, lanes()) as index:
        yield Span(index, lanes())
    with when(tail < stop):
        yield partial_span(tail, stop - tail)


def span_groups(width: Value, count: int) -> Iterator[list[Span]]:
    """Walks a row `count` vectors at a time, and what is left one by one."""
    grouped = width & -(count * lanes()) if count > 1 else 0
    if count > 1:
        with loop(0, grouped, count * lanes()) as start:
            yield [Span(start + at * lanes(), lanes()) for at in range(count)]
    yield from ([span] for span in spans(grouped, width))


def _typed(arguments: tuple[Number | Pointer, ...]) -> list[str]:
    return [str(a if isinstance(a, Pointer) else unify(a)[0]) for a in arguments]


def call_address(address: Value, *arguments: Number | Pointer) -> None:
    """Calls another generated function."""
    current().emit(f"call void {Pointer.at(address, torch.uint8).ref}({', '.join(_typed(arguments))})")


def call_c(name: str, *arguments: Number | Pointer) -> Value:
    """Calls a C function of this process that returns an int, or nothing."""
    return Value(call_named(name, "i32", *_typed(arguments)), torch.int32).to(torch.int64)


def pause() -> None:
    """Tells the core that this is a wait loop."""
    if current().runs_on_arm:
        call_named("llvm.aarch64.isb", "void", "i32 15")  # most cores take `yield` as a no-op
    elif not current().portable:
        call_named("llvm.x86.sse2.pause", "void")
