"""Steps that compare an even sample of some int8 layers' inputs with the calibrated ranges."""

from __future__ import annotations

import copy
import math
import operator
import threading
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from .._backends.planner import Planner
from .._codegen.formula import Formula, apply, operand, select
from .._ir import compute
from .._ir.graph import arguments, dtype_of
from .._kernels.map_reduce import launch_map_reduce
from .._passes.watch import Watch, placed_in_range
from .._quant.accuracy import Clips
from .._runtime.symbolic import Values, resolved, sym_call
from .._runtime.views import View, merge_axes

_F32, _I32, _I64 = torch.float32, torch.int32, torch.int64
_ENTRY_SAMPLE, _INNER_SAMPLE = 8192, 2048
_RUN = 64  # neighbours that are read together
# One word holds a sample's counts: of the clipped values, the far ones and those that are not zero, then their levels.
_FIELD = 1 << 14
_PARTS, _MOST_PARTS = 4, 255  # levels are summed in quarters, and up to this many for a value


class _Latest(threading.local):
    counter: ClipCounter | None = None
    counts: Sequence[int] = ()


_latest = _Latest()


class ClipCounter:
    """Of one plan, whose program returns `counts` last."""

    def __init__(self, watched: Mapping[Node, Watch]) -> None:
        self.watched, self.counts = watched, View.new(_I64, (len(watched),))
        self.samples: list[Clips] = []  # of a call that finds nothing

    def plan(self, planner: Planner, node: Node) -> None:
        """Follows the node's own steps, while its values are in the cache."""
        watch, is_per_token = self.watched[node], node.target is placed_in_range
        shape = planner.shape(arguments(node)[0] if is_per_token else node)
        if 0 in shape:
            return
        real = None if is_per_token else _before_rounding(node)
        if is_per_token:
            sources = arguments(node)
            x, scale, shift, fineness = (operand(at, dtype_of(each)).to(_F32) for at, each in enumerate(sources))
            outside, levels = _outside(apply("fma", x, scale, shift)), x * fineness
        elif real:
            sources, outside, levels = arguments(node)[1], _outside(real), real - watch.zero_point
        else:
            # An epilogue leaves only the bytes. Of unsigned ones, the least is a true zero.
            sources, byte = [node], operand(0, torch.uint8).to(_I32)
            outside = (byte.eq(255) | byte.eq(0) if watch.zero_point else byte.eq(255)).to(_I32)
            levels = byte.to(_F32) - watch.zero_point
        word = _total(outside)
        if watch.is_entry:
            parts = select(apply("abs", levels) < _MOST_PARTS / _PARTS, apply("abs", levels) * _PARTS, _MOST_PARTS)
            word += _total(levels.ne(0).to(_I32)) * _FIELD**2 + _total((parts + 0.5).to(_I32)) * _FIELD**3
        views = [planner.view(source).expand(shape) for source in sources]
        views = _thinned(views, _ENTRY_SAMPLE if watch.is_entry else _INNER_SAMPLE)
        _plan_sum(planner, word, views, self.counts.restride((), (), len(self.samples)))
        self.samples.append(Clips(watch.path, views[0].numel, watch.is_entry and real is not None))

    def resized(self, numbers: Values) -> ClipCounter:
        counter = copy.copy(self)
        counter.samples = resolved(self.samples, numbers)
        return counter

    def keep(self, counts: torch.Tensor) -> None:
        _latest.counter, _latest.counts = self, counts.tolist()

    def take(self) -> list[Clips]:
        """What this thread's last run found, once."""
        if _latest.counter is not self:
            return []
        _latest.counter = None
        return [_found(each, word) if word else each for each, word in zip(self.samples, _latest.counts)]


def _found(sample: Clips, word: int) -> Clips:
    clipped, far, nonzero = word % _FIELD, word // _FIELD % _FIELD, word // _FIELD**2 % _FIELD
    levels = word // _FIELD**3 / _PARTS / nonzero if nonzero else math.inf
    return Clips(sample.path, sample.size, sample.is_model_input, clipped, far, levels)


def _outside(real: Formula) -> Formula:
    return ((real < -0.5) | (real > 255.5)).to(_I32) + ((real < -127) | (real > 510)).to(_I32) * _FIELD


def _total(count: Formula) -> Formula:
    return apply("sum", count).to(_I64)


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
    sample = sym_call(_sample_of, most, *sizes)
    run, *numbers = (sym_call(operator.getitem, sample, at) for at in range(1 + 2 * len(sizes)))
    counts, steps = numbers[: len(sizes)], numbers[len(sizes) :]
    return [
        view.restride([*counts, run], [*(step * stride for step, stride in zip(steps, each)), each[-1]])
        for view, each in zip(views, strides)
    ]


def _sample_of(most: int, *sizes: int) -> tuple[int, ...]:
    """The length of a run, then how many lie along each axis, then how far apart."""
    run = min(sizes[-1], _RUN)
    counts, spans = [*sizes[:-1], sizes[-1] // run], [*(size - 1 for size in sizes[:-1]), sizes[-1] - run]
    while math.prod(counts) * run > most:
        counts[counts.index(max(counts))] = max(counts) * 3 // 4
    steps = [span // max(count - 1, 1) for span, count in zip(spans, counts)]
    if steps[-1] > run and steps[-1] % 2 == 0:
        steps[-1] -= 1  # or every run may meet the same channels
    return run, *counts, *steps


def _plan_sum(planner: Planner, total: Formula, views: Sequence[View], result: View) -> None:
    """One launch reduces only a few axes, so with more it leaves partial sums for a second."""
    shape = views[0].shape
    kept = shape[:-2]
    sums = View.new(_I64, (*kept, 1, 1)) if math.prod(kept) > 1 else result
    planner.steps += launch_map_reduce(planner.machine, total, views, sums, shape, range(len(kept), len(shape)))
    if sums is not result:
        _plan_sum(planner, apply("sum", operand(0, _I64)), [sums.restride([sums.numel], [1])], result)
