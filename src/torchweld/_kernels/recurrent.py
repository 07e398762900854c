"""The loop of a recurrent layer. A task takes some sequences in one direction through all their steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import fault_if, lanes, loop, spans, when
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, fma, smaller, where
from .._codegen.vector_math import maximum, sigmoid, tanh
from .._runtime.launch import Int, Launch, Memory
from .._runtime.symbolic import sym_max, sym_min
from .._runtime.views import View
from .access import share
from .attention_parts import BLOCK, Rows, multiply
from .machine import Machine, ceil_div
from .tile import TileShape, tile_shape, tile_table

_SUMS = 8  # in flight, which keeps the multipliers busy. One row on one panel has too few.


class _Panels(NamedTuple):
    """Packed weights, as (direction, panel, depth, column)."""

    start: Memory
    direction: Int
    count: Int
    depth: Int
    tiles: Memory


class _Args(NamedTuple):
    gates: Memory
    batch_sizes: Memory | None
    hidden: Memory
    cell: Memory | None
    weights: _Panels
    biases: Memory
    projections: _Panels | None
    result: Memory
    rows: Int
    steps: Int
    directions: Int
    batch: Int
    units: Int
    width: Int  # of the hidden state, which a projection makes narrower
    gate_units: Int
    parts: Int  # of the batch
    pitch: Int  # of the sums


@dataclass(frozen=True)
class Recurrence:
    kind: str
    shape: TileShape
    projection_shape: TileShape | None

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        direction, (first, stop) = task // args.parts, share(args.batch, args.parts, task % args.parts)
        state_rows = scratch.view(torch.int64)
        unprojected_rows, sums = state_rows + BLOCK, (state_rows + 2 * BLOCK).view(torch.float32)
        unprojected = sums + BLOCK * args.pitch

        def result(row: Value) -> Pointer:
            return args.result + (row * args.directions + direction) * args.units

        with loop(first, stop) as at:
            state, given = result(args.rows + at), direction * args.batch + at
            state_rows[at - first] = state.address
            unprojected_rows[at - first] = (unprojected + (at - first) * args.units).address
            _copy(args.hidden + given * args.width, state, args.width)
            if args.cell:
                _copy(args.cell + given * args.units, result(args.rows + args.batch + at), args.units)
        done = Variable(0)
        with when(self._sizes_fit(args)), loop(0, args.steps) as turn:
            step = where(direction.eq(0), turn, args.steps - 1 - turn)
            size = args.batch_sizes[step] if args.batch_sizes else args.batch
            top, end = where(direction.eq(0), done.value, args.rows - done.value - size), smaller(stop, size)
            done.value += size
            with when(first < end):
                _multiply(args.weights, self.shape, direction, turn, state_rows, end - first, sums, args.pitch)
                with loop(first, end) as at:
                    given = args.gates + ((top + at) * args.directions + direction) * args.gate_units
                    own = sums + (at - first) * args.pitch, args.biases + direction * args.gate_units
                    target = unprojected + (at - first) * args.units if args.projections else result(args.rows + at)
                    for span in spans(0, args.units):
                        target[span] = self._unit(args, span, given, *own, target, result(args.rows + args.batch + at))
                if args.projections and self.projection_shape:
                    rows = unprojected_rows, end - first
                    _multiply(args.projections, self.projection_shape, direction, turn, *rows, sums, args.pitch)
                with loop(first, end) as at:
                    if args.projections:
                        _copy(sums + (at - first) * args.pitch, result(args.rows + at), args.width)
                    _copy(result(args.rows + at), result(top + at), args.width)

    @staticmethod
    def _sizes_fit(args: _Args) -> Value:
        if args.batch_sizes is None:
            return args.steps > 0
        total, fit = Variable(0), Variable(args.batch_sizes[0].eq(args.batch))
        before = Variable(args.batch)
        with loop(0, args.steps) as step:
            size = args.batch_sizes[step]
            fit.value &= (size > 0) & (size <= before.value)
            total.value, before.value = total.value + size, size
        fault_if(~(fits := fit.value & total.value.eq(args.rows)), None)
        return fits

    def _unit(
        self, args: _Args, span: Span, given: Pointer, sums: Pointer, biases: Pointer, state: Pointer, cell: Pointer
    ) -> Value:
        """The next hidden state. An LSTM's cell is updated too."""

        def own(gate: int) -> Value:
            return (sums + gate * args.units)[span] + (biases + gate * args.units)[span]

        def total(gate: int) -> Value:
            return (given + gate * args.units)[span] + own(gate)

        if self.kind == "lstm":
            cell[span] = kept = sigmoid(total(1)) * cell[span] + sigmoid(total(0)) * tanh(total(2))
            return sigmoid(total(3)) * tanh(kept)
        if self.kind == "gru":
            new = tanh((given + 2 * args.units)[span] + sigmoid(total(0)) * own(2))
            return (state[span] - new) * sigmoid(total(1)) + new
        return tanh(total(0)) if self.kind == "tanh" else maximum(value := total(0), where(value.eq(value), 0.0, value))


