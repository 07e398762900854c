"""A kernel with its arguments, and the words that carry those to native code."""

from __future__ import annotations

import array
import struct
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from .._codegen.function import current
from .._codegen.isa import Isa
from .._codegen.jit import Code, Routine, code_of
from .._codegen.memory import Pointer
from .._codegen.values import Value
from .symbolic import Symbolic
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
    args: tuple[object, ...]
    tasks: int
    scratch_bytes: int = 0


class Flat(NamedTuple):
    """A launch's arguments as words. Each pointer is an offset into its buffer, which a program has yet to place."""

    entry: Code
    words: bytes
    symbolic: list[tuple[int, Symbolic]]  # the words that are left at zero
    pointers: list[int]  # which of the words
    buffers: list[Buffer]

    @staticmethod
    def of(entry: Code, words: list[Any], pointers: list[int], buffers: list[Buffer]) -> Flat:
        symbolic = [(at, word) for at, word in enumerate(words) if type(word) is Symbolic]
        for at, _ in symbolic:
            words[at] = 0
        return Flat(entry, array.array("q", words).tobytes(), symbolic, pointers, buffers)


class AddressTable(Buffer):
    """The addresses of routines that a kernel calls. They may still be compiling, so each program fills them in."""

    def __init__(self, codes: Iterable[Code]) -> None:
        self._codes = list(codes)
        self._addresses = np.zeros(len(self._codes), np.int64)
        super().__init__(0, torch.from_numpy(self._addresses))

    def fill(self) -> None:
        self._addresses[:] = [code.address() for code in self._codes]


def addresses_of(routines: Iterable[Routine], isa: Isa) -> View:
    codes = [code_of(routine, isa) for routine in routines]
    return View(AddressTable(codes), torch.int64, (len(codes),), (1,))


def flattened(launch: Launch, isa: Isa) -> Launch:
    """The launch with Flat arguments."""
    if type(launch.args) is Flat:
        return launch
    words: list[Any] = []
    pointers: list[int] = []
    entry = code_of(LaunchRoutine(launch.kernel, _flatten(launch.args, words, pointers)), isa)
    buffers = [words[at].buffer for at in pointers]
    for at in pointers:
        words[at] = words[at].offset * words[at].dtype.itemsize
    return Launch(launch.kernel, Flat.of(entry, words, pointers, buffers), launch.tasks, launch.scratch_bytes)


def _flatten(args: Any, words: list[int | View], pointers: list[int]) -> Hashable:
    """Appends the arguments' words, and gives their layout."""
    layout: list[Hashable] = [type(args)]
    for item in args:
        kind = type(item)
        if kind is Symbolic and type(item.example) is float:
            kind, item = float, float(item)
        if kind is int or kind is bool or kind is Symbolic:
            words.append(item)
            layout.append(int)
        elif kind is View:
            pointers.append(len(words))
            words.append(item)
            layout.append(item.dtype)
        elif kind is float:
            words.append(struct.unpack("q", struct.pack("d", item))[0])
            layout.append(float)
        else:
            layout.append(None if item is None else _flatten(item, words, pointers))
    return tuple(layout)


def pointer_of(word: Value, slots: Pointer, dtype: torch.dtype) -> Pointer:
    return Pointer.at(slots[word >> OFFSET_BITS] + (word & ((1 << OFFSET_BITS) - 1)), dtype)


def _unflatten(layout: Any, words: Iterator[Value], slots: Pointer) -> Any:
    if isinstance(layout, torch.dtype):
        return pointer_of(next(words), slots, layout)
    if layout is float:
        return next(words).bits_as(torch.float64).to(torch.float32)
    if layout is int:
        return next(words)
    if layout is None:
        return None
    kind, *children = layout
    items = [_unflatten(child, words, slots) for child in children]
    return kind(items) if kind in (tuple, list) else kind(*items)


@dataclass(frozen=True)
class LaunchRoutine:
    """The routine that reads a launch's words and runs one task of its kernel."""

    kernel: Kernel
    layout: Hashable
    signature = (torch.int64, torch.int64, int, torch.uint8, torch.int64)

    def emit(self, words: Pointer, slots: Pointer, task: Value, scratch: Pointer, step: Pointer) -> None:
        current().fault_flag = Pointer.at(slots[FAULT_SLOT], torch.int64).ref
        loads = (words[position] for position in range(1 << 20))
        self.kernel.emit(_unflatten(self.layout, loads, slots), task, scratch)
