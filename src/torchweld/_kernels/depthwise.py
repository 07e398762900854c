"""Convolution in which each channel has one filter of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, spans
from .._codegen.dots import Dot
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Number, Value, shuffle, smaller
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import share
from .contraction import Filters
from .machine import Machine, ceil_div
from .windows import Epilogue, Pixels, PixelTable, Window, bind_pixels, tap_count, with_table

_PIXELS = 6  # that share each load of a weight
_BYTE_PIXELS = 4  # each of which has four sums
_TABLE_ENTRIES = 2048  # so that the table stays in L1


class _Args(NamedTuple):
    pixels: Pixels
    weights: Memory
    starts: Memory
    channels: Int
    tasks: Int


def pack_bytes(values: torch.Tensor, lanes: int, shift: bool) -> torch.Tensor:
    """Weights, or the sums' starts, in the order and form that the dot instruction's kernel reads them.

    It loads four vectors' worth of channels at once. Each of its four sums takes one byte of every lane, by weights
    that are zero in the other three. The channels that are left over get a lane each.
    """
    values = values.to(torch.int32) & 0xFF if shift else values.to(torch.int32)
    blocked = values.shape[-1] // (4 * lanes) * 4 * lanes
    blocks = values[..., :blocked].unflatten(-1, (blocked // (4 * lanes), lanes, 4))
    blocks = blocks << torch.arange(0, 32, 8, dtype=torch.int32) if shift else blocks
    return torch.cat([blocks.transpose(-1, -2).flatten(-3), values[..., blocked:]], -1)


@dataclass(frozen=True)
class Depthwise:
    epilogue: Epilogue
    dot: Dot

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        first, stop = share(math.prod(args.pixels.sizes), args.tasks, task)
        count = stop - first
        table = PixelTable(args.pixels, self.epilogue, scratch, 0, first, count)
        height = _PIXELS if self.dot.group == 1 else _BYTE_PIXELS
        with loop(0, count, height) as top:
            # Past the end, the last pixel is simply computed again.
            rows = [smaller(top + row, count - 1) for row in range(height)]
            blocked: Number = 0
            if self.dot.group > 1:
                blocked = args.channels & -(4 * lanes())
                with loop(0, blocked, 4 * lanes()) as channel:
                    self._emit_block(args, table, rows, channel)
            for span in spans(blocked, args.channels):
                sums = self._sums(args, table, rows, [span], lambda pixel, span=span: pixel[span].to(self.dot.lane))  # type: ignore[misc]
                for row, (total,) in zip(rows, sums):
                    table.finish(table.rows(row), span, total)

    def _emit_block(self, args: _Args, table: PixelTable, rows: list[Value], channel: Value) -> None:
        width = lanes()
        parts = [Span(channel + part * width, width) for part in range(4)]
        sums = self._sums(args, table, rows, parts, lambda pixel: pixel[Span(channel, 4 * width)].bits_as(torch.int32))
        for row, (a, b, c, d) in zip(rows, sums):
            halves, starts = (shuffle(a, b, range(2 * width)), shuffle(c, d, range(2 * width))), table.rows(row)
            for part, span in enumerate(parts):
                picks = [at % 4 * width + at // 4 for at in range(part * width, (part + 1) * width)]
                table.finish(starts, span, shuffle(*halves, picks))

    def _sums(
        self, args: _Args, table: PixelTable, rows: list[Value], parts: list[Span], load: Callable[[Pointer], Value]
    ) -> list[list[Value]]:
        totals = [[Variable(args.starts[span]) for span in parts] for _ in rows]
        with loop(0, tap_count(args.pixels)) as tap:
            weights = [(args.weights + tap * args.channels)[span] for span in parts]
            for row, row_totals in zip(rows, totals):
                x = load(Pointer.at(table.inputs[tap * args.pixels.pitch + row], args.pixels.source.dtype))
                for weight, total in zip(weights, row_totals):
                    total.value = self.dot(total.value, x, weight)
        return [[total.value for total in row_totals] for row_totals in totals]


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
        Depthwise(epilogue, filters.dot),
        _Args(pixels, filters.panels, filters.starts, channels, tasks),
        tasks,
        table_bytes,
    )
