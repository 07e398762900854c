"""Gradients of operators that take CPU and device tensors together. Each must arrive on its own tensor's device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .memory import CPU, device

aten = torch.ops.aten
_KEY = "AutogradPrivateUse1"


def _moved(value: Any, target: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, target) for item in value]
    return value.to(target) if isinstance(value, Tensor) and value.requires_grad and value.device != target else value


def _takes_several_tensors(op: Any) -> bool:
    kinds = [str(parameter.type) for parameter in op._schema.arguments if not parameter.is_out]
    return sum(2 if kind.startswith("List[") else 1 for kind in kinds if "Tensor" in kind) > 1


def _with_moves(op: Any) -> Any:
    original, in_place = torch.library.get_kernel(op, _KEY), op._schema.is_mutable

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            target = CPU if in_place and isinstance(args[0], Tensor) and args[0].is_cpu else device()
            args = tuple(_moved(arg, target) for arg in args)
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def register(library: torch.library.Library, operators: Iterable[Any]) -> None:
    composites = aten.convolution.default, aten.stack.default, aten.index_put_.default, aten.index_put.default
    for op in dict.fromkeys((*operators, *composites)):
        has_out = any(parameter.is_out for parameter in op._schema.arguments)
        if (
            _takes_several_tensors(op)
            and not has_out
            and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")
        ):
            library.impl(op, _with_moves(op), _KEY, with_keyset=True)
