"""Linear layers and matrix products on generated kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ..._codegen.dots import Dot
from ..._codegen.formats import WeightFormat
from ..._codegen.formula import Formula, operand
from ..._ir.compute import SUM
from ..._ir.graph import is_constant, shape_of
from ..._kernels.contraction import Filters, launch_contraction
from ..._kernels.grouped_tile import launch_round_inputs
from ..._kernels.weight_grad import launch_weight_grad
from ..._kernels.zero_rows import live_rows
from ..._runtime.views import ShapeMismatch, View, dense_strides
from ..planner import Planner, axis_last
from . import filters
from .filters import Layer
from .inner_product import balanced, multiply_balanced
from .usual import usual_size


class Rows(NamedTuple):
    """Which rows meet which weights, where that is known only at run time."""

    ends: View | None = None  # of each expert's
    runs: View | None = None  # of the live ones
    nonzero: View | None = None  # whether each adds to the product


MANY_ROWS = 128  # or pixels in an image, from which a shallow product pays for a kernel of its own
_ALL = Rows()
_WORTH_A_SEARCH = 48  # rows


def bound_epilogue(
    planner: Planner, formula: Formula, operands: Sequence[Node], bias: Node | None, trailing_axes: int = 0
) -> tuple[Formula, list[View]]:
    """A bias that is known only at run time is added here."""
    views = [planner.view(source) for source in operands]
    if bias is not None and not is_constant(bias):
        vector = planner.view(bias)
        views.append(vector.restride((*vector.shape, *[1] * trailing_axes), (*vector.strides, *[0] * trailing_axes)))
        formula = formula.substitute({0: SUM + operand(len(views), vector.dtype).to(torch.float32)})
    return formula, views


def readable(planner: Planner, source: View, axis: int, dot: Dot) -> View:
    """The source as the tile reads it: channels contiguous, in whole lanes."""
    source = planner.innermost(source, axis, dot.source)
    if dot.source == torch.uint8:
        # The last lane may reach past the end. Its weights are zero there, but the memory must be ours.
        if not source.buffer.in_arena:
            source = planner.copy(source, dense_strides(source.shape, axis_last(len(source.shape), axis)))
        source.buffer.nbytes += dot.group
    return source


def multiply(
    planner: Planner,
    source: View,
    weights: Filters,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    rows: Rows = _ALL,
    has_many_rows: bool = False,
) -> None:
    groups, lanes = 1 if rows.ends else weights.panels.shape[0], weights.panels.shape[3]
    if source.shape[:-1] != result.shape[:-1] or (source.shape[0], -(-source.shape[-1] // weights.dot.group)) != (
        groups,
        lanes,
    ):
        raise ShapeMismatch(f"{source.shape} times the weights does not give {result.shape}")
    source = readable(planner, source, -1, weights.dot)
    planner.steps.append(
        launch_contraction(
            planner.machine, source, (), source, weights, formula, operands, result, *rows, has_many_rows
        )
    )


def _multiply_groups(
    planner: Planner,
    source: View,
    weights: Filters,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    chosen: Rows,
) -> None:
    format, (*leading, depth) = weights.dot.format, source.shape
    assert format
    if source.shape[:-1] != result.shape[:-1] or format.row_lanes(depth) != weights.panels.shape[3]:
        raise ShapeMismatch(f"{source.shape} times the weights does not give {result.shape}")
    rounding, records = launch_round_inputs(planner.machine, format, planner.as_rows(source))
    by_row = 1, *leading, records.shape[1]
    inputs, result = records.restride(by_row, dense_strides(by_row)), result.expand((1, *result.shape))
    planner.steps += (
        rounding,
        launch_contraction(planner.machine, inputs, (), inputs, weights, formula, operands, result, *chosen),
    )


def _sums_down_columns(source: View, factor: View, formula: Formula) -> bool:
    """Whether a product is like a weight's gradient: both sides are stored with the summed axis outside."""
    is_transposed = not source.is_contiguous_along(-1) and source.strides[-2:-1] == (1,)
    return formula is SUM and source.dtype == torch.float32 and is_transposed and factor.is_contiguous_along(-1)


