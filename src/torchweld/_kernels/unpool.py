"""The gradient of pooling, on channels-last data. Each input pixel gathers from the outputs whose windows hold it."""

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
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import four_axes, offset_of, share, unravel
from .machine import Machine
from .pool import Ranges, three_ranges


class _Tensor(NamedTuple):
    start: Memory
    strides: tuple[Int, ...]

    def at(self, pixel: Sequence[Value]) -> Pointer:
        return self.start + offset_of(pixel, self.strides)


class _Axis(NamedTuple):
    outputs: Memory  # for each input, the first output that may hold it, and the one after the last
    counts: Memory  # for each output


class _Args(NamedTuple):
    gradient: _Tensor
    places: _Tensor | None  # of the maxima. Without them, the pool took averages.
    result: _Tensor
    sizes: tuple[Int, ...]
    axes: tuple[_Axis, ...]
    channels: Int
    tasks: Int


@dataclass(frozen=True)
class Unpool:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(math.prod(args.sizes[:3]), args.tasks, task)) as line, loop(0, args.sizes[3]) as column:
            batch, *pixel = *unravel(line, args.sizes[:3]), column
            ranges = [(axis.outputs[2 * at], axis.outputs[2 * at + 1]) for axis, at in zip(args.axes, pixel)]
            place = (pixel[0] * args.sizes[2] + pixel[1]) * args.sizes[3] + pixel[2]
            for span in spans(0, args.channels):
                total = Variable(constant(0, torch.float32, lanes()))
                with loop(*ranges[0]) as z, loop(*ranges[1]) as y, loop(*ranges[2]) as x:
                    value = args.gradient.at([batch, z, y, x])[span].to(torch.float32)
                    if args.places:
                        total.value += where(args.places.at([batch, z, y, x])[span].eq(place), value, 0.0)
                    else:
                        count: Int = math.prod(axis.counts[at] for axis, at in zip(args.axes, (z, y, x)))
                        total.value += value / count.to(torch.float32)
                args.result.at([batch, *pixel])[span] = total.value


def _axis(ranges: Ranges, size: int) -> _Axis:
    # A dilated window may start later than the next one. Taking in more outputs is harmless for maxima.
    starts, inputs = np.minimum.accumulate(ranges.starts[::-1])[::-1], np.arange(size)
    outputs = np.stack([np.searchsorted(edges, inputs, "right") for edges in (ranges.stops, starts)], 1)
    return _Axis(*(View.of_constant(torch.from_numpy(table.astype(np.int64))) for table in (outputs, ranges.counts)))


def launch_unpool(
    machine: Machine, gradient: View, places: View | None, ranges: Sequence[Ranges], result: View
) -> Launch:
    """The axes are (batch, *space, channel), with contiguous channels. `ranges` are the forward pass's."""
    sizes = four_axes(result.shape, 1)
    tensors: Int = [None if v is None else _Tensor(v, four_axes(v.strides, 0)) for v in (gradient, places, result)]
    axes = tuple(map(_axis, three_ranges(ranges), sizes[1:]))
    tasks = min(machine.task_count(8 * result.numel / machine.isa.lanes), math.prod(sizes[:3]))
    return Launch(Unpool(), _Args._make((*tensors, sizes, axes, result.shape[-1], tasks)), tasks)
