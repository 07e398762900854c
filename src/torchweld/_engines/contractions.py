"""Linear layers, matrix products and convolutions on generated kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from .._codegen.dots import Dot
from .._codegen.formula import Formula, operand
from .._fused.compute import SUM, ConvGeometry
from .._fused.graph import is_constant
from .._kernels.contraction import Filters, launch_contraction
from .._kernels.depthwise import launch_depthwise
from .._kernels.pad import launch_pad
from .._kernels.windows import Window
from .._runtime.views import ShapeMismatch, View, dense_strides
from . import filters
from .filters import Layer
from .planner import Planner, axis_last

_FEW_CHANNELS = 16  # too few to pay for a tap's own loop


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
    layer = Layer(weight, bias if is_constant(bias) else None, 1, zero_point)
    weights = filters.packed(planner, layer, filters.choose_dot(planner, layer, source.dtype, source.shape[-1]))
    grouped_source, grouped_result = (view.expand((1, *view.shape)) for view in (source, result))
    _multiply(planner, grouped_source, weights, *_epilogue(planner, epilogue, operands, bias), grouped_result)
    return result


def plan_matmul(
    planner: Planner, node: Node, a: Node, b: Node, bias: None, epilogue: Formula, operands: Sequence[Node]
) -> View:
    result, weights, planner.precision = planner.new(node), filters.packed_now(planner, planner.view(b)), "fp32"
    _multiply(planner, planner.view(a), weights, *_epilogue(planner, epilogue, operands, None), result)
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
            phases.append(_Phase(first, stride, range(1), Window(start=-(1 << 40))))
    return phases


def _in_groups(view: View, groups: int) -> View:
    """(batch, channel, *space) as (group, batch, *space, channel of the group)."""
    batch, channels, *space = view.shape
    batch_stride, channel_stride, *strides = view.strides
    each = channels // groups
    return view.restride((groups, batch, *space, each), (channel_stride * each, batch_stride, *strides, channel_stride))


def _rows_of_taps(planner: Planner, source: View, window: Window, outputs: int, dot: Dot, zero_point: int) -> View:
    """The source with each window along the last axis as one run of channels. That needs its padding in memory."""
    order, channels = axis_last(len(source.shape), 1), source.shape[1]
    reach = (outputs - 1) * window.step + window.taps
    if window.start or reach > source.shape[-1]:
        shape = (*source.shape[:-1], reach)
        padded = View.new(dot.source, shape, dense_strides(shape, order))
        planner.steps += launch_pad(
            planner.machine, source, padded, (*[0] * (len(shape) - 1), -window.start), zero_point
        )
        source = padded
    source = planner.laid_out(source, dense_strides(source.shape, order), dot.source)
    shape = (source.shape[0], channels * window.taps, *source.shape[2:-1], outputs)
    return source.restride(shape, (*source.strides[:-1], channels * window.step))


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
    formula, views = _epilogue(planner, epilogue, operands, bias, len(taps))
    depthwise = depth == 1 and columns == geometry.groups > 1 and is_constant(weight)
    layer = Layer(weight, bias if is_constant(bias) else None, 1 if depthwise else geometry.groups, zero_point)
    by_rows = geometry.groups == 1 and depth < _FEW_CHANNELS and not geometry.transposed and geometry.dilation[-1] == 1
    run = taps[-1] if by_rows else 1
    dot = filters.choose_dot(planner, layer, source.dtype, depth * run)
    for phases in itertools.product(*(_phases(geometry, axis, count) for axis, count in enumerate(taps))):
        parts = [view.expand(result.shape) for view in (*views, result)]
        for axis, phase in enumerate(phases, 2):
            size = len(range(phase.first, result.shape[axis], phase.spacing))
            parts = [view.narrow(axis, phase.first, size, phase.spacing) for view in parts]
        if not parts[-1].numel:
            continue
        windows, chosen, image = [phase.window for phase in phases], [phase.taps for phase in phases], source
        if run > 1:
            image, windows[-1] = (
                _rows_of_taps(planner, source, windows[-1], result.shape[-1], dot, zero_point),
                Window(),
            )
        if depthwise:
            launch, image, weights = (
                launch_depthwise,
                planner.innermost(image, 1),
                filters.by_tap(planner, layer, chosen),
            )
        else:
            launch, image = launch_contraction, _readable(planner, image, 1, dot)
            weights = filters.packed(planner, layer, dot, chosen, run)
        padding = planner.filled(zero_point, image.dtype, image.shape[1] + dot.group)
        image, *others, target = (_in_groups(view, layer.groups) for view in (image, *parts))
        planner.steps.append(launch(planner.machine, image, windows, padding, weights, formula, others, target))
    return result
