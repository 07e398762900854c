"""Registers `torchweld::weight_norm` and `torchweld::weight_norm_backward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import cpu, cuda, definition, elsewhere
from .arguments import check_backward, check_forward, norm_dtype

_Pair = tuple[torch.Tensor, torch.Tensor]
_IMPLEMENTATIONS = {None: elsewhere, "cpu": cpu, "cuda": cuda}


def _checked(check: Callable[..., None], function: Callable[..., _Pair]) -> Callable[..., _Pair]:
    # Inside the operator, since kernels trust the shapes and anybody can reach them through torch.ops.
    def kernel(*args: Any) -> _Pair:
        check(*args)
        return function(*args)

    return kernel


def _define(name: str, parameters: str, check: Callable[..., None], fake: Callable[..., _Pair], direction: str) -> None:
    torch.library.define(name, f"({parameters}) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.register_fake(name, _checked(check, fake))
    for device, implementation in _IMPLEMENTATIONS.items():
        torch.library.register_kernel(name, device, _checked(check, getattr(implementation, direction)))


def _fake_forward(v: torch.Tensor, g: torch.Tensor, dim: int) -> _Pair:
    return v.new_empty(v.shape), g.new_empty(g.shape, dtype=norm_dtype(v))


def _fake_backward(grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int) -> _Pair:
    return v.new_empty(v.shape), g.new_empty(g.shape)


_define("torchweld::weight_norm", "Tensor v, Tensor g, int dim", check_forward, _fake_forward, "forward")
_define(
    "torchweld::weight_norm_backward",
    "Tensor grad, Tensor v, Tensor g, Tensor norms, int dim",
    check_backward,
    _fake_backward,
    "backward",
)
forward = torch.ops.torchweld.weight_norm.default
backward = torch.ops.torchweld.weight_norm_backward.default


def save(ctx: Any, inputs: tuple[Any, ...], output: _Pair) -> None:
    v, g, ctx.dim = inputs
    ctx.save_for_backward(v, g, output[1])
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any, grad: torch.Tensor | None, grad_norms: torch.Tensor | None, fused: Callable[..., _Pair] = backward
) -> tuple[torch.Tensor | None, ...]:
    v, g, norms = ctx.saved_tensors
    grad = torch.zeros_like(v) if grad is None else grad
    # Grad mode is on here under create_graph, which needs a backward that autograd can see through.
    if grad_norms is not None or torch.is_grad_enabled():
        return *definition.backward(grad, v, g, norms, ctx.dim, grad_norms), None
    return *fused(grad, v, g, norms, ctx.dim), None


torch.library.register_autograd(forward, differentiate, setup_context=save)
