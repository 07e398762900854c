"""The most that this CPU does in a second, measured once, with all threads at work."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop
from .._codegen.dots import Dot
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import map_pages
from .._runtime.program import Program
from .._runtime.views import View
from .machine import Machine

_SUMS = 12  # independent ones: enough to keep two multipliers busy
_ROUNDS = 1_000_000  # long beside the time that a thread takes to wake
_TRIES = 7
_STREAMS = 4
_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 27


class _Args(NamedTuple):
    source: Memory
    count: Int  # for each task
    passes: Int


@dataclass(frozen=True)
class _Multiply:
    dot: Dot

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        places = [Span(index * lanes(), lanes()) for index in range(_SUMS)]
        totals = [Variable(args.source.view(self.dot.sums)[place]) for place in places]
        factors = args.source.view(self.dot.lane)
        weights = [factors[place] for place in places[:2]]

        def pairs(start: Value) -> Iterator[tuple[Value, Value]]:
            for row in range(_SUMS // 2):
                # Loaded anew, or the products would be computed once, ahead of the loop.
                x = factors[start + row].spread(lanes())
                yield from ((x, weight) for weight in weights)

        with loop(0, args.count, self.dot.chain) as step:
            steps = (pairs((step & 7) + link * _SUMS) for link in range(self.dot.chain))
            for total, value in zip(totals, self.dot.accumulate([total.value for total in totals], steps)):
                total.value = value
        for place, total in zip(places, totals):
            scratch.view(self.dot.sums)[place] = total.value


@dataclass(frozen=True)
class _Read:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        part, each = args.source + task * args.count, args.count // _STREAMS
        totals = [Variable(part[Span(0, lanes())]) for _ in range(_STREAMS)]
        with loop(0, args.passes), loop(0, each - lanes(), lanes()) as at:
            for stream, total in enumerate(totals):
                total.value += part[Span(each * stream + at, lanes())]
        for stream, total in enumerate(totals):
            scratch.view(torch.int32)[Span(stream * lanes(), lanes())] = total.value


def _least_seconds(machine: Machine, launch: Launch) -> float:
    program, times = Program([launch], [], [], [], *machine), []
    for _ in range(_TRIES):
        started = time.perf_counter()
        program.run([])
        times.append(time.perf_counter() - started)
    return min(times)


def _zeros(nbytes: int) -> View:
    # Written, or every page would be the system's one page of zeros.
    return View.of_constant(map_pages(nbytes).view(torch.int32).zero_())


@functools.cache
def operations_a_second(machine: Machine, dot: Dot) -> float:
    """A multiplication and its addition count as two."""
    room = 4 * _SUMS * machine.isa.lanes
    launch = Launch(_Multiply(dot), _Args(_zeros(room), _ROUNDS, 1), machine.threads, room)
    return 2 * _ROUNDS * _SUMS * machine.isa.lanes * dot.group * machine.threads / _least_seconds(machine, launch)


def bytes_a_second(machine: Machine, footprint: int) -> float:
    """When about this much memory is read again and again, so from whichever cache holds it."""
    return _reading_rate(machine, min(max(4 ** (footprint.bit_length() // 2) // 2, _LEAST_BYTES), _MOST_BYTES))


@functools.cache
def _reading_rate(machine: Machine, nbytes: int) -> float:
    count, passes = max(nbytes // 4 // machine.threads, 1024) & -1024, max((16 << 20) // nbytes, 1)
    args = _Args(_zeros(4 * count * machine.threads), count, passes)
    launch = Launch(_Read(), args, machine.threads, 4 * _STREAMS * machine.isa.lanes)
    return 4 * count * machine.threads * passes / _least_seconds(machine, launch)
