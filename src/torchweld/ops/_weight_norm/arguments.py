"""What weight norm accepts, and the shapes that follow from it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

WHOLE = -1  # as in torch, this is one norm of the whole tensor, not the last axis
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Axes(NamedTuple):
    """A dense tensor's sizes before, on and after the axis that is kept. Each channel has one norm."""

    outer: int
    channels: int
    inner: int

    @staticmethod
    def of(shape: torch.Size, dim: int) -> Axes:
        if dim == WHOLE or shape[dim] == 1:
            return Axes(1, 1, math.prod(shape))
        return Axes(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim:][1:]))


def integer_dim(dim: int | None) -> int:
    if dim is None:
        return WHOLE
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"weight_norm: dim must be an int or None, not {type(dim).__name__}")
    return dim


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"weight_norm: {name} must be a tensor, not {type(value).__name__}")


def norm_shape(v: torch.Tensor, dim: int | None = 0) -> torch.Size:
    """The shape of `g` and of the norms: `v`'s size on `dim` and 1 elsewhere, or `()` for `None` and -1."""
    check_is_tensor("v", v)
    dim, rank = integer_dim(dim), v.dim()
    if dim == WHOLE:
        return torch.Size()
    if not -rank <= dim < rank:
        raise IndexError(f"weight_norm: dim {dim} is out of range for v of shape {tuple(v.shape)}")
    sizes = [1] * rank
    sizes[dim] = v.shape[dim]
    return torch.Size(sizes)


def norm_dtype(v: torch.Tensor) -> torch.dtype:
    return torch.float64 if v.dtype == torch.float64 else torch.float32


def check_forward(v: torch.Tensor, g: torch.Tensor, dim: int) -> None:
    if v.dtype not in KERNEL_DTYPES and v.dtype != torch.float64:
        raise TypeError(f"weight_norm: v must be float32, float16, bfloat16 or float64, not {v.dtype}")
    _check_companion("g", g, v, norm_shape(v, dim), (v.dtype, norm_dtype(v)), dim)


def check_backward(grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int) -> None:
    check_forward(v, g, dim)
    _check_companion("grad", grad, v, v.shape, (v.dtype,), dim)
    _check_companion("norms", norms, v, g.shape, (norm_dtype(v),), dim)


def _check_companion(
    name: str, tensor: torch.Tensor, v: torch.Tensor, shape: torch.Size, dtypes: tuple[torch.dtype, ...], dim: int
) -> None:
    if tensor.shape != shape:
        meaning = "one norm of the whole tensor" if dim == WHOLE else f"dim {dim}"
        raise ValueError(
            f"weight_norm: {name} must have shape {tuple(shape)} for v of shape {tuple(v.shape)} and {meaning}, "
            f"not {tuple(tensor.shape)}"
        )
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise TypeError(f"weight_norm: {name} must be {allowed} for v of {v.dtype}, not {tensor.dtype}")
    if tensor.device != v.device:
        raise ValueError(f"weight_norm: v is on {v.device} but {name} is on {tensor.device}")
