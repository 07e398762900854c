"""Writes that meet their own operands in memory. Eager refuses them, or its answer depends on the order of its loop.

Each test is tried on the sizes at hand first, so that only the one that succeeds becomes a guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from .._ir.graph import Size


def _axes(tensor: torch.Tensor) -> list[tuple[Size, Size]]:
    """Sizes and strides, from the innermost in memory."""
    axes = [axis for axis in zip(tensor.shape, tensor.stride()) if not statically_known_true(axis[0] == 1)]
    return sorted(axes, key=lambda axis: (optimization_hint(axis[1]), optimization_hint(axis[0])))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for size, stride in _axes(tensor):
        if optimization_hint(stride) > optimization_hint(reach) and stride > reach:
            reach += (size - 1) * stride
        elif size > 1:
            return True
    return False


def _are_apart(tensors: Iterable[torch.Tensor], period: Size, value: Callable[[Size], Size]) -> bool:
    """Whether the two keep to different parts of each `period` of elements, or of the storage if that is None."""
    spans = []
    for tensor in tensors:
        first = last = value(tensor.storage_offset()) if period is None else value(tensor.storage_offset()) % period
        for size, stride in _axes(tensor):
            if period is None or optimization_hint(stride) % optimization_hint(period) or value(stride) % period != 0:
                last += (value(size) - 1) * value(stride)
        if period is not None and last >= period:
            return False
        spans.append((first, last))
    (_, end), (start, _) = sorted(spans, key=lambda span: optimization_hint(span[0]))
    return bool(end < start)


def may_overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of two views of one storage."""
    for period in (None, *(stride for stride in (*one.stride(), *other.stride()) if optimization_hint(stride))):
        at_hand = None if period is None else optimization_hint(period)
        if _are_apart((one, other), at_hand, optimization_hint):
            return not _are_apart((one, other), period, lambda number: number)
    return bool(one.numel() > 0) and bool(other.numel() > 0)
