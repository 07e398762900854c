"""When an fp32 layer takes Winograd's inner product, and its weights as that tile reads them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._codegen.dots import WINOGRAD
from ..._codegen.formula import Formula, apply, operand
from ..._codegen.isa import Isa, has_spare_adders
from ..._ir.compute import SUM
from ..._ir.graph import dtype_of, is_constant, shape_of
from ..._kernels.balancing import Balance, balance_in_place
from ..._kernels.contraction import Filters, launch_contraction
from ..._kernels.inner_product import GROUP, launch_scale_rows
from ..._kernels.machine import ceil_div
from ..._kernels.packing import pack_into
from ..._kernels.runs import Runs
from ..._runtime.memory import round_up
from ..._runtime.views import ShapeMismatch, View, dense_strides
from ..constants import PAGES
from ..planner import Planner
from .filters import Layer

_F32 = torch.float32
_LEAST_COLUMNS, _LEAST_DEPTH = 256, 128  # with fewer, scaling takes what the sums save
# Few rows gain nothing, and pay for one more step. That must be little beside reading the weights.
_LARGE, _MANY_ROWS = 400_000, 128
_MOST_DEPTH = 12288  # a longer sum's own error leaves too little room
_WIDE_GAIN = 1.025  # the speed of a tile of three vectors over one of two


class _Layout(NamedTuple):
    """One block holds all of a `Balance`."""

    panels: int
    depth: int
    width: int

    @property
    def sizes(self) -> list[int]:
        columns = self.panels * self.width
        return [columns * self.depth, columns, columns, round_up(self.depth, GROUP)]


def _pack(isa: Isa, weight: Tensor, layout: _Layout) -> Tensor:
    """A single number if the weights do not suit."""
    block = PAGES.zeros((sum(layout.sizes),), _F32)
    panels, *vectors = block.split(layout.sizes)
    pack_into(isa, weight[None, :, None], panels.view(layout)[None, :, None, : weight.shape[1]])
    return block if balance_in_place(isa, Balance(panels.view(layout), *vectors)) else weight.new_zeros(1)


class Balanced(NamedTuple):
    filters: Filters
    outputs: View
    factors: View


def _pays(node: Node, columns: int, depth: int) -> bool:
    """The choice goes by the sizes that never vary, so that all plans share one copy of the weights."""
    least_rows = math.prod(size for size in shape_of(node) if isinstance(size, int)) // columns
    is_large = columns * depth >= _LARGE or least_rows >= _MANY_ROWS
    return is_large and columns >= _LEAST_COLUMNS and _LEAST_DEPTH <= depth <= _MOST_DEPTH


def balanced(planner: Planner, node: Node, layer: Layer, source: View) -> Balanced | None:
    """None where the plain product serves."""
    isa, (columns, depth, *_) = planner.machine.isa, planner.shape(layer.weight)
    is_plain = is_constant(layer.weight) and layer.groups == 1 and source.dtype == dtype_of(layer.weight) == _F32
    if not (is_plain and has_spare_adders(isa) and _pays(node, columns, depth)):
        return None
    narrow, wide = 2 * isa.lanes, 3 * isa.lanes
    width = wide if round_up(columns, wide) <= _WIDE_GAIN * round_up(columns, narrow) else narrow
    layout = _Layout(ceil_div(columns, width), round_up(depth, WINOGRAD.chain), width)
    block = planner.packed(
        layer.weight, ("balanced", layout), lambda weight: View.of_constant(_pack(isa, weight.flatten(1), layout))
    )
    if block.numel == 1:
        return None
    sizes, shape = layout.sizes, (1, layout.panels, 1, layout.depth, width)
    panels, starts, outputs, factors = (block.narrow(0, sum(sizes[:at]), size) for at, size in enumerate(sizes))
    filters = Filters(panels.restride(shape, dense_strides(shape)), starts.expand((1, sizes[1])), WINOGRAD)
    planner.precision = "fp32"
    return Balanced(filters, outputs.narrow(0, 0, columns), factors)


def multiply_balanced(
    planner: Planner,
    source: View,
    layer: Layer,
    weights: Balanced,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    runs: View | None = None,
) -> None:
    """The last axis of each view has the channels."""
    *leading, depth = source.shape
    if (*leading, depth) != (*result.shape[:-1], planner.shape(layer.weight)[1]):
        raise ShapeMismatch(f"{source.shape} times the weights does not give {result.shape}")
    rows = planner.as_rows(source)
    scaling, scaled = launch_scale_rows(planner.machine, rows, weights.factors, runs and Runs(runs, *leading))
    strides = dense_strides((1, *leading, scaled.values.strides[0]))
    values, *by_row = (view.restride((1, *leading, view.shape[1]), strides) for view in scaled)
    own = [
        *by_row,
        weights.outputs,
        planner.view(layer.bias) if layer.bias else planner.filled(0, _F32, 1).narrow(0, 0, 1),
    ]
    products, row_scale, scale, bias = (operand(len(operands) + at, v.dtype).to(_F32) for at, v in enumerate(own, 1))
    total = apply("fma", SUM - products, row_scale * scale, bias)
    work = weights.filters, formula.substitute({0: total}), [*operands, *own], result.expand((1, *result.shape))
    planner.steps += scaling, launch_contraction(planner.machine, values, (), values, *work, runs=runs)
