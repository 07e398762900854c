"""Convolution in which each channel has one filter of its own. Neighbouring pixels share their loads."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, spans, when
from .._codegen.dots import Dot
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Number, Value, constants, joined, larger, shuffle, smaller, where
from .._runtime.bands import BAND
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import round_up
from .._runtime.symbolic import sym_call, sym_min
from .._runtime.views import View
from .._system import l2_bytes
from .access import four_axes, offset_of, prefetch_run, share, unravel
from .contraction import Filters
from .machine import Machine, ceil_div
from .windows import Epilogue, Sum, Tensor, Window, bind_epilogue

_RUN = 7  # pixels of a line. With as many weights and one input, their sums fit in sixteen registers.
_TABLE_LANES = 8
_MOST_NEW_LINES = 2
_MOST_UNROLLED = 10  # products for each result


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
    band: Memory
    weights: Memory
    starts: Memory
    channels: Int
    fetches: Int  # whether the tensors lie beyond the core's own caches
    tasks: tuple[Int, ...]  # along the lines and the channels


class _Slide(NamedTuple):
    """So many neighbouring outputs along one axis, and their window."""

    outputs: int
    taps: int
    step: int
    dilation: int

    @property
    def reach(self) -> list[int]:
        """The inputs that they read, from the first one's first."""
        return sorted({at * self.step + tap * self.dilation for at in range(self.outputs) for tap in range(self.taps)})

    def readers(self, offset: int) -> list[tuple[int, int]]:
        """Each output that reads this input, with its tap."""
        found = ((at, *divmod(offset - at * self.step, self.dilation)) for at in range(self.outputs))
        return [(at, tap) for at, tap, between in found if not between and 0 <= tap < self.taps]


