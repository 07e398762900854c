"""Calls the CPU kernels without the dispatcher, when nothing there has a say. That is most of a call's fixed cost."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._frontend.python_runs import is_transformed
from . import cpu, operators

_keys_of = _torch.dispatch_keys_of
_CPU, _AUTOCAST, _COUNTED, _AUTOGRAD = (
    torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    for key in ("CPU", "AutocastCPU", "ADInplaceOrView", "AutogradCPU")
)
_ORDINARY = {(_CPU | _AUTOCAST).raw_repr(), (_CPU | _AUTOCAST | _COUNTED | _AUTOGRAD).raw_repr()}


def applies(*tensors: Tensor) -> bool:
    """Whether these are dense CPU tensors, with no compiler, transform, mode or subclass to show the operator to."""
    if torch.compiler.is_compiling() or is_transformed() or torch.overrides.has_torch_function(tensors):
        return False
    return all(_keys_of(tensor).raw_repr() in _ORDINARY for tensor in tensors)


def _backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return (cpu.backward if applies(grad, v, g, norms) else operators.backward)(grad, v, g, norms, dim)


class _FusedWeightNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        results = cpu.forward(v, g, dim)
        operators.save(ctx, (v, g, dim), results)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_norms: Tensor | None) -> tuple[Tensor | None, ...]:
        return operators.differentiate(ctx, grad, grad_norms, _backward)


def forward(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if (v.requires_grad or g.requires_grad) and torch.is_grad_enabled():
        return _FusedWeightNorm.apply(v, g, dim)
    return cpu.forward(v, g, dim)
