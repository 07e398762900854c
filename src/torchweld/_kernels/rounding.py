"""Rounds rows of weights into a format. A group is one vector, so the result is the same on every CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import loop
from .._codegen.formats import BLOCK, ZERO_BITS, WeightFormat
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, fold_lanes, intrinsic, larger, nearest_integer, shuffle, smaller, where
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import share
from .grouped_tile import as_bytes, group_at, largest_magnitude
from .machine import Machine, ceil_div

_F32, _I32 = torch.float32, torch.int32
_SCALE_SHIFT = 15 + ZERO_BITS  # from a float's bits to those that are stored
_TRIES = 7  # scales, from one that holds every weight down to about three quarters of it
_LEAST_SCALE, _NAN = 0x100, 0xFF8  # as stored. The first is 2 ** -111, which has an inverse.


class _Args(NamedTuple):
    weights: Memory
    pitch: Int
    importance: Memory
    result: Memory
    rows: Int
    depth: Int
    blocks: Int
    tasks: Int


@dataclass(frozen=True)
class RoundWeights:
    format: WeightFormat

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        format = self.format
        with loop(*share(args.rows, args.tasks, task)) as row, loop(0, args.blocks) as block:
            target = args.result + (row * args.blocks + block) * format.block_lanes
            scales = target + (format.block_lanes - 1)
            with loop(0, format.groups) as group:
                start, codes = block * BLOCK + group * format.group, target + group * format.group_lanes
                values = group_at(args.weights + row * args.pitch, start, format.group, args.depth)
                if format.has_zero_points:
                    importance = group_at(args.importance, start, format.group, args.depth)
                    scales.view(torch.int16)[group] = _round_to_nibbles(values, importance, codes)
                else:
                    whole, scales.view(_F32)[0] = as_bytes(values, largest_magnitude(values))
                    codes.view(torch.int8)[Span(0, format.group)] = whole


def _on_grid(values: Value, inverse: Value, zero: Value) -> Value:
    return smaller(larger(intrinsic("rint", values * inverse) + zero, 0.0), 15.0)


def _round_to_nibbles(values: Value, importance: Value, target: Pointer) -> Value:
    """Stores the codes, and gives the scale and zero point with which they lose least."""
    low, high = smaller(fold_lanes(smaller, values), 0.0), larger(fold_lanes(larger, values), 0.0)
    widest = larger(((high / 15 - low / 15).bits_as(_I32) >> _SCALE_SHIFT) + 1, _LEAST_SCALE)
    unit = 1 / (widest << _SCALE_SHIFT).bits_as(_F32)
    least, best, best_zero = Variable(constant(torch.inf, _F32)), Variable(widest), Variable(constant(0, _F32))
    with loop(0, _TRIES) as attempt:
        stored = widest - attempt.to(_I32)
        scale = (stored << _SCALE_SHIFT).bits_as(_F32)
        inverse = 1 / scale
        # The grid is centred on the range, and its zero point is one of the two nearest.
        below = intrinsic("floor", 7.5 - (low / 2 + high / 2) * inverse)
        steps = values * inverse
        nearest, cost = intrinsic("rint", steps), scale * unit * (scale * unit)
        for zero in (smaller(larger(each, 0.0), 15.0) for each in (below, below + 1)):
            error = smaller(larger(nearest, -zero), 15 - zero) - steps
            loss = fold_lanes(Value.__add__, error * error * importance) * cost
            is_better = loss < least.value
            for variable, value in ((least, loss), (best, stored), (best_zero, zero)):
                variable.value = where(is_better, value, variable.value)
    codes = nearest_integer(_on_grid(values, 1 / (best.value << _SCALE_SHIFT).bits_as(_F32), best_zero.value))
    firsts = [at for at in range(values.lanes) if at % 8 < 4]
    pairs = shuffle(codes, codes, firsts) | (shuffle(codes, codes, [at + 4 for at in firsts]) << 4)
    target.view(torch.uint8)[Span(0, pairs.lanes)] = pairs
    stored = where(largest_magnitude(values) < torch.inf, best.value, _NAN)
    return (stored << ZERO_BITS) | nearest_integer(best_zero.value)


def launch_round_weights(
    machine: Machine, format: WeightFormat, weights: View, importance: View, result: View
) -> Launch:
    """`importance` weighs the errors of each column. The rows of `weights` are contiguous."""
    rows, depth = weights.shape
    tasks = min(machine.task_count(rows * depth), rows)
    args = _Args(weights, weights.strides[0], importance, result, rows, depth, ceil_div(depth, BLOCK), tasks)
    return Launch(RoundWeights(format), args, tasks)
