"""One kernel for linear layers, batched matrix products and convolutions, on channels-last data."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, loop, when
from .._codegen.dots import WINOGRAD, Dot
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, larger, smaller, where
from .._runtime.bands import BAND
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import CACHE_LINE, round_up
from .._runtime.symbolic import Symbolic, sym_call, sym_min
from .._runtime.views import View
from .._system import l2_bytes
from .access import share, share_of_band, unravel
from .inner_product import Uneven
from .machine import Machine, ceil_div
from .runs import Runs
from .shallow import Panels, is_shallow, multiply_shallow
from .tile import EvenTiles, TileShape, call_tile, tile_shape, tile_table
from .windows import Epilogue, Pixels, PixelTable, Window, bind_pixels, tap_count, with_table

_ROWS_OF_AN_EXPERT = 96  # at a time


class Filters(NamedTuple):
    panels: View  # (group, panel, tap, lane, column): in 32-bit lanes, or in 16-bit floats that the kernel widens
    starts: View  # (group, column): what the sums start from
    dot: Dot


class _Cut(NamedTuple):
    """How the work is divided: among tasks, and within a task into blocks of the sum."""

    row_tasks: Int
    panel_tasks: Int
    rows_outermost: Int  # so that a thread's neighbouring tasks share rows, not weights
    tap_block: Int
    depth_block: Int


class _Experts(NamedTuple):
    """Each group of weights takes its own run of the rows, which is known only at run time and may be empty."""

    ends: Memory
    most_rows: Int  # that the scratch has room for


class _Args(NamedTuple):
    pixels: Pixels
    band: Memory
    weights: Memory
    group_weights: Int
    starts: Memory
    group_starts: Int
    depth: Int
    columns: Int
    tiles: Memory
    widening_tiles: Memory | None
    cut: _Cut
    sums_at: Int  # in the scratch, after the table
    widened_at: Int
    experts: _Experts | None
    runs: Runs | None
    nonzero: Memory | None  # for each row
    uneven: Uneven | None


@dataclass(frozen=True)
class Contraction:
    shape: TileShape
    epilogue: Epilogue
    is_shallow: bool = False

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        cut, width = args.cut, self.shape.width
        group, within = unravel(task, [task, cut.row_tasks * cut.panel_tasks])
        by_rows = cut.rows_outermost.ne(0)
        row_task = where(by_rows, within // cut.panel_tasks, within % cut.row_tasks)
        panel_task = where(by_rows, within % cut.panel_tasks, within // cut.row_tasks)
        panels = share((args.columns + (width - 1)) // width, cut.panel_tasks, panel_task)
        if args.runs is not None:
            # The cut is for all rows. Fewer tasks take the live ones, so that a block of weights still serves many.
            every, live = math.prod(args.pixels.sizes), args.runs.total()
            used = smaller(cut.row_tasks, (2 * live * cut.row_tasks + (every - 1)) // every)
            with when(row_task < used):
                first, stop = share(live, used, row_task)
                with when(first < stop):
                    table = PixelTable(args.pixels, self.epilogue, scratch, group, first, stop - first, args.runs)
                    self._multiply(args, scratch, table, group, stop - first, *panels)
            return
        if args.experts is None:
            first, stop = share_of_band(args.band, math.prod(args.pixels.sizes), 1, cut.row_tasks, row_task)
            with when(first < stop):
                table = PixelTable(args.pixels, self.epilogue, scratch, group, first, stop - first)
                self._multiply(args, scratch, table, group, stop - first, *panels)
            return
        ends = args.experts.ends
        start = where(group.eq(0), 0, ends[larger(group - 1, 0)])
        with blocks(start, ends[group], args.experts.most_rows) as (first, rows):
            table = PixelTable(args.pixels, self.epilogue, scratch, group * 0, first, rows)
            self._multiply(args, scratch, table, group, rows, *panels)

    def _multiply(
        self,
        args: _Args,
        scratch: Pointer,
        table: PixelTable,
        group: Value,
        rows: Value,
        first_panel: Value,
        stop_panel: Value,
    ) -> None:
        cut, width, taps = args.cut, self.shape.width, tap_count(args.pixels)
        weights, starts = args.weights + args.group_weights * group, args.starts + args.group_starts * group
        all_sums = (scratch + args.sums_at).view(self.shape.dot.sums)
        if self.is_shallow:
            panels = Panels(weights, starts, args.depth, args.columns, first_panel, stop_panel)
            return multiply_shallow(self.shape, self.epilogue, args.pixels, table, rows, panels, all_sums)
        tiles = EvenTiles(rows, self.shape.rows)
        even_rows = table.partition(rows, args.uneven.is_even) if args.uneven else rows
        pace = smaller(CACHE_LINE, (tiles.count + (args.weights.dtype.itemsize * width - 1)) // tiles.count)
        panel_size = taps * args.depth * width
        blocked = (cut.tap_block < taps) | (cut.depth_block < args.depth)
        widened = scratch + args.widened_at
        streams_rows = cut.rows_outermost.ne(0) & taps.eq(1) & cut.depth_block.eq(args.depth)

        with blocks(0, taps, cut.tap_block) as (tap, tap_run), blocks(0, args.depth, cut.depth_block) as (k, depth):
            begun = (tap * args.depth + k) * width
            ended = begun + tap_run * depth * width
            last = ended.eq(panel_size)
            with loop(first_panel, stop_panel) as panel:
                block = weights + (panel * panel_size + begun)
                following = where(last, stop_panel * panel_size, first_panel * panel_size + ended)
                ahead = weights + where(panel + 1 < stop_panel, (panel + 1) * panel_size + begun, following)
                opening = starts + panel * width
                with loop(0, tiles.count) as index:
                    row, height = tiles[index]
                    sums = all_sums + where(blocked, (panel - first_panel) * rows + row, 0) * width
                    tile_code, tile_weights = args.tiles, block
                    if args.widening_tiles:
                        # The first tile widens the block as it goes, which hides the work among its multiplications.
                        tile_code = _either(index.eq(0), args.widening_tiles, args.tiles)
                        tile_weights = _either(index.eq(0), block, widened)
                    summed = tap_run
                    if args.nonzero:
                        summed = where(_any(args.nonzero + (table.first + row), height), tap_run, 0)
                    if args.uneven:
                        summed = where(row < even_rows, tap_run, 0)
                    # Where the rows outweigh the weights, the first panel's tiles each fetch the next one's rows.
                    wants_rows = streams_rows & panel.eq(first_panel)
                    next_rows = Pointer.at(table.inputs[smaller(row + height, rows - 1)], torch.uint8)
                    fetched = _either(wants_rows, next_rows, ahead.view(torch.uint8) + index * tap_run * depth * pace)
                    with when(last), loop(0, height) as line:
                        table.prefetch(row + line, panel * width, width)
                    call_tile(
                        tile_code,
                        height,
                        *(table.inputs + (tap * args.pixels.pitch + row), args.pixels.pitch, summed, k, depth),
                        *(tile_weights, sums, width, _either(begun.eq(0), opening, sums), where(begun.eq(0), 0, width)),
                        *(fetched, where(wants_rows, 4 * self.shape.rows, pace), widened),
                    )
                    if args.uneven:
                        even = larger(even_rows - row, 0)
                        with when(last & (even < height)):
                            rest, whole = (table.inputs + (row + even), height - even), weights + panel * panel_size
                            args.uneven.multiply(self.shape, *rest, args.depth, whole, sums + even * width)
                    with when(last):
                        self._finish(args, table, sums, row, height, panel * width)

    def _finish(self, args: _Args, table: PixelTable, sums: Pointer, row: Value, height: Value, left: Value) -> None:
        width, tensors = self.shape.width, args.pixels.tensors
        with when(left + width <= args.columns):
            finish = self.epilogue.panel_finisher(tensors, table.rows(row), left, width)
            count = self.epilogue.pixels_at_once(self.shape.vectors)
            with loop(0, height, count) as first:
                # Past the last line, that line is finished again.
                lines = [first, *(smaller(first + more, height - 1) for more in range(1, count))]
                finish(*((table.rows(row + line), sums + line * width) for line in lines))
        with when(left + width > args.columns), loop(0, height) as line:
            self.epilogue.finish_part(tensors, table.rows(row + line), sums + line * width, left, args.columns)


def _any(flags: Pointer, count: Value) -> Value:
    found = Variable(flags[0])
    with loop(1, count) as at:
        found.value |= flags[at]
    return found.value


def _either(condition: Value, first: Pointer, second: Pointer) -> Pointer:
    return Pointer.at(where(condition, first.address, second.address), first.dtype)


@functools.lru_cache(maxsize=4096)
def _cut(machine: Machine, shape: TileShape, groups: int, rows: int, panels: int, taps: int, depth: int) -> _Cut:
    room = l2_bytes() // 2
    # A block of weights stays near the core while every tile of the task passes over it.
    block = room // 4 // (4 * shape.width)
    if taps * depth <= block * 3 // 2:
        block = taps * depth  # a little more costs less than keeping sums between blocks
    if shape.dot.format and rows <= shape.rows:
        block = depth  # one tile reads the weights once, and fastest in order
    depth_block = min(round_up(ceil_div(depth, ceil_div(depth, block)), shape.dot.chain), depth)
    tap_block = 1 if depth > block else ceil_div(taps, ceil_div(taps, block // depth))
    most_rows = max(shape.rows, min(room // (4 * depth_block * min(tap_block, 2)), 32768 // (taps + 2), 1024))
    cycles = groups * rows * panels * shape.vectors * (taps * depth / 2 + 4)
    wanted = ceil_div(machine.task_count(cycles), groups)

    rows_outermost = rows * min(taps, 2) >= taps * panels * shape.width

    def estimate(row_tasks: int, panel_tasks: int) -> float:
        """Cycles of the slowest thread. A task's operands come from a cache, but weights first come from memory."""
        height, wide = ceil_div(rows, row_tasks), ceil_div(panels, panel_tasks)
        work = height * wide * shape.vectors * (taps * depth / 2 + 4) + 300
        moved = 4 * depth * (height * min(taps, 2) + taps * wide * shape.width)
        turns = ceil_div(groups * row_tasks * panel_tasks, machine.threads)
        fetches = min(turns, panel_tasks) if rows_outermost else ceil_div(turns, row_tasks)
        return turns * (work + moved / 16) + fetches * 4 * depth * taps * wide * shape.width / 8

    least_row_tasks = ceil_div(rows, most_rows)
    blocked = tap_block < taps or depth_block < depth
    options = []
    for panel_tasks in sorted({ceil_div(panels, wide) for wide in range(1, min(panels, 64) + 1)} | {1}):
        row_tasks = max(least_row_tasks, ceil_div(wanted, panel_tasks))
        if blocked:
            row_tasks = max(row_tasks, ceil_div(rows * ceil_div(panels, panel_tasks) * shape.width * 4, room // 2))
        for extra in range(min(machine.threads, 4)):
            options.append((min(row_tasks + extra, ceil_div(rows, shape.rows)), panel_tasks))
        # With too few tiles for several tasks a thread, one each is better than a second round for some.
        if least_row_tasks <= machine.threads // (groups * panel_tasks) < ceil_div(rows, shape.rows) < row_tasks:
            options.append((machine.threads // (groups * panel_tasks), panel_tasks))
    row_tasks, panel_tasks = min(options, key=lambda option: estimate(*option))
    return _Cut(row_tasks, panel_tasks, rows_outermost, tap_block, depth_block)


def _cut_for(machine: Machine, shape: TileShape, groups: Int, rows: Int, panels: Int, taps: Int, depth: Int) -> _Cut:
    """The search is slow, so symbolic sizes share the cut of a few more rows."""
    if Symbolic not in map(type, (groups, rows, panels, taps, depth)):
        return _cut(machine, shape, groups, rows, panels, taps, depth)
    found = sym_call(_cut, machine, shape, groups, sym_call(_rounded_up, rows), panels, taps, depth)
    cut = _Cut(*(sym_call(operator.getitem, found, field) for field in range(len(_Cut._fields))))
    return cut._replace(row_tasks=sym_min(cut.row_tasks, ceil_div(rows, shape.rows)))


def _rounded_up(rows: int) -> int:
    """To one of two sizes between powers of two."""
    return round_up(rows, 1 << max(rows.bit_length() - 2, 0))


def launch_contraction(
    machine: Machine,
    source: View,
    windows: Sequence[Window],
    padding: View,
    filters: Filters,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    ends: View | None = None,
    runs: View | None = None,
    nonzero: View | None = None,
    has_many_rows: bool = False,
    band_pixels: int | None = None,
) -> Launch:
    """Source, operands and result have the axes (group, *pixels, channel), and the source's channels are contiguous.

    With `ends` they have one group, whose rows are shared out among the groups of weights. With `runs` the pixels
    are (batch, position), and only the live ones are computed. Rows that are not `nonzero` sum nothing.
    """
    weights, starts, dot = filters
    groups, panels, taps, depth, width = weights.shape
    shape = tile_shape(machine.isa, width // machine.isa.lanes, dot)
    pixels, epilogue = bind_pixels(source, windows, padding, formula, operands, result)
    rows = math.prod(pixels.sizes) if band_pixels is None else band_pixels
    if ends:
        # Few experts may have all the work, so each is cut for all threads.
        cut, height = _cut(machine, shape, 1, shape.rows, panels, taps, depth), sym_min(rows, _ROWS_OF_AN_EXPERT)
    else:
        cut = _cut_for(machine, shape, groups, rows, panels, taps, depth)
        height = ceil_div(rows, cut.row_tasks)
    pixels, table_bytes = with_table(pixels, height)
    blocked = cut.tap_block < taps or cut.depth_block < depth
    sums_bytes = 4 * width * (height * ceil_div(panels, cut.panel_tasks) if blocked else shape.rows)
    widened_at = table_bytes + sums_bytes
    widened_bytes = 0 if weights.dtype == dot.lane else 4 * width * cut.tap_block * cut.depth_block
    tiles = tile_table(machine.isa, shape)
    widening = tile_table(machine.isa, shape, weights.dtype) if widened_bytes else None
    operands_at = weights, weights.strides[0], starts, starts.strides[0]
    live = Runs(runs, *result.shape[1:3]) if runs else None  # type: ignore[call-arg]
    flags = None if widening else nonzero  # the first tile must widen the weights for the others
    experts = _Experts(ends, height) if ends else None
    args = _Args(
        pixels,
        BAND,
        *operands_at,
        depth,
        result.shape[-1],
        tiles,
        widening,
        cut,
        table_bytes,
        widened_at,
        experts,
        live,
        flags,
        Uneven.of(machine, shape, depth) if dot is WINOGRAD else None,
    )
    tasks = groups * cut.row_tasks * cut.panel_tasks
    shallow = has_many_rows and not widening and is_shallow(taps * depth, formula)
    return Launch(Contraction(shape, epilogue, shallow), args, tasks, widened_at + widened_bytes)
