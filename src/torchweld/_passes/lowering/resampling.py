"""Rules for upsampling: look-ups through tables that depend on the sizes alone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._codegen.formula import Formula
from ..._ir.graph import Size, dtype_of, shape_of
from .builder import Builder, Declined, lowers
from .indexing import index

aten = torch.ops.aten
_CUBIC_SLOPE = -0.75
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_MANY_CHANNELS = 4  # from which torch has a kernel of its own for channels-last images


def nearest_sources(
    op: Callable[..., Tensor], shape: Sequence[int], strides: Sequence[int], axis: int, *settings: object
) -> Tensor:
    """Each output's source along one axis. Torch's kernels round differently, so the one for this layout is asked."""
    layout = _FORMATS.get(len(shape), torch.contiguous_format)
    if not torch.empty_strided(shape, strides, device="meta").is_contiguous(memory_format=layout):
        layout = torch.contiguous_format
    small = (1, min(shape[1], _MANY_CHANNELS), *shape[2:])
    places = torch.arange(shape[axis], dtype=torch.float32).view(-1, *[1] * (len(shape) - 1 - axis))
    image = torch.empty(small, dtype=torch.float32, memory_format=layout).copy_(places)
    return op(image, *settings)[tuple(slice(None) if other == axis else 0 for other in range(len(shape)))].long()


class Taps(NamedTuple):
    """Each has the axes (tap, output)."""

    sources: Tensor
    weights: Tensor


def _source_places(size: int, outputs: int, align_corners: bool, scale: float | None) -> Tensor:
    """In float32, as torch has them."""
    if align_corners:
        step = torch.tensor(size - 1, dtype=torch.float32) / max(outputs - 1, 1)
        return torch.arange(outputs, dtype=torch.float32) * step
    step = torch.tensor(1 / scale if scale and scale > 0 else size / outputs, dtype=torch.float32)
    return ((torch.arange(outputs, dtype=torch.float64) + 0.5) * step.double() - 0.5).float()


def linear_taps(size: int, outputs: int, align_corners: bool, scale: float | None) -> Taps:
    places = _source_places(size, outputs, align_corners, None if size == outputs else scale).clamp(min=0)
    first = places.floor().clamp(max=size - 1)
    beyond = (places - first).clamp(0, 1)
    second = first if size == outputs else (first + 1).clamp(max=size - 1)
    return Taps(torch.stack([first, second]).long(), torch.stack([1 - beyond, beyond]))


def cubic_taps(size: int, outputs: int, align_corners: bool, scale: float | None) -> Taps:
    places, steps = _source_places(size, outputs, align_corners, scale), torch.arange(-1, 3)[:, None]
    first = places.floor().clamp(max=size - 1)
    distance, slope = ((places - first).clamp(0, 1) - steps).abs(), _CUBIC_SLOPE
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = ((slope * distance - 5 * slope) * distance + 8 * slope) * distance - 4 * slope
    return Taps((first.long() + steps).clamp(0, size - 1), torch.where((steps == 0) | (steps == 1), near, far))


def _table_row(taps: Callable[..., Taps], field: str, tap: int, *settings: object) -> Tensor:
    return getattr(taps(*settings), field)[tap]


def _along(b: Builder, table: Node, axis: int) -> Node:
    return b.reshape(table, (*shape_of(table), *[1] * (len(b.result.shape) - 1 - axis)))


def _nearest(b: Builder, x: Node, size: Sequence[Size], *scales: float | None) -> Node:
    if not dtype_of(x).is_floating_point and dtype_of(x) != torch.uint8:
        raise Declined(f"torch does not upsample {dtype_of(x)}")
    image = (b.operator, shape_of(x), b.eager_strides())
    sources = [
        _along(b, b.add(nearest_sources, *image, axis, size, *scales, shape=(outputs,), dtype=torch.int64), axis)
        for axis, outputs in enumerate(size, 2)
    ]
    return index(b, x, [None, None, *sources])


def _weighted_sum(*terms: Formula) -> Formula:
    return functools.reduce(operator.add, map(operator.mul, terms[::2], terms[1::2]))


def _interpolate(
    taps: Callable[..., Taps], count: int, b: Builder, x: Node, size: Sequence[Size], align: bool, *scales: float | None
) -> Node:
    """One axis at a time, from the last."""
    if not dtype_of(x).is_floating_point:
        raise Declined(f"no kernel interpolates {dtype_of(x)}")
    for axis, outputs, scale in reversed(list(zip(range(2, 5), size, (*scales, *[None] * len(size))))):
        settings, terms = (shape_of(x)[axis], outputs, align, scale), []
        for tap in range(count):
            sources = b.add(_table_row, taps, "sources", tap, *settings, shape=(outputs,), dtype=torch.int64)
            weights = b.add(_table_row, taps, "weights", tap, *settings, shape=(outputs,), dtype=torch.float32)
            terms += [index(b, x, [*[None] * axis, sources]), _along(b, weights, axis)]
        x = b.map(_weighted_sum, *terms, dtype=torch.float32)
    return b.cast(x, b.result.dtype)


for _rank, _linear in enumerate((aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d), 1):
    lowers(*(getattr(aten, f"{name}{_rank}d").default for name in ("upsample_nearest", "_upsample_nearest_exact")))(
        _nearest
    )
    lowers(_linear.default)(partial(_interpolate, linear_taps, 2))
lowers(aten.upsample_bicubic2d.default)(partial(_interpolate, cubic_taps, 4))
