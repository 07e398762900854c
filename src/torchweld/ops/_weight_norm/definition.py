"""Weight norm in plain torch: the specification, and what runs where there is no kernel."""

from __future__ import annotations

import torch

from .arguments import WHOLE, norm_dtype


def _channel_sums(x: torch.Tensor, dim: int) -> torch.Tensor:
    if dim == WHOLE:
        return x.sum()
    others = [axis for axis in range(x.dim()) if axis != dim % x.dim()]
    return x.sum(others, keepdim=True) if others else x  # an empty list would mean every axis


def forward(v: torch.Tensor, g: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and the norms."""
    wide = v.to(norm_dtype(v))
    norms = _channel_sums(wide * wide, dim).sqrt()
    return (wide * (g / norms)).to(v.dtype).contiguous(), norms.contiguous()


def backward(
    grad: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    norms: torch.Tensor,
    dim: int,
    grad_norms: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of `v` and `g`."""
    grad, direction = grad.to(norms.dtype), v.to(norms.dtype) / norms
    grad_g = _channel_sums(grad * direction, dim)
    grad_v = (grad - direction * grad_g) * (g / norms)
    if grad_norms is not None:
        grad_v = grad_v + direction * grad_norms
    return grad_v.to(v.dtype).contiguous(), grad_g.to(g.dtype).contiguous()
