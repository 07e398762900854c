"""Operators that only a training step needs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .compute import ConvGeometry, PoolGeometry, attention, pool
from .movement import pad


def filter_gradient(x: Tensor, gradient: Tensor, taps: Sequence[int], geometry: ConvGeometry) -> Tensor:
    """Of the weight of a convolution that is not transposed, from its input and the gradient of its result."""
    stride, dilation, before, after, groups, _ = geometry
    padded = pad(x.float(), before, after, 0)
    weight, none = padded.new_empty(gradient.shape[1], x.shape[1] // groups, *taps), [0] * len(taps)
    settings = stride, none, dilation, False, none, groups, (False, True, False)
    return torch.ops.aten.convolution_backward(gradient.float(), padded, weight, None, *settings)[1].to(x.dtype)


def unpool(gradient: Tensor, places: Tensor | None, size: Sequence[int], geometry: PoolGeometry | None) -> Tensor:
    """The gradient of a pool's input, which has this size. Without `places` of maxima, the pool took averages."""
    result = gradient.new_zeros(*gradient.shape[:2], *size, dtype=torch.float32)
    if places is not None:
        result.flatten(2).scatter_add_(2, places.flatten(2), gradient.flatten(2).float())
        return result.to(gradient.dtype)
    with torch.enable_grad():
        pooled = pool(result.requires_grad_(), "mean", gradient.shape[2:], geometry)
        return torch.autograd.grad(pooled, result, gradient.float())[0].to(gradient.dtype)


def attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, causal: bool
) -> Tensor:
    """The gradients of the query, the key and the value in one vector, each as (batch, position, head, feature).

    That is the order in which the linear layers before attention read them. All have the same number of features.
    """
    with torch.enable_grad():
        inputs = query, key, value = [each.detach().requires_grad_() for each in (query, key, value)]
        results = torch.autograd.grad(attention(query, key, value, mask, scale, causal), inputs, gradient)
    return torch.cat([each.transpose(1, 2).flatten() for each in results])


def bernoulli(shape: Sequence[int], strides: Sequence[int], chance: float) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(chance)


def pause(wholes: Sequence[Tensor], layouts: Sequence[Sequence[int]], views: Sequence[object]) -> list[Tensor]:
    """Between forward and backward: hands the results to the caller, and gives the gradients that come back.

    Each result is an index into `wholes`, with None or the shape, strides and offset of a view of that tensor.
    """
    raise RuntimeError("only a program can pause")
