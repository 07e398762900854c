"""Copies from one layout to another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop
from .._codegen.formula import operand
from .._codegen.memory import Pointer, Span
from .._codegen.values import Value, shuffle
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import offset_of, share, unravel
from .machine import Machine
from .rows import launch_rows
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

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.batches * args.lines, args.tasks, task)) as index:
            batch, line = unravel(index, [args.batches, args.lines])
            sources = [args.source + offset_of([batch, at, line], args.source_strides) for at in range(self.planes)]
            target = args.target + offset_of([batch, 0, line], args.target_strides)
            whole, width = args.width & -lanes(), lanes()
            with loop(0, whole, width) as x:
                a, b, c, d = (sources[at % self.planes][Span(x, width)].to(target.dtype) for at in range(4))
                halves = shuffle(a, b, range(2 * width)), shuffle(c, d, range(2 * width))
                picks = [plane * width + lane for lane in range(width) for plane in range(self.planes)]
                target[Span(x * self.planes, len(picks))] = shuffle(*halves, picks)
            with loop(whole, args.width) as x:
                for plane, source in enumerate(sources):
                    target[x * self.planes + plane] = source[x]


def launch_copy(machine: Machine, source: View, target: View) -> list[Launch]:
    """Broadcasts, converts and moves into the target's layout."""
    if not target.numel:
        return []
    if source.shape == target.shape and len(source.shape) == 4 and target.dtype != torch.bool:
        batches, planes, lines, width = source.shape
        if 1 < planes <= 4 and (source.strides[3], target.strides[1], target.strides[3]) == (1, 1, planes):
            tasks = min(machine.task_count(target.numel / 4), batches * lines)
            args = _Args(source, source.strides[:3], target, target.strides[:3], batches, lines, width, tasks)
            return [Launch(Interleave(planes), args, tasks)]
    if transposition := launch_transpose(machine, source.expand(target.shape), target):
        return [transposition]
    return launch_rows(machine, operand(0, source.dtype).to(target.dtype), [source], target)
