"""Convolution with fewer multiplications. A task transforms patches, multiplies and transforms back, in its cache.

A patch for which that was not accurate is done again by the plain definition.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, when
from .._codegen.dots import BF16, FP32, Dot
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Span, stack_array
from .._codegen.values import Value, smaller
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import CACHE_LINE, round_up
from .._runtime.views import View
from .._system import l2_bytes
from .access import offset_of, share, unravel
from .contraction import Filters
from .direct_patch import Direct, bind_direct, emit_direct
from .machine import Machine, ceil_div
from .patch_range import Patch, RangeTest
from .patches import Axis, Corner, Grid, bind_grid, corners, emit_points
from .tile import EvenTiles, TileShape, call_tile, tile_shape, tile_table
from .toom_cook import Scheme, matrices, transform
from .windows import Epilogue, Tensor, Window, bind_epilogue

_SKEW = 16  # floats between rows, so that they do not fight over one set of the cache
_CYCLES_A_POINT = 5  # to transform one vector
_BYTES_A_CYCLE = 4  # from beyond L2


class Method(NamedTuple):
    """A longer filter is cut across into `pieces`, whose products are summed before they are transformed back."""

    down: Scheme
    across: Scheme
    pieces: int = 1
    dot: Dot = FP32

    @property
    def points(self) -> int:
        return self.down.points * self.across.points


class _Args(NamedTuple):
    grid: Grid
    group_stride: Int
    tensors: tuple[Tensor, ...]
    outputs: tuple[Int, ...]  # down and across
    weights: Memory
    starts: Memory
    group_starts: Int
    pieces: Int
    depth: Int
    columns: Int
    tiles: Memory
    tasks: tuple[Int, ...]  # groups, and along the panels and the patches
    pitch: Int  # from one patch's points to the next one's
    points_at: Int  # in the scratch, after the table
    sums_at: Int
    direct: Direct


@dataclass(frozen=True)
class Winograd:
    down: Scheme
    across: Scheme
    shape: TileShape
    epilogue: Epilogue
    test: RangeTest

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        width, dot, points = self.shape.width, self.shape.dot, self.down.points * self.across.points
        group, panel_task, patch_task = unravel(task, args.tasks)
        patches: Int = math.prod(args.grid.sizes)
        panels = (args.columns + (width - 1)) // width
        first, stop = share(patches, args.tasks[2], patch_task)
        table, phases = scratch.view(torch.int64), args.grid.sizes[-1]
        inputs, sums = (scratch + args.points_at).view(dot.source), (scratch + args.sums_at).view(dot.sums)
        grid = args.grid._replace(source=args.grid.source + group * args.group_stride)
        with corners(grid, first, stop - first + (args.pieces - 1) * phases) as (row, corner):
            table[row] = (inputs + row * args.pitch).address
            down, across = matrices(self.down).inputs, matrices(self.across).inputs
            emit_points(grid, corner, down, across, (0, args.depth), inputs + row * args.pitch, args.depth)

        zeros, sums_pitch = stack_array(torch.float32, width), points * width + _SKEW
        zeros[Span(0, width)] = 0.0
        tiles, depth = EvenTiles(stop - first, self.shape.rows), args.depth // dot.group
        steps = args.pieces * depth
        pace = smaller(CACHE_LINE, (tiles.count + (4 * width - 1)) // tiles.count)
        with loop(*share(panels, args.tasks[1], panel_task)) as panel:
            with loop(0, points) as point, loop(0, tiles.count) as index:
                block = args.weights + ((group * panels + panel) * points + point) * steps * width
                row, height = tiles[index]
                call_tile(
                    args.tiles,
                    height,
                    *(table + row, phases, args.pieces, point * depth, depth, block),
                    *(sums + (row * sums_pitch + point * width), sums_pitch, zeros, 0),
                    *((block + steps * width).view(torch.uint8) + index * steps * pace, pace, block),
                )
            with corners(grid, first, stop - first) as (row, corner):
                patch = self._transform_back(args, sums + row * sums_pitch, group, panel * width)
                with when(self.test.fails(patch, functools.partial(self._is_inside, args, corner))):
                    size, place = (self.down.outputs, self.across.outputs), group * panels + panel
                    emit_direct(args.direct, grid, corner, size, place, width, patch.bias, patch.outputs, scratch)
                self._finish(args, patch.outputs, group, corner, panel * width)

    def _transform_back(self, args: _Args, sums: Pointer, group: Value, left: Value) -> Patch:
        width, high, wide = self.shape.width, self.down.points, self.across.points
        outputs = stack_array(torch.float32, self.down.outputs * self.across.outputs * width)
        bias = args.starts + (group * args.group_starts + left)
        with loop(0, width, lanes()) as lane:
            patch = [[sums[Span(lane + (y * wide + x) * width, lanes())] for x in range(wide)] for y in range(high)]
            start = bias[Span(lane, lanes())]
            for at, value in enumerate(transform(matrices(self.down).outputs, matrices(self.across).outputs, patch)):
                outputs[Span(lane + at * width, lanes())] = value + start
        return Patch(outputs, bias, sums)

    def _is_inside(self, args: _Args, corner: Corner, output: Value) -> Value:
        high, wide = args.grid.axes
        y = corner.top + output // self.across.outputs * high.dilation
        x = corner.left + output % self.across.outputs * wide.dilation
        return (y < args.outputs[0]) & (x < args.outputs[1])

    def _finish(self, args: _Args, outputs: Pointer, group: Value, corner: Corner, left: Value) -> None:
        width = self.shape.width
        (image, top, first), (high_step, wide_step) = corner, (axis.dilation for axis in args.grid.axes)
        origins = [t.start + (t.group * group + offset_of([image, top, first], t.pixels[1:])) for t in args.tensors]
        steps = [(t.pixels[2] * high_step, t.pixels[3] * wide_step) for t in args.tensors]

        def each_pixel(finish: Callable[[list[Pointer], Pointer], None]) -> None:
            with (
                loop(0, self.down.outputs) as i,
                when(top + i * high_step < args.outputs[0]),
                loop(0, self.across.outputs) as j,
                when(first + j * wide_step < args.outputs[1]),
            ):
                rows = [origin + offset_of([i, j], step) for origin, step in zip(origins, steps)]
                finish(rows, outputs + (i * self.across.outputs + j) * width)

        with when(left + width <= args.columns):
            finish = self.epilogue.panel_finisher(args.tensors, origins, left, width)
            each_pixel(lambda rows, totals: finish((rows, totals)))
        with when(left + width > args.columns):
            each_pixel(lambda rows, totals: self.epilogue.finish_part(args.tensors, rows, totals, left, args.columns))


def cycles(method: Method, lanes: int, patches: float, depth: int, columns: int) -> float:
    """An estimate of the arithmetic."""
    products = (method.pieces * depth / method.dot.group + 8) * ceil_div(columns, lanes) / 2
    return patches * method.points * (products + _CYCLES_A_POINT * (ceil_div(depth, lanes) + ceil_div(columns, lanes)))


def with_fetching(work: float, nbytes: float) -> float:
    """Cycles, when the work overlaps most of the time that it takes to bring these bytes into L2."""
    return math.hypot(work, nbytes / _BYTES_A_CYCLE)


@functools.lru_cache(maxsize=1024)
def _cut(
    machine: Machine, method: Method, shape: TileShape, groups: int, patches: int, spare: int, depth: int, panels: int
) -> tuple[int, int]:
    """Tasks along the panels and the patches. `spare` patches are transformed beyond each task's own."""
    room, lanes = l2_bytes() * 3 // 4, machine.isa.lanes

    def estimate(panel_tasks: int, patch_tasks: int) -> float:
        height, columns = ceil_div(patches, patch_tasks), ceil_div(panels, panel_tasks) * shape.width
        nbytes = depth * method.dot.source.itemsize
        weights, own = method.points * method.pieces * nbytes * columns, method.points * (nbytes + 4 * shape.width)
        work = cycles(method, lanes, height, depth, columns) + cycles(method, lanes, spare, depth, 0) + 500
        work *= 1 + 0.5 / min(height, shape.rows)  # a low tile starves the multipliers
        spilled = max(own * height - room, 0) * (1 + columns / shape.width)
        fetched = (0 if weights + own * height < room else weights) + spilled
        rounds = ceil_div(groups * panel_tasks * patch_tasks, machine.threads)
        return (rounds + 0.1 * (machine.threads > 1)) * with_fetching(work, fetched)

    def even(tasks: int, others: int) -> int:
        return min(round_up(tasks, machine.threads // math.gcd(machine.threads, others)), patches)

    options = {
        (panel_tasks, patch_tasks)
        for panel_tasks in {ceil_div(panels, wide) for wide in (1, 2, 3, 4, 8, panels)}
        for least in (ceil_div(patches, shape.rows * tiles) for tiles in (1, 2, 3, 4, 5, 6, 8, 12, 16))
        for patch_tasks in (least, even(least, groups * panel_tasks))
    }
    return min(sorted(options), key=lambda option: estimate(*option))


def grid_of(source: View, windows: Sequence[Window], method: Method, outputs: Sequence[int], padding: View) -> Grid:
    """The source's axes are (batch, down, across, channel)."""
    axes = [
        Axis(ceil_div(count, w.dilation * scheme.outputs) + more, scheme.outputs, w.dilation, w.start, size, stride)
        for w, scheme, more, count, size, stride in zip(
            windows, method[:2], (0, method.pieces - 1), outputs, source.shape[1:], source.strides[1:]
        )
    ]
    return bind_grid(source, source.shape[0], axes, padding)


def _forwards(window: Window) -> Window:
    """The same inputs, from the first to the last."""
    if window.dilation > 0:
        return window
    return window._replace(dilation=-window.dilation, start=window.start + (window.taps - 1) * window.dilation)


def _range_test(method: Method, width: int, is_dense: bool) -> RangeTest:
    """Among more outputs, chance gives a wider range. Points in bf16 leave less room for one."""
    outputs = method.down.outputs * method.across.outputs
    return RangeTest(outputs, width, outputs * (4 if method.dot is BF16 else 8), is_dense)


def launch_winograd(
    machine: Machine,
    source: View,
    windows: Sequence[Window],
    padding: View,
    filters: Filters,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    method: Method,
    points: View,
    is_dense: bool,
) -> Launch:
    """As `launch_contraction`, for two windows that step by one.

    `points` are the filters transformed, with a tap for each point and piece. `is_dense` is as in `RangeTest`.
    """
    weights, starts, dot = points, filters.starts, method.dot
    (groups, panels, _, _, width), depth, skew = weights.shape, source.shape[-1], _SKEW * dot.group
    shape, outputs = tile_shape(machine.isa, width // machine.isa.lanes, dot), result.shape[2:4]
    forwards = [_forwards(window) for window in windows]
    grid = grid_of(source.restride(source.shape[1:], source.strides[1:]), forwards, method, outputs, padding)
    tensors, epilogue = bind_epilogue(formula, operands, result)
    patches, spare = math.prod(grid.sizes), (method.pieces - 1) * grid.sizes[-1]
    tasks = (groups, *_cut(machine, method, shape, groups, patches, spare, depth, panels))
    height, pitch = ceil_div(patches, tasks[2]), round_up(method.points * depth, skew) + skew
    points_at = round_up(8 * (height + spare), CACHE_LINE)
    sums_at = points_at + dot.source.itemsize * pitch * (height + spare)
    layer = weights, starts, starts.strides[0], method.pieces, depth, result.shape[-1], tile_table(machine.isa, shape)
    test = _range_test(method, width, is_dense)
    direct_at = sums_at + 4 * height * (method.points * width + _SKEW)
    direct, scratch = bind_direct(machine.isa, windows, filters, test.outputs, direct_at)
    args = _Args(grid, source.strides[0], tensors, outputs, *layer, tasks, pitch, points_at, sums_at, direct)
    return Launch(Winograd(method.down, method.across, shape, epilogue, test), args, math.prod(tasks), scratch)
