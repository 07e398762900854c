"""Rounds weights to bytes, each making up for the errors before it. `_quant/correlations.py` has the method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import loop, when
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, fma, intrinsic, larger, nearest_integer, smaller, where
from .._runtime.launch import Float, Int, Launch, Memory
from .._runtime.views import View

ROWS = 32  # in one vector on every CPU, so that the result is the same
_F32 = torch.float32


class _Args(NamedTuple):
    exact: Memory  # (block of rows, column, row)
    directions: Memory  # (column, direction)
    gains: Memory  # (sweep, column, direction)
    pulls: Memory  # how far a later sweep moves each column back towards its exact value
    result: Memory  # zeros at first
    sweeps: Int
    depth: Int
    rank: Int
    largest: Float
    chain_columns: Int  # which hold two chains, in alternating pairs
    chain_room: Float  # for the weights of one sign in a chain


@dataclass(frozen=True)
class RoundWithFeedback:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        rooms = scratch.view(_F32)
        drift, change = rooms + 4 * ROWS, Variable(constant(0, _F32, ROWS))  # the errors so far, along each direction
        with loop(0, args.rank) as direction:
            drift[_vector(direction)] = 0.0
        with loop(0, args.sweeps) as sweep, loop(0, args.depth) as column:
            first = task * args.depth
            with when((column % args.chain_columns).eq(0)):
                with loop(0, 4) as at:
                    rooms[_vector(at)] = args.chain_room.spread(ROWS)
                with loop(column, smaller(column + args.chain_columns, args.depth)) as other:
                    _take_room(rooms, other, args.result[_vector(first + other)].to(_F32), 1.0)
            before = args.directions + where(column > 0, column - 1, args.depth - 1) * args.rank
            gains, place = args.gains + (sweep * args.depth + column) * args.rank, _vector(first + column)
            exact, old = args.exact[place], args.result[place].to(_F32)
            _take_room(rooms, column, old, -1.0)
            old = where(sweep > 0, old, exact)
            target = Variable(fma(exact - old, args.pulls[column], old))
            with loop(0, args.rank) as direction:
                drift[_vector(direction)] = total = fma(change.value, before[direction], drift[_vector(direction)])
                target.value = fma(total, -gains[direction], target.value)
            above, below = (smaller(rooms[_vector((column & 2) + side)], args.largest) for side in (0, 1))
            whole = larger(smaller(intrinsic("rint", target.value), above), -below)
            whole = where(exact.eq(0.0), 0.0, whole)  # pruned stays so
            _take_room(rooms, column, whole, 1.0)
            args.result[place], change.value = nearest_integer(whole), whole - old


def _take_room(rooms: Pointer, column: Value, whole: Value, times: float) -> None:
    above, below = _vector(column & 2), _vector((column & 2) + 1)
    rooms[above], rooms[below] = rooms[above] - larger(whole, 0.0) * times, rooms[below] + smaller(whole, 0.0) * times


def _vector(index: Value) -> Span:
    return Span(index * ROWS, ROWS)


def launch_feedback(
    exact: View, directions: View, gains: View, pulls: View, result: View, largest: int, chain: int, room: float
) -> Launch:
    (blocks, depth, _), rank = exact.shape, directions.shape[1]
    args = _Args(
        exact, directions, gains, pulls, result, gains.shape[0], depth, rank, float(largest), 4 * chain, float(room)
    )
    return Launch(RoundWithFeedback(), args, blocks, 4 * ROWS * (4 + rank))
