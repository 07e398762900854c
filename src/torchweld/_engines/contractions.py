"""Linear layers, matrix products and convolutions on generated kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from .._codegen.dots import FP32, Dot
from .._codegen.formula import Formula, number, operand
from .._fused.compute import SUM, ConvGeometry
from .._fused.graph import is_constant
from .._kernels.contraction import Filters, launch_contraction
from .._kernels.correlation import launch_correlation
from .._kernels.depthwise import launch_depthwise
from .._kernels.rows import launch_rows
from .._kernels.windows import Window
from .._runtime.views import ShapeMismatch, View, dense_strides
from . import filters
from .filters import Layer
from .images import in_groups, rows_of_taps, takes_rows_of_taps, unfolded, windows_of
from .planner import Planner, axis_last
from .winograd import choose_method, plan_winograd

_NO_INPUT = Window(start=-(1 << 40))


class _Phase(NamedTuple):
    """Along one axis: which outputs, from which of the filter's taps."""

    first: int
    spacing: int
    taps: range
    window: Window


def _epilogue(
    planner: Planner, formula: Formula, operands: Sequence[Node], bias: Node | None, trailing_axes: int = 0
) -> tuple[Formula, list[View]]:
    """A bias that is known only at run time is added here."""
    views = [planner.view(source) for source in operands]
    if bias is not None and not is_constant(bias):
        vector = planner.view(bias)
        views.append(vector.restride((*vector.shape, *[1] * trailing_axes), (*vector.strides, *[0] * trailing_axes)))
        formula = formula.substitute({0: SUM + operand(len(views), vector.dtype).to(torch.float32)})
    return formula, views


def _readable(planner: Planner, source: View, axis: int, dot: Dot) -> View:
    """The source as the tile reads it: channels contiguous, in whole lanes."""
    source = planner.innermost(source, axis, dot.source)
    if dot.source == torch.uint8:
        # The last lane may reach past the end. Its weights are zero there, but the memory must be ours.
        if not source.buffer.in_arena:
            source = planner.copy(source, dense_strides(source.shape, axis_last(len(source.shape), axis)))
        source.buffer.nbytes += dot.group
    return source


