"""Weight norm and its gradients, on dense tensors of the axes (outer, channel, inner).

Either direction sums a product over each channel, turns the sum into factors, and scales the channel by them.
The order of the additions depends on the shape alone, so the answer does not change with the thread count.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, spans, when
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, fma, fold_lanes, intrinsic, smaller
from .._runtime.launch import Int, Launch, Memory
from .._runtime.views import View
from .access import share
from .machine import Machine, ceil_div

_CHAIN = 256  # elements summed in float32 before they join a float64 total, so that long sums do not drift
_SHORT_ROW = 64  # below this, a row's masked tail costs more than a second trip through memory
_FEW_CHANNELS = 32  # too few to keep every thread busy
_ROW_PART = 16384
_PREFETCH = 2048  # elements
_COLUMN_PART = 128
_ROWS_AT_ONCE = 8  # that share each update of a column's sum
_WIDE_MATRIX = 256  # a narrower one has its rows laid side by side, to fill the vectors


class Forward(NamedTuple):
    """result = v * g / norms"""

    v: Memory
    g: Memory
    result: Memory
    norms: Memory

    @property
    def sources(self) -> tuple[Memory, ...]:
        return (self.v,)

    def add_product(self, row: Value, span: Span, total: Value) -> Value:
        v = _read(self.v, row, span)
        return fma(v, v, total)

    def factors(self, channel: Value, total: Value) -> list[Value]:
        return [self.g[channel].to(torch.float32) / _root(total)]

    def record(self, channel: Value, total: Value) -> None:
        self.norms[channel] = _root(total)

    def scale(self, row: Value, span: Span, factors: Sequence[Value]) -> None:
        (self.result + row)[span] = _read(self.v, row, span) * factors[0]


class Backward(NamedTuple):
    """grad_g = sum(grad * v) / norms, and grad_v = (grad - v * grad_g / norms) * g / norms"""

    v: Memory
    g: Memory
    norms: Memory
    grad: Memory
    grad_v: Memory
    grad_g: Memory

    @property
    def sources(self) -> tuple[Memory, ...]:
        return self.v, self.grad

    def add_product(self, row: Value, span: Span, total: Value) -> Value:
        return fma(_read(self.v, row, span), _read(self.grad, row, span), total)

    def factors(self, channel: Value, total: Value) -> list[Value]:
        norm = self.norms[channel]
        return [self.g[channel].to(torch.float32) / norm, -total.to(torch.float32) / norm / norm]

    def record(self, channel: Value, total: Value) -> None:
        self.grad_g[channel] = total.to(torch.float32) / self.norms[channel]

    def scale(self, row: Value, span: Span, factors: Sequence[Value]) -> None:
        across = fma(_read(self.v, row, span), factors[1], _read(self.grad, row, span))
        (self.grad_v + row)[span] = across * factors[0]


class _Args(NamedTuple):
    tensors: Forward | Backward
    outer: Int
    channels: Int
    inner: Int
    parts: Int = 1  # into which each sum is cut
    partial_sums: Memory = None
    column_factors: tuple[Memory, ...] = ()
    abreast: Int = 1  # how many rows of the outer axis make one row of the column kernels' matrix
    tasks: Int = 1

    @property
    def width(self) -> Int:
        return self.abreast * self.channels * self.inner


def _read(tensor: Pointer, row: Value, span: Span) -> Value:
    return (tensor + row)[span].to(torch.float32)


def _root(total: Value) -> Value:
    return intrinsic("sqrt", total).to(torch.float32)


def _zeros(dtype: torch.dtype) -> Variable:
    return Variable(constant(0, dtype, lanes()))


def _sum_of(numbers: Pointer, count: Value) -> Value:
    total = _zeros(torch.float64)
    for span in spans(0, count):
        total.value += numbers[span].to(torch.float64)
    return fold_lanes(operator.add, total.value)


@contextmanager
def _rows_of(args: _Args, channel: Value) -> Iterator[Value]:
    with loop(0, args.outer) as outer:
        yield (outer * args.channels + channel) * args.inner


def _sum_rows(args: _Args, channel: Value, left: Value, right: Value) -> Value:
    total = _zeros(torch.float64)
    with _rows_of(args, channel) as row, blocks(left, right, _CHAIN) as (start, count):
        chain = _zeros(torch.float32)
        for span in spans(start, start + count):
            chain.value = args.tensors.add_product(row, span, chain.value)
        total.value += chain.value.to(torch.float64)
    return fold_lanes(operator.add, total.value)


def _scale_rows(args: _Args, channel: Value, left: Value, right: Value, total: Value, ahead: Value) -> None:
    """Meanwhile fetches what lies `ahead` elements on, so that reading memory overlaps with writing it."""
    factors = args.tensors.factors(channel, total)
    with _rows_of(args, channel) as row:
        for span in spans(left, right):
            for source in args.tensors.sources:
                (source + (row + ahead + span.start)).prefetch()
            args.tensors.scale(row, span, factors)


@dataclass(frozen=True)
class WholeChannels:
    """Scales each channel straight after its sum, while it is in the cache."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.channels, args.tasks, task)) as channel:
            total = _sum_rows(args, channel, constant(0), args.inner)
            args.tensors.record(channel, total)
            _scale_rows(args, channel, constant(0), args.inner, total, args.inner)


