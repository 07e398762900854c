"""How much work a planned node does, and how fast this CPU could do it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from .._codegen.dots import BF16, FEW_CHANNELS, FP32, int8_dot
from .._ir import compute, gradients, movement, recurrent
from .._ir.arguments import (
    AttentionArgs,
    ContractionArgs,
    ConvArgs,
    FilterGradientArgs,
    MapReduceArgs,
    ViewArgs,
    tables_of,
)
from .._ir.graph import Spec, arguments, is_constant, shape_of
from .._ir.sizes import SizeValues
from .._kernels.peaks import bytes_a_second, operations_a_second
from .._plan.plan import Placement, Plan

_RATED_PLANS = 16


class Work(NamedTuple):
    """Operations or bytes, whichever takes longer at the peak."""

    unit: str
    amount: float
    least_seconds: float


def _operations(node: Node, sizes: SizeValues) -> float:
    """Of the plain definition, so Winograd's way can seem to beat the peak."""

    def shape(tensor: Node) -> tuple[int, ...]:
        return sizes.shape(shape_of(tensor))

    if node.target is compute.attention:
        *rows, value_features = shape(node)
        _, _, keys, features = shape(AttentionArgs(node).key)
        return 2 * math.prod(rows) * keys * (features + value_features)
    if node.target is gradients.attention_backward:  # five products
        args = AttentionArgs(node)
        return 10 * math.prod(shape(args.query)) * shape(args.key)[2]
    if node.target is gradients.filter_gradient:
        return 2 * math.prod(shape(FilterGradientArgs(node).gradient)) * math.prod(shape(node)[1:])
    if node.target is recurrent.recur:
        gates, _, hidden = arguments(node)[:3]
        return 2 * math.prod(shape(gates)) * shape(hidden)[2]
    if node.target is compute.conv:
        conv = ConvArgs(node)
        batch, _, *pixels = shape(conv.x if conv.geometry.transposed else node)
        return 2 * batch * math.prod(pixels) * math.prod(shape(conv.weight))
    if node.target in compute.CONTRACTIONS:
        return 2 * math.prod(shape(node)) * shape(ContractionArgs(node).x)[-1]
    return 0


def _nbytes(node: Node, sizes: SizeValues) -> int:
    node = ViewArgs(node).x if node.target is movement.expand else node
    spec = node.meta["spec"]
    return math.prod(sizes.shape(spec.shape)) * spec.dtype.itemsize if isinstance(spec, Spec) else 0


def _read_whole(node: Node) -> list[Node]:
    """A table gives only as much as is looked up, which the result's size stands for."""
    if node.target is compute.bags:
        return node.all_input_nodes[1:]
    if node.target is not compute.map_reduce:
        return node.all_input_nodes
    args = MapReduceArgs(node)
    tables = tables_of(args.formula)
    return [source for position, source in enumerate(args.operands) if position not in tables]


def _share_read(node: Node, sizes: SizeValues) -> float:
    """Of its weights. At most one expert is read for each row."""
    args = ContractionArgs(node)
    return min(sizes(shape_of(node)[0]) / shape_of(args.ends)[0], 1) if args.has_experts and args.ends else 1


def work_of(plan: Plan) -> Iterator[tuple[Placement, Work]]:
    """For one run of each generated step. Weights come from as far away as all of them together need."""
    machine, sizes = plan.machine, plan.sizes
    native = [placed for placed in plan.placements if placed.engine == "native"]
    inputs = [[] if placed.operators == ("copy",) else _read_whole(placed.node) for placed in native]
    constants = [
        int(sum(_nbytes(each, sizes) for each in sources if is_constant(each)) * _share_read(placed.node, sizes))
        for placed, sources in zip(native, inputs)
    ]
    weight_rate = bytes_a_second(machine, sum(constants))
    for placed, sources, weights in zip(native, inputs, constants):
        is_copy = placed.operators == ("copy",)
        tensors = [placed.node] * (1 + is_copy) + [each for each in sources if not is_constant(each)]
        moved, operations = (
            sum(_nbytes(each, sizes) for each in tensors),
            0 if is_copy else _operations(placed.node, sizes),
        )
        seconds = weights / weight_rate + moved / bytes_a_second(machine, moved)
        works = [Work("GB/s", weights + moved, seconds)]
        if operations:
            in_bytes = int8_dot(machine.isa, FEW_CHANNELS)
            dot = {"int8": in_bytes, "int4": in_bytes, "bf16": BF16}.get(placed.precision, FP32)
            dot = FP32 if placed.node.target is gradients.filter_gradient else dot
            works.append(Work("GOP/s", operations, operations / operations_a_second(machine, dot)))
        yield placed, max(works, key=lambda work: work.least_seconds)


class Rate(NamedTuple):
    rate: float | None = None
    peak: float | None = None
    unit: str = ""


@dataclass
class _Total:
    unit: str
    amount: float = 0
    least_seconds: float = 0
    seconds: float = 0


def rates_of(plans: Sequence[Plan]) -> dict[Hashable, Rate]:
    """Over the newest plans, in the unit that binds the very newest."""
    totals: dict[Hashable, _Total] = {}
    for plan in reversed(plans[-_RATED_PLANS:]):
        seconds, runs = plan.program.seconds().tolist(), plan.program.runs
        for placed, work in work_of(plan) if runs else ():
            total = totals.setdefault((placed.node, placed.operators, placed.engine), _Total(work.unit))
            if total.unit == work.unit:
                total.amount += work.amount * runs
                total.least_seconds += work.least_seconds * runs
                total.seconds += sum(seconds[placed.steps])
    return {
        key: Rate(total.amount / total.seconds / 1e9, total.amount / total.least_seconds / 1e9, total.unit)
        for key, total in totals.items()
        if total.seconds and total.least_seconds
    }
