"""The table of each sequence's run of live positions, by which kernels skip padding. `_ir/padding.py` defines it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from .._codegen.control import loop, when
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, larger, smaller, where
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View

_FIRST, _COUNT, _TOTAL, _WORDS = 0, 1, 2, 3


class Runs(NamedTuple):
    table: Memory
    batch: Int
    length: Int

    def of_sequence(self, sequence: Value) -> tuple[Value, Value]:
        """Its first live position, and how many there are."""
        return self.table[sequence * _WORDS + _FIRST], self.table[sequence * _WORDS + _COUNT]

    def total(self) -> Value:
        return self.table[(self.batch - 1) * _WORDS + _TOTAL]

    @contextmanager
    def between(self, first: Value, stop: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Walks these of the live rows. Gives each piece's place among them, its place among all rows, and its size."""
        with loop(0, self.batch) as sequence:
            (position, count), end = self.of_sequence(sequence), self.table[sequence * _WORDS + _TOTAL]
            low, high = larger(first, end - count), smaller(stop, end)
            with when(low < high):
                yield low - first, sequence * self.length + position + (low - (end - count)), high - low


class _Args(NamedTuple):
    live: Memory
    pitch: Int
    step: Int
    runs: Runs


@dataclass(frozen=True)
class FindRuns:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        total = Variable(0)
        with loop(0, args.runs.batch) as sequence:
            first, count = Variable(0), Variable(0)
            with loop(0, args.runs.length) as position:
                is_live = args.live[sequence * args.pitch + position * args.step]
                first.value = where(is_live & count.value.eq(0), position, first.value)
                count.value = where(is_live, count.value + 1, count.value)
            total.value += count.value
            row = args.runs.table + sequence * _WORDS
            row[_FIRST], row[_COUNT], row[_TOTAL] = first.value, count.value, total.value


def launch_find_runs(live: View, table: View) -> Launch:
    return Launch(FindRuns(), _Args(live, live.strides[0], live.strides[1], Runs(table, *live.shape)), 1)
