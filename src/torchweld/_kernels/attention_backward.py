"""Attention's gradients. The scores are computed again for a block of queries at a time, so memory stays linear.

With the weights P = softmax(Q K' + mask) and the result's gradient G:

    dP = G V'    dS = P * (dP - sum(P * dP))    dQ = dS K    dK' = Q' dS    dV' = G' P

A block's scores lie in panels of keys, so that they can be the right side of the last two products as they are.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import blocks, lanes, loop, partial_span, spans, when
from .._codegen.memory import Pointer, Span, stack_array
from .._codegen.values import Number, Value, fma, fold_lanes, larger, smaller, where
from .._codegen.vector_math import share_of_peak
from .._runtime.launch import Float, Int, Launch, Memory
from .._runtime.memory import round_up
from .._runtime.views import View
from .access import Access, unravel
from .attention_parts import (
    BLOCK,
    LINE,
    Heads,
    Rows,
    multiply,
    pack_rows,
    pack_transposed,
    scratch_offsets,
    unpack_transposed,
)
from .machine import Machine
from .tile import TileShape, best_tile, tile_shape, tile_table

_CHUNK = 128  # keys whose dS goes into dQ together, while it is in the cache


class Operands(NamedTuple):
    """The axes are (batch, head, position, feature), and all but the mask have the same, contiguous features."""

    gradient: View
    query: View
    key: View
    value: View
    mask: View | None


class Gradients(NamedTuple):
    """`key` and `value` may have several heads in a row for each of their tensor's. Each gets a part of the sum."""

    query: View
    key: View
    value: View


class _Scratch(NamedTuple):
    """Offsets, in floats."""

    transposed_keys: Int
    transposed_values: Int
    keys: Int
    of_keys: Int  # transposed
    of_values: Int  # transposed
    scores: Int  # and then P
    of_scores: Int  # dP, and then dS
    queries: Int
    gradients: Int
    transposed_queries: Int
    transposed_gradients: Int
    of_queries: Int
    query_columns: Int  # a table of addresses
    gradient_columns: Int  # a table of addresses


class _Args(NamedTuple):
    gradient: Heads
    query: Heads
    key: Heads
    value: Heads
    mask: Heads | None
    of_query: Heads
    of_key: Heads
    of_value: Heads
    key_heads: Int
    heads_per_key: Int
    parts: Int
    queries: Int
    keys: Int
    features: Int
    scale: Float
    causal: Int
    sum_pitch: Int
    key_tiles: Memory
    feature_tiles: Memory
    scratch: _Scratch


@dataclass(frozen=True)
class AttentionBackward:
    """A task takes one head of the keys, and every `parts`-th block of the queries that read it."""

    key_tile: TileShape  # its columns are keys
    feature_tile: TileShape
    mask_access: Access | None

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        batch, key_head, part = unravel(task, [task, args.key_heads, args.parts])
        at = _Scratch(*(scratch.view(torch.float32) + offset for offset in args.scratch))
        width, features = self.key_tile.width, args.features
        key, value = args.key.row(batch, key_head), args.value.row(batch, key_head)
        pack_transposed(at.transposed_keys, key, args.key.pitch, features, 0, args.keys, width)
        pack_transposed(at.transposed_values, value, args.value.pitch, features, 0, args.keys, width)
        key_room = (args.keys + (width - 1)) // width * width
        _fill(at.keys, key_room * args.sum_pitch, 0.0)
        with loop(0, features, self.feature_tile.width) as left:
            columns = smaller(features - left, self.feature_tile.width)
            pack_rows(at.keys + left * key_room, key + left, args.key.pitch, args.keys, columns, self.feature_tile)
        _fill(at.of_keys, key_room * features, 0.0)
        _fill(at.of_values, key_room * features, 0.0)

        tables, count = _Tables.of(self, at, features), (args.queries + (BLOCK - 1)) // BLOCK
        with loop(part, args.heads_per_key * count, args.parts) as index:
            head, first = key_head * args.heads_per_key + index // count, index % count * BLOCK
            _Block(self, args, at, tables, batch, head, first).emit()

        for sums, result in ((at.of_keys, args.of_key), (at.of_values, args.of_value)):
            target = result.row(batch, key_head * args.parts + part)
            unpack_transposed(target, sums, result.pitch, features, args.keys, width)


def _panel_size(width: int) -> int:
    """Of a block's scores. The spare line spreads the panels over the cache's sets."""
    return BLOCK * width + LINE


def _fill(target: Pointer, count: Number, number: float) -> None:
    with loop(0, count, lanes()) as start:
        target[Span(start, lanes())] = number


def _addresses(table: Pointer, matrix: Pointer, rows: Number, pitch: Number) -> Pointer:
    table = table.view(torch.int64)
    with loop(0, rows) as row:
        table[row] = (matrix + row * pitch).address
    return table


