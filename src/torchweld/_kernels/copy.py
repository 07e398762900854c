"""Copies from one layout to another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop
from .._codegen.formula import operand
from .._codegen.memory import Pointer, Span
from .._codegen.values import Value, constant, shuffle
from .._runtime.launch import Int, Launch, Memory
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import offset_of, share, unravel
from .machine import Machine
from .map_reduce import launch_map_reduce
from .transpose import launch_transpose


class _Args(NamedTuple):
    source: Memory
    source_strides: tuple[Int, ...]  # batch, plane, line
    target: Memory
    target_strides: tuple[Int, ...]
    batches: Int
    lines: Int
    width: Int
    tasks: Int


@dataclass(frozen=True)
class Interleave:
    """An image's few planes become channels-last by shuffles. A general copy would store them one by one."""

    planes: int
    channels: int  # of the target. Those past the planes are zeros.

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.batches * args.lines, args.tasks, task)) as index:
            batch, line = unravel(index, [args.batches, args.lines])
            sources = [args.source + offset_of([batch, at, line], args.source_strides) for at in range(self.planes)]
            target = args.target + offset_of([batch, 0, line], args.target_strides)
            whole, width = args.width & -lanes(), lanes()
            with loop(0, whole, width) as x:
                loaded = [source[Span(x, width)].to(target.dtype) for source in sources]
                a, b, c, d = loaded + [constant(0, torch.uint8, width).to(target.dtype)] * (4 - self.planes)
                halves = shuffle(a, b, range(2 * width)), shuffle(c, d, range(2 * width))
                picks = [plane * width + lane for lane in range(width) for plane in range(self.channels)]
                target[Span(x * self.channels, len(picks))] = shuffle(*halves, picks)
            with loop(whole, args.width) as x:
                for plane in range(self.channels):
                    target[x * self.channels + plane] = sources[plane][x] if plane < self.planes else 0


def launch_interleave(machine: Machine, source: View, target: View) -> Launch | None:
    """None if the copy is no interleaving. The target may have more channels than the source."""
    if len(source.shape) != 4 or source.shape[:1] + source.shape[2:] != target.shape[:1] + target.shape[2:]:
        return None
    (batches, planes, lines, width), channels = source.shape, target.shape[1]
    if not (source.numel and planes <= channels and 1 < channels <= 4) or target.dtype == torch.bool:
        return None
    if (source.strides[3], target.strides[1], target.strides[3]) != (1, 1, channels):
        return None
    tasks = sym_min(machine.task_count(target.numel / 4), batches * lines)
    args = _Args(source, source.strides[:3], target, target.strides[:3], batches, lines, width, tasks)
    return Launch(Interleave(planes, channels), args, tasks)


def launch_copy(machine: Machine, source: View, target: View) -> list[Launch]:
    """Broadcasts, converts and moves into the target's layout."""
    if not target.numel:
        return []
    if source.shape == target.shape and (interleaving := launch_interleave(machine, source, target)):
        return [interleaving]
    if transposition := launch_transpose(machine, source.expand(target.shape), target):
        return [transposition]
    return launch_map_reduce(machine, operand(0, source.dtype).to(target.dtype), [source], target)
