"""Gradients of operators that take CPU and device tensors together. Each must arrive on its own tensor's device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .memory import CPU, device
from .operators import AUTOGRAD_KEY, BACKEND_KEY, Kernel, Operator, aten, parameters, takes_two_tensors, with_kernel_for
from .plain import as_tensor, rewrapping
from .tiny import ready_number

# These cross devices by design, or take a tensor that must stay on the CPU.
_LEFT_ALONE = aten.copy_, aten._make_dual, aten._pack_padded_sequence, aten.set_, aten._backward, aten.set_data
_LEFT_ALONE += aten.max_unpool2d, aten.max_unpool3d  # type: ignore[assignment]  # torchweld.ops has their place
_LEFT_ALONE += (aten.matmul,)  # type: ignore[assignment]  # the products that it calls move their operands
_is_grad_enabled = torch.is_grad_enabled


def _moved(value: object, target: torch.device) -> Any:
    if isinstance(value, list):
        return [_moved(item, target) for item in value]
    if not isinstance(value, Tensor) or value.is_cpu == (target is CPU) or value.layout != torch.strided:
        return value
    # A gradient that is computed from any device tensor is on the device.
    return value.to(target) if value.requires_grad or target is CPU else value


def _needs_gradient(args: Any) -> bool:
    for arg in args:
        if arg.requires_grad if isinstance(arg, Tensor) else type(arg) is list and _needs_gradient(arg):
            return True
    return False


def _takes_several_tensors(op: Operator) -> bool:
    kinds = [str(parameter.type) for parameter in parameters(op)]
    return sum(2 if kind.startswith("List[") else 1 for kind in kinds if "Tensor" in kind) > 1


def _keys_of_ordinary_calls() -> set[int]:
    """With any other key, a mode or a subclass waits below autograd."""
    names = AUTOGRAD_KEY, BACKEND_KEY, "AutogradCPU", "CPU"
    autograd, backend, cpu_autograd, cpu = (torch.DispatchKeySet(getattr(torch.DispatchKey, k)) for k in names)
    return {(autograd | backend).raw_repr(), (autograd | backend | cpu_autograd | cpu).raw_repr()}


def _with_moves(op: Operator, backend: Kernel | None, ordinary: set[int]) -> Kernel:
    boxed = torch.library.get_kernel(op, AUTOGRAD_KEY).call_boxed
    original, in_place = rewrapping(op, boxed, skipped=1), parameters(op)[0].is_write
    shortcut = None if any(parameter.alias_info for parameter in parameters(op)) else backend

    def kernel(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> Any:
        needs_gradient = False
        for arg in args:  # most calls have only device tensors, and need nothing moved
            if not isinstance(arg, Tensor) or arg.is_cpu or kwargs:
                return mixed(keys, *args, **kwargs)
            needs_gradient = needs_gradient or arg.requires_grad
        if shortcut and not (needs_gradient and torch.is_grad_enabled()) and is_ordinary(keys):
            return shortcut(*args)
        return boxed(keys, *args, **kwargs)

    def of_two(keys: torch.DispatchKeySet, x: Any, y: Any, **kwargs: Any) -> Any:
        kind = type(y)
        is_number = kind is float or kind is int
        is_usual = is_number or (isinstance(y, Tensor) and not y.is_cpu)
        if kwargs or not is_usual or not isinstance(x, Tensor) or x.is_cpu:
            return mixed(keys, x, y, **kwargs)
        records = (x.requires_grad or (not is_number and y.requires_grad)) and _is_grad_enabled()
        if shortcut and not records and is_ordinary(keys):
            return shortcut(x, y)
        if not is_number:
            return boxed(keys, x, y)
        number = ready_number(y, x.dtype) if is_ordinary(keys) else None
        return boxed(keys, x, as_tensor(y, x) if number is None else number)

    def is_ordinary(keys: torch.DispatchKeySet) -> bool:
        return keys.raw_repr() in ordinary and not _torch.is_in_forward_ad()

    def mixed(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> Any:
        if torch.is_grad_enabled() and (_needs_gradient(args) or (kwargs and _needs_gradient(kwargs.values()))):
            target = CPU if in_place and isinstance(args[0], Tensor) and args[0].is_cpu else device()
            args = tuple(_moved(arg, target) for arg in args)
            kwargs = {name: _moved(value, target) for name, value in kwargs.items()}
        elif shortcut and is_ordinary(keys):
            return shortcut(*args, **kwargs)  # saves a round trip through C++
        return original(keys, *args, **kwargs)

    return of_two if takes_two_tensors(op) else kernel


def _convolution_by(inner: Kernel) -> Kernel:
    """The flags that `_convolution` adds are cuDNN's. `torch.jit`'s tracer records only that one, so must see it."""
    op = aten._convolution.default
    return lambda *args: (op if _torch.is_jit_tracing() else inner)(*args, False, False, False, False)


def register(library: torch.library.Library, kernels: Mapping[Operator, Kernel]) -> None:
    ordinary = _keys_of_ordinary_calls()
    kernels = {**kernels, aten.convolution.default: _convolution_by(kernels[aten._convolution.default])}
    for op in with_kernel_for("Autograd"):
        is_left = op.overloadpacket in _LEFT_ALONE or op.is_view or any(p.is_out for p in parameters(op))
        if not is_left and _takes_several_tensors(op):
            library.impl(op, _with_moves(op, kernels.get(op), ordinary), AUTOGRAD_KEY, with_keyset=True)
