"""Functions that take another path on fake tensors than on real ones, where a model could tell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from .recurrent import RECURRENT

aten = torch.ops.aten


def _dropout(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A dropout that drops nothing returns its input itself, where the Python decomposition copies it."""
    given = dict(zip(("input", "p", "train"), args), **kwargs)
    x, chance, trains = given["input"], given["p"], given.get("train", given.get("training"))
    if 0 <= chance <= 1 and (not trains or chance == 0 or x.numel() == 0):
        return x
    return real(*args, **kwargs)


def _max_pool1d(real: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Without gradients, real tensors have a kernel of their own, whose result is contiguous."""
    result = real(*args, **kwargs)
    return result.contiguous() if torch.is_tensor(result) and not result.requires_grad else result


def _gather(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Asks whether the indices cover the whole batch. Later passes can then tell that each row stays in its place."""
    given = dict(zip(("input", "dim", "index"), args), **kwargs)
    x, index = given.get("input"), given.get("index")
    if torch.is_tensor(x) and torch.is_tensor(index) and x.dim() == index.dim() == 3 and given.get("dim") in (1, -2):
        bool(x.shape[0] == index.shape[0])
    return real(*args, **kwargs)


_AS_IN_EAGER: dict[object, Callable[..., Any]] = {
    **RECURRENT,
    **dict.fromkeys((torch.gather, torch.Tensor.gather), _gather),
    **dict.fromkeys((F.dropout, torch.dropout, aten.dropout, aten.dropout.default), _dropout),
    **dict.fromkeys((F.max_pool1d, torch.max_pool1d, aten.max_pool1d, aten.max_pool1d.default), _max_pool1d),
}


class EagerComposites(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if corrected := _AS_IN_EAGER.get(func):
            return corrected(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})
