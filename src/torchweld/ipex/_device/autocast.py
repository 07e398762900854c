"""`torch.autocast("dpcpp")` casts what the CPU's autocast casts. The CPU's own leaves device tensors alone."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .memory import NAME
from .operators import BACKEND_KEY, Kernel, Operator, with_kernel_for

_KEY = f"Autocast{BACKEND_KEY}"
_LOWERED = {
    *("conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("_convolution", "mm", "bmm", "addmm", "addbmm", "baddbmm", "matmul", "linear", "linalg_vecdot", "prelu"),
    *("scaled_dot_product_attention", "_native_multi_head_attention", "mkldnn_rnn_layer"),
}
_PROMOTING = {"cat", "stack"}
_is_any_enabled = _torch.is_any_autocast_enabled


def _without(key: str) -> AbstractContextManager[None]:
    return _torch.ExcludeDispatchKeys(torch.DispatchKeySet(getattr(torch.DispatchKey, key)))


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return value.to(dtype) if is_eligible else value


def _casting(op: Operator, lowers: bool) -> Kernel:
    def kernel(*args: object, **kwargs: object) -> Any:
        dtype = torch.get_autocast_dtype(NAME) if lowers else torch.float32
        with _without(_KEY):
            return op(*[_cast(arg, dtype) for arg in args], **{k: _cast(v, dtype) for k, v in kwargs.items()})

    return kernel


def uncast(kernel: Kernel) -> Kernel:
    """Kernels compute on CPU tensors, which the CPU's autocast would otherwise catch."""

    def shielded(*args: object, **kwargs: object) -> Any:
        if not _is_any_enabled():
            return kernel(*args, **kwargs)
        with _without("AutocastCPU"):
            return kernel(*args, **kwargs)

    return shielded


def register(operators: torch.library.Library, fallbacks: torch.library.Library) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, _KEY)
    for op in with_kernel_for("AutocastCPU"):
        if (name := op.overloadpacket.__name__) not in _PROMOTING:
            operators.impl(op, _casting(op, name in _LOWERED), _KEY)
