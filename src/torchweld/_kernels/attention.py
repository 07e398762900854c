"""Scaled dot-product attention, a block of queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, partial_span, span_groups, spans, when
from .._codegen.dots import BF16, FP32, Dot
from .._codegen.memory import Pointer, Span, Variable, stack_array
from .._codegen.narrowing import nearest_bfloat16
from .._codegen.values import Number, Value, constant, fold_lanes, larger, shuffle, smaller, where
from .._codegen.vector_math import share_of_peak
from .._runtime.launch import Float, Int, Launch, Memory
from .._runtime.memory import round_up
from .._runtime.views import View
from .access import Access, offset_of, share, unravel
from .machine import Machine, ceil_div
from .tile import EvenTiles, TileShape, best_tile, call_tile, tile_shape, tile_table
from .transpose import emit_square

_BLOCK = 48  # queries: a whole number of tiles of 6 or of 8 rows


class _Tensor(NamedTuple):
    start: Memory
    strides: tuple[Int, ...]  # batch, head, position, feature

    def head(self, batch: Value, head: Value) -> Pointer:
        return self.start + offset_of([batch, head], self.strides[:2])


class _Panels(NamedTuple):
    """Some columns of a packed matrix."""

    start: Pointer
    rows: Value
    left: Number
    right: Value


class _Scratch(NamedTuple):
    """Offsets, in floats."""

    keys: Int
    values: Int
    queries: Int
    scores: Int
    sums: Int
    scales: Int
    table: Int


class _Args(NamedTuple):
    query: _Tensor
    key: _Tensor
    value: _Tensor
    mask: _Tensor | None
    result: _Tensor
    heads: Int
    heads_per_key: Int
    queries: Int
    keys: Int
    features: Int
    value_features: Int
    scale: Float
    causal: Int
    query_tasks: Int
    score_pitch: Int
    sum_pitch: Int
    wide_tiles: Memory
    narrow_tiles: Memory
    value_tiles: Memory
    scratch: _Scratch


@dataclass(frozen=True)
class Attention:
    """Keys are packed in wide panels, and those that are left over in panels of one vector.

    With the bf16 dot, two neighbours in a sum share a lane, and the scale goes on the scores, not on the queries.
    """

    wide: TileShape
    narrow: TileShape
    value_shape: TileShape
    mask_access: Access | None

    @property
    def dot(self) -> Dot:
        return self.wide.dot

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        batch, head, part = unravel(task, [task, args.heads, args.query_tasks])
        at = _Scratch(*(scratch.view(torch.float32) + offset for offset in args.scratch))
        key_head, group = head // args.heads_per_key, self.dot.group
        key, value, depth = args.key.head(batch, key_head), args.value.head(batch, key_head), args.features // group
        in_wide = args.keys // self.wide.width * self.wide.width
        key_panels = (self.wide, args.wide_tiles, 0, in_wide), (self.narrow, args.narrow_tiles, in_wide, args.keys)
        for shape, _, left, right in key_panels:
            key_lanes = key.view(torch.float32) if self.dot is BF16 else key
            _pack_keys(at.keys, key_lanes, args.key.strides[2] // group, depth, left, right, shape.width)
        _pack_values(at.values, value, args, self.value_shape)
        query_rows = at.table.view(torch.int64)
        score_rows = query_rows + _BLOCK
        with loop(0, _BLOCK) as row:
            query_rows[row] = (at.queries + row * args.features).address
            score_rows[row] = (at.scores + row * args.score_pitch).address

        with blocks(*share(args.queries, args.query_tasks, part), _BLOCK) as (first, count):
            seen = where(args.causal.ne(0), smaller(first + count, args.keys), args.keys)
            with loop(0, count) as row:
                query = args.query.head(batch, head) + (first + row) * args.query.strides[2]
                if self.dot is BF16:
                    query_rows[row] = query.address
                for span in spans(0, args.features) if self.dot is FP32 else ():
                    (at.queries + row * args.features)[span] = query[span].to(torch.float32) * args.scale
            for shape, tiles, left, right in key_panels:
                keys = _Panels(at.keys, depth, left, smaller(right, seen))
                _multiply(tiles, shape, query_rows, count, depth, keys, at.scores, args.score_pitch)
            with loop(0, count) as row:
                scores = at.scores + row * args.score_pitch
                at.scales[row] = self._exponentiate(args, scores, batch, head, first + row, seen)
            values = _Panels(at.values, (args.keys + (group - 1)) // group, 0, args.value_features)
            terms = (seen + (group - 1)) // group
            _multiply(args.value_tiles, self.value_shape, score_rows, count, terms, values, at.sums, args.sum_pitch)
            with loop(0, count) as row:
                result = args.result.head(batch, head) + (first + row) * args.result.strides[2]
                scale = at.scales[row]
                for span in spans(0, args.value_features):
                    result[span] = self._rounded((at.sums + row * args.sum_pitch)[span] * scale)

    def _rounded(self, value: Value) -> Value:
        return nearest_bfloat16(value) if self.dot is BF16 else value

    def _exponentiate(
        self, args: _Args, scores: Pointer, batch: Value, head: Value, query: Value, keys: Value
    ) -> Value:
        """Turns a row of products into softmax's numerators, and gives the factor that normalises them."""
        seen = where(args.causal.ne(0), smaller(query + 1, args.keys), args.keys)
        peaks = Variable(constant(-math.inf, torch.float32, lanes()))
        for group in span_groups(seen, 4):
            found = []
            for span in group:
                score = scores[Span(span.start, lanes())]
                score = score * args.scale if self.dot is BF16 else score
                if args.mask and self.mask_access:
                    row = args.mask.head(batch, head) + query * args.mask.strides[2]
                    score = score + self.mask_access.load(row, args.mask.strides[3], span).to(torch.float32)
                found.append(score if span.mask is None else where(span.mask, score, -math.inf))
                if args.mask or span.mask is not None or self.dot is BF16:
                    scores[Span(span.start, lanes())] = found[-1]
            # A NaN may hide the others here. It reaches the total all the same.
            peaks.value = larger(functools.reduce(larger, found), peaks.value)
        peak = fold_lanes(larger, peaks.value)
        peak = where(peak.eq(-math.inf), 0.0, peak)
        totals, weights = Variable(constant(0, torch.float32, lanes())), scores.view(self.dot.source)
        with loop(0, seen, lanes()) as key:
            weight = share_of_peak(scores[Span(key, lanes())] - peak)
            weights[Span(key, lanes())] = self._rounded(weight)
            totals.value += weight
        with loop((seen + (lanes() - 1)) & -lanes(), keys, lanes()) as key:
            weights[Span(key, lanes())] = 0.0
        total = fold_lanes(operator.add, totals.value)
        return where(total.eq(0.0), 0.0, 1.0 / total)  # a fully masked row is zero, as in torch