@dataclass(frozen=True)
class Depthwise:
    """Specialised on the window, so that it is known which pixels meet which inputs."""

    epilogue: Epilogue
    dot: Dot
    across: _Slide
    down: _Slide | None  # None for a large window, whose lines take a loop

    @property
    def height(self) -> int:
        return self.down.outputs if self.down else 1

    @property
    def pitch(self) -> int:
        return round_up(len(self.across.reach), _TABLE_LANES)

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        line_task, channel_task = unravel(task, args.tasks)
        vectors = share((args.channels + (lanes() - 1)) // lanes(), args.tasks[1], channel_task)
        channels = vectors[0] * lanes(), smaller(vectors[1] * lanes(), args.channels)
        # A band has some lines of one plane. Otherwise there are all lines of all planes.
        lines, width = args.sizes[2:]
        top, bottom = (smaller(args.band[at], math.prod(args.sizes)) // width for at in range(2))
        planes, lines_of_each = larger((bottom - top) // lines, 1), smaller(bottom - top, lines)
        strips, runs = (lines_of_each + (self.height - 1)) // self.height, (width + (_RUN - 1)) // _RUN
        first, stop = share(planes * strips * runs, args.tasks[0], line_task)
        with loop(first // runs, (stop + runs - 1) // runs) as strip:
            line, begun = strip % strips * self.height, strip * runs
            place = unravel(top + strip // strips * lines + line, args.sizes[:3])
            left, right = larger(first - begun, 0) * _RUN, smaller((stop - begun) * _RUN, width)
            with blocks(left, right, _RUN) as (x, count):
                last = smaller(lines_of_each - line, self.height) - 1, count - 1
                self._make_run(args, scratch.view(torch.int64), [*place, x], last, channels)

    def _make_run(
        self, args: _Args, table: Pointer, place: list[Value], last: Sequence[Value], channels: tuple[Value, Value]
    ) -> None:
        """Lines and pixels past the `last` share its place, and are stored before it."""
        self._fill(args, table, place, last[0])
        origins = [tensor.start + offset_of(place, tensor.pixels) for tensor in args.tensors]
        pixels = [list(map(smaller, each, last)) for each in itertools.product(range(self.height), range(_RUN))]
        rows = [[row + offset_of(pixel, t.pixels[2:]) for row, t in zip(origins, args.tensors)] for pixel in pixels]
        for span in spans(*channels):
            with when(args.fetches.ne(0)):
                self._prefetch(args, table, origins[0], span.start)
            totals, loaded = self._sums(args, table, span), self.epilogue.shared(args.tensors, origins, span)
            sums = [Sum(row, span, total, loaded) for row, total in zip(rows, totals)]
            for start in reversed(range(0, len(sums), _RUN)):
                line = sums[start : start + _RUN]
                for each, value in reversed(list(zip(line, self.epilogue.values(args.tensors, line)))):
                    self.epilogue.store(args.tensors, each, value)

    def _fill(self, args: _Args, table: Pointer, place: Sequence[Value], last_line: Value) -> None:
        """For each line of the input that the run reads, the addresses of its pixels."""
        deep, high, wide = args.axes
        z0, y0, x0 = (at * axis.window.step + axis.window.start for at, axis in zip(place[1:], args.axes))
        reach, nbytes = self.across.reach, wide.stride * args.source.dtype.itemsize
        reach += reach[-1:] * (self.pitch - len(reach))

        def fill_line(entries: Pointer, z: Value, y: Value, is_inside: Value) -> None:
            line = args.source + offset_of([place[0], z, y], [args.batch_stride, deep.stride, high.stride])
            limit = where(is_inside & (y >= 0) & (y < high.size), wide.size, 0)
            for at in range(0, self.pitch, _TABLE_LANES):
                offsets = constants(reach[at : at + _TABLE_LANES], torch.int64)
                inside = (offsets + x0 >= 0) & (offsets + x0 < limit)
                addresses = offsets * nbytes + (line.address + x0 * nbytes)
                entries[Span(at, _TABLE_LANES)] = where(inside, addresses, args.padding.address)

        if self.down:
            for at, offset in enumerate(self.down.reach):
                # In a band, a line that only an absent output would read may not exist.
                is_read = last_line >= self.down.readers(offset)[0][0]
                fill_line(table + at * self.pitch, z0, y0 + offset, is_read & (z0 >= 0) & (z0 < deep.size))
            return
        with loop(0, deep.window.taps) as i, loop(0, high.window.taps) as j:
            z, y = z0 + i * deep.window.dilation, y0 + j * high.window.dilation
            fill_line(table + (i * high.window.taps + j) * self.pitch, z, y, (z >= 0) & (z < deep.size))

    def _prefetch(self, args: _Args, table: Pointer, result: Pointer, channel: Number) -> None:
        """The next run's results, and its inputs on the lines that are new. Each vector of channels takes a share."""
        lines = len(self.down.reach) if self.down else args.axes[0].window.taps * args.axes[1].window.taps
        pixels, result_strides = _RUN * min(self.across.step, self.across.taps), args.tensors[0].pixels
        for new in range(min(self.across.step, _MOST_NEW_LINES) * self.height):
            middle = Pointer.at(
                table[larger(lines - 1 - new, 0) * self.pitch + len(self.across.reach) // 2], args.source.dtype
            )
            prefetch_run(middle + (args.axes[2].stride * (pixels + pixels // 2) + channel * pixels), pixels * lanes())
        for line in range(self.height):
            prefetch_run(result + (result_strides[2] * line + (result_strides[3] + channel) * _RUN), _RUN * lanes())

    def _sums(self, args: _Args, table: Pointer, span: Span) -> list[Value]:
        totals = [[Variable(args.starts[span]) for _ in range(_RUN)] for _ in range(self.height)]

        @functools.cache
        def weight(line: Number, tap: int) -> Value:
            return (args.weights + (line * self.across.taps + tap) * args.channels)[span]

        @functools.cache
        def factor(lines: tuple[Number | None, ...], tap: int) -> Value:
            parts = [
                weight(line, tap) << 8 * at if at else weight(line, tap)
                for at, line in enumerate(lines)
                if line is not None
            ]
            return functools.reduce(operator.or_, parts)

        def add_lines(starts: Sequence[Pointer], readers: Sequence[tuple[Number | None, ...]]) -> None:
            """Of the input, which share a lane. For each line of the result, the filter's line that meets each."""
            for entry, offset in enumerate(self.across.reach):
                loaded = [Pointer.at(entries[entry], args.source.dtype)[span] for entries in starts]
                x = _in_one_lane(loaded) if len(loaded) > 1 else loaded[0].to(self.dot.lane)
                for (row, lines), (pixel, tap) in itertools.product(zip(totals, readers), self.across.readers(offset)):
                    if any(line is not None for line in lines):
                        row[pixel].value = self.dot(row[pixel].value, x, factor(lines, tap))

        if self.down is None:
            with loop(0, args.axes[0].window.taps * args.axes[1].window.taps) as line:
                add_lines([table + line * self.pitch], [(line,)])
        else:
            for first in range(0, len(self.down.reach), self.dot.group):
                readers = [dict(self.down.readers(at)) for at in self.down.reach[first : first + self.dot.group]]
                starts = [table + (first + at) * self.pitch for at in range(len(readers))]
                add_lines(starts, [tuple(each.get(row) for each in readers) for row in range(self.height)])
        return [total.value for row in totals for total in row]


def _in_one_lane(lines: Sequence[Value]) -> Value:
    """Up to four vectors of bytes. Whole lanes move first, since x86 shuffles bytes only within 128 bits."""
    count = lines[0].lanes
    words = joined([*lines, *[lines[-1]] * (4 - len(lines))]).bits_as(torch.int32)
    blocks = shuffle(words, words, [at % 4 * (count // 4) + at // 4 for at in range(count)]).bits_as(torch.uint8)
    transposed = [at // 16 * 16 + at % 4 * 4 + at // 4 % 4 for at in range(4 * count)]
    return shuffle(blocks, blocks, transposed).bits_as(torch.int32)


def launch_depthwise(
    machine: Machine,
    source: View,
    windows: Sequence[Window],
    padding: View,
    filters: Filters,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    in_bands: bool = False,
) -> Launch:
    """As `launch_contraction`, with one group, and weights of the axes (tap, channel). Each has a whole lane."""
    taps, channels = filters.panels.shape
    strides = [four_axes(view.expand(result.shape).strides[1:], 0) for view in (result, *operands)]
    tensors, epilogue = bind_epilogue(formula, operands, result, strides)
    slides, sizes = [Window()] * (3 - len(windows)) + list(windows), four_axes(result.shape[1:], 1)
    axes = tuple(map(_Axis, slides, four_axes(source.shape[1:], 1)[1:], four_axes(source.strides[1:], 0)[1:]))
    kernel = Depthwise(epilogue, filters.dot, _Slide(_RUN, *slides[2][:3]), _down(machine, windows, filters.dot))
    vectors, pixels = ceil_div(channels, machine.isa.lanes), math.prod(sizes)
    runs = math.prod(sizes[:2]) * ceil_div(sizes[2], kernel.height) * ceil_div(sizes[3], _RUN)
    wanted = machine.task_count(pixels * vectors * (taps / 2 + 4))
    # Few runs would not share out evenly. And a layer that made so few pixels gave each thread its own channels.
    if runs >= 3 * wanted and source.numel >= channels**2:
        tasks = wanted, 1
    else:
        wanted = sym_min(wanted, 2 * machine.threads)
        tasks = sym_min(ceil_div(wanted, vectors), runs), sym_min(wanted, vectors)
    nbytes = sum(view.numel * view.dtype.itemsize for view in (source, result))
    fetches = not in_bands and sym_call(operator.gt, nbytes, machine.threads * l2_bytes())
    weights = filters.panels, filters.starts
    args = _Args(source, source.strides[1], axes, padding, tensors, sizes, BAND, *weights, channels, fetches, tasks)
    lines = len(kernel.down.reach) if kernel.down else taps // slides[2].taps
    return Launch(kernel, args, math.prod(tasks), 8 * kernel.pitch * lines)


def _down(machine: Machine, windows: Sequence[Window], dot: Dot) -> _Slide | None:
    if len(windows) != 2 or ceil_div(windows[0].taps, dot.group) * windows[1].taps > _MOST_UNROLLED:
        return None
    fills_lanes = dot.group == 1 or windows[0].step == windows[0].dilation == 1
    return _Slide(2 if machine.isa.registers >= 32 and fills_lanes else 1, *windows[0][:3])
