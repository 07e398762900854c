"""Max and average pooling, fixed or adaptive, on channels-last data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from .._codegen.control import lanes, loop, span_groups
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, larger, where
from .._codegen.vector_math import maximum
from .._runtime.bands import BAND
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import four_axes, offset_of, share_of_band, unravel
from .machine import Machine

_AT_ONCE = 4  # vectors, since the loops over a window cost more than one vector's work
_NEGATIVE_INFINITY = {torch.bfloat16: 0xFF80, torch.float16: 0xFC00}


class Ranges(NamedTuple):
    """Along one axis, output o pools inputs `range(starts[o], stops[o], step)`, and an average divides by counts[o]."""

    starts: np.ndarray
    stops: np.ndarray
    counts: np.ndarray
    step: int = 1


_SINGLE = Ranges(np.array([0]), np.array([1]), np.array([1]))


class _Axis(NamedTuple):
    table: Memory  # start, stop and count for each output
    step: Int
    size: Int


class _Args(NamedTuple):
    source: Memory
    source_strides: tuple[Int, ...]
    result: Memory
    result_strides: tuple[Int, ...]
    sizes: tuple[Int, ...]
    axes: tuple[_Axis, ...]
    band: Memory
    channels: Int
    tasks: Int


@dataclass(frozen=True)
class Pool:
    kind: str  # "mean", "max", or "argmax": the maximum's place in its plane

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share_of_band(args.band, math.prod(args.sizes), args.sizes[3], args.tasks, task)) as line:
            outer = unravel(line, args.sizes[:3])
            with loop(0, args.sizes[3]) as column:
                for first, *more in span_groups(args.channels, 1 if self.kind == "argmax" else _AT_ONCE):
                    self._pool(args, [*outer, column], replace(first, lanes=lanes() * (1 + len(more))))

    def _pool(self, args: _Args, pixel: list[Value], span: Span) -> None:
        ranges = [(axis.table[3 * at], axis.table[3 * at + 1], axis.step) for axis, at in zip(args.axes, pixel[1:])]
        if self.kind == "max" and args.source.dtype in _NEGATIVE_INFINITY:
            return _largest_half(args, pixel, ranges, span)
        count: Int = math.prod(axis.table[3 * at + 2] for axis, at in zip(args.axes, pixel[1:]))

        def place(z: Value, y: Value, x: Value) -> Value:
            return ((z * args.axes[1].size + y) * args.axes[2].size + x).spread(span.lanes)

        in_bytes = self.kind == "max" and args.source.dtype == torch.uint8
        dtype = torch.uint8 if in_bytes else torch.float32
        best = Variable(constant(0 if self.kind == "mean" or in_bytes else -math.inf, dtype, span.lanes))
        found = Variable(place(*(start for start, _, _ in ranges)))
        with loop(*ranges[0]) as z, loop(*ranges[1]) as y, loop(*ranges[2]) as x:
            value = (args.source + offset_of([pixel[0], z, y, x], args.source_strides))[span].to(dtype)
            if self.kind == "argmax":
                # As in torch: the first of equal values, and the last NaN.
                found.value = where((value > best.value) | value.ne(value), place(z, y, x), found.value)
            best.value = best.value + value if self.kind == "mean" else maximum(value, best.value)
        pooled = best.value / count.to(torch.float32) if self.kind == "mean" else best.value
        (args.result + offset_of(pixel, args.result_strides))[span] = found.value if self.kind == "argmax" else pooled


def _largest_half(args: _Args, pixel: list[Value], ranges: Sequence[tuple[Value, Value, Value]], span: Span) -> None:
    """In integers, of which a vector holds twice as many. NaN ranks highest, and the first of two zeros stays."""
    source, lowest = args.source.view(torch.int16), _NEGATIVE_INFINITY[args.source.dtype]
    best, best_rank = (Variable(constant(each, torch.int16, span.lanes)) for each in (lowest, -(lowest & 0x7FFF)))
    with loop(*ranges[0]) as z, loop(*ranges[1]) as y, loop(*ranges[2]) as x:
        bits = (source + offset_of([pixel[0], z, y, x], args.source_strides))[span]
        rank = where(bits <= lowest, -(bits & 0x7FFF), bits & 0x7FFF)
        best.value, best_rank.value = where(rank > best_rank.value, bits, best.value), larger(rank, best_rank.value)
    (args.result.view(torch.int16) + offset_of(pixel, args.result_strides))[span] = best.value


def three_ranges(ranges: Sequence[Ranges]) -> list[Ranges]:
    return [_SINGLE] * (3 - len(ranges)) + list(ranges)


def launch_pool(machine: Machine, kind: str, source: View, ranges: Sequence[Ranges], result: View) -> Launch:
    """The axes are (batch, *space, channel), with contiguous channels."""
    axes = tuple(
        _Axis(View.of_constant(torch.from_numpy(np.stack(each[:3], 1).astype(np.int64))), each.step, size)
        for each, size in zip(three_ranges(ranges), four_axes(source.shape, 1)[1:])
    )
    sizes = four_axes(result.shape, 1)
    tasks = min(machine.task_count(8 * source.numel / machine.isa.lanes), math.prod(sizes[:3]))
    tensors = source, four_axes(source.strides, 0), result, four_axes(result.strides, 0)
    return Launch(Pool(kind), _Args(*tensors, sizes, axes, BAND, source.shape[-1], tasks), tasks)
