"""Views are strides. Only a reshape or a view in eager's layout can need a copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .._ir import movement
from .._runtime.views import ShapeMismatch, View, dense_strides, extent
from .planner import Planner


def _reshape(planner: Planner, x: View, shape: Sequence[int]) -> View:
    if math.prod(shape) != x.numel:
        raise ShapeMismatch(f"{x.shape} cannot take the shape {tuple(shape)}")
    viewed = x.reshape(shape) if x.numel else x.restride(shape, dense_strides(shape))
    return viewed or planner.laid_out(x, dense_strides(x.shape)).restride(shape, dense_strides(shape))


def _place(index: int, size: int) -> int:
    """As in a slice. `range` would pin a symbolic size."""
    return max(index + size, 0) if index < 0 else min(index, size)


def _narrow(_: Planner, x: View, axis: int, start: int | None, stop: int | None, step: int) -> View:
    size = x.shape[axis]
    first = 0 if start is None else _place(start, size)
    end = size if stop is None else _place(stop, size)
    return (
        x.narrow(axis, first, (end - first + (step - 1)) // step, step) if first < end else x.narrow(axis, 0, 0, step)
    )


def _select(_: Planner, x: View, axis: int, index: int) -> View:
    if not -x.shape[axis] <= index < x.shape[axis]:
        raise ShapeMismatch(f"index {index} is outside an axis of size {x.shape[axis]}")
    return x.narrow(axis, index % x.shape[axis], 1).permute([other for other in range(len(x.shape)) if other != axis])


def strided_part(base: View, shape: Sequence[int], strides: Sequence[int], offset: int) -> View:
    if 0 not in shape and (offset < 0 or offset + extent(shape, strides) > extent(base.shape, base.strides)):
        raise ShapeMismatch("a view reaches outside its tensor")
    return base.restride(shape, strides, offset)


def _restride(planner: Planner, x: View, layout: Sequence[int], *geometry: Any) -> View:
    return strided_part(planner.laid_out(x, layout), *geometry)


VIEW_PLANS: dict[object, Callable[..., View]] = {
    movement.reshape: _reshape,
    movement.permute: lambda _, x, order: x.permute(order),
    movement.expand: lambda _, x, shape: x.expand(shape),
    movement.narrow: _narrow,
    movement.select: _select,
    movement.restride: _restride,
}
