"""The native loop in which torch's OpenMP threads walk a run of steps together."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _system
from .._codegen.control import call_address, call_c, loop, pause, repeat_while, when
from .._codegen.isa import Isa
from .._codegen.jit import address_of
from .._codegen.memory import Pointer, Variable, stack_array
from .._codegen.values import Value, larger
from .memory import CACHE_LINE

# A step's row in the table: its entry's address, its number of tasks, its words' address, its nanoseconds so far.
ENTRY, TASKS, WORDS, NANOSECONDS, STEP_WORDS = range(5)
_LINE_WORDS = CACHE_LINE // 8
_ENDED = 1  # the word of a step's first line that has the time of its end
_SPINS_BEFORE_YIELD = 500


def counter_bytes(steps: int, threads: int) -> int:
    """Each step has a line that counts finished tasks, and one for each thread's claims."""
    return steps * (threads + 1) * CACHE_LINE


def now() -> Value:
    moment = stack_array(torch.int64, 2)
    if _system.IS_WINDOWS:
        call_c(_system.READ_CLOCK, moment)
        rate = _system.ticks_a_second()
        return moment[0] // rate * 1_000_000_000 + moment[0] % rate * 1_000_000_000 // rate
    call_c(_system.READ_CLOCK, _system.CLOCK, moment)
    return moment[0] * 1_000_000_000 + moment[1]


def _wait_for(counter: Pointer, target: Value) -> None:
    spins = Variable(0)
    with repeat_while(lambda: counter.acquire() < target):
        pause()
        spins.value += 1
        with when(spins.value > _SPINS_BEFORE_YIELD):
            call_c(_system.YIELD)


@dataclass(frozen=True)
class _Worker:
    """Takes tasks from its own share, then from the others'.

    A step ends when its tasks are done, not when every thread has come, so a descheduled thread holds nobody up.
    """

    # torch's parallel loop passes a range, which begins at the thread's number.
    signature = (int, int, torch.int64) if _system.IS_WINDOWS else (torch.int64,)

    def emit(self, *given: Any) -> None:
        shared: Pointer = given[-1]
        table, counters = Pointer.at(shared[0], torch.int64), Pointer.at(shared[3], torch.int64)
        steps, slots, threads = shared[1], shared[2], shared[6]
        me = given[0] if _system.IS_WINDOWS else call_c(_system.THREAD_NUMBER) % threads
        scratch = shared[4] + shared[5] * me
        with loop(0, steps) as index:
            step, finished = table + index * STEP_WORDS, counters + index * (threads + 1) * _LINE_WORDS
            tasks, done = step[TASKS], Variable(0)
            with loop(me, me + threads) as turn:
                owner = turn % threads
                first, stop = ((tasks * share + threads - 1) // threads for share in (owner, owner + 1))
                claims = finished + (owner + 1) * _LINE_WORDS
                with repeat_while(lambda: first + claims.acquire() < stop):
                    task = first + claims.fetch_add(1)
                    with when(task < stop):
                        call_address(step[ENTRY], step[WORDS], slots, task, scratch, step)
                        done.value += 1
            with when(done.value > 0), when((finished.fetch_add(done.value) + done.value).eq(tasks)):
                finished[_ENDED] = now()  # any other thread may come by much later
            _wait_for(finished, tasks)


@dataclass(frozen=True)
class _Start:
    signature = (int,) * 8

    def emit(self, worker: Value, *arguments: Value) -> None:
        shared = stack_array(torch.int64, len(arguments))
        for position, argument in enumerate(arguments):
            shared[position] = argument
        table, steps, _, counters, _, _, threads = arguments
        lines = Pointer.at(counters, torch.int64)
        with loop(0, steps * (threads + 1)) as line:
            lines[line * _LINE_WORDS] = lines[line * _LINE_WORDS + _ENDED] = 0
        clock = Variable(now())
        with when(threads > 1):
            arguments_of_loop = (0, threads, 1, worker, shared) if _system.IS_WINDOWS else (worker, shared, threads, 0)
            call_c(_system.PARALLEL, *arguments_of_loop)
        with when(threads.eq(1)):
            call_address(worker, *(0, 1) * _system.IS_WINDOWS, shared)
        with loop(0, steps) as index:
            ended = larger(lines[index * (threads + 1) * _LINE_WORDS + _ENDED], clock.value)
            Pointer.at(table, torch.int64)[index * STEP_WORDS + NANOSECONDS] += ended - clock.value
            clock.value = ended


@functools.cache
def runner(isa: Isa) -> Callable[..., None]:
    """run(table, steps, slots, counters, scratch, scratch bytes a thread, threads). It releases the GIL."""
    start = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)(address_of(_Start(), isa))
    return functools.partial(start, address_of(_Worker(), isa))
