"""The function that users call."""

from __future__ import annotations

from typing import Literal, overload

import torch
from torch.autograd.forward_ad import unpack_dual

from ... import _torch
from . import definition, direct, operators
from .arguments import check_forward, check_is_tensor, integer_dim


def _is_transformed(v: torch.Tensor, g: torch.Tensor) -> bool:
    """Whether `torch.func` or forward-mode AD is at work. A `torch.library` gradient serves neither."""
    if _torch.are_transforms_active():
        return True
    return unpack_dual(v).tangent is not None or unpack_dual(g).tangent is not None


@overload
def weight_norm(
    v: torch.Tensor, g: torch.Tensor, dim: int | None = 0, return_norms: Literal[False] = False
) -> torch.Tensor: ...
@overload
def weight_norm(
    v: torch.Tensor, g: torch.Tensor, dim: int | None = 0, *, return_norms: Literal[True]
) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def weight_norm(
    v: torch.Tensor, g: torch.Tensor, dim: int | None = 0, return_norms: bool = False
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]: ...
def weight_norm(
    v: torch.Tensor, g: torch.Tensor, dim: int | None = 0, return_norms: bool = False
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`v * g / norms`, with each norm taken over every axis but `dim`.

    As in torch, `None` and -1 both mean one norm of the whole tensor. `g` has the shape `norm_shape(v, dim)`, and
    `v`'s dtype or that of the norms. These are float32, or float64 for float64; `return_norms` gives them too.
    """
    check_is_tensor("v", v)
    check_is_tensor("g", g)
    dim = integer_dim(dim)
    if direct.applies(v, g):
        weight, norms = direct.forward(v, g, dim)
    elif _is_transformed(v, g):
        check_forward(v, g, dim)
        weight, norms = definition.forward(v, g, dim)
    else:
        weight, norms = operators.forward(v, g, dim)
    return (weight, norms) if return_norms else weight
