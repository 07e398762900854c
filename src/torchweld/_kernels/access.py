"""Reading and writing a tensor along the axis that a kernel's vectors follow."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from .._codegen.memory import Pointer, Span
from .._codegen.values import Number, Value, iota, smaller, unify
from .._runtime.memory import CACHE_LINE


class Access(enum.Enum):
    CONTIGUOUS = enum.auto()
    BROADCAST = enum.auto()
    STRIDED = enum.auto()

    @staticmethod
    def of(stride: int) -> Access:
        return Access.BROADCAST if stride == 0 else Access.CONTIGUOUS if stride == 1 else Access.STRIDED

    def offsets(self, stride: Value, span: Span) -> Number:
        if self is Access.BROADCAST:
            return 0
        positions = unify(span.start)[0] if span.lanes == 1 else iota(span.lanes) + span.start
        return positions if self is Access.CONTIGUOUS else positions * stride

    def load(self, row: Pointer, stride: Value, span: Span) -> Value:
        if self is Access.STRIDED:
            return (row + stride * span.start).gather(unify(self.offsets(stride, Span(0, span.lanes)))[0], span.mask)
        return row[0 if self is Access.BROADCAST else span]

    def store(self, row: Pointer, stride: Value, span: Span, value: Value) -> None:
        if self is Access.STRIDED and span.lanes > 1:
            (row + stride * span.start).scatter(iota(span.lanes) * stride, value, span.mask)
        else:
            row[span if span.lanes > 1 else stride * span.start] = value


def prefetch_run(start: Pointer, count: int) -> None:
    for at in range(0, count, CACHE_LINE // start.dtype.itemsize):
        (start + at).prefetch()


def unravel(index: Value, sizes: Sequence[Value]) -> list[Value]:
    """The coordinates of a flat index, outermost first."""
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)]


def offset_of(coordinates: Sequence[Number], strides: Sequence[Value]) -> Value:
    return unify(sum(stride * coordinate for coordinate, stride in zip(coordinates, strides, strict=True)))[0]


def share(total: Number, parts: Value, index: Value) -> tuple[Value, Value]:
    """Where one of several even parts of a range starts and stops."""
    return index * total // parts, (index + 1) * total // parts


def share_of_band(band: Pointer, pixels: Number, each: Number, parts: Value, index: Value) -> tuple[Value, Value]:
    """As `share`, of a `BAND` of these pixels, in units of so many pixels each."""
    start = band[0] // each
    first, stop = share(smaller(band[1], pixels) // each - start, parts, index)
    return start + first, start + stop


def padded(values: Sequence[int], length: int, filler: int) -> tuple[int, ...]:
    """Lengthened at the front, for a kernel with a fixed number of axes."""
    return (filler,) * (length - len(values)) + tuple(values)


def four_axes(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """The batch's value and three for space, from those of (batch, *space, channel)."""
    return values[0], *padded(values[1:-1], 3, filler)
