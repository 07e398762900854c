"""Questions about an operator's arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .memory import memory_of


def any_internal(args: Sequence[object]) -> bool:
    for arg in args:
        if isinstance(arg, Tensor):
            if not arg.is_cpu and memory_of(arg).is_internal:
                return True
        elif type(arg) is list and any_internal(arg):
            return True
    return False


def tensors_in(args: Sequence[object]) -> list[Tensor]:
    return [leaf for arg in args for leaf in (arg if isinstance(arg, list) else [arg]) if isinstance(leaf, Tensor)]


def are_float32(tensors: Sequence[Tensor]) -> bool:
    """And none is empty. One with no axes counts as a number."""
    return all((tensor.dtype == torch.float32 or not tensor.dim()) and tensor.numel() for tensor in tensors)
