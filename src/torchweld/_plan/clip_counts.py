"""Steps that count the clipped values in an even sample of some int8 layers' inputs."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from .._backends.planner import Planner
from .._codegen.formula import Formula, apply, operand
from .._ir import compute
from .._ir.graph import arguments
from .._kernels.map_reduce import launch_map_reduce
from .._passes.watch import Watch
from .._quant.accuracy import Clips
from .._runtime.views import View, merge_axes

_I32 = torch.int32
_ENTRY_SAMPLE, _INNER_SAMPLE = 8192, 2048
_RUN = 64  # neighbours that are read together
_FAR = 1 << 16  # what a value beyond twice the range adds to a count


class _Latest(threading.local):
    counter: ClipCounter | None = None
    counts: Sequence[int] = ()


_latest = _Latest()


class ClipCounter:
    """Of one plan, whose program returns `counts` last."""

    def __init__(self, watched: Mapping[Node, Watch]) -> None:
        self.watched, self.counts = watched, View.new(_I32, (len(watched),))
        self.samples: list[Clips] = []  # of a call that clips nothing

    def plan(self, planner: Planner, node: Node) -> None:
        """Follows the node's own steps, while its values are in the cache."""
        watch, shape = self.watched[node], planner.shape(node)
        if 0 in shape:
            return
        if real := _before_rounding(node):
            count = ((real < -0.5) | (real > 255.5)).to(_I32) + ((real < -127) | (real > 510)).to(_I32) * _FAR
            views = [planner.view(source).expand(shape) for source in arguments(node)[1]]
        else:
            # An epilogue leaves only the bytes. Of unsigned ones, the least is a true zero.
            byte = operand(0, torch.uint8).to(_I32)
            count = (byte.eq(255) | byte.eq(0) if watch.is_signed else byte.eq(255)).to(_I32)
            views = [planner.view(node)]
        views = _thinned(views, _ENTRY_SAMPLE if watch.is_entry else _INNER_SAMPLE)
        total = self.counts.restride((), (), len(self.samples))
        self.samples.append(Clips(watch.path, views[0].numel, watch.is_entry and real is not None, 0, 0))
        _plan_sum(planner, count, views, total)

    def keep(self, counts: torch.Tensor) -> None:
        _latest.counter, _latest.counts = self, counts.tolist()

    def take(self) -> list[Clips]:
        """What this thread's last run found, once."""
        if _latest.counter is not self:
            return []
        _latest.counter = None
        return [
            Clips(each.path, each.size, each.is_model_input, count % _FAR, count // _FAR) if count else each
            for each, count in zip(self.samples, _latest.counts)
        ]


def _before_rounding(node: Node) -> Formula | None:
    """The bytes' real values, if they follow from memory one by one."""
    if node.target is not compute.map_reduce:
        return None
    formula, _, _, axes, _ = arguments(node)
    return formula.args[0] if formula.op == "byte" and not axes and not formula.uses("take") else None


def _thinned(views: Sequence[View], most: int) -> list[View]:
    """The same places in each view: short runs, spread evenly along every axis."""
    order = max(views, key=lambda view: sum(map(bool, view.strides))).order
    views = [view.permute(order) for view in views]
    sizes, strides = merge_axes(views[0].shape, [view.strides for view in views])
    if math.prod(sizes) <= most:
        return [view.restride(sizes or [1], each or [0]) for view, each in zip(views, strides)]
    run = min(sizes[-1], _RUN)
    counts, spans = [*sizes[:-1], sizes[-1] // run], [*(size - 1 for size in sizes[:-1]), sizes[-1] - run]
    while math.prod(counts) * run > most:
        counts[counts.index(max(counts))] = max(counts) * 3 // 4
    steps = [span // max(count - 1, 1) for span, count in zip(spans, counts)]
    if steps[-1] > run and steps[-1] % 2 == 0:
        steps[-1] -= 1  # or every run may meet the same channels
    return [
        view.restride([*counts, run], [*(step * stride for step, stride in zip(steps, each)), each[-1]])
        for view, each in zip(views, strides)
    ]


def _plan_sum(planner: Planner, count: Formula, views: Sequence[View], total: View) -> None:
    """One launch reduces only a few axes, so with more it leaves partial sums for a second."""
    shape = views[0].shape
    kept = shape[:-2]
    sums = View.new(_I32, (*kept, 1, 1)) if math.prod(kept) > 1 else total
    axes = range(len(kept), len(shape))
    planner.steps += launch_map_reduce(planner.machine, apply("sum", count), views, sums, shape, axes)
    if sums is not total:
        _plan_sum(planner, operand(0, _I32), [sums.restride([sums.numel], [1])], total)
