"""Convolution in which each channel has one filter of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import loop, spans
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, fma, smaller
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import share
from .contraction import Filters
from .machine import Machine, ceil_div
from .windows import Epilogue, Pixels, PixelTable, Window, bind_pixels, tap_count, with_table

_PIXELS = 6  # that share each load of a weight
_TABLE_ENTRIES = 2048  # so that the table stays in L1


class _Args(NamedTuple):
    pixels: Pixels
    weights: Memory
    starts: Memory
    channels: Int
    tasks: Int


@dataclass(frozen=True)
class Depthwise:
    epilogue: Epilogue

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        first, stop = share(math.prod(args.pixels.sizes), args.tasks, task)
        count = stop - first
        table = PixelTable(args.pixels, self.epilogue, scratch, 0, first, count)
        with loop(0, count, _PIXELS) as top:
            # Past the end, the last pixel is simply computed again.
            rows = [smaller(top + row, count - 1) for row in range(_PIXELS)]
            for span in spans(0, args.channels):
                totals = [Variable(args.starts[span]) for _ in rows]
                with loop(0, tap_count(args.pixels)) as tap:
                    weight = (args.weights + tap * args.channels)[span]
                    for row, total in zip(rows, totals):
                        pixel = Pointer.at(table.inputs[tap * args.pixels.pitch + row], args.pixels.source.dtype)
                        total.value = fma(pixel[span].to(torch.float32), weight, total.value)
                for row, total in zip(rows, totals):
                    table.finish(table.rows(row), span, total.value)


def launch_depthwise(
    machine: Machine,
    source: View,
    windows: Sequence[Window],
    padding: View,
    filters: Filters,
    formula: Formula,
    operands: Sequence[View],
    result: View,
) -> Launch:
    """As `launch_contraction`, with one group, and weights of the axes (tap, channel)."""
    taps, channels = filters.panels.shape
    pixels, epilogue = bind_pixels(source, windows, padding, formula, operands, result)
    rows = math.prod(pixels.sizes)
    wanted = machine.task_count(rows * ceil_div(channels, machine.isa.lanes) * (taps + 4))
    fitting = ceil_div(rows, max(_TABLE_ENTRIES // taps, 4 * _PIXELS) * machine.threads) * machine.threads
    tasks = min(max(wanted, fitting if wanted > 1 or rows * taps > _TABLE_ENTRIES else 1), ceil_div(rows, _PIXELS))
    pixels, table_bytes = with_table(pixels, ceil_div(rows, tasks))
    return Launch(
        Depthwise(epilogue), _Args(pixels, filters.panels, filters.starts, channels, tasks), tasks, table_bytes
    )
