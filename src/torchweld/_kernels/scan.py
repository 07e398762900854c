"""Running sums of whole numbers, as models make positions from a mask."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from .._codegen.control import loop
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, constant
from .._runtime.launch import Int, Launch, Memory
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import share
from .machine import Machine


class _Args(NamedTuple):
    source: Memory
    result: Memory
    rows: Int
    width: Int
    tasks: Int


@dataclass(frozen=True)
class RunningSum:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.rows, args.tasks, task)) as row:
            total = Variable(constant(0, args.result.dtype))
            with loop(row * args.width, (row + 1) * args.width) as at:
                total.value += args.source[at]
                args.result[at] = total.value


def launch_running_sum(machine: Machine, source: View, result: View) -> Launch:
    """Along the last axis of dense views."""
    rows = math.prod(source.shape[:-1])
    tasks = sym_min(machine.task_count(source.numel), rows)
    return Launch(RunningSum(), _Args(source, result, rows, source.shape[-1], tasks), tasks)
