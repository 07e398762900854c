"""The rule for `grid_sample`, on which deformable attention and warping are built."""

from __future__ import annotations

import functools
import operator

import torch
from torch.fx import Node

from ..._codegen.formula import Formula, apply, operand, select
from ..._ir.graph import dtype_of, shape_of
from .builder import Builder, Declined, lowers

_F32 = torch.float32
_BILINEAR, _ZEROS, _BORDER = 0, 0, 1
_TABLE, _COLUMNS, _ROWS = 0, 1, 3  # among the operands. Each axis has its places and then its size.


def _neighbours(at: int, padding: int, align_corners: bool) -> list[tuple[Formula, Formula, Formula]]:
    """Along one axis, the index of each of the two, whether it lies inside, and its weight."""
    given, size = operand(at, _F32), operand(at + 1, _F32)
    place = (given + 1) * ((size - 1) * 0.5) if align_corners else apply("fma", given + 1, size * 0.5, -0.5)
    if padding == _BORDER:  # where torch takes NaN for zero
        place = apply("at_most", select(place > 0, place, 0), size - 1)
    first = apply("floor", place)
    found = []
    for index, weight in ((first, 1 - (place - first)), (first + 1, place - first)):
        is_inside = (index >= 0) & (index < size)
        found.append((select(is_inside, index, 0).to(torch.int32), is_inside, weight))
    return found


@lowers(torch.ops.aten.grid_sampler_2d.default)
def grid_sample(b: Builder, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    (batch, channels, height, width), (grids, *pixels, coordinates) = shape_of(x), shape_of(grid)
    if mode != _BILINEAR or padding not in (_ZEROS, _BORDER) or {dtype_of(x), dtype_of(grid)} != {_F32}:
        raise Declined("only bilinear sampling of float32, padded by zeros or the border")
    if coordinates != 2:
        raise Declined("the grid does not have two coordinates")
    table = b.reshape(b.permute(x, (2, 3, 0, 1)), (height, width, batch, 1, 1, channels))
    operands = [table]
    for axis, size in enumerate((width, height)):
        operands += b.narrow(grid, 3, axis, 1), b.scalar(size, _F32)
    terms = [
        select(row_inside & column_inside, Formula("take", _F32, (row, column), (_TABLE, False)), 0) * (down * across)
        for row, row_inside, down in _neighbours(_ROWS, padding, align_corners)
        for column, column_inside, across in _neighbours(_COLUMNS, padding, align_corners)
    ]
    sampled = b.map_reduce(functools.reduce(operator.add, terms), operands, (grids, *pixels, channels))
    return b.permute(sampled, (0, 3, 1, 2))
