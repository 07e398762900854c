"""Winograd's inner product: x1 w1 + x2 w2 = (x1 + w2)(x2 + w1) - x1 x2 - w1 w2.

The last two terms are each summed once, for a row and for a column. So two products cost one multiplication and two
additions, which some cores do beside their multiplications. The sums lose nothing only if x and w are of a size. This
file scales the rows so, and multiplies the plain way those whose values are too uneven.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import call_address, lanes, loop, when
from .._codegen.dots import WINOGRAD
from .._codegen.isa import Isa
from .._codegen.memory import Pointer, Span, Variable, stack_array
from .._codegen.values import Value, constant, fma, fold_lanes, iota, shuffle, smaller, where
from .._codegen.vector_math import two_to
from .._runtime.launch import Int, Launch, Memory, addresses_of
from .._runtime.memory import round_up
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import share, unravel
from .machine import Machine
from .runs import Runs
from .tile import Tile, TileShape

_F32 = torch.float32
_LANES = 16
GROUP = WINOGRAD.chain * _LANES  # values that are scaled together
_CAP = 0.25  # of a row's mean square: the most that one value counts for
_MOST_GROWTH = 256  # of the squared error, over the plain sum's
_LEAST_TOTAL = 2.0**-100
_FEW_ROWS = 2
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


def most_slight(depth: Value) -> Value:
    """How many inputs an output may give next to no weight. Chance gives far fewer."""
    return (depth >> 5) + 8


def _groups(args: _Args, source: Pointer) -> Iterator[dict[Value, Value]]:
    """Walks a row, and gives each group's vectors times their factors, by where they start. Zeros fill the last."""

    def group(first: Value, is_whole: bool) -> dict[Value, Value]:
        vectors = {}
        for start in (first + at for at in range(0, GROUP, _LANES)):
            mask = None if is_whole else iota(_LANES, torch.int32) < (args.depth - start).to(torch.int32)
            vectors[start] = source[Span(start, _LANES, mask)] * args.factors[Span(start, _LANES)]
        return vectors

    tail = args.depth - args.depth % GROUP
    with loop(0, tail, GROUP) as first:
        yield group(first, is_whole=True)
    with when(tail < args.depth):
        yield group(tail, is_whole=False)


class _Total:
    """A sum over a row, with a register for each vector of a group."""

    def __init__(self) -> None:
        self.parts = [Variable(constant(0, _F32, _LANES)) for _ in range(WINOGRAD.chain)]

    def of_all(self) -> Value:
        return _sum(part.value for part in self.parts)

    def of_pairs(self) -> Value:
        """Of the places at which a pair begins."""
        begins = (((iota(_LANES, torch.int32) + at) % WINOGRAD.chain).eq(0) for at in range(0, GROUP, _LANES))
        return _sum(where(mask, part.value, 0.0) for mask, part in zip(begins, self.parts))


def _sum(vectors: Iterable[Value]) -> Value:
    return fold_lanes(operator.add, functools.reduce(operator.add, vectors))


@dataclass(frozen=True)
class ScaleRows:
    """To a norm near one. Every factor is a power of two, so nothing is rounded."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.rows, args.tasks, task)) as row, _if_live(args.runs, row):
            source, squares = args.source + row * args.pitch, _Total()
            for group in _groups(args, source):
                for total, vector in zip(squares.parts, group.values()):
                    total.value = fma(vector, vector, total.value)
            self._write(args, source, args.target + row * (args.width + _LANES), squares.of_all())

    def _write(self, args: _Args, source: Pointer, target: Pointer, total: Value) -> None:
        power, depth = power_of_root(total), args.depth.to(_F32)
        scale = two_to(-power)
        norm = total * scale * scale  # squared
        products, crossed, capped, cap = _Total(), _Total(), _Total(), norm * _CAP / depth
        for group in _groups(args, source):
            vectors = [vector * scale for vector in group.values()]
            for at, (start, vector) in enumerate(zip(group, vectors)):
                target[Span(start, _LANES)] = vector
                product = vector * shuffle(vector, vectors[(at + 1) % len(vectors)], range(1, _LANES + 1))
                products.parts[at].value += product
                crossed.parts[at].value = fma(product, product, crossed.parts[at].value)
                capped.parts[at].value += smaller(vector * vector, cap)
        # Rounding errors follow the row's norm, and the x1 x2 that the sums carry. An output's own size follows what is
        # left of that norm without the inputs that it slights, which may be the row's largest.
        noise = norm + 2 * depth * crossed.of_pairs()
        signal = capped.of_all() - (2 * most_slight(args.depth)).to(_F32) * cap
        is_even = (noise <= signal * _MOST_GROWTH) & (total > _LEAST_TOTAL) & (total < math.inf)
        after = target + args.width
        after[_PRODUCTS], after[_SCALE] = where(is_even, products.of_pairs(), 0.0), two_to(power)
        after.view(torch.int32)[_IS_UNEVEN] = ~is_even


class ScaledRows(NamedTuple):
    values: View
    products: View  # each row's sum of x1 x2
    scales: View


def launch_scale_rows(machine: Machine, source: View, factors: View, runs: Runs | None) -> tuple[Launch, ScaledRows]:
    """The source's rows are contiguous, and evenly spaced. `factors` has one for each input, in whole groups."""
    (rows, depth), (width,) = source.shape, factors.shape
    target = View.new(_F32, (rows, width + _LANES))
    tasks = sym_min(machine.task_count(rows * depth / 2), rows)
    args = _Args(source, source.strides[0], factors, target, width, rows, depth, tasks, runs)
    values = target.narrow(1, 0, round_up(depth, WINOGRAD.chain))
    scaled = ScaledRows(values, target.narrow(1, width + _PRODUCTS, 1), target.narrow(1, width + _SCALE, 1))
    return Launch(ScaleRows(), args, tasks), scaled


@functools.cache
def _plain_tiles(isa: Isa, shape: TileShape) -> View:
    return addresses_of([Tile(rows, shape.vectors) for rows in (_FEW_ROWS, shape.rows)], isa)


class Uneven(NamedTuple):
    """What a contraction needs for the rows that it must multiply the plain way."""

    tiles: Memory  # the addresses of a low one and a whole one
    flag: Int  # its place in each row

    @staticmethod
    def of(machine: Machine, shape: TileShape, depth: int) -> Uneven:
        return Uneven(_plain_tiles(machine.isa, shape), round_up(depth, GROUP) + _IS_UNEVEN)

    def is_even(self, row: Value) -> Value:
        return Pointer.at(row, torch.int32)[self.flag].eq(0)

    def multiply(
        self, shape: TileShape, inputs: Pointer, count: Value, depth: Value, panel: Pointer, sums: Pointer
    ) -> None:
        """Up to a tile's rows, by a whole panel."""
        width, plain = shape.width, stack_array(_F32, shape.rows * shape.width)
        rows = stack_array(torch.int64, shape.rows)
        plain[Span(0, width)] = 0.0
        for at in range(shape.rows):
            rows[at] = inputs[smaller(at, count - 1)]
        tile = self.tiles[(count > _FEW_ROWS).to(torch.int64)]
        call_address(tile, rows, 0, 1, 0, depth, panel, plain, width, plain, 0, panel, 0, panel)
        with loop(0, count * width, lanes()) as start:
            sums[Span(start, lanes())] = plain[Span(start, lanes())]
