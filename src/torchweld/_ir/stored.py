"""Weights as a saved model stores them: rounded. Each operator gives the real values that its arguments stand for.

A layer that reads such a weight takes the rounded values as they are. `factors` has one number for each output channel.
It undoes a BatchNorm that was folded in before the rounding, since the saved graph still has that BatchNorm.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._codegen.formats import FORMATS
from .grouped import decoded_weights


def _finished(weight: Tensor, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
    weight = weight if factors is None else weight * factors.view(-1, *[1] * (weight.dim() - 1))
    return weight.to(dtype).contiguous()


def narrow_weight(values: Tensor, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
    """In bfloat16."""
    return _finished(values.float(), factors, dtype)


def grouped_weight(values: Tensor, factors: Tensor | None, dtype: torch.dtype, format: str, depth: int) -> Tensor:
    """In rows with a scale for each group."""
    return _finished(decoded_weights(values, FORMATS[format], depth), factors, dtype)


def scaled_weight(
    values: Tensor,
    factors: Tensor | None,
    dtype: torch.dtype,
    units: Tensor,
    steps: Tensor | None,
    offsets: Tensor | None,
    groups: int,
    limits: tuple[int, ...],
) -> Tensor:
    """In int8, with a unit for each output channel, and the input channels' steps multiplied in.

    `offsets` and `limits` are for the int8 layer: what it adds to its bias, and which dot instruction the values suit.
    """
    filters = values.float().reshape(groups, len(values) // groups, values.shape[1], -1) * units.view(groups, -1, 1, 1)
    filters = filters if steps is None else filters / steps.view(groups, 1, -1, 1)
    return _finished(filters.reshape(values.shape), factors, dtype)


STORED = (narrow_weight, grouped_weight, scaled_weight)
