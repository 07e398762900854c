"""Convolutions that have not run yet, with the steps that have joined their epilogues since.

One runs when its values are needed, and before any operator writes to any device memory. So whatever it reads is
still as it was, and it keeps that alive. One may wait for another, so that Python does not run between the kernels,
where it would find the caches cold.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .epilogues import Step
from .memory import CPU, Memory, adopted, in_any_layout, materialize_all, memory_of, waiting, whole_float32

Run = Callable[[Tensor, Sequence[Step], list[Tensor]], Tensor]  # takes the input, the steps and their operands
_LONGEST_LINE = 32  # of convolutions that wait for one another, which run by recursion
_MOST_WAITING = 16  # tensors for each thread, since each keeps an input alive


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()


_thread = _Thread()


class Deferred:
    """A convolution, or one step after its parent. It waits only for others of its thread, whose lock it shares."""

    __slots__ = ("depth", "is_extended", "is_read", "lock", "owner", "parent", "run", "source", "steps", "values")
    owner: weakref.ref[Memory]

    def __init__(
        self, run: Run, source: Tensor | Deferred, depth: int, steps: tuple[Step, ...], parent: Deferred | None
    ) -> None:
        self.run, self.source, self.depth, self.steps, self.parent = run, source, depth, steps, parent
        self.lock, self.is_extended, self.is_read = _thread.lock, False, False
        self.values: Tensor | None = None

    def compute(self) -> Tensor:
        """The caller holds the lock. No convolution runs twice: it stops at an earlier step that is still wanted."""
        if self.values is None:
            earlier, first = self.parent, len(self.steps) - 1
            while earlier and not earlier._is_wanted():
                earlier, first = earlier.parent, first - 1
            if earlier:
                values = earlier.compute()
                for step in self.steps[first:]:
                    values = step.apply(values, *map(_computed, step.operands))
            else:
                operands = [_computed(each) for step in self.steps for each in step.operands]
                values = self.run(_computed(self.source), self.steps, operands)
            self.values, self.parent, self.steps = values, None, ()
            del self.run, self.source
        return self.values

    def _is_wanted(self) -> bool:
        memory = self.owner()
        return self.is_read or self.values is not None or (memory is not None and memory.deferred is self)

    def give_to(self, tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
        memory = memory_of(tensor)
        self.owner = weakref.ref(memory)
        memory.defer(self, tensor.shape, strides)
        return tensor


def _computed(operand: Tensor | Deferred) -> Tensor:
    return operand.compute() if type(operand) is Deferred else operand  # type: ignore[return-value]


def _depth(operand: Tensor | Deferred) -> int:
    return operand.depth if type(operand) is Deferred else 0


def _own(memory: Memory | None) -> Deferred | None:
    deferred = memory and memory.deferred
    return deferred if type(deferred) is Deferred and deferred.lock is _thread.lock else None


def _new_tensor(shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    return adopted(torch.empty_strided(shape, strides, dtype=torch.float32, device=CPU))


def as_operand(x: Tensor) -> Tensor | Deferred:
    """The values on the host, or what will compute them."""
    deferred = _own(whole_float32(x))
    if deferred is None or deferred.depth >= _LONGEST_LINE:
        return in_any_layout(x)
    deferred.is_read = True
    return deferred


def defer(run: Run, x: Tensor, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    """A device tensor for what `run` will give, with these reported strides."""
    if len(waiting) >= _MOST_WAITING and len(waiting) >= _MOST_WAITING * threading.active_count():
        materialize_all()
    source = as_operand(x)
    return Deferred(run, source, _depth(source) + 1, (), None).give_to(_new_tensor(shape, strides), strides)


def extended(x: Tensor, memory: Memory, step: Step, strides: tuple[int, ...] | None) -> Tensor | None:
    """`x`, which is all of `memory`, after the step: in place if there are no strides. None if it is too late."""
    with _thread.lock:
        last = _own(memory)
        if last is None or last.is_extended or last.is_read or last.values is not None:
            return None
        if last.steps and last.steps[-1].place >= step.place:  # one order keeps the number of kernels small
            return None
        last.is_extended = True
        depth = max(last.depth, _depth(step.operands[0]) + 1) if step.operands else last.depth
        link = Deferred(last.run, last.source, depth, (*last.steps, step), last)
        if strides is None:
            return link.give_to(x, memory.reported_strides)
        return link.give_to(_new_tensor(x.shape, strides), strides)
