"""Rules for reductions and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node

from ..._codegen.formula import Formula, Term, apply, operand, select
from ..._ir import compute
from ..._ir.graph import Size, dtype_of, shape_of
from .builder import Axes, Builder, Declined, lowers, positive_axes, working_dtype
from .dry_run import dry_run

aten = torch.ops.aten
_WIDE = torch.float64


def _axes(axes: Axes, x: Node) -> tuple[int, ...]:
    if not shape_of(x):
        raise Declined("reduces a tensor with no axes")
    return positive_axes(axes, x)


def _reduce(
    b: Builder,
    function: Callable[..., Formula],
    x: Node,
    axes: Axes,
    *others: object,
    working: torch.dtype | None = None,
) -> Node:
    return b.reshape(b.map(function, x, *others, axes=_axes(axes, x), collapse=True, working=working), b.result.shape)


def _plain(kind: str, b: Builder, x: Node, axes: Axes = None, keepdim: bool = False, **_: object) -> Node:
    return _reduce(b, partial(apply, kind), x, axes)


def _logical(kind: str, b: Builder, x: Node, axes: Axes = None, keepdim: bool = False) -> Node:
    if axes == []:
        raise Declined("reduces no axes")
    return _reduce(b, partial(apply, kind), x, axes, working=torch.bool)


def _place_of(kind: str, b: Builder, x: Node, axis: int | None = None, keepdim: bool = False) -> Node:
    """The first place of the extreme, or of a NaN."""
    dry_run(b, x, axis)
    if axis is None:
        x, axis = b.reshape(x, (math.prod(shape_of(x)),)), 0
    (axis,), shape = _axes(axis, x), shape_of(x)
    value, place = operand(0, dtype_of(x)).to(working_dtype(dtype_of(x))), operand(1, torch.int64)
    formula = apply("amin", select(value.eq(apply(kind, value)) | value.ne(value), place, 1 << 62))
    places = b.counting(shape[axis], trailing=len(shape) - 1 - axis)
    return b.reshape(b.map_reduce(formula, [x, places], shape, (axis,), collapse=True), b.result.shape)


def _extreme_and_place(kind: str, b: Builder, x: Node, axis: int, keepdim: bool = False) -> list[Node]:
    return [_plain(kind, b, x, axis), _place_of(kind, b, x, axis)]


for _kind in ("sum", "mean", "prod", "amax", "amin"):
    lowers(getattr(aten, _kind))(partial(_plain, _kind))
for _kind, _extreme, _place, _test in (
    ("amax", aten.max, aten.argmax, aten.any),
    ("amin", aten.min, aten.argmin, aten.all),
):
    lowers(_extreme.default)(partial(_plain, _kind))
    lowers(_extreme.dim)(partial(_extreme_and_place, _kind))
    lowers(_place)(partial(_place_of, _kind))
    lowers(_test)(partial(_logical, _kind))


def _count(axes: Axes, x: Node) -> Size:
    return math.prod(shape_of(x)[axis] for axis in _axes(axes, x))


def _spread(
    is_root: bool, b: Builder, x: Node, axes: Axes = None, *, correction: float | None = None, **_: object
) -> Node:
    """The variance or its root. In float64, as torch does it, so that no square overflows or vanishes."""

    def corrected(value: Formula, freedom: Term) -> Formula:
        limited = apply("at_least", freedom, 0).to(_WIDE) if isinstance(freedom, Formula) else max(freedom, 0)
        centred = value.to(_WIDE) - apply("mean", value.to(_WIDE))
        variance = apply("sum", centred * centred) / limited
        return apply("sqrt", variance) if is_root else variance

    return _reduce(b, corrected, x, axes, _count(axes, x) - (1 if correction is None else correction))


def _spread_and_mean(
    is_root: bool, b: Builder, x: Node, axes: Axes = None, correction: float | None = None, **_: object
) -> list[Node]:
    def running_mean(value: Formula, last: Formula) -> Formula:
        """torch updates the mean value by value, so any value after an infinite one makes it NaN."""
        infinities = [apply("abs", each).eq(math.inf).to(each.dtype) for each in (value, last)]
        return select(apply("sum", infinities[0]) > infinities[1], math.nan, apply("mean", value.to(_WIDE)))

    last = x
    for axis in _axes(axes, x):
        last = b.narrow(last, axis, shape_of(x)[axis] - 1, 1)
    return [_spread(is_root, b, x, axes, correction=correction), _reduce(b, running_mean, x, axes, last)]


lowers(aten.var.correction)(partial(_spread, False))
lowers(aten.std.correction)(partial(_spread, True))
lowers(aten.var_mean.correction)(partial(_spread_and_mean, False))
lowers(aten.std_mean.correction)(partial(_spread_and_mean, True))


@lowers(aten.linalg_vector_norm)
def vector_norm(b: Builder, x: Node, order: float = 2, axes: Axes = None, keepdim: bool = False, **_: object) -> Node:
    def norm(value: Formula) -> Formula:
        size = apply("abs", value)
        if order and _count(axes, x) == 1:  # torch takes no power then, so nothing overflows
            return apply("sum", size)
        if order == 2:
            return apply("sqrt", apply("sum", value * value))
        if order in (0, 1):
            return apply("sum", size if order else value.ne(0).to(value.dtype))
        if math.isinf(order):
            return apply("amax" if order > 0 else "amin", size)
        return apply("pow", apply("sum", apply("pow", size, order)), 1 / order)

    return _reduce(b, norm, x, axes)


def softmax_of(x: Formula) -> Formula:
    grown = apply("exp", x - apply("amax", x))
    return grown * (1 / apply("sum", grown))


@lowers(aten._softmax)
def softmax(b: Builder, x: Node, axis: int, half_to_float: bool) -> Node:
    dry_run(b, x, axis, half_to_float)
    return b.map(softmax_of, x, axes=_axes(axis, x))


@lowers(aten._safe_softmax)
def safe_softmax(b: Builder, x: Node, axis: int, dtype: torch.dtype | None = None) -> Node:
    dry_run(b, x, axis, dtype)
    return b.map(lambda v: select(apply("amax", v).eq(-math.inf), 0, softmax_of(v)), x, axes=_axes(axis, x))


@lowers(aten._log_softmax)
def log_softmax(b: Builder, x: Node, axis: int, half_to_float: bool) -> Node:
    def formula(value: Formula) -> Formula:
        shifted = value - apply("amax", value)
        return shifted - apply("log", apply("sum", apply("exp", shifted)))

    dry_run(b, x, axis, half_to_float)
    return b.map(formula, x, axes=_axes(axis, x))


def running_sum(b: Builder, x: Node, axis: int) -> Node:
    is_whole = b.result.dtype in (torch.int64, torch.int32) and not dtype_of(x).is_floating_point
    if not is_whole or positive_axes(axis, x) != (len(shape_of(x)) - 1,):
        raise Declined("only sums of whole numbers along the last axis have a kernel")
    return b.add_result(compute.running_sum, b.cast(x, b.result.dtype))