def _pack_values(target: Pointer, source: Pointer, args: _Args, shape: TileShape) -> None:
    width, group, pitch = shape.width, shape.dot.group, args.value.strides[2]
    rows = (args.keys + (group - 1)) // group
    with loop(0, args.value_features, width) as left, loop(0, rows) as row:
        for lane in range(0, width, lanes()):
            key, count = row * group, args.value_features - left - lane
            vector = (source + key * pitch)[partial_span(left + lane, count)]
            if shape.dot is BF16:
                second = (source + (key + 1) * pitch)[partial_span(left + lane, where(key + 1 < args.keys, count, 0))]
                vector = shuffle(vector, second, [at // 2 + at % 2 * lanes() for at in range(2 * lanes())])
                vector = vector.bits_as(torch.float32)
            target[Span(left * rows + row * width + lane, lanes())] = vector


def _pack_keys(
    target: Pointer, source: Pointer, pitch: Value, features: Value, left: Number, right: Value, width: int
) -> None:
    with loop(left, right, width) as first:
        panel = target + first * features
        with when(first + width > right), loop(0, features) as feature:
            panel[Span(feature * width, width)] = 0.0  # whatever lay there might be slow to multiply
        with (
            blocks(first, smaller(first + width, right), lanes()) as (key, count),
            blocks(0, features, lanes()) as (at, depth),
        ):
            emit_square(source + (key * pitch + at), pitch, panel + (at * width + key - first), width, count, depth)


def _multiply(
    tiles: Pointer,
    shape: TileShape,
    rows: Pointer,
    count: Value,
    depth: Value,
    panels: _Panels,
    sums: Pointer,
    pitch: Value,
) -> None:
    cut, zeros = EvenTiles(count, shape.rows), stack_array(torch.float32, shape.width)
    zeros[Span(0, shape.width)] = 0.0
    with loop(panels.left, panels.right, shape.width) as left, loop(0, cut.count) as index:
        row, height = cut[index]
        panel = panels.start + left * panels.rows
        target = sums + (row * pitch + left)
        call_tile(tiles, height, rows + row, 0, 1, 0, depth, panel, target, pitch, zeros, 0, panel, 0, panel)


def launch_attention(
    machine: Machine,
    dot: Dot,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    scale: float,
    causal: bool,
    result: View,
) -> Launch:
    """The axes are (batch, head, position, feature), with contiguous features. The mask is added to the scores."""
    isa, (batch, heads, queries, features), (_, key_heads, keys, value_features) = machine.isa, query.shape, value.shape
    shapes = tile_shape(isa, isa.registers // 8, dot), tile_shape(isa, 1, dot), best_tile(isa, value_features, dot)
    key_room, sum_pitch = round_up(keys, isa.lanes), round_up(value_features, shapes[2].width)
    score_pitch = key_room | 16  # rows that are a power of two apart would fight over one set of the cache
    sizes = (key_room * features, keys * sum_pitch, _BLOCK * features, _BLOCK * score_pitch, _BLOCK * sum_pitch, _BLOCK)
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + round_up(size, 16))
    # Each task packs its head's keys and values, so a head is shared only to keep threads busy.
    wanted = machine.task_count(batch * heads * queries * keys * (features + value_features) / (2 * isa.lanes))
    query_tasks = min(ceil_div(wanted, batch * heads), ceil_div(queries, _BLOCK))
    mask = None if mask is None else mask.expand((batch, heads, queries, keys))
    tensors: Int = [None if view is None else _Tensor(view, view.strides) for view in (query, key, value, mask, result)]
    counts = heads, heads // key_heads, queries, keys, features, value_features
    tiles = [tile_table(isa, shape) for shape in shapes]
    args = _Args._make(
        (*tensors, *counts, float(scale), causal, query_tasks, score_pitch, sum_pitch, *tiles, _Scratch(*offsets))
    )
    mask_access = None if mask is None else Access.of(1 if keys == 1 else mask.strides[3])
    kernel = Attention(*shapes, mask_access)
    return Launch(kernel, args, batch * heads * query_tasks, 4 * offsets[-1] + 16 * _BLOCK)
