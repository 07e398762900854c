"""Weight norm and its gradients, on dense tensors of the axes (outer, channel, inner).

Either direction sums a product over each channel, turns the sum into factors, and scales the channel by them.
The order of the additions depends on the shape alone, so the answer does not change with the thread count.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import llvmlite.binding as llvm
import torch

from .._codegen.control import blocks, lanes, loop, spans, when
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, fma, fold_lanes, intrinsic, smaller, where
from .._runtime.launch import Int, Launch, Memory
from .._runtime.memory import CACHE_LINE
from .._runtime.views import View
from .._system import l2_bytes
from .access import share
from .machine import Machine, ceil_div

_CHAIN = 1024  # elements summed in float32 before they join a float64 total, so that long sums do not drift
_CHAINS = 4  # side by side, since each addition waits for the one before
_SHORT_ROW = 64  # below this, a row's masked tail costs more than a second trip through memory
_PAGE_ROW = 512  # below this, many rows that lie apart crowd into a few of the cache's sets
_MANY_ROWS = 64
_FEW_CHANNELS = 32  # too few to keep every thread busy
_ROW_PART = 16384
_PREFETCH = 2048  # elements
_COLUMN_PART = 128
_COLUMN_GRAIN = 512  # a task takes a multiple of this many columns, so its rows are long enough to stream
_ROWS_AT_ONCE = 4  # that share each update of a column's sum
_WIDE_MATRIX = 256  # a narrower one has its rows laid side by side, to fill the vectors
_LARGE_L3 = 32 << 20
# One core of these writes to the shared cache no faster than to memory.
_SLOW_L3 = "skylake-avx512 cascadelake cooperlake icelake-server sapphirerapids emeraldrapids graniterapids"


class Forward(NamedTuple):
    """result = v * g / norms"""

    v: Memory
    g: Memory
    result: Memory
    norms: Memory

    @property
    def sources(self) -> tuple[Memory, ...]:
        return (self.v,)

    @property
    def target(self) -> Memory:
        return self.result

    def add_product(self, row: Value, span: Span, total: Value) -> Value:
        v = _read(self.v, row, span)
        return fma(v, v, total)

    def factors(self, channel: Value, total: Value) -> list[Value]:
        return [self.g[channel].to(torch.float32) / _root(total)]

    def record(self, channel: Value, total: Value) -> None:
        self.norms[channel] = _root(total)

    def scaled(self, row: Value, span: Span, factors: Sequence[Value]) -> Value:
        return _read(self.v, row, span) * factors[0]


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

    @property
    def target(self) -> Memory:
        return self.grad_v

    def add_product(self, row: Value, span: Span, total: Value) -> Value:
        return fma(_read(self.v, row, span), _read(self.grad, row, span), total)

    def factors(self, channel: Value, total: Value) -> list[Value]:
        norm = self.norms[channel]
        return [self.g[channel].to(torch.float32) / norm, -total.to(torch.float32) / norm / norm]

    def record(self, channel: Value, total: Value) -> None:
        self.grad_g[channel] = total.to(torch.float32) / self.norms[channel]

    def scaled(self, row: Value, span: Span, factors: Sequence[Value]) -> Value:
        across = fma(_read(self.v, row, span), factors[1], _read(self.grad, row, span))
        return across * factors[0]


class _Args(NamedTuple):
    tensors: Forward | Backward
    outer: Int
    channels: Int
    inner: Int
    parts: Int = 1  # into which each sum is cut
    partial_sums: Memory = None
    column_factors: tuple[Memory, ...] = ()
    abreast: Int = 1  # how many rows of the outer axis make one row of the column kernels' matrix
    first_channel: Int = 0  # of those that one launch of RowParts takes
    last_channel: Int = 0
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


def _prefetch(args: _Args, place: Value) -> None:
    for source in args.tensors.sources:
        (source + place).prefetch()


def _write_row(target: Pointer, left: Value, right: Value, streams: bool, value_at: Callable[[Span], Value]) -> None:
    """Streaming spares memory the reading of lines that are about to be overwritten. It suits only whole lines."""
    if streams:
        line = CACHE_LINE // target.dtype.itemsize
        first = smaller(left + (-(target + left).address & (CACHE_LINE - 1)) // target.dtype.itemsize, right)
        for span in spans(left, first):
            target[span] = value_at(span)
        left = right - ((right - first) & (line - 1))
        with loop(first, left, lanes()) as index:
            (target + index).stream(value_at(Span(index, lanes())))
    for span in spans(left, right):
        target[span] = value_at(span)


def _sum_rows(args: _Args, channel: Value, left: Value, right: Value, is_cold: bool) -> Value:
    total, stride = _zeros(torch.float64), _CHAINS * lanes()
    with _rows_of(args, channel) as row, blocks(left, right, _CHAIN) as (start, count):
        chains, tail = [_zeros(torch.float32) for _ in range(_CHAINS)], start + (count & -stride)
        with loop(start, tail, stride) as index:
            for position, chain in enumerate(chains):
                span = Span(index + position * lanes(), lanes())
                if is_cold:
                    _prefetch(args, row + span.start + _PREFETCH)
                chain.value = args.tensors.add_product(row, span, chain.value)
        for span in spans(tail, start + count):
            chains[0].value = args.tensors.add_product(row, span, chains[0].value)
        total.value += functools.reduce(operator.add, [chain.value for chain in chains]).to(torch.float64)
    return fold_lanes(operator.add, total.value)


def _scale_rows(
    args: _Args, channel: Value, left: Value, right: Value, total: Value, ahead: Value, streams: bool
) -> None:
    """Meanwhile fetches what lies `ahead` elements on, so that reading memory overlaps with writing it."""
    factors = args.tensors.factors(channel, total)
    with _rows_of(args, channel) as row:

        def scaled(span: Span) -> Value:
            _prefetch(args, row + ahead + span.start)
            return args.tensors.scaled(row, span, factors)

        _write_row(args.tensors.target + row, left, right, streams, scaled)


@dataclass(frozen=True)
class WholeChannels:
    """Scales each channel straight after its sum, while it is in the cache."""

    streams: bool

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(args.channels, args.tasks, task)) as channel:
            total = _sum_rows(args, channel, constant(0), args.inner, is_cold=False)
            args.tensors.record(channel, total)
            _scale_rows(args, channel, constant(0), args.inner, total, args.inner, self.streams)


@dataclass(frozen=True)
class RowParts:
    """For a few long channels: one launch sums their parts, and the next scales them."""

    scales: bool
    streams: bool = False

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        items = (args.last_channel + 1 - args.first_channel) * args.parts
        first, stop = (args.first_channel * args.parts + edge for edge in share(items, args.tasks, task))
        with loop(first // args.parts, (stop - 1) // args.parts + 1) as channel:
            sums = args.partial_sums + channel * args.parts
            total = _sum_of(sums, args.parts) if self.scales else None
            with loop(0, args.parts) as part:
                item, left = channel * args.parts + part, part * _ROW_PART
                right = smaller(left + _ROW_PART, args.inner)
                with when((item >= first) & (item < stop)):
                    if total is None:
                        sums[part] = _sum_rows(args, channel, left, right, is_cold=True)
                    else:
                        _scale_rows(args, channel, left, right, total, constant(_PREFETCH), self.streams)
                        with when(part.eq(0)):
                            args.tensors.record(channel, total)


def _column_tile(args: _Args, task: Value) -> tuple[Value, Value, Value, Value]:
    """A task's first and last row and column, in the matrix (outer, width)."""
    width, across = args.width, args.tasks // args.parts
    top = task // across * _COLUMN_PART
    left, right = (
        edge * _COLUMN_GRAIN for edge in share((width + (_COLUMN_GRAIN - 1)) // _COLUMN_GRAIN, across, task % across)
    )
    return top, smaller(top + _COLUMN_PART, args.outer), left, smaller(right, width)


@dataclass(frozen=True)
class SumColumns:
    """For short rows: the vectors run across channels, and each column has a sum of its own."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        top, bottom, left, right = _column_tile(args, task)
        width = args.width
        ahead = where(right - left > _PREFETCH, _PREFETCH // _ROWS_AT_ONCE, _ROWS_AT_ONCE * width)
        sums = args.partial_sums + top // _COLUMN_PART * width
        for span in spans(left, right):
            sums[span] = 0.0
        with blocks(top, bottom, _ROWS_AT_ONCE) as (first, count):
            for span in spans(left, right):
                total = _zeros(torch.float32)
                with loop(first, first + count) as row:
                    _prefetch(args, row * width + span.start + ahead)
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
    streams: bool

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        top, bottom, left, right = _column_tile(args, task)
        ahead = where(right - left > _PREFETCH, _PREFETCH, _ROWS_AT_ONCE * args.width)
        with loop(top * args.width, bottom * args.width, args.width) as row:

            def scaled(span: Span) -> Value:
                _prefetch(args, row + span.start + ahead)
                return args.tensors.scaled(row, span, [each[span] for each in args.column_factors])

            _write_row(args.tensors.target + row, left, right, self.streams, scaled)


def _outgrows_caches(machine: Machine, nbytes: int) -> bool:
    """Whether a result is too large for the caches that are quicker than memory."""
    return nbytes > (machine.threads * l2_bytes() if llvm.get_host_cpu_name() in _SLOW_L3.split() else _LARGE_L3)


def launch_weight_norm(machine: Machine, tensors: Forward | Backward) -> list[Launch]:
    """`tensors` holds Views, none of them empty. Norms are float32."""
    outer, channels, inner = tensors.v.shape
    width, sources, itemsize = channels * inner, len(tensors.sources), tensors.v.dtype.itemsize
    wanted = machine.task_count(outer * width / machine.isa.lanes * 4 * sources)
    args = _Args(tensors, outer, channels, inner)

    def streams(row: int) -> bool:
        has_whole_lines = row * itemsize % CACHE_LINE == 0 or row >= _PAGE_ROW
        return has_whole_lines and _outgrows_caches(machine, tensors.v.numel * itemsize)

    short_row = _PAGE_ROW if outer >= _MANY_ROWS else _SHORT_ROW
    if outer > 1 and (inner < short_row or channels < _FEW_CHANNELS <= outer):
        abreast = math.gcd(outer, 1 << (_WIDE_MATRIX // (2 * width)).bit_length())
        outer, width = outer // abreast, width * abreast
        parts = ceil_div(outer, _COLUMN_PART)
        args = args._replace(
            outer=outer,
            abreast=abreast,
            parts=parts,
            partial_sums=View.new(torch.float32, (parts, width)),
            column_factors=tuple(View.new(torch.float32, (width,)) for _ in range(sources)),
            tasks=parts * min(ceil_div(wanted, parts), ceil_div(width, _COLUMN_GRAIN)),
        )
        joining = args._replace(tasks=min(machine.task_count(width * (4 + parts / machine.isa.lanes)), channels))
        stages = [(SumColumns(), args), (FactorColumns(), joining), (ScaleColumns(streams(width)), args)]
        return [Launch(kernel, each, each.tasks) for kernel, each in stages]  # type: ignore[arg-type]
    if channels < _FEW_CHANNELS and inner > _ROW_PART:
        parts, launches = ceil_div(inner, _ROW_PART), []
        args = args._replace(parts=parts, partial_sums=View.new(torch.float64, (channels, parts)))
        # As many channels at a time as are still in the cache when their turn comes to be scaled.
        together = max(machine.threads * l2_bytes() // (2 * sources * outer * inner * itemsize), 1)
        for first in range(0, channels, together):
            count = min(together, channels - first)
            some = args._replace(first_channel=first, last_channel=first + count - 1, tasks=min(wanted, count * parts))
            launches += [
                Launch(kernel, some, some.tasks) for kernel in (RowParts(False), RowParts(True, streams(inner)))
            ]
        return launches
    args = args._replace(tasks=min(wanted, channels))
    return [Launch(WholeChannels(streams(inner)), args, args.tasks)]
