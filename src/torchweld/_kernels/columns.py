"""Long sums down the columns of a tensor, such as BatchNorm's statistics and the gradient of a bias.

One pass would walk each column of vectors through the whole tensor. Blocks of rows are summed first instead: they are
read in order, and any number of threads can share them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .._codegen.formula import REDUCTIONS, Formula, apply, operand
from .._runtime.launch import Launch
from .._runtime.views import View, merge_axes
from .machine import Machine, ceil_div
from .map_reduce import launch_map_reduce

_BLOCK = 32
_LEAST_ROWS = 8 * _BLOCK


def launch_column_sums(
    machine: Machine,
    formula: Formula,
    operands: Sequence[View],
    result: View,
    shape: Sequence[int],
    axes: Sequence[int],
) -> list[Launch] | None:
    """As `launch_map_reduce`. None if the formula is not one such sum, or a function of it."""
    reductions, count = [term for term in formula.terms if term.op in REDUCTIONS], math.prod(shape[a] for a in axes)
    if len(reductions) != 1 or count < _LEAST_ROWS or result.numel * count != math.prod(shape):
        return None
    (total,), views = reductions, [view.expand(shape) for view in operands]
    order = max(views, key=lambda view: sum(map(bool, view.strides))).order
    kept, reduced = ([axis for axis in order if (axis in axes) == side and shape[axis] > 1] for side in (False, True))
    sizes, strides = merge_axes([shape[a] for a in reduced], [[view.strides[a] for a in reduced] for view in views])
    walks_down = kept and order.index(kept[-1]) > order.index(reduced[-1])
    if total.op not in ("sum", "mean") or total.dtype != torch.float32 or not walks_down or len(sizes) > 1:
        return None
    columns = [shape[axis] for axis in kept]
    partial = View.new(torch.float32, (ceil_div(count, _BLOCK), 1, *columns))
    launches = []
    for first, blocks, rows in ((0, count // _BLOCK, _BLOCK), (count // _BLOCK, 1, count % _BLOCK)):
        part = (blocks, rows, *columns)
        cut = [
            view.restride(part, (step * _BLOCK, step, *(view.strides[a] for a in kept)), first * _BLOCK * step)
            for view, (step,) in zip(views, strides)
        ]
        if rows:
            summed = apply("sum", total.args[0])
            launches += launch_map_reduce(machine, summed, cut, partial.narrow(0, first, blocks), part, (1,))
    rest = apply("sum", operand(0, torch.float32))
    divisor = View.of_constant(torch.tensor(float(count), dtype=torch.float32, device="cpu"))
    whole = rest / operand(1, torch.float32) if total.op == "mean" else rest
    last = formula.substitute({at: operand(at + 2, view.dtype) for at, view in enumerate(views)}, {total: whole})
    *others, target = (view.restride(columns, [view.strides[a] for a in kept]) for view in (*views, result))
    second = [partial, divisor, *others]
    return launches + launch_map_reduce(machine, last, second, target.expand((1, 1, *columns)), partial.shape, (0,))
