"""Operators that are traced as their parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._torch import get_decompositions, suggest_memory_format

aten = torch.ops.aten

# Rare operators and elementwise gradients, which torch itself can write in terms of common ones.
_BY_TORCH = """
    addcdiv addcmul addmv aminmax celu channel_shuffle dot flip frac glu hardshrink heaviside
    isneginf isposinf lerp log_sigmoid_forward logaddexp logit logsumexp mv nan_to_num nansum pixel_shuffle
    pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d roll sinc softshrink stack threshold tril triu xlogy _prelu_kernel _fused_rms_norm
    mse_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits

    elu_backward gelu_backward glu_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu_backward log_sigmoid_backward mish_backward sigmoid_backward silu_backward softplus_backward
    tanh_backward threshold_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward
    native_group_norm_backward _fused_rms_norm_backward _prelu_kernel_backward _log_softmax_backward_data
"""
# With no more queries or keys than this, the scores are made whole. Beyond it, a kernel works through them by blocks.
_SHORT = 128


def _softmax_backward(gradient: Tensor, result: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    gradient, result = gradient.float(), result.float()
    return ((gradient - (gradient * result).sum(axis, keepdim=True)) * result).to(dtype)


def _slice_backward(gradient: Tensor, sizes: Sequence[int], axis: int, start: int, stop: int, step: int) -> Tensor:
    whole = gradient.new_zeros(sizes)
    aten.slice(whole, axis, start, stop, step).copy_(gradient)
    return whole


def _select_backward(gradient: Tensor, sizes: Sequence[int], axis: int, index: int) -> Tensor:
    whole = gradient.new_zeros(sizes)
    whole.select(axis, index).copy_(gradient)
    return whole


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    _: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """The scores are computed again, so that the forward pass keeps none."""
    batch, heads, queries, features = query.shape
    if queries > _SHORT and key.shape[2] > _SHORT:  # guards
        return NotImplemented
    by_head, factor = (batch, heads, queries, -1), 1 / math.sqrt(int(features)) if scale is None else scale

    def by_key_head(tensor: Tensor) -> Tensor:
        return tensor.float().reshape(batch * key.shape[1], -1, tensor.shape[3])

    q, k, v, g = map(by_key_head, (query, key, value, gradient))
    scores = torch.bmm(q, k.mT).view(by_head) * factor
    scores = scores if attn_mask is None else scores + attn_mask
    if causal:
        scores = scores.masked_fill(torch.arange(key.shape[2]) > torch.arange(queries)[:, None], -math.inf)
    weights = by_key_head(aten._safe_softmax(scores, -1))
    of_scores = (torch.bmm(g, v.mT) - by_key_head((gradient.float() * result).sum(3, True))) * weights * factor
    products = torch.bmm(of_scores, k), torch.bmm(of_scores.mT, q), torch.bmm(weights.mT, g)
    return tuple(each.view(like.shape).to(like.dtype) for each, like in zip(products, (query, key, value)))


def batch_norm_in_training(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    _: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """With its update of the statistics as a write that the tracer sees."""
    axes, by_channel = (0, *range(2, x.dim())), (-1, *[1] * (x.dim() - 2))
    count, wide = x.numel() // x.shape[1], torch.promote_types(x.dtype, torch.float32)
    mean = x.to(wide).mean(axes, keepdim=True)
    variance = (x - mean).square().mean(axes)
    inverse = (variance + eps).rsqrt()
    scale = (inverse if weight is None else inverse * weight).view(by_channel)
    # With the sum's sides exchanged, so that the centred tensor is not shared with the variance, and is never stored.
    result = (-mean + x) * scale
    result = result if bias is None else result + bias.view(by_channel)
    running_mean.copy_(running_mean * (1 - momentum) + mean.view(-1) * momentum)
    running_variance.copy_(running_variance * (1 - momentum) + variance * count / (count - 1) * momentum)
    statistics = (each.view(-1).to(running_mean.dtype) for each in (mean, inverse))
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x)), *statistics


@functools.cache
def decompositions() -> dict[object, Callable[..., object]]:
    return get_decompositions([getattr(aten, name) for name in _BY_TORCH.split()]) | {  # type: ignore[return-value]
        aten._softmax_backward_data.default: _softmax_backward,
        aten.slice_backward.default: _slice_backward,
        aten.select_backward.default: _select_backward,
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    }
