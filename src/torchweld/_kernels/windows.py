"""What the kernels of layers share: a table of each output pixel's addresses, and the epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, partial_span, repeat_while, when
from .._codegen.formula import Formula
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.narrowing import nearest_bfloat16s, nearest_bytes
from .._codegen.primitives import CHAINS_AT_ONCE, LONG_CHAINS, emit_terms
from .._codegen.values import Number, Value, iota, joined, smaller, where
from .._runtime.launch import Int, Memory
from .._runtime.views import View, merge_axes
from .access import Access, offset_of, padded, prefetch_run, unravel
from .runs import Runs

PIXEL_AXES = 4  # the batch, and up to three that a window slides along
_TABLE_LANES = 8


class Window(NamedTuple):
    """Along one axis, tap t of output o reads input `o * step + t * dilation + start`, or padding."""

    taps: Int = 1
    step: Int = 1
    dilation: Int = 1
    start: Int = 0


class _Axis(NamedTuple):
    window: Window
    size: Int  # of the input
    stride: Int


class Tensor(NamedTuple):
    start: Memory
    group: Int
    pixels: tuple[Int, ...]
    channel: Int


class Pixels(NamedTuple):
    sizes: tuple[Int, ...]
    source: Memory
    source_group: Int
    source_batch: Int
    axes: tuple[_Axis, ...]
    padding: Memory  # a row that stands for every pixel outside the source
    tensors: tuple[Tensor, ...]  # the result, then the epilogue's operands
    pitch: Int  # of the table


class Sum(NamedTuple):
    rows: Sequence[Pointer]  # where its pixel's channels start, in the result and in each operand
    span: Span
    total: Value
    loaded: Mapping[int, Value] = {}  # operands that are in registers already


@dataclass(frozen=True)
class Epilogue:
    """Operand 0 of the formula is the sum. The others, and the result, lie as `Pixels.tensors` says."""

    formula: Formula
    accesses: tuple[Access, ...]
    varies: tuple[bool, ...]  # from pixel to pixel

    def values(self, tensors: Sequence[Tensor], sums: Sequence[Sum]) -> list[Value]:
        """Puts vectors of sums through the formula."""
        is_byte, masks = self.formula.op == "byte", [each.span.mask for each in sums]

        def operand(at: int, place: Sum) -> Value:
            if at in place.loaded:
                return place.loaded[at]
            if at == 0:
                return place.total.to(torch.float32)
            return self.accesses[at].load(place.rows[at], tensors[at].channel, place.span)

        def visit(term: Formula, inputs: list[list[Value]]) -> list[Value]:
            if term.op == "operand":
                return [operand(term.detail, place) for place in sums]
            if term.op == "cast" and (term.args[0].dtype, term.dtype) == (torch.float32, torch.bfloat16):
                return nearest_bfloat16s(inputs[0])
            return emit_terms(term, [[each[at] for each in inputs] for at in range(len(sums))], masks)

        if not is_byte:
            return self.formula.fold(visit)
        (real,) = self.formula.args
        has_ceiling = real.op == "at_most" and not real.args[1].args
        return nearest_bytes(*(term.fold(visit) for term in (real.args if has_ceiling else [real])))

    def pixels_at_once(self, vectors: int) -> int:
        """Of so many vectors each."""
        return max(CHAINS_AT_ONCE // vectors, 1) if self.formula.uses(*LONG_CHAINS) else 1

    def store(self, tensors: Sequence[Tensor], place: Sum, value: Value) -> None:
        self.accesses[0].store(place.rows[0], tensors[0].channel, place.span, value)

    def finish_panels(self, tensors: Sequence[Tensor], panels: Sequence[Sequence[Sum]]) -> None:
        """Each has one pixel's neighbouring whole vectors. Narrow results are stored a register at a time."""
        values = iter(self.values(tensors, [place for panel in panels for place in panel]))
        together = max(4 // self.formula.dtype.itemsize, 1) if self.accesses[0] is Access.CONTIGUOUS else 1
        for panel in panels:
            for first, *more in (panel[at : at + together] for at in range(0, len(panel), together)):
                wide = joined([next(values).spread(lanes()) for _ in (first, *more)])
                self.store(tensors, first._replace(span=Span(first.span.start, wide.lanes)), wide)

    def shared(self, tensors: Sequence[Tensor], rows: Sequence[Pointer], span: Span) -> dict[int, Value]:
        """The operands that are the same for all pixels. LLVM would load them again after each store."""
        same = [at for at, varies in enumerate(self.varies) if at and not varies]
        return {at: self.accesses[at].load(rows[at], tensors[at].channel, span) for at in same}

    def panel_finisher(
        self, tensors: Sequence[Tensor], any_rows: Sequence[Pointer], left: Value, width: int
    ) -> Callable[..., None]:
        """A function that finishes a whole panel of some pixels, given each one's rows and its sums."""
        spans = {at: Span(left + at, lanes()) for at in range(0, width, lanes())}
        loaded = {at: self.shared(tensors, any_rows, span) for at, span in spans.items()}

        def finish(*pixels: tuple[Sequence[Pointer], Pointer]) -> None:
            panels = [
                [Sum(rows, span, sums[Span(at, lanes())], loaded[at]) for at, span in spans.items()]
                for rows, sums in pixels
            ]
            self.finish_panels(tensors, panels)

        return finish

    def finish_part(
        self, tensors: Sequence[Tensor], rows: Sequence[Pointer], sums: Pointer, left: Value, right: Value
    ) -> None:
        with blocks(left, right, lanes()) as (column, count):
            place = Sum(rows, partial_span(column, count), sums[Span(column - left, lanes())])
            self.store(tensors, place, *self.values(tensors, [place]))


def bind_epilogue(
    formula: Formula, operands: Sequence[View], result: View, strides: Sequence[Sequence[int]] = ()
) -> tuple[tuple[Tensor, ...], Epilogue]:
    """Every view has the axes (group, *pixels, channel). `strides` may stand for those of the pixels."""
    views = [result, *(view.expand(result.shape) for view in operands)]
    strides = strides or [view.strides[1:-1] for view in views]
    channel_strides = [1 if result.shape[-1] == 1 else view.strides[-1] for view in views]
    tensors = tuple(
        Tensor(view, view.strides[0], padded(each, PIXEL_AXES, 0), channel)
        for view, each, channel in zip(views, strides, channel_strides)
    )
    # A bias stays out of the table. One pixel alone says nothing, so it takes the common case: no new kernel.
    varies = tuple(view.buffer.constant is None or any(each) for view, each in zip(views, strides))
    return tensors, Epilogue(formula, tuple(map(Access.of, channel_strides)), varies)


def bind_pixels(
    source: View, windows: Sequence[Window], padding: View, formula: Formula, operands: Sequence[View], result: View
) -> tuple[Pixels, Epilogue]:
    """Every view has the axes (group, *pixels, channel). There is a window for each of the last pixel axes."""
    views = [result, *(view.expand(result.shape) for view in operands)]
    sizes, strides = list(result.shape[1:-1]), [list(view.strides[1:-1]) for view in views]
    source_sizes, source_strides = list(source.shape[1:-1]), list(source.strides[1:-1])
    if all(window == Window() for window in windows) and sizes == source_sizes:
        sizes, (source_strides, *strides) = merge_axes(sizes, [source_strides, *strides])
        source_sizes, windows = sizes, ()
    batch, *others = padded(source_strides, PIXEL_AXES, 0)
    slides = [Window()] * (PIXEL_AXES - 1 - len(windows)) + list(windows)
    axes = tuple(map(_Axis, slides, padded(source_sizes, PIXEL_AXES, 1)[1:], others))
    tensors, epilogue = bind_epilogue(formula, operands, result, strides)
    return Pixels(padded(sizes, PIXEL_AXES, 1), source, source.strides[0], batch, axes, padding, tensors, 0), epilogue


def tap_count(pixels: Pixels) -> Int:
    return math.prod(axis.window.taps for axis in pixels.axes)


def with_table(pixels: Pixels, rows: int) -> tuple[Pixels, int]:
    """The pixels with room for this many rows a task, and the bytes of scratch that their table takes."""
    pitch = (rows + 2 * _TABLE_LANES - 1) // _TABLE_LANES * _TABLE_LANES
    return pixels._replace(pitch=pitch), 8 * pitch * (len(pixels.tensors) + tap_count(pixels))


class PixelTable:
    """For a task's pixels, the address of each tap's input, of the result and of each operand."""

    def __init__(
        self,
        pixels: Pixels,
        epilogue: Epilogue,
        scratch: Pointer,
        group: Number,
        first: Value,
        count: Value,
        runs: Runs | None = None,
    ) -> None:
        """With `runs`, `first` and `count` go by the live pixels alone."""
        self._pixels, self._epilogue, self.first = pixels, epilogue, first
        self._starts = [tensor.start + tensor.group * group for tensor in pixels.tensors]
        self._tensors = scratch.view(torch.int64)
        self.inputs = self._tensors + pixels.pitch * len(pixels.tensors)
        if runs is None:
            self._add(group, 0, first, count)
            return
        with runs.between(first, first + count) as piece:
            self._add(group, *piece)

    def _add(self, group: Number, entry: Number, first: Value, count: Value) -> None:
        pixels, row = self._pixels, Variable(0)
        with repeat_while(lambda: row.value < count):
            *outer, inner = unravel(first + row.value, pixels.sizes)
            run = smaller(pixels.sizes[-1] - inner, count - row.value)
            # The last vector of a run spills over, onto entries that the next run rewrites.
            with loop(0, run, _TABLE_LANES) as step:
                span = Span(row.value + step + entry, _TABLE_LANES)
                self._fill(group, span, outer, iota(_TABLE_LANES) + (inner + step))
            row.value += run

    def _fill(self, group: Number, span: Span, outer: list[Value], inner: Value) -> None:
        pixels = self._pixels
        for position, (start, tensor) in enumerate(zip(self._starts, pixels.tensors)):
            if self._epilogue.varies[position]:
                line = start + offset_of(outer, tensor.pixels[:-1])
                addresses = inner * (tensor.pixels[-1] * start.dtype.itemsize) + line.address
                (self._tensors + pixels.pitch * position)[span] = addresses
        image = pixels.source + (pixels.source_group * group + pixels.source_batch * outer[0])
        deep, high, wide = pixels.axes
        z0, y0, x0 = (at * axis.window.step + axis.window.start for at, axis in zip([*outer[1:], inner], pixels.axes))
        x_bytes = wide.stride * image.dtype.itemsize
        x0_bytes, tap = x0 * x_bytes, Variable(0)
        with loop(0, deep.window.taps) as i, loop(0, high.window.taps) as j:
            z, y = z0 + i * deep.window.dilation, y0 + j * high.window.dilation
            line = image + (z * deep.stride + y * high.stride)
            limit = where((z >= 0) & (z < deep.size) & (y >= 0) & (y < high.size), wide.size, 0)
            with loop(0, wide.window.taps) as k:
                shift = k * wide.window.dilation
                x, addresses = x0 + shift, x0_bytes + (line.address + shift * x_bytes)
                entry = self.inputs + pixels.pitch * tap.value
                entry[span] = where((x >= 0) & (x < limit), addresses, pixels.padding.address)
                tap.value += 1

    def repeat_last(self, count: Value, times: int) -> None:
        """So that a last tile may be whole. Its extra rows compute and store the last pixel again."""
        assert times <= _TABLE_LANES
        with loop(0, tap_count(self._pixels) + len(self._starts)) as line:
            entries = self._tensors + self._pixels.pitch * line
            entries[Span(count, _TABLE_LANES)] = entries[count - 1]

    def keep(self, wanted: Pointer, count: Value) -> Value:
        """Drops the other pixels from a table of one tap and one tensor, and gives how many are left."""
        kept = Variable(0)
        with loop(0, count) as row:
            self._tensors[kept.value], self.inputs[kept.value] = self._tensors[row], self.inputs[row]
            kept.value += wanted[row].to(torch.int64)
        return kept.value

    def partition(self, count: Value, goes_first: Callable[[Value], Value]) -> Value:
        """Sorts a table of one tap by a test of each input's address, and gives how many pixels pass it."""
        passed = Variable(0)
        with loop(0, count) as row, when(goes_first(self.inputs[row])):
            with when(passed.value < row), loop(0, len(self._starts) + 1) as line:
                entries = self._tensors + self._pixels.pitch * line
                entries[passed.value], entries[row] = entries[row], entries[passed.value]
            passed.value += 1
        return passed.value

    def prefetch(self, row: Value, left: Value, width: int) -> None:
        """Some of a pixel's channels, in the result and in each operand. The hardware follows no such stride."""
        for start, varies, access in zip(self.rows(row), self._epilogue.varies, self._epilogue.accesses):
            if varies and access is Access.CONTIGUOUS:
                prefetch_run(start + left, width)

    def rows(self, row: Value) -> list[Pointer]:
        """Where one pixel's channels start, in the result and in each operand."""
        return [
            Pointer.at(self._tensors[self._pixels.pitch * position + row], start.dtype) if varies else start
            for position, (start, varies) in enumerate(zip(self._starts, self._epilogue.varies))
        ]