def _copy(source: Pointer, target: Pointer, count: Value) -> None:
    for span in spans(0, count):
        target[span] = source[span]


def _multiply(
    panels: _Panels,
    shape: TileShape,
    direction: Value,
    turn: Value,
    rows: Pointer,
    count: Value,
    sums: Pointer,
    pitch: Value,
) -> None:
    """Every other turn goes backwards, and so starts on the weights that are still in the cache."""
    together, size = max(_SUMS // shape.vectors, 1), panels.depth * shape.width
    groups = (panels.count + (together - 1)) // together
    with loop(0, groups) as at:
        first = where((turn & 1).eq(0), at, groups - 1 - at) * together
        start, target = panels.start + (direction * panels.direction + first * size), sums + first * shape.width
        is_one_row = count.eq(1) & (first + together <= panels.count)
        with when(is_one_row):
            places = [(panel, column) for panel in range(together) for column in range(0, shape.width, lanes())]
            totals = [Variable(constant(0, torch.float32, lanes())) for _ in places]
            row = Pointer.at(rows[0], torch.float32)
            with loop(0, panels.depth) as k:
                x = row[k].spread(lanes())
                for total, (panel, column) in zip(totals, places):
                    total.value = fma(x, (start + (panel * size + k * shape.width))[Span(column, lanes())], total.value)
            for total, (panel, column) in zip(totals, places):
                target[Span(panel * shape.width + column, lanes())] = total.value
        with when(~is_one_row), loop(0, smaller(panels.count - first, together)) as index:
            left = Rows(rows, count, panels.depth)
            multiply(panels.tiles, shape, left, start + index * size, target + index * shape.width, pitch)


def _described(machine: Machine, packed: View) -> tuple[_Panels, TileShape]:
    _, count, _, depth, width = packed.shape
    shape = tile_shape(machine.isa, width // machine.isa.lanes)
    return _Panels(packed, packed.strides[0], count, depth, tile_table(machine.isa, shape)), shape  # type: ignore[call-arg]


def launch_recurrence(
    machine: Machine,
    kind: str,
    gates: View,
    batch_sizes: View | None,
    states: tuple[View, View | None],
    weights: View,
    biases: View,
    projections: View | None,
    result: View,
) -> Launch:
    """Every view is dense, and the weights and the projections are packed."""
    (directions, batch, width), rows, units = states[0].shape, gates.shape[0], result.shape[2]
    own, shape = _described(machine, weights)
    projecting, projection_shape = _described(machine, projections) if projections else (None, None)
    # Each part reads all the weights at every step, so there are no more than the threads need.
    parts = sym_max(sym_min(ceil_div(machine.threads, directions), batch), ceil_div(batch, BLOCK))
    steps = batch_sizes.shape[0] if batch_sizes else rows // batch
    pitch = max(each.shape[1] * each.shape[4] for each in (weights, projections) if each)
    sizes = rows, steps, directions, batch, units, width, biases.shape[1], parts, pitch
    args = _Args(gates, batch_sizes, *states, own, biases, projecting, result, *sizes)
    scratch = 16 * BLOCK + 4 * BLOCK * (pitch + units)
    return Launch(Recurrence(kind, shape, projection_shape), args, directions * parts, scratch)
