"""The drop-in for `torch.nn.utils.parametrizations.weight_norm`."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrizations

from .arguments import integer_dim, norm_shape
from .function import weight_norm

_Module = TypeVar("_Module", bound=torch.nn.Module)


class FusedWeightNorm(torch.nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, g: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return weight_norm(v, g, self.dim)

    def right_inverse(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.norm_except_dim(weight, 2, self.dim), weight

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


def apply_weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """As `torch.nn.utils.parametrizations.weight_norm`, with the same `state_dict`, on the fused operator."""
    weight, dim = getattr(module, name, None), integer_dim(dim)
    if not isinstance(weight, torch.Tensor):
        raise ValueError(f"weight_norm: {type(module).__name__} has no parameter or buffer named {name!r}")
    norm_shape(weight, dim)  # refuses a bad dim before the module is changed
    # torch makes the parameters, and the hook that loads old `weight_g` and `weight_v` checkpoints.
    parametrizations.weight_norm(module, name, dim)
    registered: Any = module.parametrizations
    registered[name][-1] = FusedWeightNorm(dim)
    # torch leaves its new containers in train mode, for which `optimize` would take the whole layer.
    registered.training = registered[name].train(module.training).training
    return module
