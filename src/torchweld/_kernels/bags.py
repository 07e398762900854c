"""Sums, means and maxima of bags of rows, read from the table where it lies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import fault_if, lanes, loop, span_groups, when
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, constant, fma, larger, smaller, where
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import CACHE_LINE
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import share
from .machine import Machine

_F32, _I64 = torch.float32, torch.int64
_GROUP = 4  # vectors of a row at a time
_AHEAD = 8  # rows that are fetched before they are needed, since each may come from memory


class _Args(NamedTuple):
    table: Memory
    pitch: Int
    rows: Int
    width: Int
    indices: Memory
    length: Int
    offsets: Memory
    offset_count: Int
    factors: Memory | None
    skipped: Int  # the padding's index
    result: Memory
    bags: Int
    tasks: Int


@dataclass(frozen=True)
class Bags:
    mode: str

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.bags, args.tasks, task)) as bag:
            first, following = args.offsets[bag].to(_I64), args.offsets[smaller(bag + 1, args.offset_count - 1)]
            stop = where(bag + 1 < args.offset_count, following.to(_I64), args.length)
            covers_all = (bag.ne(0) | first.eq(0)) & ((bag + 1).ne(args.bags) | stop.eq(args.length))
            fault_if(~(fits := covers_all & (first >= 0) & (first <= stop) & (stop <= args.length)), None)
            with when(fits):
                self._bag(args, first, stop, args.result + bag * args.width)

    def _bag(self, args: _Args, first: Value, stop: Value, target: Pointer) -> None:
        for group in span_groups(args.width, _GROUP):
            totals, count = [Variable(constant(0, _F32, lanes())) for _ in group], Variable(0)
            with loop(first, stop) as at:
                later = args.table + args.indices[smaller(at + _AHEAD, args.length - 1)].to(_I64) * args.pitch
                for line in range(0, len(group) * lanes(), CACHE_LINE // args.table.dtype.itemsize):
                    (later + (group[0].start + line)).prefetch(level=1)
                index = args.indices[at].to(_I64)
                fault_if(is_outside := (index < 0) | (index >= args.rows), None)
                with when(~is_outside & index.ne(args.skipped)):
                    for span, total in zip(group, totals):
                        value = (args.table + index * args.pitch)[span].to(_F32)
                        if self.mode == "max":
                            total.value = where(
                                count.value.eq(0), value, where(total.value < value, value, total.value)
                            )
                        else:
                            factor = args.factors[at].to(_F32) if args.factors else None
                            total.value = total.value + value if factor is None else fma(value, factor, total.value)
                    count.value += 1
            for span, total in zip(group, totals):
                target[span] = total.value / larger(count.value, 1).to(_F32) if self.mode == "mean" else total.value


def launch_bags(
    machine: Machine,
    mode: str,
    table: View,
    indices: View,
    offsets: View,
    factors: View | None,
    skipped: int,
    result: View,
) -> Launch:
    """The table's rows are contiguous, and the other views are dense."""
    (bags, width), length = result.shape, indices.shape[0]
    tasks = sym_min(machine.task_count((length + bags) * (width // 4 + 20)), bags)
    given = table, table.strides[0], table.shape[0], width, indices, length, offsets, offsets.shape[0]
    return Launch(Bags(mode), _Args(*given, factors, skipped, result, bags, tasks), tasks)
