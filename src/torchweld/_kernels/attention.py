"""Scaled dot-product attention, a block of queries at a time, so that the scores never leave the cache."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, span_groups, spans
from .._codegen.dots import BF16, FP32, Dot
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.narrowing import nearest_bfloat16
from .._codegen.primitives import CHAINS_AT_ONCE
from .._codegen.values import Value, constant, fold_lanes, larger, side_by_side, smaller, where
from .._codegen.vector_math import share_of_peak
from .._runtime.launch import Float, Int, Launch, Memory
from .._runtime.memory import CACHE_LINE, round_up
from .._runtime.symbolic import sym_call
from .._runtime.views import View
from .access import Access, share, unravel
from .attention_parts import BLOCK, LINE, Heads, Rows, multiply, pack_rows, pack_transposed, scratch_offsets
from .machine import Machine, ceil_div
from .runs import Runs
from .tile import TileShape, best_tile, tile_shape, tile_table

_PACKING = 12  # a head's keys and values takes about as long as this many queries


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
    query: Heads
    key: Heads
    value: Heads
    mask: Heads | None
    result: Heads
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
    query_runs: Runs | None
    key_runs: Runs | None
    fill: Float | None
    bias: Heads | None


def _live_part(args: _Args, batch: Value) -> _Args:
    """As if this sequence had only its live positions."""
    mask = args.mask
    if args.query_runs:
        first, count = args.query_runs.of_sequence(batch)
        args = args._replace(query=args.query.after(first), result=args.result.after(first), queries=count)
        mask = mask and mask.after(first)
    if args.key_runs:
        first, count = args.key_runs.of_sequence(batch)
        args = args._replace(key=args.key.after(first), value=args.value.after(first), keys=count)
        mask = mask and mask._replace(start=mask.start + first * mask.step)
    return args._replace(mask=mask)


def _prefetch(args: _Args, batch: Value, head: Value, position: Value) -> None:
    """This position of the result, and of the next head's inputs. The hardware follows no stride so long."""
    key_head = (head + 1) // args.heads_per_key
    for tensor, at in ((args.result, head), (args.query, head + 1), (args.key, key_head), (args.value, key_head)):
        row = tensor.row(batch, at, position)
        with loop(0, args.features, CACHE_LINE // row.dtype.itemsize) as feature:
            (row + feature).prefetch()


@dataclass(frozen=True)
class Attention:
    """Keys are packed in wide panels, and those that are left over in panels of one vector.

    With the bf16 dot, two neighbours in a sum share a lane, and the scale goes on the scores, not on the queries.
    """

    wide: TileShape
    narrow: TileShape
    value_shape: TileShape
    mask_access: Access | None
    bias_access: Access | None

    @property
    def dot(self) -> Dot:
        return self.wide.dot

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        batch, head, part = unravel(task, [task, args.heads, args.query_tasks])
        args = _live_part(args, batch)
        at = _Scratch(*(scratch.view(torch.float32) + offset for offset in args.scratch))
        key_head, group = head // args.heads_per_key, self.dot.group
        key, value, depth = args.key.row(batch, key_head), args.value.row(batch, key_head), args.features // group
        in_wide = args.keys // self.wide.width * self.wide.width
        key_panels = (self.wide, args.wide_tiles, 0, in_wide), (self.narrow, args.narrow_tiles, in_wide, args.keys)
        for shape, _, left, right in key_panels:
            key_lanes = key.view(torch.float32) if self.dot is BF16 else key
            pack_transposed(at.keys, key_lanes, args.key.pitch // group, depth, left, right, shape.width)
        pack_rows(at.values, value, args.value.pitch, args.keys, args.value_features, self.value_shape)
        query_rows = at.table.view(torch.int64)
        score_rows = query_rows + BLOCK
        with loop(0, BLOCK) as row:
            query_rows[row] = (at.queries + row * args.features).address
            score_rows[row] = (at.scores + row * args.score_pitch).address

        with blocks(*share(args.queries, args.query_tasks, part), BLOCK) as (first, count):
            seen = where(args.causal.ne(0), smaller(first + count, args.keys), args.keys)
            with loop(0, count) as row:
                query = args.query.row(batch, head, first + row)
                if self.dot is BF16:
                    query_rows[row] = query.address
                for span in spans(0, args.features) if self.dot is FP32 else ():
                    (at.queries + row * args.features)[span] = query[span].to(torch.float32) * args.scale
            for shape, tiles, left, right in key_panels:
                with loop(left, smaller(right, seen), shape.width) as column:
                    rows, panel = Rows(query_rows, count, depth), at.keys + column * depth
                    multiply(tiles, shape, rows, panel, at.scores + column, args.score_pitch)
            with loop(0, count) as row:
                scores = at.scores + row * args.score_pitch
                at.scales[row] = self._peak(args, scores, batch, head, first + row, seen)
                _prefetch(args, batch, head, first + row)
            # Several rows go through the long chain of an exponential side by side. The last may be taken twice.
            with loop(0, count, CHAINS_AT_ONCE) as row:
                self._exponentiate(args, at, [smaller(row + more, count - 1) for more in range(CHAINS_AT_ONCE)], seen)
            weights = Rows(score_rows, count, (seen + (group - 1)) // group)
            with loop(0, args.value_features, self.value_shape.width) as column:
                panel = at.values + column * ((args.keys + (group - 1)) // group)
                multiply(args.value_tiles, self.value_shape, weights, panel, at.sums + column, args.sum_pitch)
            with loop(0, count) as row:
                result = args.result.row(batch, head, first + row)
                scale = at.scales[row]
                for span in spans(0, args.value_features):
                    result[span] = self._rounded((at.sums + row * args.sum_pitch)[span] * scale)

    def _rounded(self, value: Value) -> Value:
        return nearest_bfloat16(value) if self.dot is BF16 else value

    def _peak(self, args: _Args, scores: Pointer, batch: Value, head: Value, query: Value, keys: Value) -> Value:
        """Turns a row of products into scores, in whole vectors up to `keys`, and gives the greatest."""
        seen = where(args.causal.ne(0), smaller(query + 1, args.keys), args.keys)
        peaks = Variable(constant(-math.inf, torch.float32, lanes()))
        for group in span_groups(seen, 4):
            found = []
            for span in group:
                score = scores[Span(span.start, lanes())]
                score = score * args.scale if self.dot is BF16 else score
                if args.bias and self.bias_access:
                    score += self.bias_access.load(args.bias.row(batch, head, query), args.bias.step, span)
                if args.mask and self.mask_access:
                    row = args.mask.row(batch, head, query)
                    added = self.mask_access.load(row, args.mask.step, span).to(torch.float32)
                    score = score + added if args.fill is None else where(added.eq(args.fill), added, score + added)
                found.append(score if span.mask is None else where(span.mask, score, -math.inf))
                if args.mask or span.mask is not None or self.dot is BF16:
                    scores[Span(span.start, lanes())] = found[-1]
            # A NaN may hide the others here. It reaches the total all the same.
            peaks.value = larger(functools.reduce(larger, found), peaks.value)
        with loop((seen + (lanes() - 1)) & -lanes(), keys, lanes()) as key:
            scores[Span(key, lanes())] = -math.inf
        peak = fold_lanes(larger, peaks.value)
        return where(peak.eq(-math.inf), 0.0, peak)

    def _exponentiate(self, args: _Args, at: _Scratch, rows: list[Value], keys: Value) -> None:
        """Turns the rows' scores into softmax's numerators, and their peaks into the factors that normalise them."""
        lines, peaks = [at.scores + row * args.score_pitch for row in rows], [at.scales[row] for row in rows]
        totals = [Variable(constant(0, torch.float32, lanes())) for _ in rows]
        with loop(0, keys, lanes()) as key:
            span = Span(key, lanes())
            found = side_by_side(share_of_peak, [line[span] - peak for line, peak in zip(lines, peaks)])
            for line, total, weight in zip(lines, totals, found):
                line.view(self.dot.source)[span] = self._rounded(weight)
                total.value += weight
        for row, total in zip(rows, totals):
            whole = fold_lanes(operator.add, total.value)
            # A fully masked row is zero in torch's attention, and NaN in its softmax.
            at.scales[row] = where(whole.eq(0.0), 0.0, 1.0 / whole) if args.fill is None else 1.0 / whole


def _query_tasks(wanted: int, heads: int, queries: int, threads: int) -> int:
    """The parts of each head: about as many as give the wanted tasks, but such that the threads end together."""

    def time_for(parts: int) -> float:
        return ceil_div(heads * parts, min(threads, wanted)) * (queries / parts + _PACKING)

    most = ceil_div(queries, BLOCK)
    usual = min(ceil_div(wanted, heads), most)
    return min(range(max(usual - 1, 1), min(usual + 1, most) + 1), key=time_for)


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
    runs: tuple[View | None, View | None] = (None, None),
    fill: float | None = None,
    bias: View | None = None,
) -> Launch:
    """The axes are (batch, head, position, feature), with contiguous features. The mask is added to the scores.

    `runs` has the tables of the live queries and of the live keys. `fill` and `bias` are as in `compute.attention`.
    """
    isa, (batch, heads, queries, features), (_, key_heads, keys, value_features) = machine.isa, query.shape, value.shape
    shapes = tile_shape(isa, isa.registers // 8, dot), tile_shape(isa, 1, dot), best_tile(isa, value_features, dot)
    key_room, sum_pitch = round_up(keys, isa.lanes), round_up(value_features, shapes[2].width)
    score_pitch = key_room | LINE  # rows that are a power of two apart would fight over one set of the cache
    sizes = (key_room * features, keys * sum_pitch, BLOCK * features, BLOCK * score_pitch, BLOCK * sum_pitch, BLOCK)
    offsets = scratch_offsets(sizes)
    # Each task packs its head's keys and values, so a head is shared only to keep threads busy.
    wanted = machine.task_count(batch * heads * queries * keys * (features + value_features) / (2 * isa.lanes))
    query_tasks = sym_call(_query_tasks, wanted, batch * heads, queries, machine.threads)
    mask, bias = (view and view.expand((batch, heads, queries, keys)) for view in (mask, bias))
    tensors: Int = [None if view is None else Heads.of(view) for view in (query, key, value, mask, result)]
    counts = heads, heads // key_heads, queries, keys, features, value_features
    tiles = [tile_table(isa, shape) for shape in shapes]
    live = [table and Runs(table, batch, length) for table, length in zip(runs, (queries, keys))]
    settings = float(scale), causal, query_tasks, score_pitch, sum_pitch
    args = _Args._make((*tensors, *counts, *settings, *tiles, _Scratch(*offsets), *live, fill, bias and Heads.of(bias)))
    kernel = Attention(*shapes, *(view and Access.of(1 if keys == 1 else view.strides[3]) for view in (mask, bias)))
    return Launch(kernel, args, batch * heads * query_tasks, 4 * offsets[-1] + 16 * BLOCK)
