"""Finds the rows that add nothing to a product. In a gradient, those of padding and of ignored labels are all zero."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, partial_span, repeat_while, when
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, fold_lanes, smaller
from .._runtime.launch import Int, Launch, Memory
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import share
from .machine import Machine

_CHUNK = 8  # vectors between two looks at what was found


class _Matrix(NamedTuple):
    start: Memory
    rows: Int
    pitch: Int
    width: Int

    def has(self, row: Value, *, only_unbounded: bool = False) -> Value:
        """Whether the row has anything but zeros, or else NaN or infinity. It stops at the first."""
        found, done, line = Variable(row < 0), Variable(0), self.start + row * self.pitch
        with repeat_while(lambda: ~found.value & (done.value < self.width)):
            tests = []
            for at in (done.value + step * lanes() for step in range(_CHUNK)):
                values = line[partial_span(smaller(at, self.width), self.width - at)].to(torch.float32)
                tests.append(~(abs(values) < math.inf) if only_unbounded else values.ne(0.0))
            found.value = fold_lanes(operator.or_, functools.reduce(operator.or_, tests))
            done.value += _CHUNK * lanes()
        return found.value

    def is_unbounded(self) -> Value:
        found = Variable(self.rows < 0)
        with loop(0, self.rows) as row:
            found.value |= self.has(row, only_unbounded=True)
        return found.value


class _Args(NamedTuple):
    left: _Matrix
    right: _Matrix
    live: Memory
    tasks: Int


@dataclass(frozen=True)
class LiveRows:
    """Zero times NaN or infinity is not zero, so a row that meets one stays live."""

    is_paired: bool  # each row meets the same row of the other matrix, and not all of it

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        first, stop = share(args.left.rows, args.tasks, task)
        all_live = Variable(task >= 0)
        with loop(first, stop) as row:
            live = Variable(args.left.has(row))
            if self.is_paired:
                live.value &= args.right.has(row)
                with when(~live.value):
                    live.value = args.left.has(row, only_unbounded=True) | args.right.has(row, only_unbounded=True)
            args.live[row] = live.value
            all_live.value &= live.value
        if not self.is_paired:
            with when(~all_live.value), when(args.right.is_unbounded()), loop(first, stop) as row:
                args.live[row] = task >= 0


def live_rows(machine: Machine, left: View, right: View, *, is_paired: bool) -> tuple[Launch, View]:
    """Of `left`. Both are matrices with contiguous rows."""
    live, tasks = View.new(torch.bool, left.shape[:1]), sym_min(machine.threads, left.shape[0])
    matrices = [_Matrix(each, each.shape[0], each.strides[0], each.shape[1]) for each in (left, right)]
    return Launch(LiveRows(is_paired), _Args(matrices[0], matrices[1], live, tasks), tasks), live
