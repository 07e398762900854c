"""What attention's forward and backward kernels share: heads, packed panels, and products of a block of rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, partial_span, when
from .._codegen.dots import BF16
from .._codegen.memory import Pointer, Span, stack_array
from .._codegen.values import Number, Value, shuffle, smaller, where
from .._runtime.launch import Int, Memory
from .._runtime.memory import round_up
from .._runtime.views import View
from .access import offset_of
from .tile import EvenTiles, TileShape, call_tile
from .transpose import emit_square

BLOCK = 48  # queries: a whole number of tiles of 6 or of 8 rows
LINE = 16  # floats in a cache line


class Heads(NamedTuple):
    """A tensor of (batch, head, position, feature), with the strides of those axes."""

    start: Memory
    outer: tuple[Int, Int]
    pitch: Int
    step: Int

    @staticmethod
    def of(view: View) -> Heads:
        batch, head, position, feature = view.strides
        return Heads(view, (batch, head), position, feature)

    def after(self, position: Value) -> Heads:
        return self._replace(start=self.start + position * self.pitch)

    def row(self, batch: Value, head: Value, position: Number = 0) -> Pointer:
        return self.start + offset_of([batch, head, position], [*self.outer, self.pitch])


def scratch_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each part starts, and where the last one ends. All count floats."""
    return list(itertools.accumulate((round_up(size, LINE) for size in sizes), initial=0))


def pack_rows(target: Pointer, source: Pointer, pitch: Value, count: Value, features: Value, shape: TileShape) -> None:
    """Makes panels whose columns are the source's features. A sum then runs over the source's rows."""
    width, group = shape.width, shape.dot.group
    rows = (count + (group - 1)) // group
    with loop(0, features, width) as left, loop(0, rows) as row:
        for lane in range(0, width, lanes()):
            at, rest = row * group, features - left - lane
            vector = (source + at * pitch)[partial_span(left + lane, rest)]
            if shape.dot is BF16:
                second = (source + (at + 1) * pitch)[partial_span(left + lane, where(at + 1 < count, rest, 0))]
                vector = shuffle(vector, second, [each // 2 + each % 2 * lanes() for each in range(2 * lanes())])
                vector = vector.bits_as(torch.float32)
            target[Span(left * rows + row * width + lane, lanes())] = vector


class _Square(NamedTuple):
    """A part of a matrix that one transposition moves, with its offsets in the matrix and in the panel."""

    plain: Value
    packed: Value
    rows: Value
    features: Value


@contextmanager
def _squares(first: Value, stop: Value, pitch: Number, features: Value, width: int) -> Iterator[_Square]:
    """Of the panel that starts at the row `first`."""
    with (
        blocks(first, smaller(first + width, stop), lanes()) as (row, count),
        blocks(0, features, lanes()) as (at, depth),
    ):
        yield _Square(row * pitch + at, first * features + at * width + row - first, count, depth)


def pack_transposed(
    target: Pointer, source: Pointer, pitch: Value, features: Value, start: Number, stop: Value, width: int
) -> None:
    """Makes panels whose columns are the source's rows from `start` to `stop`. A sum then runs over the features."""
    with loop(start, stop, width) as first:
        with when(first + width > stop), loop(0, features) as feature:
            target[Span(first * features + feature * width, width)] = 0.0  # what lay there might be slow to multiply
        with _squares(first, stop, pitch, features, width) as square:
            emit_square(source + square.plain, pitch, target + square.packed, width, square.rows, square.features)


def unpack_transposed(target: Pointer, source: Pointer, pitch: Value, features: Value, rows: Value, width: int) -> None:
    """The reverse of `pack_transposed`."""
    with loop(0, rows, width) as first, _squares(first, rows, pitch, features, width) as square:
        emit_square(source + square.packed, width, target + square.plain, pitch, square.features, square.rows)


class Rows(NamedTuple):
    """The left side of a product. A row may lie in several runs, and `table` then has `BLOCK` addresses for each."""

    table: Pointer
    length: Value  # how many rows
    depth: Number  # of each run
    runs: Number = 1
    skip: Number = 0  # from each address to its run


class _TileArgs(NamedTuple):
    """As `Tile.emit` takes them."""

    inputs: Pointer
    tap_pitch: Number
    taps: Number
    skip: Number
    depth: Number
    weights: Pointer
    sums: Pointer
    sums_pitch: Number
    starts: Pointer
    starts_pitch: Number
    ahead: Pointer
    pace: Number
    widened: Pointer


def multiply(
    tiles: Pointer, shape: TileShape, rows: Rows, panel: Pointer, sums: Pointer, pitch: Number, *, adds: bool = False
) -> None:
    """Writes the rows times one panel to `sums`, or adds that to them."""
    cut, zeros = EvenTiles(rows.length, shape.rows), stack_array(torch.float32, shape.width)
    zeros[Span(0, shape.width)] = 0.0
    with loop(0, cut.count) as index:
        row, height = cut[index]
        target = sums + row * pitch
        args = _TileArgs(
            inputs=rows.table + row,
            tap_pitch=BLOCK,
            taps=rows.runs,
            skip=rows.skip,
            depth=rows.depth,
            weights=panel,
            sums=target,
            sums_pitch=pitch,
            starts=target if adds else zeros,
            starts_pitch=pitch if adds else 0,
            ahead=panel,
            pace=0,
            widened=panel,
        )
        call_tile(tiles, height, *args)
