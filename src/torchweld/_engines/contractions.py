"""Linear layers, matrix products and convolutions on generated kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from .._codegen.formula import Formula, operand
from .._fused.compute import SUM, ConvGeometry
from .._fused.graph import is_constant
from .._kernels.contraction import launch_contraction
from .._kernels.depthwise import launch_depthwise
from .._kernels.packing import launch_pack, pack_weights
from .._kernels.pad import launch_pad
from .._kernels.tile import best_tile
from .._kernels.windows import Window
from .._runtime.views import ShapeMismatch, View, dense_strides
from .constants import PAGES
from .planner import Planner, axis_last

_FEW_CHANNELS = 16  # too few to pay for a tap's own loop


class _Phase(NamedTuple):
    """Along one axis: which outputs, from which of the filter's taps."""

    first: int
    spacing: int
    taps: range
    window: Window


@functools.cache
def _zeros(size: int) -> View:
    return View.of_constant(torch.zeros(size, dtype=torch.float32, device="cpu"))


def _padding_row(channels: int) -> View:
    return _zeros(1 << channels.bit_length())


def _epilogue(
    planner: Planner, formula: Formula, operands: Sequence[Node], bias: Node | None, trailing_axes: int = 0
) -> tuple[Formula, list[View]]:
    views = [planner.view(source) for source in operands]
    if bias is not None:
        vector = planner.view(bias)
        views.append(vector.restride((*vector.shape, *[1] * trailing_axes), (*vector.strides, *[0] * trailing_axes)))
        formula = formula.substitute({0: SUM + operand(len(views), vector.dtype).to(torch.float32)})
    return formula, views


def chosen_taps(weight: torch.Tensor, taps: Sequence[range]) -> torch.Tensor:
    slices = [slice(each.start, each.stop, each.step) for each in taps]
    return weight[(slice(None), slice(None), *slices)]


def _packed_now(planner: Planner, matrices: View) -> View:
    launch, packed = launch_pack(planner.machine, matrices, best_tile(planner.machine.isa, matrices.shape[2]).width)
    planner.steps.append(launch)
    return packed


