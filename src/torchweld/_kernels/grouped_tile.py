"""The register tile for weights that are rounded in groups, and the kernel that rounds its inputs likewise.

Within a group the products are summed as integers, which is exact. So every instruction set gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, when
from .._codegen.dots import Dot, in_order, int8_dot, pair_products, sums_pairs, widened
from .._codegen.formats import BLOCK, HEADROOM, LEAST_MAGNITUDE, PAIR_MARGIN, ZERO_BITS, WeightFormat
from .._codegen.function import current
from .._codegen.isa import Isa
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, fma, fold_lanes, iota, larger, nearest_integer, shuffle, where
from .._codegen.vector_math import maximum
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import CACHE_LINE
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import share, unravel
from .machine import Machine, ceil_div

_F32, _I32 = torch.float32, torch.int32
_NIBBLES = 0x0F0F0F0F
_AHEAD = 1024  # lanes: about what memory delivers while it answers one request


class InputRecord(NamedTuple):
    """Where the parts of a group's rounded inputs lie, in 32-bit lanes. Its signed bytes come first."""

    scale: int
    total: int  # of the bytes, as a float
    size: int


def record_of(format: WeightFormat) -> InputRecord:
    codes = format.group // 4
    return InputRecord(codes, codes + 1, codes + 2)


def grouped_dot(isa: Isa, format: WeightFormat) -> Dot:
    """What a contraction needs to know of the tile. Each sum takes two registers: an integer and a float."""
    spare = isa.registers // 2 - 3
    return replace(int8_dot(isa), sums=_F32, spare_registers=spare, chain=format.block_lanes, format=format)


def largest_magnitude(values: Value) -> Value:
    """NaN, if there is one: as an integer it is larger than any number."""
    return fold_lanes(larger, abs(values).bits_as(_I32)).bits_as(_F32)


def as_bytes(values: Value, largest: Value) -> tuple[Value, Value]:
    """Whole numbers from -127 to 127, and their scale. That is NaN unless all values are finite."""
    return nearest_integer(values * where(largest > LEAST_MAGNITUDE, 127 / largest, 0.0)), largest / 127 + largest * 0.0


def group_at(row: Pointer, start: Value, count: int, depth: Value) -> Value:
    """With zeros past the row's end."""
    values = Variable(constant(0, _F32, count))
    with when(start + count <= depth):
        values.value = row[Span(start, count)].to(_F32)
    with when(start + count > depth):
        values.value = row[Span(start, count, iota(count, _I32) < (depth - start).to(_I32))].to(_F32)
    return values.value


