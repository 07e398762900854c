"""Convolutions on generated kernels: the phases of each, and the kernel that takes them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.fx import Node

from ..._codegen.dots import BF16
from ..._codegen.formula import Formula, number, operand
from ..._ir.compute import SUM, ConvGeometry
from ..._ir.graph import dtype_of, is_constant, shape_of
from ..._kernels.contraction import Filters, launch_contraction
from ..._kernels.depthwise import launch_depthwise
from ..._kernels.machine import Machine
from ..._kernels.map_reduce import launch_map_reduce
from ..._kernels.windows import Window
from ..._runtime.launch import Launch
from ..._runtime.views import ShapeMismatch, View, dense_strides
from ..planner import ByLines, Planner, axis_last
from . import filters
from .bands import offer_by_lines
from .filters import Layer
from .images import in_groups, rows_of_taps, spare_channels, takes_rows_of_taps, unfolded, windows_of
from .inner_product import balanced, multiply_balanced
from .products import MANY_ROWS, bound_epilogue, multiply, readable
from .usual import usual_size
from .winograd import choose_method, plan_winograd

_NO_INPUT = Window(start=-(1 << 40))


class _Phase(NamedTuple):
    """Along one axis: which outputs, from which of the filter's taps."""

    first: int
    spacing: int
    taps: range
    window: Window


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
    multiply(planner, rows, filters.packed_now(planner, inputs), epilogue, [], target)
    return result


class _Work(NamedTuple):
    source: View
    windows: Sequence[Window]
    padding: View
    weights: Filters
    formula: Formula
    operands: Sequence[View]
    result: View


def _depthwise(work: _Work, machine: Machine, band_lines: int | None = None) -> Launch:
    return launch_depthwise(machine, *work, in_bands=band_lines is not None)


def _contraction(work: _Work, has_many_rows: bool, machine: Machine, band_lines: int | None = None) -> Launch:
    band_pixels = None if band_lines is None else band_lines * work.result.shape[-2]
    return launch_contraction(machine, *work, has_many_rows=has_many_rows, band_pixels=band_pixels)


def _only_group(view: View) -> View:
    return view.restride(view.shape[1:], view.strides[1:])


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
    formula, views = bound_epilogue(planner, epilogue, operands, bias, len(taps))
    depthwise = depth == 1 and columns == geometry.groups > 1
    layer = Layer(weight, bias if is_constant(bias) else None, 1 if depthwise else geometry.groups, zero_point)
    is_pointwise = math.prod(taps) == 1 and not (geometry.transposed or any(geometry.before) or any(geometry.after))
    if is_pointwise and (scaled := balanced(planner, node, layer, source)):
        for axis, stride in enumerate(geometry.stride, 2):
            source = source.narrow(axis, 0, result.shape[axis], stride)
        order = axis_last(len(result.shape), 1)
        *others, target = (view.expand(result.shape).permute(order) for view in (*views, result))
        multiply_balanced(planner, source.permute(order), layer, scaled, formula, others, target)
        return result
    run = taps[-1] if takes_rows_of_taps(geometry, depth) else 1
    if run > 1 and is_constant(weight):  # the rows are a copy, so they can be in the weights' dtype, and in whole pairs
        dot = filters.choose_dot(planner, layer, dtype_of(weight), depth * run + spare_channels(BF16, depth, run))
    else:
        dot = filters.choose_dot(planner, layer, source.dtype, depth * run)
    pixels = math.prod(usual_size(size, len(taps)) for size in shape_of(node)[2:])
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
            planner.steps += launch_map_reduce(planner.machine, formula.substitute(alone), parts[:-1], parts[-1])
            continue
        if run > 1:
            image, windows[-1] = (
                rows_of_taps(planner, source, windows[-1], result.shape[-1], dot, zero_point),
                Window(),
            )
        image = planner.innermost(image, 1) if depthwise else readable(planner, image, 1, dot)
        padding = planner.filled(zero_point, image.dtype, image.shape[1] + dot.group)
        image, *others, target = tensors = [in_groups(view, layer.groups) for view in (image, *parts)]
        if method := choose_method(planner, node, layer, dot, chosen, windows, [each.spacing for each in phases]):
            planner.precision = planner.precision if dot is method.dot else "bf16 widened"
            plan_winograd(planner, layer, method, dot, chosen, windows, padding, formula, tensors)
            continue
        weights = (
            filters.by_tap(planner, layer, chosen) if depthwise else filters.packed(planner, layer, dot, chosen, run)
        )
        work = _Work(image, windows, padding, weights, formula, others, target)
        launch = partial(_depthwise, work) if depthwise else partial(_contraction, work, pixels >= MANY_ROWS)
        planner.steps.append(launch(planner.machine))
        if len(taps) == 2 and layer.groups == 1 and not geometry.transposed:
            reads = [(_only_group(image), windows[0]), *((_only_group(each), Window()) for each in others)]
            weight_bytes = weights.panels.numel * weights.panels.dtype.itemsize
            offer_by_lines(planner, ByLines(_only_group(target), reads, weight_bytes, launch))
    return result
