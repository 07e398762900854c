"""Convolution in which each channel has one filter of its own. Neighbouring pixels share their loads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, spans
from .._codegen.dots import Dot
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Number, Value, constants, larger, smaller, where
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import round_up
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import four_axes, offset_of, prefetch_run, share, unravel
from .contraction import Filters
from .machine import Machine, ceil_div
from .windows import Epilogue, Sum, Tensor, Window, bind_epilogue

_RUN = 7  # pixels of a line. With as many weights and one input, their sums fit in sixteen registers.
_TABLE_LANES = 8
_MOST_NEW_LINES = 2


class _Axis(NamedTuple):
    window: Window
    size: Int  # of the input
    stride: Int


class _Args(NamedTuple):
    source: Memory
    batch_stride: Int
    axes: tuple[_Axis, ...]
    padding: Memory
    tensors: tuple[Tensor, ...]
    sizes: tuple[Int, ...]  # of the result: the batch and three axes of space
    weights: Memory
    starts: Memory
    channels: Int
    tasks: tuple[Int, ...]  # along the lines and the channels


@dataclass(frozen=True)
class Depthwise:
    """Specialised on the window along a line, so that it is known which pixels meet which inputs."""

    epilogue: Epilogue
    dot: Dot
    taps: int
    step: int
    dilation: int

    @property
    def reach(self) -> list[int]:
        """The inputs of a line that a run of pixels reads, from the first pixel's first."""
        return sorted({pixel * self.step + tap * self.dilation for pixel in range(_RUN) for tap in range(self.taps)})

    @property
    def pitch(self) -> int:
        return round_up(len(self.reach), _TABLE_LANES)

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        line_task, channel_task = unravel(task, args.tasks)
        vectors = share((args.channels + (lanes() - 1)) // lanes(), args.tasks[1], channel_task)
        channels = vectors[0] * lanes(), smaller(vectors[1] * lanes(), args.channels)
        runs, table = (args.sizes[3] + (_RUN - 1)) // _RUN, scratch.view(torch.int64)
        first, stop = share(math.prod(args.sizes[:3]) * runs, args.tasks[0], line_task)
        with loop(first // runs, (stop + runs - 1) // runs) as line:
            place, begun = unravel(line, args.sizes[:3]), line * runs
            left, right = where(first > begun, first - begun, 0) * _RUN, smaller((stop - begun) * _RUN, args.sizes[3])
            with blocks(left, right, _RUN) as (x, count):
                self._fill(args, table, place, x)
                origins = [tensor.start + offset_of([*place, x], tensor.pixels) for tensor in args.tensors]
                # Pixels past the end of the line share the last one's place, and are stored before it.
                pixels = [smaller(pixel, count - 1) for pixel in range(_RUN)]
                rows = [[row + t.pixels[3] * pixel for row, t in zip(origins, args.tensors)] for pixel in pixels]
                for span in spans(*channels):
                    self._prefetch(args, table, origins[0], span.start)
                    totals, loaded = self._sums(args, table, span), self.epilogue.shared(args.tensors, origins, span)
                    sums = [Sum(row, span, total, loaded) for row, total in zip(rows, totals)]
                    for each, value in reversed(list(zip(sums, self.epilogue.values(args.tensors, sums)))):
                        self.epilogue.store(args.tensors, each, value)

    def _fill(self, args: _Args, table: Pointer, place: Sequence[Value], x: Value) -> None:
        """For each line of the window, the addresses of the inputs that the run reads."""
        deep, high, wide = args.axes
        reach = self.reach + self.reach[-1:] * (self.pitch - len(self.reach))
        with loop(0, deep.window.taps) as i, loop(0, high.window.taps) as j:
            z, y = (
                at * axis.window.step + tap * axis.window.dilation + axis.window.start
                for at, tap, axis in zip(place[1:], (i, j), (deep, high))
            )
            line = args.source + offset_of([place[0], z, y], [args.batch_stride, deep.stride, high.stride])
            limit = where((z >= 0) & (z < deep.size) & (y >= 0) & (y < high.size), wide.size, 0)
            origin, nbytes = x * self.step + wide.window.start, wide.stride * line.dtype.itemsize
            for at in range(0, self.pitch, _TABLE_LANES):
                offsets = constants(reach[at : at + _TABLE_LANES], torch.int64)
                inside = (offsets + origin >= 0) & (offsets + origin < limit)
                addresses = offsets * nbytes + (line.address + origin * nbytes)
                entries = Span((i * high.window.taps + j) * self.pitch + at, _TABLE_LANES)
                table[entries] = where(inside, addresses, args.padding.address)

    def _prefetch(self, args: _Args, table: Pointer, result: Pointer, channel: Number) -> None:
        """The next run's results, and its inputs on the lines that are new. Each vector of channels takes a share."""
        lines, pixels = args.axes[0].window.taps * args.axes[1].window.taps, _RUN * min(self.step, self.taps)
        for new in range(min(self.step, _MOST_NEW_LINES)):
            middle = Pointer.at(
                table[larger(lines - 1 - new, 0) * self.pitch + len(self.reach) // 2], args.source.dtype
            )
            prefetch_run(middle + (args.axes[2].stride * (pixels + pixels // 2) + channel * pixels), pixels * lanes())
        prefetch_run(result + (args.tensors[0].pixels[3] + channel) * _RUN, _RUN * lanes())

    def _sums(self, args: _Args, table: Pointer, span: Span) -> list[Value]:
        totals = [Variable(args.starts[span]) for _ in range(_RUN)]
        with loop(0, args.axes[0].window.taps * args.axes[1].window.taps) as line:
            weights: dict[int, Value] = {}
            for entry, offset in enumerate(self.reach):
                x = Pointer.at(table[line * self.pitch + entry], args.source.dtype)[span].to(self.dot.lane)
                for pixel, total in enumerate(totals):
                    tap, between = divmod(offset - pixel * self.step, self.dilation)
                    if not between and 0 <= tap < self.taps:
                        if tap not in weights:
                            weights[tap] = (args.weights + (line * self.taps + tap) * args.channels)[span]
                        total.value = self.dot(total.value, x, weights[tap])
        return [total.value for total in totals]


def launch_depthwise(
    machine: Machine,
    source: View,
    windows: Sequence[Window],
    padding: View,
    filters: Filters,
    formula: Formula,
    operands: Sequence[View],
    result: View,
) -> Launch:
    """As `launch_contraction`, with one group, and weights of the axes (tap, channel). A byte gets a whole lane."""
    taps, channels = filters.panels.shape
    strides = [four_axes(view.expand(result.shape).strides[1:], 0) for view in (result, *operands)]
    tensors, epilogue = bind_epilogue(formula, operands, result, strides)
    slides, sizes = [Window()] * (3 - len(windows)) + list(windows), four_axes(result.shape[1:], 1)
    axes = tuple(map(_Axis, slides, four_axes(source.shape[1:], 1)[1:], four_axes(source.strides[1:], 0)[1:]))
    vectors, runs = ceil_div(channels, machine.isa.lanes), math.prod(sizes[:3]) * ceil_div(sizes[3], _RUN)
    wanted = machine.task_count(runs * _RUN * vectors * (taps / 2 + 4))
    # Few runs would not share out evenly.
    tasks = (wanted, 1) if runs >= 3 * wanted else (sym_min(ceil_div(wanted, vectors), runs), sym_min(wanted, vectors))
    kernel = Depthwise(epilogue, filters.dot, *windows[-1][:3])
    args = _Args(
        source, source.strides[1], axes, padding, tensors, sizes, filters.panels, filters.starts, channels, tasks
    )
    return Launch(kernel, args, math.prod(tasks), 8 * kernel.pitch * (taps // kernel.taps))
