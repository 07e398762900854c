"""What a kernel's work is cut to fit."""

from __future__ import annotations

from typing import NamedTuple

from .._codegen.isa import Isa
from .._runtime.symbolic import sym_call

# Roughly in cycles. A smaller task costs more to hand to another core than to do.
_LEAST_TASK_WORK = 4000
_TASKS_PER_THREAD = 4


class Machine(NamedTuple):
    isa: Isa
    threads: int

    def task_count(self, work: float) -> int:
        """Into how many tasks to cut this many cycles: several a thread, so that a late thread can be helped."""
        return sym_call(_task_count, work, self.threads)


def _task_count(work: float, threads: int) -> int:
    count = int(work / _LEAST_TASK_WORK)
    if threads == 1 or count < 2:
        return 1
    return count if count < threads else min(count // threads, _TASKS_PER_THREAD) * threads


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)
