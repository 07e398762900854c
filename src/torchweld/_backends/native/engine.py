"""The engine of generated kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from ..._codegen.formula import Formula
from ..._ir import compute, gradients, movement, padding, recurrent
from ..._ir.compute import PoolGeometry
from ..._ir.graph import Level, level_of
from ..._kernels.bags import launch_bags
from ..._kernels.columns import launch_column_sums
from ..._kernels.copy import launch_copy
from ..._kernels.machine import Machine
from ..._kernels.map_reduce import Lookup, ScatteredReduction, launch_map_reduce
from ..._kernels.pad import launch_pad
from ..._kernels.pool import Ranges, launch_pool
from ..._kernels.runs import launch_find_runs
from ..._kernels.scan import launch_running_sum
from ..._kernels.unpool import launch_unpool
from ..._kernels.windows import Window
from ..._runtime.launch import Launch
from ..._runtime.views import ShapeMismatch, View, dense_strides
from ..planner import ByLines, Planner, axis_last
from . import attention, convolutions, products, routing, writes
from .bands import offer_by_lines
from .dropout import matches_torch, plan_bernoulli
from .gradients import plan_filter_gradient
from .pause import plan_pause
from .recurrent import plan_recurrence

NAME = "native"


def decline(planner: Planner, node: Node) -> str | None:
    if node.target is gradients.pause:
        return None
    if node.target is gradients.bernoulli and not matches_torch(planner.machine.isa):
        return "this build of torch has a generator of its own"
    if node.target not in _PLANS or "reason" in node.meta:
        return node.meta["reason"]
    if any(0 in planner.shape(each) for each in (node, *node.all_input_nodes)):
        return "a tensor is empty"
    return None


def plan(planner: Planner, node: Node) -> View:
    return _PLANS[node.target](planner, node, *planner.sizes.within(node.args), **node.kwargs)


def _order_for(planner: Planner, node: Node, candidates: Sequence[View]) -> Sequence[int] | None:
    """A result keeps the layout of its first whole input, unless it is returned in another."""
    shape, returned = planner.shape(node), node.meta.get("returned_strides")
    if returned is not None and len(node.users) == 1:
        strides = planner.sizes.shape(returned)
        return sorted(range(len(shape)), key=lambda axis: -strides[axis])
    for view in candidates:
        if len(view.shape) == len(shape) and all(stride or size == 1 for size, stride in zip(view.shape, view.strides)):
            return view.order
    return None


def _rows(
    planner: Planner,
    node: Node,
    formula: Formula,
    operands: Sequence[Node],
    shape: Any,
    axes: Any,
    collapse: bool,
    live: Node | None = None,
) -> View:
    views: list[View] = [planner.view(source) for source in operands]
    lookups: list[Lookup | None] = [None] * len(views)
    whole = [v for v, source in zip(views, operands) if v.shape == shape and level_of(source) is Level.RUNTIME]
    order = _order_for(planner, node, whole)
    for position, count in {term.detail[0]: len(term.args) for term in formula.terms if term.op == "take"}.items():
        table = views[position]
        lookups[position] = Lookup(table.shape[:count], table.strides[:count])
        views[position] = rest = table.restride(table.shape[count:], table.strides[count:])
        strides = rest.expand(shape).strides
        order = order or (axis_last(len(shape), strides.index(1)) if 1 in strides else None)
    result = planner.new(node, order)
    lookups = lookups if any(lookups) else []
    try:
        work = planner.machine, formula, views, result, shape, axes
        sums = axes and not lookups and launch_column_sums(*work)
        planner.steps += sums or launch_map_reduce(*work, lookups, planner.view_if(live))
    except ScatteredReduction:
        order = sorted(range(len(shape)), key=lambda axis: axis in axes)
        views = [planner.laid_out(view.expand(shape), dense_strides(shape, order)) for view in views]
        result = planner.new(node, order)
        planner.steps += launch_map_reduce(planner.machine, formula, views, result, shape, axes)
    return result


def _runs(planner: Planner, node: Node, live: Node) -> View:
    planner.steps.append(launch_find_runs(planner.view(live), table := planner.new(node)))
    return table


def _running_sum(planner: Planner, node: Node, x: Node) -> View:
    planner.steps.append(launch_running_sum(planner.machine, planner.dense(x), result := planner.new(node)))
    return result


def _bags(
    planner: Planner,
    node: Node,
    table: Node,
    indices: Node,
    offsets: Node,
    factors: Node | None,
    mode: str,
    _: bool,
    skipped: int,
) -> View:
    given = planner.innermost(planner.view(table), 1), planner.dense(indices), planner.dense(offsets)
    launch = launch_bags(
        planner.machine, mode, *given, planner.dense(factors) if factors else None, skipped, result := planner.new(node)
    )
    planner.steps.append(launch)
    return result


def _concat(planner: Planner, node: Node, pieces: Sequence[Node], axis: int) -> View:
    views = [planner.view(piece) for piece in pieces]
    result, start = planner.new(node, _order_for(planner, node, sorted(views, key=lambda view: -view.numel))), 0
    if sum(view.shape[axis] for view in views) != result.shape[axis]:
        raise ShapeMismatch(f"pieces of {[view.shape for view in views]} do not make {result.shape}")
    for view in views:
        planner.steps += launch_copy(planner.machine, view, result.narrow(axis, start, view.shape[axis]))
        start += view.shape[axis]
    return result


def _pad(planner: Planner, node: Node, x: Node, before: Sequence[int], after: Sequence[int], value: float) -> View:
    source = planner.view(x)
    if any(size + min(first, 0) + min(last, 0) < 0 for size, first, last in zip(source.shape, before, after)):
        raise ShapeMismatch(f"padding crops more than {source.shape} holds")
    result = planner.new(node, _order_for(planner, node, [source]))
    planner.steps += launch_pad(planner.machine, source, result, before, value)
    return result


def _pool_ranges(size: int, outputs: int, axis: int, geometry: PoolGeometry | None) -> Ranges:
    places = np.arange(outputs)
    if geometry is None:
        starts, stops = places * size // outputs, -(-(places + 1) * size // outputs)
        return Ranges(starts, stops, stops - starts)
    taps, stride, padding, dilation = (each[axis] for each in geometry[:4])
    firsts = places * stride - padding
    ends = np.minimum(firsts + (taps - 1) * dilation + 1, size + padding)
    starts, stops = np.where(firsts < 0, firsts % dilation, firsts), np.minimum(ends, size)
    counts = ends - firsts if geometry.counts_padding else stops - starts
    if geometry.divisor:
        counts = np.full(outputs, 1 if axis else geometry.divisor)
    return Ranges(starts, stops, counts, dilation)


def _pool(planner: Planner, node: Node, x: Node, kind: str, size: Sequence[int], geometry: PoolGeometry | None) -> View:
    source, order = planner.innermost(planner.view(x), 1), axis_last(len(size) + 2, 1)
    result = planner.new(node, order)
    ranges = [_pool_ranges(source.shape[2 + axis], outputs, axis, geometry) for axis, outputs in enumerate(size)]
    images, pooled = source.permute(order), result.permute(order)

    def launch(machine: Machine, band_lines: int | None = None) -> Launch:
        return launch_pool(machine, kind, images, ranges, pooled)

    planner.steps.append(launch(planner.machine))
    if geometry and len(size) == 2:
        window = Window(geometry.taps[0], geometry.stride[0], geometry.dilation[0], -geometry.padding[0])
        offer_by_lines(planner, ByLines(pooled, [(images, window)], 0, launch))
    return result


def _unpool(
    planner: Planner, node: Node, gradient: Node, places: Node | None, size: Any, geometry: PoolGeometry | None
) -> View:
    order = axis_last(len(size) + 2, 1)
    source = planner.innermost(planner.view(gradient), 1).permute(order)
    found = planner.innermost(planner.view(places), 1).permute(order) if places else None
    result = planner.new(node, order)
    ranges = [_pool_ranges(inputs, source.shape[1 + axis], axis, geometry) for axis, inputs in enumerate(size)]
    planner.steps.append(launch_unpool(planner.machine, source, found, ranges, result.permute(order)))
    return result


_PLANS: dict[Any, Callable[..., Any]] = {
    compute.map_reduce: _rows,
    compute.linear: products.plan_linear,
    compute.matmul: products.plan_matmul,
    compute.conv: convolutions.plan_conv,
    compute.pool: _pool,
    gradients.filter_gradient: plan_filter_gradient,
    gradients.unpool: _unpool,
    gradients.bernoulli: plan_bernoulli,
    gradients.pause: plan_pause,
    padding.runs_of: _runs,
    recurrent.recur: plan_recurrence,
    compute.bags: _bags,
    compute.running_sum: _running_sum,
    movement.concat: _concat,
    movement.pad: _pad,
    **routing.PLANS,
    **writes.PLANS,
    **attention.PLANS,
}
