"""The gradients of a layer's weights, on generated kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from ..._codegen.dots import FP32
from ..._codegen.formula import apply, operand
from ..._ir import movement
from ..._ir.compute import ConvGeometry
from ..._kernels.map_reduce import launch_map_reduce
from ..._kernels.weight_grad import launch_weight_grad
from ..._kernels.windows import Window
from ..._runtime.views import ShapeMismatch, View, dense_strides
from ..planner import Planner, axis_last
from ..views import VIEW_PLANS
from .images import in_groups, patches, rows_of_taps, takes_rows_of_taps, unfolded, windows_of

_F32 = torch.float32


def plan_filter_gradient(
    planner: Planner, node: Node, x: Node, gradient: Node, taps: Sequence[int], geometry: ConvGeometry
) -> View:
    source, factor, groups = planner.view(x), planner.innermost(planner.view(gradient), 1), geometry.groups
    columns, depth, *_ = planner.shape(node)
    if source.shape[:2] != (factor.shape[0], depth * groups) or factor.shape[1] != columns:
        raise ShapeMismatch(f"{factor.shape} is no gradient of a convolution of {source.shape}")
    windows = windows_of(geometry, taps)
    if depth == 1 and columns == groups > 1:
        return _depthwise(planner, node, source, windows, factor)
    if groups == 1 and factor.numel // columns < columns:
        inputs, result = unfolded(planner, source, windows, factor.shape[2:]), planner.new(node)
        rows = planner.laid_out(factor, dense_strides(factor.shape, axis_last(len(factor.shape), 1)), _F32)
        rows = rows.restride((*inputs.shape[:2], columns), (0, columns, 1))
        target = result.restride((1, columns, 1, inputs.shape[2]), (0, inputs.shape[2], 0, 1))
        planner.steps += launch_weight_grad(planner.machine, rows, (), rows, inputs, target)
        return result
    dtype, each, run = node.meta["spec"].dtype, columns // groups, 1
    if takes_rows_of_taps(geometry, depth):
        source, run = rows_of_taps(planner, source, windows[-1], factor.shape[-1], FP32, 0), taps[-1]
        windows[-1] = Window()
    source, count = planner.innermost(source, 1, _F32), math.prod(taps) // run
    # As (group, channel, *taps, column), so that a plain transposition gives eager's layout.
    order = (0, *range(3, len(taps) + 3), 2, 1) if run > 1 else (0, *range(2, len(taps) + 3), 1)
    shape = (groups, each, depth, *taps)
    result = View.new(dtype, shape, dense_strides(shape, order))
    steps = (each, depth * run * each) if run > 1 else (count * each, each)
    target = result.restride((groups, depth * run, count, each), (result.strides[0], *steps, 1))
    padding = planner.filled(0, _F32, source.shape[1])
    image, factor = in_groups(source, groups), in_groups(factor, groups)
    planner.steps += launch_weight_grad(planner.machine, image, windows, padding, factor, target)
    return VIEW_PLANS[movement.reshape](planner, result, planner.shape(node))


def _depthwise(planner: Planner, node: Node, source: View, windows: Sequence[Window], factor: View) -> View:
    """Each line of pixels is summed for every tap while it is in the cache, and then the lines are."""
    batch, channels, *pixels = factor.shape
    taps, rank = [window.taps for window in windows], len(windows)
    seen = patches(planner, planner.innermost(source, 1), windows, pixels)
    shifted = seen.permute((0, *range(rank + 2, 2 * rank + 2), *range(1, rank + 2)))
    whole = (batch, *taps, *pixels, channels)
    repeated = factor.restride(whole, (factor.strides[0], *[0] * len(taps), *factor.strides[2:], 1))
    summed = range(1 + len(taps), len(whole) - 1)[-2:]
    partial = View.new(_F32, [1 if axis in summed else size for axis, size in enumerate(whole)])
    product = operand(0, shifted.dtype).to(_F32) * operand(1, factor.dtype).to(_F32)
    planner.steps += launch_map_reduce(
        planner.machine, apply("sum", product), [shifted, repeated], partial, whole, summed
    )
    result = View.new(node.meta["spec"].dtype, (1, *taps, *[1] * len(taps), channels))
    total, rest = apply("sum", operand(0, _F32)).to(result.dtype), (0, *range(1 + len(taps), len(whole) - 1))
    planner.steps += launch_map_reduce(planner.machine, total, [partial], result, partial.shape, rest)
    return result.restride((channels, 1, *taps), (1, 0, *result.strides[1 : 1 + len(taps)]))