def _fetch_ahead(weights: Pointer, count: int) -> None:
    for at in range(0, count, CACHE_LINE // 4):
        (weights + (_AHEAD + at)).prefetch(level=1)


@dataclass(frozen=True)
class GroupedTile:
    """It takes the arguments of `Tile`, with one tap. `skip` and `depth` are whole blocks.

    It fetches the weights just ahead of it, and not `ahead`. Few rows wait on memory, which serves one stream best.
    """

    rows: int
    vectors: int
    format: WeightFormat
    signature = torch.int64, int, int, int, int, _I32, _F32, int, _F32, int, torch.uint8, int, _I32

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
        unused: Pointer,
    ) -> None:
        format, width = self.format, self.vectors * lanes()
        record, columns = record_of(format), [Span(at, lanes()) for at in range(0, width, lanes())]
        totals = [[Variable((starts + starts_pitch * row)[column]) for column in columns] for row in range(self.rows)]
        rows = [Pointer.at(inputs[row], _I32) for row in range(self.rows)]
        first = skip // format.block_lanes
        with loop(0, depth // format.block_lanes) as block:
            lines = weights + block * (format.block_lanes * width)
            _fetch_ahead(lines + (format.block_lanes - 1) * width, width)
            scales = [(lines + (format.block_lanes - 1) * width)[column] for column in columns]
            with loop(0, format.groups) as group:
                given = [row + ((first + block) * format.groups + group) * record.size for row in rows]
                codes = lines + group * (format.group_lanes * width)
                products = iter(self._products(given, codes, columns))
                grids = [self._grid(each, group) for each in scales]
                for row, row_totals in zip(given, totals):
                    row_scale, row_total = row.view(_F32)[record.scale], row.view(_F32)[record.total]
                    for total, (scale, zero) in zip(row_totals, grids):
                        exact = fma(-zero, row_total, next(products).to(_F32))
                        total.value = fma(exact, scale * row_scale, total.value)
        for at, row_totals in enumerate(totals):
            for column, total in zip(columns, row_totals):
                (sums + sums_pitch * at)[column] = total.value

    def _grid(self, lane: Value, group: Value) -> tuple[Value, Value]:
        """A group's scale, and the code that stands for zero."""
        if not self.format.has_zero_points:
            return lane.bits_as(_F32), constant(128, _F32)
        half = lane >> (16 * group).to(_I32)
        return ((half & (0xFFFF >> ZERO_BITS << ZERO_BITS)) << 15).bits_as(_F32), (half & 15).to(_F32)

    def _products(self, rows: Sequence[Pointer], codes: Pointer, columns: Sequence[Span]) -> list[Value]:
        """For each row and vector, the sum over one group. Unrolled whole, LLVM would reorder it and spill."""
        isa, width, has_nibbles = current().isa, len(columns) * lanes(), self.format.has_zero_points
        in_halves = has_nibbles and sums_pairs(isa)  # a group of products with nibbles fits in 16 bits
        zero = constant(0, torch.int16, 2 * lanes()) if in_halves else constant(0, _I32, lanes())
        totals = [[Variable(zero) for _ in columns] for _ in rows]

        def added(total: Value, inputs: Pointer, weights: Value) -> Value:
            x = inputs[0].spread(lanes())
            if in_halves:
                return in_order(total + pair_products(weights, x))
            total = int8_dot(isa)(total, weights if has_nibbles else weights ^ 0x80808080, x)
            return in_order(total) if sums_pairs(isa) else total

        with loop(0, self.format.group // 4, 2) as first:
            for step in range(2):
                lane = first >> 1 if has_nibbles else first + step
                if not (has_nibbles and step):
                    _fetch_ahead(codes + lane * width, width)
                loaded = [(codes + lane * width)[column] for column in columns]
                loaded = [(each >> 4 * step) & _NIBBLES for each in loaded] if has_nibbles else loaded
                for row, row_totals in zip(rows, totals):
                    for total, weights in zip(row_totals, loaded):
                        total.value = added(total.value, row + (first + step), weights)
        return [widened(total.value) if in_halves else total.value for row in totals for total in row]


class _Args(NamedTuple):
    source: Memory
    pitch: Int
    records: Memory
    rows: Int
    depth: Int
    groups: Int  # in a row
    tasks: Int


def _reach(inputs: Value, format: WeightFormat) -> Value:
    """The magnitude that becomes 127."""
    if format.has_zero_points:
        return largest_magnitude(inputs)
    pairs = inputs + shuffle(inputs, inputs, [at ^ 1 for at in range(inputs.lanes)])
    return maximum(largest_magnitude(inputs), largest_magnitude(pairs) * PAIR_MARGIN)


@dataclass(frozen=True)
class RoundInputs:
    format: WeightFormat

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        count, record = self.format.group, record_of(self.format)
        with loop(*share(args.rows * args.groups, args.tasks, task)) as index:
            row, group = unravel(index, [args.rows, args.groups])
            values = group_at(args.source + row * args.pitch, group * count, count, args.depth)
            values = values * (1 / HEADROOM)
            codes, scale = as_bytes(values, _reach(values, self.format))
            target = args.records + index * record.size
            target.view(torch.int8)[Span(0, count)] = codes
            target.view(_F32)[record.scale] = scale * HEADROOM
            target.view(_F32)[record.total] = fold_lanes(Value.__add__, codes)


def launch_round_inputs(machine: Machine, format: WeightFormat, source: View) -> tuple[Launch, View]:
    """The source's rows are contiguous, and evenly spaced. Also gives each row's records."""
    (rows, depth), pitch = source.shape, source.strides[0]
    groups = ceil_div(depth, BLOCK) * format.groups
    records = View.new(_I32, (rows, groups * record_of(format).size))
    tasks = sym_min(machine.task_count(math.prod(source.shape)), rows * groups)
    return Launch(RoundInputs(format), _Args(source, pitch, records, rows, depth, groups, tasks), tasks), records
