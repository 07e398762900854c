"""A kernel with its arguments, and the words that carry those to native code."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from .._codegen.function import current
from .._codegen.memory import Pointer
from .._codegen.values import Value
from .views import Buffer, View

# A kernel's arguments are nested tuples, used on both sides: a plan fills them with ints, floats and Views,
# and the kernel gets the same tuples with int64 Values, float32 Values and Pointers.
Int: TypeAlias = Any
Float: TypeAlias = Any
Memory: TypeAlias = Any

# A pointer's word holds a slot above these bits and a byte offset in them. Each call supplies the slots' addresses.
OFFSET_BITS = 48
ABSOLUTE_SLOT, ARENA_SLOT, FAULT_SLOT = range(3)

# A kernel writes a one here when it meets an index out of range, or a number that its format cannot hold.
FAULT = View(Buffer(8, external=True), torch.int64, (), ())


class Kernel(Hashable, Protocol):
    """A frozen dataclass of what the code is specialised on. It never allocates and never starts threads."""

    def emit(self, args: Any, task: Value, scratch: Pointer) -> None:
        """Writes the code for one task. Tasks write to separate places, and may run in any order on any thread."""


class Launch(NamedTuple):
    kernel: Kernel
    args: tuple[Any, ...]
    tasks: int
    scratch_bytes: int = 0


def flatten(args: Any, words: list[int | View]) -> Hashable:
    """Appends the arguments' words, and gives their layout."""
    kind = type(args)
    if kind is View:
        words.append(args)
        return args.dtype
    if kind is float:
        words.append(struct.unpack("q", struct.pack("d", args))[0])
        return float
    if kind is int or kind is bool:
        words.append(args)
        return int
    return None if args is None else (kind, *[flatten(item, words) for item in args])


def _unflatten(layout: Any, words: Iterator[Value], pointer: Callable[[Value, torch.dtype], Pointer]) -> Any:
    if isinstance(layout, torch.dtype):
        return pointer(next(words), layout)
    if layout is float:
        return next(words).bits_as(torch.float64).to(torch.float32)
    if layout is int:
        return next(words)
    if layout is None:
        return None
    kind, *children = layout
    items = [_unflatten(child, words, pointer) for child in children]
    return kind(items) if kind in (tuple, list) else kind(*items)


@dataclass(frozen=True)
class Entry:
    """The routine that reads a launch's words and runs one task of its kernel."""

    kernel: Kernel
    layout: Hashable
    signature = (torch.int64, torch.int64, int, torch.uint8)

    def emit(self, words: Pointer, slots: Pointer, task: Value, scratch: Pointer) -> None:
        def pointer(word: Value, dtype: torch.dtype) -> Pointer:
            return Pointer.at(slots[word >> OFFSET_BITS] + (word & ((1 << OFFSET_BITS) - 1)), dtype)

        current().fault_flag = Pointer.at(slots[FAULT_SLOT], torch.int64).ref
        loads = (words[position] for position in range(1 << 20))
        self.kernel.emit(_unflatten(self.layout, loads, pointer), task, scratch)
