"""Matrices in the layout that tiles read: panels of a few vectors' width, each with its rows one after another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, partial_span
from .._codegen.memory import Pointer, Span
from .._codegen.values import Number, Value, iota, smaller
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import WeightPages
from .._runtime.views import View
from .access import share
from .machine import Machine, ceil_div


def pack_weights(weights: torch.Tensor, width: int, pages: WeightPages) -> torch.Tensor:
    """(group, column, tap, channel) becomes (group, panel, tap, channel, column), padded with zeros."""
    groups, columns, taps, depth = weights.shape
    packed = pages.zeros((groups, ceil_div(columns, width), taps, depth, width), weights.dtype)
    by_column, full = packed.permute(0, 1, 4, 2, 3), columns // width
    by_column[:, :full] = weights[:, : full * width].unflatten(1, (full, width))
    if columns % width:
        by_column[:, full, : columns % width] = weights[:, full * width :]
    return packed


class Matrix(NamedTuple):
    start: Memory
    rows: Int
    columns: Int
    row_stride: Int
    column_stride: Int


def emit_panel(target: Pointer, matrix: Matrix, left: Number, width: int, contiguous: bool) -> None:
    """Packs the panel that starts at column `left`. Columns past the matrix hold harmless numbers."""
    with loop(0, width, lanes()) as lane:
        column = lane + left
        if contiguous:
            span = partial_span(column, matrix.columns - column)
        else:
            offsets = smaller(iota(lanes()) + column, matrix.columns - 1) * matrix.column_stride
        with loop(0, matrix.rows) as row:
            source = matrix.start + row * matrix.row_stride
            target[Span(row * width + lane, lanes())] = source[span] if contiguous else source.gather(offsets)


class _Args(NamedTuple):
    matrix: Matrix
    batch_stride: Int
    target: Memory
    batches: Int
    panels: Int
    tasks: Int


@dataclass(frozen=True)
class Pack:
    width: int
    contiguous: bool

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.batches * args.panels, args.tasks, task)) as index:
            matrix = args.matrix._replace(start=args.matrix.start + index // args.panels * args.batch_stride)
            target = args.target + index * matrix.rows * self.width
            emit_panel(target, matrix, index % args.panels * self.width, self.width, self.contiguous)


def launch_pack(machine: Machine, matrices: View, width: int) -> tuple[Launch, View]:
    """Packs (batch, row, column) at run time, for a product whose right side is not constant."""
    batches, rows, columns = matrices.shape
    panels = ceil_div(columns, width)
    packed = View.new(torch.float32, (batches, panels, 1, rows, width))
    tasks = min(machine.task_count(packed.numel / 2), batches * panels)
    matrix = Matrix(matrices, rows, columns, *matrices.strides[1:])
    args = _Args(matrix, matrices.strides[0], packed, batches, panels, tasks)
    return Launch(Pack(width, matrices.strides[2] == 1), args, tasks), packed
