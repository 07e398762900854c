"""Max and average pooling, fixed or adaptive, on channels-last data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .._codegen.control import lanes, loop, spans
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, constant, where
from .._codegen.vector_math import maximum
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import four_axes, offset_of, share, unravel
from .machine import Machine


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
    channels: Int
    tasks: Int


@dataclass(frozen=True)
class Pool:
    kind: str  # "mean", "max", or "argmax": the maximum's place in its plane

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(math.prod(args.sizes[:3]), args.tasks, task)) as line, loop(0, args.sizes[3]) as column:
            pixel = [*unravel(line, args.sizes[:3]), column]
            ranges = [(axis.table[3 * at], axis.table[3 * at + 1], axis.step) for axis, at in zip(args.axes, pixel[1:])]
            count: Int = math.prod(axis.table[3 * at + 2] for axis, at in zip(args.axes, pixel[1:]))

            def place(z: Value, y: Value, x: Value) -> Value:
                return ((z * args.axes[1].size + y) * args.axes[2].size + x).spread(lanes())

            for span in spans(0, args.channels):
                best = Variable(constant(0 if self.kind == "mean" else -math.inf, torch.float32, lanes()))
                found = Variable(place(*(start for start, _, _ in ranges)))
                with loop(*ranges[0]) as z, loop(*ranges[1]) as y, loop(*ranges[2]) as x:
                    value = (args.source + offset_of([pixel[0], z, y, x], args.source_strides))[span].to(torch.float32)
                    if self.kind == "argmax":
                        # As in torch: the first of equal values, and the last NaN.
                        found.value = where((value > best.value) | value.ne(value), place(z, y, x), found.value)
                    best.value = best.value + value if self.kind == "mean" else maximum(value, best.value)
                pooled = best.value / count.to(torch.float32) if self.kind == "mean" else best.value
                result = args.result + offset_of(pixel, args.result_strides)
                result[span] = found.value if self.kind == "argmax" else pooled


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
    args = _Args(
        source, four_axes(source.strides, 0), result, four_axes(result.strides, 0), sizes, axes, source.shape[-1], tasks
    )
    return Launch(Pool(kind), args, tasks)
