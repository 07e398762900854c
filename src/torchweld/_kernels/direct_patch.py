"""One of Winograd's patches by the plain definition, with the bits that the direct kernel gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._codegen.control import loop
from .._codegen.isa import Isa
from .._codegen.memory import Pointer
from .._codegen.values import Value, constant, where
from .._runtime.launch import Int, Memory
from .._runtime.memory import CACHE_LINE, round_up
from .contraction import Filters
from .patches import Corner, Grid
from .tile import EvenTiles, call_tile, tile_shape, tile_table
from .windows import Window


class Direct(NamedTuple):
    windows: tuple[Window, ...]  # down and across
    weights: Memory
    depth: Int  # in lanes
    tiles: Memory
    tile_rows: Int
    table_at: Int  # in the scratch
    widened_at: Int


def bind_direct(
    isa: Isa, windows: Sequence[Window], filters: Filters, outputs: int, table_at: int
) -> tuple[Direct, int]:
    """For patches of so many outputs. Also gives where its part of the scratch ends."""
    weights, _, dot = filters
    _, _, taps, depth, width = weights.shape
    shape = tile_shape(isa, width // isa.lanes, dot)
    narrow = None if weights.dtype == dot.lane else weights.dtype
    tiles = tile_table(isa, shape, narrow) if narrow else tile_table(isa, shape)
    widened_at = table_at + round_up(8 * taps * outputs, CACHE_LINE)
    direct = Direct(tuple(windows), weights, depth, tiles, shape.rows, table_at, widened_at)
    return direct, widened_at + (4 * taps * depth * width if narrow else 0)


def emit_direct(
    direct: Direct,
    grid: Grid,
    corner: Corner,
    size: tuple[int, int],
    panel: Value,
    width: int,
    bias: Pointer,
    outputs: Pointer,
    scratch: Pointer,
) -> None:
    """Writes a row of `outputs` for each pixel of a patch of this size. `panel` counts through all groups."""
    (high, wide), (down, across), count = grid.axes, direct.windows, math.prod(size)
    table, image = (scratch + direct.table_at).view(torch.int64), grid.source + corner.image * grid.batch_stride
    with loop(0, down.taps) as i, loop(0, size[0]) as row:
        y = corner.top + row * high.dilation + down.start + i * down.dilation
        with loop(0, across.taps) as j, loop(0, size[1]) as column:
            x = corner.left + column * wide.dilation + across.start + j * across.dilation
            inside = (y >= 0) & (y < high.size) & (x >= 0) & (x < wide.size)
            address = (image + (y * high.stride + x * wide.stride)).address
            table[(i * across.taps + j) * count + row * size[1] + column] = where(inside, address, grid.padding.address)
    taps = down.taps * across.taps
    weights = direct.weights + panel * taps * direct.depth * width
    tiles = EvenTiles(constant(count), direct.tile_rows)
    with loop(0, tiles.count) as index:
        first, height = tiles[index]
        call_tile(
            direct.tiles,
            height,
            *(table + first, count, taps, 0, direct.depth, weights),
            *(outputs + first * width, width, bias, 0),
            *(weights, 0, scratch + direct.widened_at),
        )
