"""Inputs like an example's, on the other side of size one. Models branch there, and kernels differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._capture.symbols import ShapeGuard, empty_in_order, memory_order

_MAX_GROUPS = 3  # each doubles the number of inputs


def _resized(inputs: Sequence[Any], positions: Sequence[int], axis: int, size: int) -> list[Any]:
    """With the first slice repeated, so that the values are still ones that the model accepts."""
    resized = list(inputs)
    for position in positions:
        tensor = inputs[position]
        shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
        resized[position] = empty_in_order(shape, memory_order(tensor), tensor.dtype).copy_(tensor.narrow(axis, 0, 1))
    return resized


def edge_inputs(inputs: Sequence[Any], guard: ShapeGuard) -> list[Sequence[Any]]:
    """For the first two axes, which are a batch and a length if the trace lets them vary."""
    if not all(isinstance(value, torch.Tensor) and value.is_cpu for value in inputs):
        return []
    groups: dict[tuple[int, int], list[int]] = {}
    for position, axis in guard.symbols.values():
        if axis in (0, 1):
            groups.setdefault((axis, inputs[position].shape[axis]), []).append(position)
    found = [inputs]
    for (axis, size), positions in sorted(groups.items())[:_MAX_GROUPS]:
        if size == 1 or any(
            guard.admit(_resized(inputs, positions, axis, other)) for other in {size + 1, max(size - 1, 2)} - {size}
        ):
            found += [_resized(each, positions, axis, 2 if size == 1 else 1) for each in found]
    return found[1:]