class _Tables(NamedTuple):
    """The addresses of the rows of each product's left side."""

    queries: Pointer
    gradients: Pointer
    query_columns: Pointer
    gradient_columns: Pointer
    of_scores: Pointer  # in each panel of the first chunk

    @staticmethod
    def of(kernel: AttentionBackward, at: _Scratch, features: Value) -> _Tables:
        width = kernel.key_tile.width
        of_scores = stack_array(torch.int64, _CHUNK // width * BLOCK)
        with loop(0, _CHUNK // width) as panel:
            _addresses(of_scores + panel * BLOCK, at.of_scores + panel * _panel_size(width), BLOCK, width)
        return _Tables(
            _addresses(stack_array(torch.int64, BLOCK), at.queries, BLOCK, features),
            _addresses(stack_array(torch.int64, BLOCK), at.gradients, BLOCK, features),
            _addresses(at.query_columns, at.transposed_queries, features, BLOCK),
            _addresses(at.gradient_columns, at.transposed_gradients, features, BLOCK),
            of_scores,
        )


class _Block:
    """Writes the code for one block of queries: three passes over the keys that it sees."""

    def __init__(
        self,
        kernel: AttentionBackward,
        args: _Args,
        at: _Scratch,
        tables: _Tables,
        batch: Value,
        head: Value,
        first: Value,
    ) -> None:
        self.kernel, self.args, self.at, self.tables = kernel, args, at, tables
        self.batch, self.head, self.first = batch, head, first
        self.width, self.count = kernel.key_tile.width, smaller(BLOCK, args.queries - first)
        self.seen = self._seen_by(first + self.count - 1)
        # A vector for each query.
        self.peaks, self.totals, self.moments = (stack_array(torch.float32, BLOCK * lanes()) for _ in range(3))

    def emit(self) -> None:
        args, at = self.args, self.at
        self._load(args.query, args.scale, at.queries, at.transposed_queries)
        self._load(args.gradient, 1.0, at.gradients, at.transposed_gradients)
        self._find_peaks()
        self._exponentiate()
        self._add_products()
        with loop(0, self.count) as row:
            result = args.of_query.row(self.batch, self.head, self.first + row)
            for span in spans(0, args.features):
                result[span] = (at.of_queries + row * args.sum_pitch)[span] * args.scale

    def _seen_by(self, query: Value) -> Value:
        return where(self.args.causal.ne(0), smaller(query + 1, self.args.keys), self.args.keys)

    def _load(self, source: Heads, factor: Number, plain: Pointer, transposed: Pointer) -> None:
        features = self.args.features
        with loop(0, self.count) as row:
            values = source.row(self.batch, self.head, self.first + row)
            for span in spans(0, features):
                (plain + row * features)[span] = values[span].to(torch.float32) * factor
        pack_transposed(transposed, plain, features, features, 0, self.count, BLOCK)

    def _panel_offset(self, key: Value) -> Value:
        return key // self.width * _panel_size(self.width)

    def _multiply(self, rows: Rows, panel: Pointer, sums: Pointer, adds: bool = False) -> None:
        multiply(self.args.key_tiles, self.kernel.key_tile, rows, panel, sums, self.width, adds=adds)

    @contextmanager
    def _rows(self) -> Iterator[tuple[Value, Span]]:
        """Each query's place in the block, and that of its vector among the peaks, totals and moments."""
        with loop(0, self.count) as row:
            yield row, Span(row * lanes(), lanes())

    def _vectors(self, row: Value) -> dict[int, Span]:
        """Of a query's scores in a panel, by their first column."""
        return {column: Span(row * self.width + column, lanes()) for column in range(0, self.width, lanes())}

    def _mask_panel(self, scores: Pointer, key: Value, is_whole: bool) -> None:
        """Adds the mask, hides the keys that a query does not see, and raises the peaks."""
        mask, access = self.args.mask, self.kernel.mask_access
        with self._rows() as (row, own):
            seen, peak = self._seen_by(self.first + row), self.peaks[own]
            for column, span in self._vectors(row).items():
                keys = Span(key + column, lanes()) if is_whole else partial_span(key + column, seen - key - column)
                score = scores[span]
                if mask and access:
                    added = access.load(mask.row(self.batch, self.head, self.first + row), mask.step, keys)
                    scores[span] = score = score + added.to(torch.float32)
                if keys.mask is not None:
                    scores[span] = score = where(keys.mask, score, -math.inf)
                peak = larger(score, peak)  # a NaN is lost here, but reaches the total
            self.peaks[own] = peak

    def _find_peaks(self) -> None:
        args, at = self.args, self.at
        queries = Rows(self.tables.queries, self.count, args.features)
        _fill(self.peaks, BLOCK * lanes(), -math.inf)
        with loop(0, self.seen, self.width) as key:
            scores = at.scores + self._panel_offset(key)
            self._multiply(queries, at.transposed_keys + key * args.features, scores)
            is_whole = key + self.width <= self._seen_by(self.first)
            with when(is_whole):
                self._mask_panel(scores, key, is_whole=True)
            with when(~is_whole):
                self._mask_panel(scores, key, is_whole=False)
        with self._rows() as (_, own):
            peak = fold_lanes(larger, self.peaks[own])
            self.peaks[own] = where(peak.eq(-math.inf), 0.0, peak)

    def _exponentiate(self) -> None:
        """Leaves softmax's numerators in the scores, the inverse of their sum in `totals`, and sum(P * dP)."""
        args, at = self.args, self.at
        gradients = Rows(self.tables.gradients, self.count, args.features)
        _fill(self.totals, BLOCK * lanes(), 0.0)
        _fill(self.moments, BLOCK * lanes(), 0.0)
        with loop(0, self.seen, self.width) as key:
            scores, of_weights = (each + self._panel_offset(key) for each in (at.scores, at.of_scores))
            self._multiply(gradients, at.transposed_values + key * args.features, of_weights)
            with self._rows() as (row, own):
                peak, total, moment = self.peaks[own], self.totals[own], self.moments[own]
                for span in self._vectors(row).values():
                    scores[span] = weight = share_of_peak(scores[span] - peak)
                    total, moment = total + weight, fma(weight, of_weights[span], moment)
                self.totals[own], self.moments[own] = total, moment
        with self._rows() as (_, own):
            total = fold_lanes(operator.add, self.totals[own])
            self.totals[own] = inverse = where(total.eq(0.0), 0.0, 1.0 / total)  # a fully masked row has no weights
            self.moments[own] = fold_lanes(operator.add, self.moments[own]) * inverse

    def _add_products(self) -> None:
        args, at, tile = self.args, self.at, self.kernel.feature_tile
        query_columns = Rows(self.tables.query_columns, args.features, self.count)
        gradient_columns = Rows(self.tables.gradient_columns, args.features, self.count)
        key_room = (args.keys + (self.width - 1)) // self.width * self.width
        _fill(at.of_queries, BLOCK * args.sum_pitch, 0.0)
        with blocks(0, self.seen, _CHUNK) as (start, size):
            with loop(start, start + size, self.width) as key:
                weights, of_scores = (each + self._panel_offset(key) for each in (at.scores, at.of_scores))
                with self._rows() as (row, own):
                    inverse, moment = self.totals[own], self.moments[own]
                    for span in self._vectors(row).values():
                        weights[span] = weight = weights[span] * inverse
                        of_scores[span] = weight * (of_scores[span] - moment)
                self._multiply(gradient_columns, weights, at.of_values + key * args.features, adds=True)
                self._multiply(query_columns, of_scores, at.of_keys + key * args.features, adds=True)
            panels = (size + (self.width - 1)) // self.width
            rows = Rows(self.tables.of_scores, self.count, self.width, runs=panels, skip=self._panel_offset(start))
            with loop(0, args.features, tile.width) as left:
                keys = at.keys + (left * key_room + start * tile.width)
                multiply(args.feature_tiles, tile, rows, keys, at.of_queries + left, args.sum_pitch, adds=True)


def launch_attention_backward(
    machine: Machine, operands: Operands, scale: float, causal: bool, results: Gradients, parts: int
) -> Launch:
    """`results` has `parts` heads for each head of the keys and values."""
    batch, heads, queries, features = operands.query.shape
    isa, (_, key_heads, keys, _) = machine.isa, operands.key.shape
    key_tile, feature_tile = tile_shape(isa, isa.registers // 8), best_tile(isa, features)
    key_room, sum_pitch = round_up(keys, key_tile.width), round_up(features, feature_tile.width)
    packed, block = key_room * features, BLOCK * features
    scores = key_room // key_tile.width * _panel_size(key_tile.width)
    sizes = _Scratch(
        transposed_keys=packed,
        transposed_values=packed,
        keys=key_room * sum_pitch,
        of_keys=packed,
        of_values=packed,
        scores=scores,
        of_scores=scores,
        queries=block,
        gradients=block,
        transposed_queries=block,
        transposed_gradients=block,
        of_queries=BLOCK * sum_pitch,
        query_columns=2 * features,
        gradient_columns=2 * features,
    )
    *offsets, end = scratch_offsets(sizes)
    mask = None if operands.mask is None else Heads.of(operands.mask.expand((batch, heads, queries, keys)))
    args = _Args(
        gradient=Heads.of(operands.gradient),
        query=Heads.of(operands.query),
        key=Heads.of(operands.key),
        value=Heads.of(operands.value),
        mask=mask,
        of_query=Heads.of(results.query),
        of_key=Heads.of(results.key),
        of_value=Heads.of(results.value),
        key_heads=key_heads,
        heads_per_key=heads // key_heads,
        parts=parts,
        queries=queries,
        keys=keys,
        features=features,
        scale=float(scale),
        causal=causal,
        sum_pitch=sum_pitch,
        key_tiles=tile_table(isa, key_tile),
        feature_tiles=tile_table(isa, feature_tile),
        scratch=_Scratch(*offsets),
    )
    kernel = AttentionBackward(key_tile, feature_tile, None if mask is None else Access.of(mask.step))
    return Launch(kernel, args, batch * key_heads * parts, 4 * end)