def _packed(planner: Planner, weight: Node, groups: int, taps: Sequence[range] = ()) -> View:
    """Packs the chosen taps of a weight whose axes are (out channel, in channel, *taps)."""
    columns, depth, *_ = planner.shape(weight)
    width, count = best_tile(planner.machine.isa, columns // groups).width, math.prod(map(len, taps))
    if is_constant(weight):

        def pack(value: torch.Tensor) -> View:
            chosen = chosen_taps(value, taps)
            filters = chosen.reshape(groups, columns // groups, depth, count).transpose(2, 3)
            return View.of_constant(pack_weights(filters.float(), width, PAGES))

        return planner.constants.get(weight, ("panels", groups, width, tuple(taps)), pack)
    view = planner.view(weight)
    for axis, each in enumerate(taps, 2):
        view = view.narrow(axis, each.start, len(each), each.step)
    view, shape = view.permute(axis_last(len(view.shape), 1)), (groups, columns // groups, count * depth)
    filters = view.reshape(shape) or planner.laid_out(view, dense_strides(view.shape)).restride(
        shape, dense_strides(shape)
    )
    return _with_taps(_packed_now(planner, filters.permute((0, 2, 1))), count)


def _with_taps(packed: View, taps: int) -> View:
    groups, panels, old_taps, depth, width = packed.shape
    shape = (groups, panels, taps, old_taps * depth // taps, width)
    return packed.restride(shape, dense_strides(shape))


def _multiply(
    planner: Planner, source: View, weights: View, formula: Formula, operands: Sequence[View], result: View
) -> None:
    if source.shape != (*result.shape[:-1], weights.shape[3]) or source.shape[0] != weights.shape[0]:
        raise ShapeMismatch(f"{source.shape} times the weights does not give {result.shape}")
    source = planner.innermost(source, -1, torch.float32)
    planner.steps.append(launch_contraction(planner.machine, source, (), source, weights, formula, operands, result))


def plan_linear(
    planner: Planner, node: Node, x: Node, weight: Node, bias: Node | None, epilogue: Formula, operands: Sequence[Node]
) -> View:
    source, result = planner.view(x), planner.new(node)
    grouped_source, grouped_result = (view.expand((1, *view.shape)) for view in (source, result))
    weights = _packed(planner, weight, 1)
    _multiply(planner, grouped_source, weights, *_epilogue(planner, epilogue, operands, bias), grouped_result)
    return result


def plan_matmul(
    planner: Planner, node: Node, a: Node, b: Node, bias: None, epilogue: Formula, operands: Sequence[Node]
) -> View:
    result, weights = planner.new(node), _packed_now(planner, planner.view(b))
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


def _rows_of_taps(planner: Planner, source: View, window: Window, outputs: int) -> View:
    """The source with each window along the last axis as one run of channels. That needs its padding in memory."""
    order, channels = axis_last(len(source.shape), 1), source.shape[1]
    reach = (outputs - 1) * window.step + window.taps
    if window.start or reach > source.shape[-1]:
        shape = (*source.shape[:-1], reach)
        padded = View.new(torch.float32, shape, dense_strides(shape, order))
        planner.steps += launch_pad(planner.machine, source, padded, (*[0] * (len(shape) - 1), -window.start), 0)
        source = padded
    source = planner.laid_out(source, dense_strides(source.shape, order), torch.float32)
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
) -> View:
    columns, depth, *taps = planner.shape(weight)
    source, result = planner.view(x), planner.new(node, axis_last(len(taps) + 2, 1))
    if source.shape[:2] != (result.shape[0], depth * geometry.groups) or columns != result.shape[1]:
        raise ShapeMismatch(f"a convolution cannot turn {source.shape} into {result.shape}")
    formula, views = _epilogue(planner, epilogue, operands, bias, len(taps))
    depthwise = depth == 1 and columns == geometry.groups > 1 and is_constant(weight)
    groups = 1 if depthwise else geometry.groups
    by_rows = geometry.groups == 1 and depth < _FEW_CHANNELS and taps[-1] > 1
    by_rows &= not geometry.transposed and geometry.dilation[-1] == 1
    for phases in itertools.product(*(_phases(geometry, axis, count) for axis, count in enumerate(taps))):
        parts = [view.expand(result.shape) for view in (*views, result)]
        for axis, phase in enumerate(phases, 2):
            size = len(range(phase.first, result.shape[axis], phase.spacing))
            parts = [view.narrow(axis, phase.first, size, phase.spacing) for view in parts]
        if not parts[-1].numel:
            continue
        windows, chosen = [phase.window for phase in phases], [phase.taps for phase in phases]
        weights = _depthwise_weights(planner, weight, chosen) if depthwise else _packed(planner, weight, groups, chosen)
        if by_rows:
            image = _rows_of_taps(planner, source, windows[-1], result.shape[-1])
            weights, windows[-1] = _with_taps(weights, math.prod(taps[:-1])), Window()
        else:
            image = planner.innermost(source, 1, None if depthwise else torch.float32)
        *others, target = (_in_groups(view, groups) for view in parts)
        launch = launch_depthwise if depthwise else launch_contraction
        padding = _padding_row(image.shape[1])
        planner.steps.append(
            launch(planner.machine, _in_groups(image, groups), windows, padding, weights, formula, others, target)
        )
    return result


def _depthwise_weights(planner: Planner, weight: Node, taps: Sequence[range]) -> View:
    def by_tap(value: torch.Tensor) -> View:
        chosen = chosen_taps(value, taps).flatten(1).T
        return View.of_constant(PAGES.zeros(chosen.shape, torch.float32).copy_(chosen))

    return planner.constants.get(weight, ("by tap", tuple(taps)), by_tap)
