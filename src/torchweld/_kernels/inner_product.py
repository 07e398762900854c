"""Winograd's inner product: x1 w1 + x2 w2 = (x1 + w2)(x2 + w1) - x1 x2 - w1 w2.

The last two terms are each summed once, for a row and for a column. So two products cost one multiplication and two
additions, which some cores do beside their multiplications. The sums lose nothing only if x and w are of a size. This
file scales the rows so, and multiplies the plain way those whose values are too uneven.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import call_address, lanes, loop, when
from .._codegen.dots import WINOGRAD
from .._codegen.isa import Isa
from .._codegen.memory import Pointer, Span, Variable, stack_array
from .._codegen.values import Value, constant, count_lanes, fma, fold_lanes, iota, shuffle, smaller, where
from .._runtime.launch import AddressTable, Int, Launch, Memory
from .._runtime.memory import round_up
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import share, unravel
from .machine import Machine
from .runs import Runs
from .tile import Tile, TileShape

_F32 = torch.float32
_PARTS = 16  # of a row, each with a sum of squares
GROUP = WINOGRAD.chain * _PARTS  # values that are scaled together
MOST_IGNORED = 11  # inputs that a column may give next to no weight. An even row has its size from more than those.
_LEAST_SHARE = 2.0**-12  # of a row's sum of squares, for a part to count
_LEAST_TOTAL = 2.0**-100
_PRODUCTS, _SCALE, _IS_UNEVEN = range(3)  # these follow each row's values


class _Args(NamedTuple):
    source: Memory
    pitch: Int
    factors: Memory
    target: Memory
    width: Int  # of the target's rows, in whole groups
    rows: Int
    depth: Int
    tasks: Int
    runs: Runs | None


def _if_live(runs: Runs | None, row: Value) -> AbstractContextManager[None]:
    if runs is None:
        return nullcontext()
    sequence, position = unravel(row, [runs.batch, runs.length])
    first, count = runs.of_sequence(sequence)
    return when((position >= first) & (position < first + count))


def power_of_root(squares: Value) -> Value:
    """The power of two that is nearest to the square root, from -63 for zero to 64 for infinity and NaN."""
    return ((abs(squares).bits_as(torch.int32) >> 23) - 126) >> 1


def two_to(power: Value) -> Value:
    return ((power + 127) << 23).bits_as(_F32)


def _groups(args: _Args, source: Pointer) -> Iterator[dict[Value, Value]]:
    """Walks a row, and gives each group's vectors times their factors, by where they start. Zeros fill the last."""

    def group(first: Value, is_whole: bool) -> dict[Value, Value]:
        vectors = {}
        for start in (first + at for at in range(0, GROUP, _PARTS)):
            mask = None if is_whole else iota(_PARTS, torch.int32) < (args.depth - start).to(torch.int32)
            vectors[start] = source[Span(start, _PARTS, mask)] * args.factors[Span(start, _PARTS)]
        return vectors

    tail = args.depth - args.depth % GROUP
    with loop(0, tail, GROUP) as first:
        yield group(first, is_whole=True)
    with when(tail < args.depth):
        yield group(tail, is_whole=False)


def _totals() -> list[Variable]:
    return [Variable(constant(0, _F32, _PARTS)) for _ in range(WINOGRAD.chain)]