def _weight_grad(planner: Planner, source: View, factor: View, result: View, nonzero: View | None = None) -> None:
    groups, rows, depth = source.shape
    if factor.shape[:2] != (groups, depth) or result.shape != (groups, rows, factor.shape[2]):
        raise ShapeMismatch(f"{source.shape} times {factor.shape} does not give {result.shape}")
    target = result.restride((groups, rows, 1, result.shape[2]), (*result.strides[:2], 0, 1))
    planner.steps += launch_weight_grad(planner.machine, source.permute((0, 2, 1)), (), source, factor, target, nonzero)


def _nonzero(planner: Planner, gradient: View, other: View, *, is_paired: bool) -> View | None:
    """None where the search would not pay."""
    rows = gradient.reshape((math.prod(gradient.shape[:-1]), gradient.shape[-1]))
    other = other if other.is_contiguous_along(1) else other.permute((1, 0))
    if rows is None or rows.shape[0] < _WORTH_A_SEARCH or not all(x.is_contiguous_along(1) for x in (rows, other)):
        return None
    if is_paired and other.shape[0] != rows.shape[0]:
        return None
    launch, live = live_rows(planner.machine, rows, other, is_paired=is_paired)
    planner.steps.append(launch)
    return live


def plan_linear(
    planner: Planner,
    node: Node,
    x: Node,
    weight: Node,
    bias: Node | None,
    epilogue: Formula,
    operands: Sequence[Node],
    zero_point: int = 0,
    format: WeightFormat | None = None,
    ends: Node | None = None,
    runs: Node | None = None,
    in_backward: bool = False,
) -> View:
    source, result = planner.view(x), planner.new(node)
    rows = Rows(planner.view_if(ends), planner.view_if(runs))
    experts = planner.shape(ends)[0] if ends else 1
    if format:
        weights = filters.in_groups(planner, Layer(weight, bias, experts), format)
        _multiply_groups(planner, source, weights, *bound_epilogue(planner, epilogue, operands, bias), result, rows)
        return result
    grouped_source, grouped_result = (view.expand((1, *view.shape)) for view in (source, result))
    if not is_constant(weight) and bias is None and len(source.shape) == 2:
        factor = planner.view(weight).permute((1, 0))
        if _sums_down_columns(source, factor, epilogue):
            nonzero = _nonzero(planner, source.permute((1, 0)), factor, is_paired=True) if in_backward else None
            _weight_grad(planner, grouped_source, factor.expand((1, *factor.shape)), grouped_result, nonzero)
            return result
    if in_backward and not is_constant(weight):
        rows = rows._replace(nonzero=_nonzero(planner, source, planner.view(weight), is_paired=False))
    layer = Layer(weight, bias if is_constant(bias) else None, experts, zero_point)
    formula, views = bound_epilogue(planner, epilogue, operands, bias)
    if not ends and (scaled := balanced(planner, node, layer, source)):
        multiply_balanced(planner, source, layer, scaled, formula, views, result, rows.runs)
        return result
    weights = filters.packed(planner, layer, filters.choose_dot(planner, layer, source.dtype, source.shape[-1]))
    multiply(planner, grouped_source, weights, formula, views, grouped_result, rows)
    return result


def _by_matrix(view: View, count: int) -> View:
    """(batch, row, column) becomes (matrix, repeat, row, column), for `count` matrices that are repeated."""
    (batch, *rest), (stride, *strides) = view.shape, view.strides
    return view.restride((count, batch // count, *rest), (stride, stride * count, *strides))


def plan_matmul(
    planner: Planner, node: Node, a: Node, b: Node, bias: None, epilogue: Formula, operands: Sequence[Node]
) -> View:
    source, result, planner.precision = planner.view(a), planner.new(node), "fp32"
    has_many_rows = usual_size(shape_of(node)[1], 1) >= MANY_ROWS
    if is_constant(b):
        weights, (formula, views) = (
            filters.packed_matrices(planner, b),
            bound_epilogue(planner, epilogue, operands, None),
        )
        count = weights.panels.shape[0]
        views = [_by_matrix(view.expand(result.shape), count) for view in views]
        multiply(
            planner, _by_matrix(source, count), weights, formula, views, _by_matrix(result, count), _ALL, has_many_rows
        )
        return result
    factor = planner.view(b)
    if _sums_down_columns(source, factor, epilogue):
        _weight_grad(planner, source, factor, result)
    else:
        weights = filters.packed_now(planner, factor)
        multiply(
            planner, source, weights, *bound_epilogue(planner, epilogue, operands, None), result, _ALL, has_many_rows
        )
    return result