def _multiply(
    planner: Planner, source: View, weights: Filters, formula: Formula, operands: Sequence[View], result: View
) -> None:
    groups, _, _, lanes, _ = weights.panels.shape
    if source.shape[:-1] != result.shape[:-1] or (source.shape[0], -(-source.shape[-1] // weights.dot.group)) != (
        groups,
        lanes,
    ):
        raise ShapeMismatch(f"{source.shape} times the weights does not give {result.shape}")
    source = _readable(planner, source, -1, weights.dot)
    planner.steps.append(launch_contraction(planner.machine, source, (), source, weights, formula, operands, result))


def _sums_down_columns(source: View, factor: View, formula: Formula) -> bool:
    """Whether a product is like a weight's gradient: both sides are stored with the summed axis outside."""
    is_transposed = not source.is_contiguous_along(-1) and source.strides[-2:-1] == (1,)
    return formula is SUM and source.dtype == torch.float32 and is_transposed and factor.is_contiguous_along(-1)


def _correlate(planner: Planner, source: View, factor: View, result: View) -> None:
    groups, rows, depth = source.shape
    if factor.shape[:2] != (groups, depth) or result.shape != (groups, rows, factor.shape[2]):
        raise ShapeMismatch(f"{source.shape} times {factor.shape} does not give {result.shape}")
    target = result.restride((groups, rows, 1, result.shape[2]), (*result.strides[:2], 0, 1))
    planner.steps += launch_correlation(planner.machine, source.permute((0, 2, 1)), (), source, factor, target)


def plan_linear(
    planner: Planner,
    node: Node,
    x: Node,
    weight: Node,
    bias: Node | None,
    epilogue: Formula,
    operands: Sequence[Node],
    zero_point: int = 0,
) -> View:
    source, result = planner.view(x), planner.new(node)
    grouped_source, grouped_result = (view.expand((1, *view.shape)) for view in (source, result))
    if not is_constant(weight) and bias is None and len(source.shape) == 2:
        factor = planner.view(weight).permute((1, 0))
        if _sums_down_columns(source, factor, epilogue):
            _correlate(planner, grouped_source, factor.expand((1, *factor.shape)), grouped_result)
            return result
    layer = Layer(weight, bias if is_constant(bias) else None, 1, zero_point)
    weights = filters.packed(planner, layer, filters.choose_dot(planner, layer, source.dtype, source.shape[-1]))
    _multiply(planner, grouped_source, weights, *_epilogue(planner, epilogue, operands, bias), grouped_result)
    return result


def plan_matmul(
    planner: Planner, node: Node, a: Node, b: Node, bias: None, epilogue: Formula, operands: Sequence[Node]
) -> View:
    source, factor, result, planner.precision = planner.view(a), planner.view(b), planner.new(node), "fp32"
    if _sums_down_columns(source, factor, epilogue):
        _correlate(planner, source, factor, result)
    else:
        weights = filters.packed_now(planner, factor)
        _multiply(planner, source, weights, *_epilogue(planner, epilogue, operands, None), result)
    return result


def _phases(geometry: ConvGeometry, axis: int, taps: int) -> list[_Phase]:
    """A transposed convolution is a plain one for each remainder of the output's position by the stride."""
    stride, dilation, before = geometry.stride[axis], geometry.dilation[axis], geometry.before[axis]
    if not geometry.transposed:
        return [_Phase(0, 1, range(taps), Window(taps, stride, dilation if taps > 1 else 1, -before))]
    phases, common = [], math.gcd(stride, dilation)
    for first in range(stride):
        fitting = [tap for tap in range(taps) if (first + before - tap * dilation) % stride == 0]
        if fitting:
            window = Window(len(fitting), 1, -dilation // common, (first + before - fitting[0] * dilation) // stride)
            phases.append(_Phase(first, stride, range(fitting[0], taps, stride // common), window))
        else:  # no input reaches these outputs: any one tap, over padding alone
            phases.append(_Phase(first, stride, range(1), _NO_INPUT))
    return phases


def _with_weights_in_place(
    planner: Planner, node: Node, source: View, weights: View, epilogue: Formula, geometry: ConvGeometry
) -> View:
    """Few pixels and weights that change: the pixels are packed, and each filter is a row of the product."""
    columns, _, *taps = weights.shape
    result, planner.precision = planner.new(node, (1, 0, *range(2, len(weights.shape)))), "fp32"
    inputs = unfolded(planner, source, windows_of(geometry, taps), result.shape[2:]).permute((0, 2, 1))
    _, depth, pixels = inputs.shape
    rows = planner.laid_out(weights, dense_strides(weights.shape)).restride((1, columns, depth), (0, depth, 1))
    target = result.restride((1, columns, pixels), (0, pixels, 1))
    _multiply(planner, rows, filters.packed_now(planner, inputs), epilogue, [], target)
    return result


def plan_conv(
    planner: Planner,
    node: Node,
    x: Node,
    weight: Node,
    bias: Node | None,
    epilogue: Formula,
    operands: Sequence[Node],
    geometry: ConvGeometry,
    zero_point: int = 0,
) -> View:
    columns, depth, *taps = planner.shape(weight)
    source, result = planner.view(x), planner.new(node, axis_last(len(taps) + 2, 1))
    if source.shape[:2] != (result.shape[0], depth * geometry.groups) or columns != result.shape[1]:
        raise ShapeMismatch(f"a convolution cannot turn {source.shape} into {result.shape}")
    is_plain = geometry.groups == 1 and not geometry.transposed and bias is None and not operands
    if is_plain and not is_constant(weight) and result.numel // columns < columns and source.dtype == torch.float32:
        return _with_weights_in_place(planner, node, source, planner.view(weight), epilogue, geometry)
    formula, views = _epilogue(planner, epilogue, operands, bias, len(taps))
    depthwise = depth == 1 and columns == geometry.groups > 1
    layer = Layer(weight, bias if is_constant(bias) else None, 1 if depthwise else geometry.groups, zero_point)
    run = taps[-1] if takes_rows_of_taps(geometry, depth) else 1
    dot = filters.choose_dot(planner, layer, source.dtype, depth * run)
    for phases in itertools.product(*(_phases(geometry, axis, count) for axis, count in enumerate(taps))):
        parts = [view.expand(result.shape) for view in (*views, result)]
        for axis, phase in enumerate(phases, 2):
            size = len(range(phase.first, result.shape[axis], phase.spacing))
            parts = [view.narrow(axis, phase.first, size, phase.spacing) for view in parts]
        if not parts[-1].numel:
            continue
        windows, chosen, image = [phase.window for phase in phases], [phase.taps for phase in phases], source
        if _NO_INPUT in windows and layer.bias is None:
            alone = {at: operand(at - 1, view.dtype) for at, view in enumerate(views, 1)} | {0: number(0, SUM.dtype)}
            planner.steps += launch_rows(planner.machine, formula.substitute(alone), parts[:-1], parts[-1])
            continue
        if run > 1:
            image, windows[-1] = (
                rows_of_taps(planner, source, windows[-1], result.shape[-1], dot, zero_point),
                Window(),
            )
        image = planner.innermost(image, 1) if depthwise else _readable(planner, image, 1, dot)
        padding = planner.filled(zero_point, image.dtype, image.shape[1] + dot.group)
        image, *others, target = tensors = [in_groups(view, layer.groups) for view in (image, *parts)]
        if dot is FP32 and (method := choose_method(planner, node, layer, windows, [each.spacing for each in phases])):
            plan_winograd(planner, layer, method, chosen, windows, padding, formula, tensors)
            continue
        launch = launch_depthwise if depthwise else launch_contraction
        weights = (
            filters.by_tap(planner, layer, chosen) if depthwise else filters.packed(planner, layer, dot, chosen, run)
        )
        planner.steps.append(launch(planner.machine, image, windows, padding, weights, formula, others, target))
    return result