@dataclass(frozen=True)
class RowParts:
    """For a few long channels: one launch sums their parts, and the next scales them."""

    scales: bool

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        first, stop = share(args.channels * args.parts, args.tasks, task)
        with loop(first // args.parts, (stop - 1) // args.parts + 1) as channel:
            sums = args.partial_sums + channel * args.parts
            total = _sum_of(sums, args.parts) if self.scales else None
            with loop(0, args.parts) as part:
                item, left = channel * args.parts + part, part * _ROW_PART
                right = smaller(left + _ROW_PART, args.inner)
                with when((item >= first) & (item < stop)):
                    if total is None:
                        sums[part] = _sum_rows(args, channel, left, right)
                    else:
                        _scale_rows(args, channel, left, right, total, constant(_PREFETCH))
                        with when(part.eq(0)):
                            args.tensors.record(channel, total)


def _column_tile(args: _Args, task: Value) -> tuple[Value, Value, Value, Value]:
    """A task's first and last row and column, in the matrix (outer, width)."""
    width, across = args.width, args.tasks // args.parts
    top = task // across * _COLUMN_PART
    left, right = (edge * lanes() for edge in share((width + (lanes() - 1)) // lanes(), across, task % across))
    return top, smaller(top + _COLUMN_PART, args.outer), left, smaller(right, width)


@dataclass(frozen=True)
class SumColumns:
    """For short rows: the vectors run across channels, and each column has a sum of its own."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        top, bottom, left, right = _column_tile(args, task)
        width = args.width
        sums = args.partial_sums + top // _COLUMN_PART * width
        for span in spans(left, right):
            sums[span] = 0.0
        with blocks(top, bottom, _ROWS_AT_ONCE) as (first, count):
            for span in spans(left, right):
                total = _zeros(torch.float32)
                with loop(first, first + count) as row:
                    total.value = args.tensors.add_product(row * width, span, total.value)
                sums[span] += total.value


@dataclass(frozen=True)
class FactorColumns:
    """Joins the sums of each channel's columns, and gives every column its channel's factors."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        first, stop = share(args.channels, args.tasks, task)
        for span in spans(first * args.inner, stop * args.inner):
            column = _zeros(torch.float64)
            with loop(0, args.parts * args.abreast) as part:
                column.value += (args.partial_sums + part * args.channels * args.inner)[span].to(torch.float64)
            args.partial_sums[span] = column.value
        with loop(first, stop) as channel:
            left, total = channel * args.inner, Variable(constant(0, torch.float64))
            with loop(left, left + args.inner) as index:
                total.value += args.partial_sums[index].to(torch.float64)
            args.tensors.record(channel, total.value)
            factors = args.tensors.factors(channel, total.value)
            with loop(left, args.width, args.channels * args.inner) as start, loop(start, start + args.inner) as index:
                for target, factor in zip(args.column_factors, factors, strict=True):
                    target[index] = factor


@dataclass(frozen=True)
class ScaleColumns:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        top, bottom, left, right = _column_tile(args, task)
        with loop(top, bottom) as row:
            for span in spans(left, right):
                factors = [each[span] for each in args.column_factors]
                args.tensors.scale(row * args.width, span, factors)


def launch_weight_norm(machine: Machine, tensors: Forward | Backward) -> list[Launch]:
    """`tensors` holds Views, none of them empty. Norms are float32."""
    outer, channels, inner = tensors.v.shape
    width, streams = channels * inner, len(tensors.sources)
    wanted = machine.task_count(outer * width / machine.isa.lanes * 4 * streams)
    args = _Args(tensors, outer, channels, inner)
    if outer > 1 and (inner < _SHORT_ROW or channels < _FEW_CHANNELS <= outer):
        abreast = math.gcd(outer, 1 << (_WIDE_MATRIX // (2 * width)).bit_length())
        outer, width = outer // abreast, width * abreast
        parts = ceil_div(outer, _COLUMN_PART)
        args = args._replace(
            outer=outer,
            abreast=abreast,
            parts=parts,
            partial_sums=View.new(torch.float32, (parts, width)),
            column_factors=tuple(View.new(torch.float32, (width,)) for _ in range(streams)),
            tasks=parts * min(ceil_div(wanted, parts), ceil_div(width, machine.isa.lanes)),
        )
        joining = args._replace(tasks=min(machine.task_count(width * (4 + parts / machine.isa.lanes)), channels))
        stages = [(SumColumns(), args), (FactorColumns(), joining), (ScaleColumns(), args)]
        return [Launch(kernel, each, each.tasks) for kernel, each in stages]  # type: ignore[arg-type]
    if channels < _FEW_CHANNELS and inner > _ROW_PART:
        parts = ceil_div(inner, _ROW_PART)
        sums = View.new(torch.float64, (channels, parts))
        args = args._replace(parts=parts, partial_sums=sums, tasks=min(wanted, channels * parts))
        return [Launch(RowParts(scales), args, args.tasks) for scales in (False, True)]
    args = args._replace(tasks=min(wanted, channels))
    return [Launch(WholeChannels(), args, args.tasks)]
