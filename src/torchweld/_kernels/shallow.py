"""Products with short sums. Calling a tile and passing its sums through memory would cost as much as they do."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, when
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.primitives import cost_of
from .._codegen.values import Value
from .tile import Tile, TileShape
from .windows import Epilogue, Pixels, PixelTable, Sum, tap_count

_MOST_LANES = 64  # in a sum
_TILES_AT_A_TIME = 16  # so that their rows stay in the cache from panel to panel
_MOST_INSTRUCTIONS = 48  # in an epilogue, which is written out for each of the tile's vectors
_PACKED_TOGETHER = 4  # vectors of bytes


def is_shallow(lanes_in_a_sum: int, epilogue: Formula) -> bool:
    return lanes_in_a_sum <= _MOST_LANES and cost_of(epilogue) <= _MOST_INSTRUCTIONS


class Panels(NamedTuple):
    """A task's share of one group's weights."""

    weights: Pointer
    starts: Pointer
    depth: Value
    columns: Value
    first: Value
    stop: Value


def multiply_shallow(
    shape: TileShape, epilogue: Epilogue, pixels: Pixels, table: PixelTable, rows: Value, panels: Panels, sums: Pointer
) -> None:
    """The tile stands inline, and its sums go through the epilogue in their registers."""
    tile, taps = Tile(shape.rows, shape.vectors, shape.dot), tap_count(pixels)
    table.repeat_last(rows, shape.rows - 1)
    with (
        blocks(0, rows, _TILES_AT_A_TIME * shape.rows) as (top, count),
        loop(panels.first, panels.stop) as panel,
        loop(top, top + count, shape.rows) as row,
    ):
        left = panel * shape.width
        for pixel in range(shape.rows) if any(epilogue.varies[1:]) else ():  # stores alone do not hold the core up
            table.prefetch(row + pixel, left + shape.width, shape.width)
        weights, starts = panels.weights + left * taps * panels.depth, panels.starts + left
        totals = [[Variable(starts[column]) for column in tile.columns] for _ in range(shape.rows)]
        tile.accumulate(totals, table.inputs + row, pixels.pitch, taps, 0, panels.depth, weights, lambda: None, weights)
        with when(left + shape.width <= panels.columns):
            _finish(epilogue, pixels, table, row, left, totals)
        with when(left + shape.width > panels.columns):
            tile.store(totals, sums, shape.width)
            with loop(0, shape.rows) as line:
                places = table.rows(row + line)
                epilogue.finish_part(pixels.tensors, places, sums + line * shape.width, left, panels.columns)


def _finish(
    epilogue: Epilogue, pixels: Pixels, table: PixelTable, row: Value, left: Value, totals: list[list[Variable]]
) -> None:
    tensors, spans = pixels.tensors, [Span(left + at * lanes(), lanes()) for at in range(len(totals[0]))]
    loaded = [epilogue.shared(tensors, table.rows(row), span) for span in spans]
    together = max(_PACKED_TOGETHER // len(spans), 1) if epilogue.formula.dtype == torch.uint8 else 1
    for first in range(0, len(totals), together):
        panels = []
        for line, each in enumerate(totals[first : first + together], first):
            places = table.rows(row + line)
            panels.append([Sum(places, span, total.value, shared) for span, total, shared in zip(spans, each, loaded)])
        epilogue.finish_panels(tensors, panels)
