"""The steps of an fp32 convolutional net, with the least Python. Between large kernels it runs from cold caches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._frontend.python_runs import is_transformed
from .memory import CPU, Held, borrowed, memory_of, on_device
from .operators import AUTOGRAD_KEY, BACKEND_KEY
from .plain import Kernel
from .switches import switches

aten = torch.ops.aten
_F32 = torch.float32


def _whole(value: Any) -> Tensor | None:
    """The held fp32 values of a contiguous tensor that is all of its memory."""
    if not isinstance(value, Tensor) or value.is_cpu:
        return None
    memory = memory_of(value)
    if memory.held is None:
        return None
    whole = memory.held.tensor
    is_whole = value.shape == whole.shape and value.stride() == memory.reported_strides and value.is_contiguous()
    return whole if is_whole and whole.dtype == value.dtype == _F32 and not value.is_neg() else None


def _held_like(x: Tensor, values: Tensor) -> Tensor:
    strides = x.stride()
    result = on_device(torch.empty_strided(values.shape, strides, dtype=_F32, device=CPU))
    memory_of(result).hold(Held(values), strides)
    return result


def elementwise(op: Any, general: Kernel, plain: Kernel) -> Kernel:
    """For an activation, or for arithmetic on two held tensors of one shape."""
    call, in_place, is_binary = op._op, op._schema.is_mutable, op._overloadname == "Tensor"

    def kernel(x: Any, *rest: Any, **kwargs: Any) -> Tensor:
        if switches.mixing.dtype is not None:
            return general(x, *rest, **kwargs)
        try:  # every tiny operator passes here, so it calls no helper
            is_held = x.untyped_storage()._memory.held or (is_binary and rest[0].untyped_storage()._memory.held)
        except AttributeError:  # a number or a CPU tensor
            is_held = _is_held(x) or (is_binary and _is_held(rest[0]))
        if not is_held or not switches.auto_dnnl:
            return plain(x, *rest, **kwargs)
        whole, other = _whole(x), _whole(rest[0]) if is_binary else None
        if whole is None or (is_binary and (other is None or other.shape != whole.shape)):
            return general(x, *rest, **kwargs)
        values = call(whole, *([other] if is_binary else rest), **kwargs)
        if not in_place:
            return _held_like(x, values)
        memory = memory_of(x)
        memory.hold(Held(values), memory.reported_strides)
        return x

    return kernel


def _is_held(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and memory_of(value).held is not None


def _batch_norm(x: Tensor, *rest: Any) -> Tensor:
    """In eval mode and without gradients, it spares the three empty tensors that the composite operator makes."""
    training, momentum, eps = rest[4:7]
    usable = not (training or torch.is_grad_enabled() or switches.mixing.dtype) and switches.auto_dnnl
    whole = _whole(x) if usable and type(x) is Tensor and not is_transformed() else None
    if whole is None:
        return aten.batch_norm.default.decompose(x, *rest)
    weight, bias, mean, variance = (None if tensor is None else borrowed(tensor) for tensor in rest[:4])
    return _held_like(x, torch.batch_norm(whole, weight, bias, mean, variance, False, momentum, eps, False))


def register(library: torch.library.Library) -> None:
    for key in (AUTOGRAD_KEY, BACKEND_KEY):
        library.impl(aten.batch_norm.default, _batch_norm, key)
