"""The kernel of a formula: elementwise chains, copies, look-ups, reductions, norms and softmax."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from .._codegen.control import fault_if, lanes, loop, repeat_while, span_groups, spans, when
from .._codegen.formula import REDUCTIONS, Formula
from .._codegen.memory import SCALAR, Pointer, Span, Variable
from .._codegen.primitives import PRIMITIVES, cost_of, emit_term
from .._codegen.values import Value, constant, fold_lanes, smaller, unify, where
from .._codegen.vector_math import maximum, minimum
from .._runtime.launch import Int, Launch, Memory
from .._runtime.symbolic import sym_min
from .._runtime.views import View, merge_axes
from .access import Access, offset_of, padded, share, unravel
from .machine import Machine, ceil_div

_KEPT_AXES = 4
_REDUCED_AXES = 2  # beside the one that the vectors may follow
_GROUP = 4  # vectors that are combined before they meet the running total, which each must wait for
_CHEAP = 30  # instructions. A dearer formula hides that wait.
_Walk = Callable[[int], Iterator[list[Span]]]


class ScatteredReduction(Exception):
    """The reduced axes lie too far apart in memory for one launch."""


class Lookup(NamedTuple):
    """The size and stride of each axis that a `take` indexes."""

    sizes: tuple[Int, ...]
    strides: tuple[Int, ...]


class _Tensor(NamedTuple):
    start: Memory
    kept: tuple[Int, ...]
    reduced: tuple[Int, ...]
    lane: Int


class _Args(NamedTuple):
    kept: tuple[Int, ...]
    reduced: tuple[Int, ...]
    width: Int
    row_tasks: Int
    column_tasks: Int
    count: Int  # of the elements in each reduction
    tensors: tuple[_Tensor, ...]  # the operands, then the result
    lookups: tuple[Lookup | None, ...]
    live: _Tensor | None  # whether each row is computed


def _reduction(term: Formula) -> tuple[Callable[[Value, Value], Value], Value]:
    """How two values combine, and the value that changes nothing."""
    dtype = term.dtype
    if term.op == "sum" and dtype == torch.bool:
        return operator.or_, constant(False, dtype)
    if term.op in ("sum", "mean"):
        # Long float32 sums would drift past the contract's bound.
        return operator.add, constant(0, torch.float64 if dtype.is_floating_point else dtype)
    if term.op == "prod":
        return operator.mul, constant(1, dtype)
    if dtype == torch.bool:
        least, most = 0.0, 1.0
    else:
        least, most = (
            (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
    return (maximum, constant(least, dtype)) if term.op == "amax" else (minimum, constant(most, dtype))


def _mean(total: Value, count: Value, dtype: torch.dtype) -> Value:
    """Infinite if the sum does not fit the dtype, as in torch."""
    rounded = total.to(dtype)
    return where(abs(rounded).eq(math.inf), rounded, (total / count.to(total.dtype)).to(dtype))


def _if_live(live: _Tensor | None, place: list[Value]) -> AbstractContextManager[None]:
    return nullcontext() if live is None else when(live.start[offset_of(place, live.kept)])


@dataclass(frozen=True)
class MapReduce:
    formula: Formula
    accesses: tuple[Access, ...]
    reduces_lanes: bool  # the vectors follow a reduced axis, not a kept one
    keeps_shape: bool  # there is a result for every element, not one for each reduction

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        first, stop = share(math.prod(args.kept), args.row_tasks, task // args.column_tasks)
        vectors = (args.width + (lanes() - 1)) // lanes()
        left, right = (edge * lanes() for edge in share(vectors, args.column_tasks, task % args.column_tasks))
        right = smaller(right, args.width)
        row = Variable(first)
        with repeat_while(lambda: row.value < stop):
            *outer, inner = unravel(row.value, args.kept)
            run = smaller(args.kept[-1] - inner, stop - row.value)
            with loop(inner, inner + run) as position, _if_live(args.live, [*outer, position]):
                starts = [tensor.start + offset_of([*outer, position], tensor.kept) for tensor in args.tensors]
                if self.reduces_lanes:
                    self._emit_row(args, starts, partial(span_groups, args.width), SCALAR)
                elif not self.formula.uses(*REDUCTIONS):
                    self._emit_elements(args, starts, left, right)
                else:
                    for span in spans(left, right):
                        self._emit_row(args, starts, lambda _, span=span: iter([[span]]), span)  # type: ignore[misc]
            row.value += run

    def _emit_elements(self, args: _Args, starts: list[Pointer], left: Value, right: Value) -> None:
        """What a row shares is computed once. LLVM would do it again after each store, which might have changed it."""
        shared = [t for t in self.formula.terms if t.op == "operand" and self.accesses[t.detail] is Access.BROADCAST]
        known = {term: self._evaluate(term, args, starts, SCALAR, {}) for term in shared}
        self._add_statistics(known, SCALAR)
        for span in spans(left, right):
            value = self._evaluate(self.formula, args, starts, span, known)
            self.accesses[-1].store(starts[-1], args.tensors[-1].lane, span, value)

    def _emit_row(self, args: _Args, starts: list[Pointer], walk: _Walk, single: Span) -> None:
        """One pass over the reduced axes for each depth of reduction, then one that writes the result."""
        known: dict[Formula, Value] = {}
        pending = [term for term in self.formula.terms if term.op in REDUCTIONS]
        while pending:
            ready = [term for term in pending if not any(other in term.args[0].terms for other in pending)]
            totals = {term: Variable(_reduction(term)[1].spread(lanes())) for term in ready}
            is_cheap = cost_of(self.formula) <= _CHEAP
            with self._reduced_axes(args, starts) as rows:
                for group in walk(_GROUP if is_cheap else 1):
                    for term, total in totals.items():
                        combine, neutral = _reduction(term)
                        values = [self._evaluate(term.args[0], args, rows, span, known) for span in group]
                        while len(values) > 1:
                            values = [combine(*pair) for pair in zip(values[::2], values[1::2])]
                        value, mask = values[0].to(neutral.dtype), group[0].mask
                        value = value if mask is None else where(mask, value, neutral)
                        total.value = combine(total.value, value.spread(lanes()))
            for term, total in totals.items():
                value = fold_lanes(_reduction(term)[0], total.value) if self.reduces_lanes else total.value
                known[term] = _mean(value, args.count, term.dtype) if term.op == "mean" else value.to(term.dtype)
            pending = [term for term in pending if term not in known]
            self._add_statistics(known, single)

        def write(rows: list[Pointer], span: Span) -> None:
            value = self._evaluate(self.formula, args, rows, span, known)
            self.accesses[-1].store(rows[-1], args.tensors[-1].lane, span, value)

        if known and self.keeps_shape:
            with self._reduced_axes(args, starts) as rows:
                for (span,) in walk(1):
                    write(rows, span)
        else:
            write(starts, single)

    def _add_statistics(self, known: dict[Formula, Value], span: Span) -> None:
        """Terms that follow from known ones alone are computed once. LLVM would leave their checks in the loop."""
        for term in self.formula.terms:
            varying = [arg for arg in term.args if arg.op != "constant"]
            is_plain = term.op in PRIMITIVES or term.op == "cast"
            if is_plain and term not in known and varying and all(arg in known for arg in varying):
                known[term] = term.fold(lambda each, inputs: emit_term(each, inputs, span.mask), known)

    @contextmanager
    def _reduced_axes(self, args: _Args, starts: list[Pointer]) -> Iterator[list[Pointer]]:
        with loop(0, args.reduced[0]) as outer, loop(0, args.reduced[1]) as inner:
            yield [start + offset_of([outer, inner], tensor.reduced) for start, tensor in zip(starts, args.tensors)]

    def _evaluate(
        self, formula: Formula, args: _Args, rows: list[Pointer], span: Span, known: dict[Formula, Value]
    ) -> Value:
        def visit(term: Formula, inputs: list[Value]) -> Value:
            if term.op == "operand":
                return self.accesses[term.detail].load(rows[term.detail], args.tensors[term.detail].lane, span)
            if term.op == "take":
                return self._take(term, inputs, args, rows, span)
            return emit_term(term, inputs, span.mask)

        return formula.fold(visit, known)

    def _take(self, term: Formula, indices: list[Value], args: _Args, rows: list[Pointer], span: Span) -> Value:
        position, wraps = term.detail
        lookup, offset = args.lookups[position], constant(0)
        assert lookup is not None
        for index, size, stride in zip(indices, lookup.sizes, lookup.strides, strict=True):
            index = index.to(torch.int64)
            index = where(index < 0, index + size, index) if wraps else index
            outside = (index < 0) | (index >= size)
            fault_if(outside, span.mask if index.lanes > 1 else None)
            offset = offset + where(outside, 0, index) * stride
        access, lane = self.accesses[position], args.tensors[position].lane
        if offset.lanes == 1:
            return access.load(rows[position] + offset, lane, span)
        return rows[position].gather(unify(offset + access.offsets(lane, span))[0], span.mask)


def _vector_axis(shape: Sequence[int], lead: View, others: Sequence[View], lanes: int) -> int | None:
    """The axis along which `lead` is contiguous, unless it is too short to fill vectors and another is not."""
    axes = [axis for axis in lead.order if shape[axis] > 1]
    moving = [axis for axis in axes if lead.strides[axis]] or axes
    if not moving:
        return None
    run, _ = merge_axes(
        [shape[axis] for axis in moving], [[v.strides[axis] for axis in moving] for v in (lead, *others)]
    )
    if run[-1] * 2 >= lanes:
        return moving[-1]
    long = [axis for axis in axes if shape[axis] >= lanes]
    return long[-1] if long else moving[-1]


def launch_map_reduce(
    machine: Machine,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    shape: Sequence[int] | None = None,
    reduced: Sequence[int] = (),
    lookups: Sequence[Lookup | None] = (),
    live: View | None = None,
) -> list[Launch]:
    """Operands and result broadcast to `shape`. So does `live`, and rows where it is false may be skipped."""
    shape = result.shape if shape is None else tuple(shape)
    views = [view.expand(shape) for view in (*operands, result)]
    keeps_shape = result.numel == math.prod(shape)
    lead = views[-1] if keeps_shape else max(views[:-1], key=lambda view: sum(map(bool, view.strides)))
    vector = _vector_axis(shape, lead, views, machine.isa.lanes)
    order = sorted(lead.order, key=lambda axis: axis == vector)
    skips = (
        live is not None and vector is not None and len(shape) <= _KEPT_AXES and not live.expand(shape).strides[vector]
    )
    views += [live.expand(shape)] if live and skips else []

    def merged(axes: list[int]) -> tuple[list[int], list[list[int]]]:
        return merge_axes([shape[axis] for axis in axes], [[view.strides[axis] for axis in axes] for view in views])

    kept_axes = [axis for axis in order if axis not in reduced and shape[axis] > 1]
    kept, kept_strides = merged(kept_axes)
    inner, inner_strides = merged([axis for axis in order if axis in reduced])
    reduces_lanes = vector in reduced
    sizes, strides = (inner, inner_strides) if reduces_lanes else (kept, kept_strides)
    width, lane_strides = (sizes.pop(), [each.pop() for each in strides]) if sizes else (1, [1] * len(views))
    if len(inner) > _REDUCED_AXES:
        raise ScatteredReduction
    if len(kept) > _KEPT_AXES:
        axis = kept_axes[0]
        slices = ([view.narrow(axis, index, 1) for view in views] for index in range(shape[axis]))
        thin = (*shape[:axis], 1, *shape[axis + 1 :])
        result_shape = [1 if not keeps_shape and axis in reduced else size for axis, size in enumerate(thin)]
        return [
            launch
            for *parts, target in slices
            for launch in launch_map_reduce(
                machine, formula, parts, target.restride(result_shape, target.strides), thin, reduced, lookups
            )
        ]

    wanted = machine.task_count(math.prod(shape) / machine.isa.lanes * (3 * len(views) + cost_of(formula) / 2))
    row_tasks = sym_min(math.prod(kept), wanted)
    column_tasks = 1 if reduces_lanes else sym_min(ceil_div(wanted, row_tasks), ceil_div(width, machine.isa.lanes))
    tensors = tuple(
        _Tensor(view, padded(outer, _KEPT_AXES, 0), padded(deep, _REDUCED_AXES, 0), lane)
        for view, outer, deep, lane in zip(views, kept_strides, inner_strides, lane_strides)
    )
    args = _Args(
        padded(kept, _KEPT_AXES, 1),
        padded(inner, _REDUCED_AXES, 1),
        width,
        row_tasks,
        column_tasks,
        math.prod(shape[axis] for axis in reduced),
        tensors[: len(operands) + 1],
        tuple(lookups),
        tensors[-1] if skips else None,
    )
    kernel = MapReduce(formula, tuple(map(Access.of, lane_strides[: len(operands) + 1])), reduces_lanes, keeps_shape)
    return [Launch(kernel, args, row_tasks * column_tasks)]
