"""An image as a grid of patches, each of which a pair of small matrices turns into Winograd's points."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, spans, when
from .._codegen.memory import Pointer, Span, Variable, stack_array
from .._codegen.narrowing import nearest_bfloat16
from .._codegen.values import Number, Value, iota, smaller, where
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import share, unravel
from .machine import Machine, ceil_div
from .toom_cook import MOST_POINTS, Matrix, transform


class Axis(NamedTuple):
    """Entry j of patch (t, phase) is input `(t * step + j) * dilation + phase + start`, or padding."""

    patches: Int
    step: Int
    dilation: Int
    start: Int
    size: Int
    stride: Int


class Grid(NamedTuple):
    source: Memory
    batch_stride: Int
    axes: tuple[Axis, ...]  # down and across
    sizes: tuple[Int, ...]  # the batch, then each axis's patches and phases
    padding: Memory


def bind_grid(source: View, batch: int, axes: Sequence[Axis], padding: View) -> Grid:
    sizes = (batch, *(size for axis in axes for size in (axis.patches, max(axis.dilation, 1))))
    return Grid(source, source.strides[0], tuple(axes), sizes, padding)


class Corner(NamedTuple):
    """Of a patch's outputs."""

    image: Value
    top: Value
    left: Value


@contextmanager
def corners(grid: Grid, first: Value, count: Value) -> Iterator[tuple[Value, Corner]]:
    """Walks some patches, counting from zero. Past the last image, the first comes again."""
    places = [Variable(place) for place in unravel(first, grid.sizes)]
    with loop(0, count) as index:
        image, *rest = (place.value for place in places)
        top, left = (t * axis.step * axis.dilation + phase for axis, t, phase in zip(grid.axes, rest[::2], rest[1::2]))
        yield index, Corner(image, top, left)
        with ExitStack() as carries:  # cheaper than a division for each axis
            for place, size in zip(reversed(places), reversed(grid.sizes)):
                place.value += 1
                carries.enter_context(when(place.value.eq(size)))
                place.value = 0


def emit_points(
    grid: Grid,
    corner: Corner,
    down: Matrix,
    across: Matrix,
    channels: tuple[Number, Value],
    target: Pointer,
    pitch: Value,
) -> None:
    """Transforms this range of one patch's channels. Its points lie `pitch` apart."""
    (batch, top, left), (high, wide), dtype = corner, grid.axes, grid.source.dtype
    rows, columns = len(down[0]), len(across[0])
    table = stack_array(torch.int64, rows * MOST_POINTS)
    x = iota(MOST_POINTS) * wide.dilation + (left + wide.start)
    addresses = x * (wide.stride * dtype.itemsize) + (grid.source + batch * grid.batch_stride).address
    with loop(0, rows) as row:
        y = top + high.start + row * high.dilation
        inside = (x >= 0) & (x < where((y >= 0) & (y < high.size), wide.size, 0))
        entries = where(inside, addresses + y * (high.stride * dtype.itemsize), grid.padding.address)
        table[Span(row * MOST_POINTS, MOST_POINTS)] = entries
    for span in spans(*channels):
        patch = [
            [Pointer.at(table[row * MOST_POINTS + column], dtype)[span].to(torch.float32) for column in range(columns)]
            for row in range(rows)
        ]
        for point, value in enumerate(transform(down, across, patch)):
            (target + pitch * point)[span] = nearest_bfloat16(value) if target.dtype == torch.bfloat16 else value


class _Args(NamedTuple):
    grid: Grid
    target: Memory
    strides: tuple[Int, ...]  # image, patch of the image, point
    channels: Int
    tasks: tuple[Int, ...]  # along the patches and the channels


@dataclass(frozen=True)
class Points:
    down: Matrix
    across: Matrix

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        patch_task, channel_task = unravel(task, args.tasks)
        vectors = share((args.channels + (lanes() - 1)) // lanes(), args.tasks[1], channel_task)
        channels = vectors[0] * lanes(), smaller(vectors[1] * lanes(), args.channels)
        each: Int = math.prod(args.grid.sizes[1:])
        first, stop = share(args.grid.sizes[0] * each, args.tasks[0], patch_task)
        with corners(args.grid, first, stop - first) as (index, corner):
            target = args.target + (
                corner.image * args.strides[0] + (first + index - corner.image * each) * args.strides[1]
            )
            emit_points(args.grid, corner, self.down, self.across, channels, target, args.strides[2])


def launch_points(machine: Machine, grid: Grid, down: Matrix, across: Matrix, target: View) -> Launch:
    """The target's axes are (image, patch, point, channel)."""
    images, patches, _, channels = target.shape
    wanted = machine.task_count(4 * target.numel / machine.isa.lanes)
    patch_tasks = min(wanted, images * patches)
    tasks = patch_tasks, min(ceil_div(wanted, patch_tasks), ceil_div(channels, machine.isa.lanes))
    return Launch(Points(down, across), _Args(grid, target, target.strides[:3], channels, tasks), math.prod(tasks))
