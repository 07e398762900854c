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
    directions: Memory  # (column, direction), as are the gains
    gains: Memory
    result: Memory
    depth: Int
    rank: Int
    largest: Float
    chain_columns: Int  # which hold two chains, in alternating pairs
    chain_room: Float  # for the weights of one sign in a chain


@dataclass(frozen=True)
class RoundWithFeedback:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        rooms = scratch.view(_F32)
        drift, error = rooms + 4 * ROWS, Variable(constant(0, _F32, ROWS))  # the errors so far, along each direction
        with loop(0, args.rank) as direction:
            drift[_vector(direction)] = 0.0
        with loop(0, args.depth) as column:
            with when((column % args.chain_columns).eq(0)), loop(0, 4) as at:
                rooms[_vector(at)] = args.chain_room.spread(ROWS)
            before, gains = args.directions + larger(column - 1, 0) * args.rank, args.gains + column * args.rank
            exact = args.exact[place := _vector(task * args.depth + column)]
            target = Variable(exact)
            with loop(0, args.rank) as direction:
                drift[_vector(direction)] = total = fma(error.value, before[direction], drift[_vector(direction)])
                target.value = fma(total, -gains[direction], target.value)
            above, below = _vector(column & 2), _vector((column & 2) + 1)
            whole = smaller(intrinsic("rint", target.value), smaller(rooms[above], args.largest))
            whole = where(exact.eq(0.0), 0.0, larger(whole, -smaller(rooms[below], args.largest)))  # pruned stays so
            rooms[above], rooms[below] = rooms[above] - larger(whole, 0.0), rooms[below] + smaller(whole, 0.0)
            args.result[place], error.value = nearest_integer(whole), whole - exact


def _vector(index: Value) -> Span:
    return Span(index * ROWS, ROWS)


def launch_feedback(
    exact: View, directions: View, gains: View, result: View, largest: int, chain: int, room: float
) -> Launch:
    (blocks, depth, _), rank = exact.shape, directions.shape[1]
    args = _Args(exact, directions, gains, result, depth, rank, float(largest), 4 * chain, room)
    return Launch(RoundWithFeedback(), args, blocks, 4 * ROWS * (4 + rank))