@dataclass(frozen=True)
class ScaleRows:
    """To a norm near one. Every factor is a power of two, so nothing is rounded."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.rows, args.tasks, task)) as row, _if_live(args.runs, row):
            source, target = args.source + row * args.pitch, args.target + row * (args.width + _PARTS)
            squares = _totals()
            for group in _groups(args, source):
                for total, vector in zip(squares, group.values()):
                    total.value = fma(vector, vector, total.value)
            parts = functools.reduce(operator.add, (total.value for total in squares))
            whole = fold_lanes(operator.add, parts)
            power = power_of_root(whole)
            products = self._write(args, source, target, two_to(-power))
            is_spread = count_lanes(parts >= whole * _LEAST_SHARE) > MOST_IGNORED
            is_even, after = is_spread & (whole > _LEAST_TOTAL) & (whole < math.inf), target + args.width
            after[_PRODUCTS], after[_SCALE] = where(is_even, products, 0.0), two_to(power)
            after.view(torch.int32)[_IS_UNEVEN] = ~is_even

    def _write(self, args: _Args, source: Pointer, target: Pointer, scale: Value) -> Value:
        """Gives the sum of x1 x2. Each value is multiplied by the next, and only those that begin a pair are kept."""
        products = _totals()
        for group in _groups(args, source):
            vectors = [vector * scale for vector in group.values()]
            for start, total, vector, following in zip(group, products, vectors, [*vectors[1:], vectors[0]]):
                target[Span(start, _PARTS)] = vector
                total.value = fma(vector, shuffle(vector, following, range(1, _PARTS + 1)), total.value)
        begins = (((iota(_PARTS, torch.int32) + at) % WINOGRAD.chain).eq(0) for at in range(0, GROUP, _PARTS))
        kept = (where(mask, total.value, 0.0) for mask, total in zip(begins, products))
        return fold_lanes(operator.add, functools.reduce(operator.add, kept))


class ScaledRows(NamedTuple):
    values: View
    products: View  # each row's sum of x1 x2
    scales: View


def launch_scale_rows(machine: Machine, source: View, factors: View, runs: Runs | None) -> tuple[Launch, ScaledRows]:
    """The source's rows are contiguous, and evenly spaced. `factors` has one for each input, in whole groups."""
    (rows, depth), (width,) = source.shape, factors.shape
    target = View.new(_F32, (rows, width + _PARTS))
    tasks = sym_min(machine.task_count(rows * depth / 2), rows)
    args = _Args(source, source.strides[0], factors, target, width, rows, depth, tasks, runs)
    values = target.narrow(1, 0, round_up(depth, WINOGRAD.chain))
    scaled = ScaledRows(values, target.narrow(1, width + _PRODUCTS, 1), target.narrow(1, width + _SCALE, 1))
    return Launch(ScaleRows(), args, tasks), scaled


@functools.cache
def _plain_tile(isa: Isa, shape: TileShape) -> View:
    return AddressTable([Tile(shape.rows, shape.vectors)], isa).view()


class Uneven(NamedTuple):
    """What a contraction needs for the rows that it must multiply the plain way."""

    tile: Memory  # the address of a plain one
    flag: Int  # its place in each row

    @staticmethod
    def of(machine: Machine, shape: TileShape, depth: int) -> Uneven:
        return Uneven(_plain_tile(machine.isa, shape), round_up(depth, GROUP) + _IS_UNEVEN)

    def _holds(self, row: Value) -> Value:
        return Pointer.at(row, torch.int32)[self.flag].to(torch.int64)

    def among(self, inputs: Pointer, height: Value) -> Value:
        """How many there are in a tile."""
        found = Variable(0)
        with loop(0, height) as line:
            found.value += self._holds(inputs[line])
        return found.value

    def redo(
        self, shape: TileShape, inputs: Pointer, height: Value, depth: Value, panel: Pointer, sums: Pointer
    ) -> None:
        """The tile's other rows keep their sums, so that no row's bits depend on its neighbours."""
        width, plain = shape.width, stack_array(_F32, shape.rows * shape.width)
        plain[Span(0, width)] = 0.0
        rows = stack_array(torch.int64, shape.rows)
        for at in range(shape.rows):
            rows[at] = inputs[smaller(at, height - 1)]
        call_address(self.tile[0], rows, 0, 1, 0, depth, panel, plain, width, plain, 0, panel, 0, panel)
        with loop(0, height) as line, when(self._holds(inputs[line]).ne(0)), loop(0, width, lanes()) as column:
            sums[Span(line * width + column, lanes())] = plain[Span(line * width + column, lanes())]
