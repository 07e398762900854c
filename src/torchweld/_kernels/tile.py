"""The register tile: a few rows times one panel of packed weights. Every product of matrices is made of these."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import call_address, lanes, loop
from .._codegen.dots import FP32, WINOGRAD, Dot
from .._codegen.isa import Isa
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Number, Value, smaller
from .._runtime.launch import addresses_of
from .._runtime.views import View
from .grouped_tile import GroupedTile

_MOST_ROWS = 8  # each row's pointer takes one of x86's sixteen general registers
_UNROLL = 2


class TileShape(NamedTuple):
    rows: int
    vectors: int
    width: int  # of a panel, in columns
    dot: Dot


def tile_shape(isa: Isa, vectors: int, dot: Dot = FP32) -> TileShape:
    """As many rows as the registers hold, beside one row of weights and one spread input."""
    free = isa.registers - vectors - 1 - dot.spare_registers
    return TileShape(min(free // vectors, _MOST_ROWS), vectors, vectors * isa.lanes, dot)


def best_tile(isa: Isa, columns: int, dot: Dot = FP32) -> TileShape:
    """The tile that wastes least on padding. Narrow tiles are bound by their loads, so they count as dearer."""

    def cost(vectors: int) -> tuple[float, int]:
        panels = -(-columns // (vectors * isa.lanes))
        return panels * (vectors + 0.15) * (1.5 if vectors == 1 else 1.1 if vectors > usual else 1), -vectors

    # Sixteen registers also hold three vectors, in fewer rows. That pays only where it saves padding.
    usual = isa.registers // 8
    return tile_shape(isa, min(range(1, max(usual, 3 * (dot is FP32)) + 1), key=cost), dot)


@dataclass(frozen=True)
class Tile:
    """sums[row, column] = starts[row, column] + input[tap, row][skip + k] . weights[tap, k, column], over taps and k.

    k counts 32-bit lanes. `inputs` is a table of the rows' addresses, so convolutions need no unfolded copy.
    While it works, the tile fetches memory from `ahead` on, `pace` bytes for each k. `skip` is a multiple of the
    dot's chain.
    """

    rows: int
    vectors: int
    dot: Dot = FP32
    narrow: torch.dtype | None = None  # the weights' dtype, if the tile widens them and leaves a copy for the next

    @property
    def signature(self) -> tuple[torch.dtype | type[int], ...]:
        lane, sums = self.dot.lane, self.dot.sums
        return torch.int64, int, int, int, int, self.narrow or lane, sums, int, sums, int, torch.uint8, int, lane

    def emit(
        self,
        inputs: Pointer,
        tap_pitch: Value,
        taps: Value,
        skip: Value,
        depth: Value,
        weights: Pointer,
        sums: Pointer,
        sums_pitch: Value,
        starts: Pointer,
        starts_pitch: Value,
        ahead: Pointer,
        pace: Value,
        widened: Pointer,
    ) -> None:
        columns = self.columns
        totals = [[Variable((starts + starts_pitch * row)[column]) for column in columns] for row in range(self.rows)]
        fetched = Variable(ahead.address)

        def fetch() -> None:
            Pointer.at(fetched.value, torch.uint8).prefetch()
            fetched.value += pace

        self.accumulate(totals, inputs, tap_pitch, taps, skip, depth, weights, fetch, widened)
        self.store(totals, sums, sums_pitch)

    def store(self, totals: list[list[Variable]], sums: Pointer, pitch: Number) -> None:
        for row, row_totals in enumerate(totals):
            for column, total in zip(self.columns, row_totals):
                (sums + pitch * row)[column] = total.value

    @property
    def columns(self) -> list[Span]:
        return [Span(vector * lanes(), lanes()) for vector in range(self.vectors)]

    def accumulate(
        self,
        totals: list[list[Variable]],
        inputs: Pointer,
        tap_pitch: Value,
        taps: Value,
        skip: Number,
        depth: Value,
        weights: Pointer,
        fetch: Callable[[], None],
        widened: Pointer,
    ) -> None:
        columns, panel = self.columns, Variable(0)

        def factors(rows: list[Pointer], k: Value, step: int) -> Iterator[tuple[Value, Value]]:
            fetch()
            line = panel.value + step * self.vectors * lanes()
            loaded = [(weights + line)[column].to(self.dot.lane) for column in columns]
            for column, weight in zip(columns, loaded) if self.narrow else ():
                (widened + line)[column] = weight
            for row in rows:
                x = row[k + step].spread(lanes())
                yield from ((x, weight) for weight in loaded)

        def multiply(rows: list[Pointer], k: Value, count: int) -> None:
            every, steps = [total for row in totals for total in row], (factors(rows, k, step) for step in range(count))
            for total, value in zip(every, self.dot.accumulate([total.value for total in every], steps)):
                total.value = value
            panel.value += count * self.vectors * lanes()

        stop, unroll = depth + skip, max(_UNROLL, self.dot.chain)
        tail = stop - depth % unroll
        with loop(0, taps) as tap:
            rows = [Pointer.at(inputs[tap * tap_pitch + row], self.dot.lane) for row in range(self.rows)]
            with loop(skip, tail, unroll) as k:
                multiply(rows, k, unroll)
            if self.dot is not WINOGRAD:  # whose sums are in whole chains
                with loop(tail, stop) as k:
                    multiply(rows, k, 1)


@functools.cache
def tile_table(isa: Isa, shape: TileShape, narrow: torch.dtype | None = None) -> View:
    """The addresses of the tiles of 1 to `shape.rows` rows. All are built at once, so a new size never compiles."""
    dot, vectors, heights = shape.dot, shape.vectors, range(1, shape.rows + 1)
    if dot.format:
        return addresses_of([GroupedTile(rows, vectors, dot.format) for rows in heights], isa)
    return addresses_of([Tile(rows, vectors, dot, narrow) for rows in heights], isa)


def call_tile(table: Pointer, rows: Value, *arguments: Number | Pointer) -> None:
    call_address(table[rows - 1], *arguments)


class EvenTiles:
    """Cuts rows into tiles that differ by at most one row, since a tile of one or two rows starves the multipliers."""

    def __init__(self, rows: Value, most: Number) -> None:
        self.count = (rows + (most - 1)) // most
        self._least, self._longer = rows // self.count, rows % self.count

    def __getitem__(self, index: Value) -> tuple[Value, Value]:
        """A tile's first row and its number of rows."""
        return index * self._least + smaller(index, self._longer), self._least + (index < self._longer).to(torch.int64)
