"""Attention for one query, as in decoding. It is bound by memory, so keys and values are read once, where they lie.

The query heads that share a key head go together. The keys are cut into blocks of a fixed size, so that the order of
each sum does not follow the threads. A second step joins the blocks, by each one's maximum and sum.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, partial_span, spans
from .._codegen.function import current
from .._codegen.memory import Pointer, Span, Variable, stack_array
from .._codegen.values import Value, constant, fma, fold_lanes, larger, smaller, where
from .._codegen.vector_math import share_of_peak
from .._runtime.launch import Float, Int, Launch, Memory
from .._runtime.memory import CACHE_LINE, round_up
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import Access, share, unravel
from .attention_parts import Heads
from .machine import Machine, ceil_div

MOST_FEATURES = 512  # the loops over them are unrolled
_KEYS = 128
_MOST_HEADS = 4
_AHEAD = 16  # keys that are fetched early
_F32 = torch.float32


def _vectors(count: int) -> list[Span]:
    return [
        Span(at, lanes()) if at + lanes() <= count else partial_span(at, constant(count - at))
        for at in range(0, count, lanes())
    ]


def _zeros() -> Value:
    return constant(0, _F32, lanes())


def _prefetch(row: Pointer, count: int) -> None:
    for at in range(0, count, CACHE_LINE // row.dtype.itemsize):
        (row + at).prefetch()


class _Args(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    mask: Heads | None
    parts: Memory  # (batch, head, block): the weighted sum of values, then the maximum and the sum of weights
    batches: Int
    heads: Int
    heads_per_key: Int
    keys: Int
    blocks: Int
    scale: Float
    tasks: Int


@dataclass(frozen=True)
class AttendToBlocks:
    heads: int  # that go together
    features: int
    value_features: int
    mask_access: Access | None

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        pitch, record = round_up(self.features, lanes()), self.value_features + 2
        queries = [stack_array(_F32, pitch) for _ in range(self.heads)]
        scores = [stack_array(_F32, _KEYS) for _ in range(self.heads)]
        sizes = [args.batches, args.heads // self.heads, args.blocks]
        with loop(*share(math.prod(sizes), args.tasks, task)) as unit:
            batch, group, block = unravel(unit, sizes)
            heads = [group * self.heads + each for each in range(self.heads)]
            key_head, first = heads[0] // args.heads_per_key, block * _KEYS
            keys, values = (each.row(batch, key_head, first) for each in (args.key, args.value))
            count = smaller(args.keys - first, _KEYS)
            for head, query in zip(heads, queries):
                for span in _vectors(self.features):
                    query[Span(span.start, lanes())] = args.query.row(batch, head)[span].to(_F32) * args.scale
            with loop(0, count) as at:
                _prefetch(keys + (at + _AHEAD) * args.key.pitch, self.features)
                _prefetch(values + at * args.value.pitch, self.value_features)
                self._score(queries, keys + at * args.key.pitch, [row + at for row in scores])
            parts = [args.parts + ((batch * args.heads + head) * args.blocks + block) * record for head in heads]
            for head, row, part in zip(heads, scores, parts):
                mask = args.mask and args.mask.row(batch, head) + first * args.mask.step
                part[record - 2], part[record - 1] = self._exponentiate(row, count, mask, args)
            self._weigh(scores, count, values, args.value.pitch, parts)

    def _score(self, queries: list[Pointer], key: Pointer, targets: list[Pointer]) -> None:
        totals = [_zeros()] * self.heads
        for span in _vectors(self.features):
            loaded = key[span].to(_F32)
            totals = [fma(query[Span(span.start, lanes())], loaded, total) for query, total in zip(queries, totals)]
        for target, total in zip(targets, totals):
            target[0] = fold_lanes(Value.__add__, total)

    def _exponentiate(self, scores: Pointer, count: Value, mask: Pointer | None, args: _Args) -> tuple[Value, Value]:
        """Turns the scores into softmax's numerators. Gives their maximum, and the numerators' sum."""
        peaks, totals = Variable(constant(-math.inf, _F32, lanes())), Variable(_zeros())
        for span in spans(0, count):
            score = scores[span]
            if mask and args.mask and self.mask_access:
                score += self.mask_access.load(mask, args.mask.step, span).to(_F32)
            scores[Span(span.start, lanes())] = score = (
                where(span.mask, score, -math.inf) if span.mask is not None else score
            )
            peaks.value = larger(score, peaks.value)  # a NaN is passed over here, and reaches the sum
        peak = fold_lanes(larger, peaks.value)
        with loop(0, count, lanes()) as at:
            weights = share_of_peak(scores[Span(at, lanes())] - _finite(peak))
            scores[Span(at, lanes())] = weights
            totals.value += weights
        return peak, fold_lanes(Value.__add__, totals.value)

    def _weigh(self, weights: list[Pointer], count: Value, values: Pointer, pitch: Value, parts: list[Pointer]) -> None:
        columns, step = _vectors(self.value_features), min((current().isa.registers - 4) // self.heads, 8)
        for chosen in (columns[at : at + step] for at in range(0, len(columns), step)):
            totals = [[Variable(_zeros()) for _ in weights] for _ in chosen]
            with loop(0, count) as at:
                factors = [row[at] for row in weights]
                for span, column in zip(chosen, totals):
                    loaded = (values + at * pitch)[span].to(_F32)
                    for total, factor in zip(column, factors):
                        total.value = fma(loaded, factor, total.value)
            for span, column in zip(chosen, totals):
                for part, total in zip(parts, column):
                    part[span] = total.value


def _finite(peak: Value) -> Value:
    return where(peak.eq(-math.inf), 0.0, peak)


class _JoinArgs(NamedTuple):
    parts: Memory
    result: Heads
    batches: Int
    heads: Int
    blocks: Int
    tasks: Int


@dataclass(frozen=True)
class JoinBlocks:
    features: int

    def emit(self, args: _JoinArgs, task: Value, scratch: Pointer) -> None:
        record, columns = self.features + 2, _vectors(self.features)
        with loop(*share(args.batches * args.heads, args.tasks, task)) as index:
            parts, peak = args.parts + index * args.blocks * record, Variable(constant(-math.inf, _F32))
            with loop(0, args.blocks) as block:
                peak.value = larger(parts[block * record + self.features], peak.value)
            total, sums = Variable(_zeros()), [Variable(_zeros()) for _ in columns]
            with loop(0, args.blocks) as block:
                part = parts + block * record
                weight = share_of_peak((part[self.features] - _finite(peak.value)).spread(lanes()))
                total.value = fma(weight, part[self.features + 1], total.value)
                for span, each in zip(columns, sums):
                    each.value = fma(part[span], weight, each.value)
            scale = where(total.value.eq(0.0), 0.0, 1.0 / total.value)  # a fully masked row is zero, as in torch
            result = args.result.row(*unravel(index, [args.batches, args.heads]))
            for span, each in zip(columns, sums):
                result[span] = each.value * scale


def launch_decoding_attention(
    machine: Machine, query: View, key: View, value: View, mask: View | None, scale: float, result: View
) -> list[Launch]:
    """The axes are (batch, head, position, feature), with contiguous features. The mask is added to the scores."""
    (batches, heads, _, features), (_, key_heads, keys, value_features) = query.shape, value.shape
    features, value_features, heads_per_key = int(features), int(value_features), int(heads // key_heads)
    together = max(count for count in range(1, _MOST_HEADS + 1) if heads_per_key % count == 0)
    blocks = ceil_div(keys, _KEYS)
    parts = View.new(_F32, (batches, heads, blocks, value_features + 2))
    mask = None if mask is None else mask.expand((batches, heads, 1, keys))
    work = batches * keys * (heads + 4 * key_heads) * (features + value_features) / (2 * machine.isa.lanes)
    tasks = sym_min(machine.task_count(work), batches * (heads // together) * blocks)
    args = _Args(
        query=Heads.of(query),
        key=Heads.of(key),
        value=Heads.of(value),
        mask=None if mask is None else Heads.of(mask),
        parts=parts,
        batches=batches,
        heads=heads,
        heads_per_key=heads_per_key,
        keys=keys,
        blocks=blocks,
        scale=float(scale),
        tasks=tasks,
    )
    access = None if mask is None else Access.of(1 if keys == 1 else mask.strides[3])
    join_tasks = sym_min(machine.task_count(parts.numel / 2), batches * heads)
    return [
        Launch(AttendToBlocks(together, features, value_features, access), args, tasks),
        Launch(
            JoinBlocks(value_features),
            _JoinArgs(parts, Heads.of(result), batches, heads, blocks, join_tasks),
            join_tasks,
        ),
    ]
