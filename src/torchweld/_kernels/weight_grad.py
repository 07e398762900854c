"""Products that sum over pixels, not channels: the gradient of a layer's weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, call_address, lanes, loop, partial_span, spans, when
from .._codegen.dots import FP32
from .._codegen.formula import apply, operand
from .._codegen.isa import Isa
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, fma, where
from .._runtime.launch import Int, Launch, Memory, addresses_of
from .._runtime.views import View
from .._system import l2_bytes
from .access import share, unravel
from .machine import Machine, ceil_div
from .map_reduce import launch_map_reduce
from .tile import EvenTiles, TileShape, best_tile
from .windows import Epilogue, Pixels, PixelTable, Window, bind_pixels, tap_count, with_table

_SUM = operand(0, torch.float32)
_BLOCK = 96  # pixels: a panel of them stays in L1 beside their inputs
# Pixels are cut into parts with sums of their own only where the result is too small to share out.
_LEAST_PART = 1024
_AMPLE_RESULT = 1 << 20


@dataclass(frozen=True)
class PixelTile:
    """sums[row, column] += input[pixel][skip + row] * panel[pixel, column], over the pixels whose addresses it gets.

    It fetches what lies `lead` bytes after each input, and a line from `ahead` on for each pixel.
    """

    rows: int
    vectors: int
    signature = (torch.int64, int, int, torch.float32, torch.float32, int, torch.uint8, int)

    def emit(
        self,
        inputs: Pointer,
        skip: Value,
        count: Value,
        panel: Pointer,
        sums: Pointer,
        lead: Value,
        ahead: Pointer,
        pace: Value,
    ) -> None:
        width = self.vectors * lanes()
        columns = [Span(left, lanes()) for left in range(0, width, lanes())]
        totals = [[Variable((sums + row * width)[column]) for column in columns] for row in range(self.rows)]
        with loop(0, count) as pixel:
            channels = Pointer.at(inputs[pixel], torch.float32) + skip
            (channels.view(torch.uint8) + lead).prefetch()
            (ahead + pixel * pace).prefetch()
            loaded = [(panel + pixel * width)[column] for column in columns]
            for row, row_totals in enumerate(totals):
                x = channels[row].spread(lanes())
                for vector, total in zip(loaded, row_totals):
                    total.value = fma(x, vector, total.value)
        for row, row_totals in enumerate(totals):
            for column, total in zip(columns, row_totals):
                (sums + row * width)[column] = total.value


@functools.cache
def _tile_table(isa: Isa, shape: TileShape) -> View:
    return addresses_of([PixelTile(rows, shape.vectors) for rows in range(1, shape.rows + 1)], isa)


class _Args(NamedTuple):
    pixels: Pixels  # its one tensor is the factor whose channels are the result's columns
    result: Memory
    result_strides: tuple[Int, ...]  # part, group, channel, tap
    channels: Int
    columns: Int
    tasks: tuple[Int, ...]  # groups, parts, and along the channels and the panels
    leads: tuple[Int, ...]  # bytes from a pixel to the next, in each factor
    tiles: Memory
    panel_at: Int  # in the scratch, after the table
    sums_at: Int
    nonzero: Memory | None  # for each pixel


@dataclass(frozen=True)
class WeightGrad:
    shape: TileShape
    epilogue: Epilogue

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        width, taps = self.shape.width, tap_count(args.pixels)
        group, part, channel_task, panel_task = unravel(task, args.tasks)
        top, bottom = share(args.channels, args.tasks[2], channel_task)
        first_panel, stop_panel = share((args.columns + (width - 1)) // width, args.tasks[3], panel_task)
        packed, all_sums = ((scratch + at).view(torch.float32) for at in (args.panel_at, args.sums_at))
        rows, tiles = bottom - top, EvenTiles(bottom - top, self.shape.rows)

        def sums(panel: Value, tap: Value, row: Value) -> Pointer:
            return all_sums + (((panel - first_panel) * taps + tap) * rows + row) * width

        with loop(0, (stop_panel - first_panel) * taps * rows * width, lanes()) as at:
            all_sums[Span(at, lanes())] = 0.0
        start, stop = share(math.prod(args.pixels.sizes), args.tasks[1], part)
        with blocks(start, stop, _BLOCK) as (first, count):
            # Fetching from past a tensor's end would walk the page tables again and again.
            leads = [where(first + 2 * _BLOCK <= stop, lead, 0) for lead in args.leads]
            table = PixelTable(args.pixels, self.epilogue, scratch, group, first, count)
            count = table.keep(args.nonzero + first, count) if args.nonzero else count
            with when(count > 0), loop(first_panel, stop_panel) as panel:
                columns = [partial_span(at, args.columns - at) for at in (panel * width + n for n in self._lefts())]
                with loop(0, count) as pixel:
                    (line,) = table.rows(pixel)
                    for left, column in zip(self._lefts(), columns):
                        packed[Span(pixel * width + left, lanes())] = line[column]
                following = (table.rows(count - 1)[0] + panel * width).view(torch.uint8) + leads[1]
                with loop(0, taps) as tap, loop(0, tiles.count) as index:
                    row, height = tiles[index]
                    inputs, fetches = table.inputs + tap * args.pixels.pitch, tap.eq(0) & (index < self.shape.vectors)
                    call_address(
                        args.tiles[height - 1],
                        *(inputs, top + row, count, packed, sums(panel, tap, row)),
                        where(panel.eq(first_panel), leads[0] * _BLOCK, 0),
                        *(following + index * (4 * lanes()), where(fetches, leads[1], 0)),
                    )
        steps = args.result_strides
        result = args.result + (part * steps[0] + group * steps[1] + top * steps[2])
        with loop(0, rows) as row, loop(0, taps) as tap, loop(first_panel, stop_panel) as panel:
            line = result + (row * steps[2] + tap * steps[3] + panel * width)
            for span in spans(0, where(panel * width + width < args.columns, width, args.columns - panel * width)):
                line[span] = sums(panel, tap, row)[Span(span.start, lanes())]

    def _lefts(self) -> range:
        return range(0, self.shape.width, lanes())


def _cut(machine: Machine, shape: TileShape, copies: int, rows: int, taps: int, panels: int) -> tuple[int, int]:
    """Tasks along the channels and the panels: sums that fit the cache, and little reading of the same inputs."""
    most_sums = l2_bytes() // 2 // 4

    def estimate(channel_tasks: int, panel_tasks: int) -> float:
        height, wide = ceil_div(rows, channel_tasks), ceil_div(panels, panel_tasks) * shape.width
        work = taps * height * wide / (2 * machine.isa.lanes) + (height + wide) / 4 + wide / 8
        spills = max(taps * height * wide / most_sums, 1)
        rounds = ceil_div(copies * channel_tasks * panel_tasks, machine.threads)
        return (rounds + 0.1 * (machine.threads > 1)) * work * spills

    options = [
        (channel_tasks, panel_tasks)
        for panel_tasks in {ceil_div(panels, wide) for wide in (1, 2, 3, 4, 6, 8, 12, 16, 32)}
        for channel_tasks in {ceil_div(rows, shape.rows << doublings) for doublings in range(1, 10)}
    ]
    return min(sorted(options), key=lambda option: estimate(*option))


def launch_weight_grad(
    machine: Machine,
    source: View,
    windows: Sequence[Window],
    padding: View,
    factor: View,
    result: View,
    nonzero: View | None = None,
) -> list[Launch]:
    """result[group, channel, tap, column] sums source[group, *tap of a pixel, channel] * factor[group, *pixel, column].

    The source is float32, and every last axis is contiguous. `nonzero` says which pixels count, with one tap.
    """
    groups, channels, taps, columns = result.shape
    shape = best_tile(machine.isa, columns, FP32)
    pixels, epilogue = bind_pixels(source, windows, padding, _SUM, [], factor)
    # The parts follow from the shapes alone, so that sums run in one order on any number of threads.
    parts = max(min(math.prod(pixels.sizes) // _LEAST_PART, _AMPLE_RESULT // result.numel), 1)
    target = View.new(torch.float32, (parts, *result.shape)) if parts > 1 else result.expand((1, *result.shape))
    panels = ceil_div(columns, shape.width)
    tasks = (groups, parts, *_cut(machine, shape, groups * parts, channels, taps, panels))
    pixels, panel_at = with_table(pixels, _BLOCK)
    sums_at = panel_at + 4 * _BLOCK * shape.width
    sums_bytes = 4 * taps * ceil_div(channels, tasks[2]) * ceil_div(panels, tasks[3]) * shape.width
    last = pixels.axes[-1]
    leads = 4 * last.stride * last.window.step, factor.dtype.itemsize * pixels.tensors[0].pixels[-1]
    tiles = _tile_table(machine.isa, shape)
    args = _Args(pixels, target, target.strides[:4], channels, columns, tasks, leads, tiles, panel_at, sums_at, nonzero)
    launches = [Launch(WeightGrad(shape, epilogue), args, math.prod(tasks), sums_at + sums_bytes)]
    if parts > 1:
        total = apply("sum", _SUM).to(result.dtype)
        launches += launch_map_reduce(machine, total, [target], result.expand((1, *result.shape)), target.shape, (0,))
    return launches
