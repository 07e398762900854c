"""The switches, which hold for the whole process, and the questions about how a tensor is stored."""

from __future__ import annotations

import torch as _torch

from ._amp.switches import switches as _switches
from ._device import memory as _memory
from ._device import modules as _modules


def enable_auto_dnnl(flag: bool = True) -> None:
    _switches.auto_dnnl = bool(flag)


def disable_auto_dnnl() -> None:
    enable_auto_dnnl(False)


def get_auto_dnnl() -> bool:
    return _switches.auto_dnnl


def enable_jit_opt() -> None:
    _switches.jit_opt = True


def disable_jit_opt() -> None:
    _switches.jit_opt = False


def get_jit_opt() -> bool:
    return _switches.jit_opt


def enable_mix_bf16_fp32() -> None:
    _switches.mixing = _switches.mixing._replace(dtype=_torch.bfloat16, cursor=None)


def disable_mix_bf16_fp32() -> None:
    if get_mix_bf16_fp32():
        _switches.mixing = _switches.mixing._replace(dtype=None)


def get_mix_bf16_fp32() -> bool:
    return _switches.mixing.dtype == _torch.bfloat16


def set_execution_mode(train: bool) -> None:
    _switches.mixing = _switches.mixing._replace(train=bool(train))


def get_train() -> bool:
    return _switches.mixing.train


def _dil_memory(tensor: _torch.Tensor) -> _memory.Memory | None:
    if not isinstance(tensor, _torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    memory = _memory.memory_of(tensor) if tensor.device.type == _memory.NAME else None
    if memory:
        memory.materialize()
    return memory if memory and memory.described else None


def _stored_dtype(tensor: _torch.Tensor) -> _torch.dtype | None:
    memory = _dil_memory(tensor)
    if memory and memory.buffer:
        return _torch.int8 if memory.buffer.scale else memory.buffer.tensor.dtype
    return tensor.dtype if memory else None


def is_dil_tensor(tensor: _torch.Tensor) -> bool:
    """Whether the tensor's storage is held by the accelerated path."""
    return _dil_memory(tensor) is not None


def is_parameter_tensor(tensor: _torch.Tensor) -> bool:
    """Whether it is a parameter on the device, or shares its memory with one."""
    if not isinstance(tensor, _torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    return _modules.is_parameter(tensor)


def is_fp32_dil_tensor(tensor: _torch.Tensor) -> bool:
    return _stored_dtype(tensor) == _torch.float32


def is_bf16_dil_tensor(tensor: _torch.Tensor) -> bool:
    return _stored_dtype(tensor) == _torch.bfloat16


def is_int8_dil_tensor(tensor: _torch.Tensor) -> bool:
    return _stored_dtype(tensor) == _torch.int8


def get_dil_tensor_sizes(tensor: _torch.Tensor) -> list[int]:
    """Of the stored buffer, which may be more than this view of it."""
    memory = _dil_memory(tensor)
    return list(memory.described[0]) if memory and memory.described else []


def get_dil_tensor_strides(tensor: _torch.Tensor) -> list[int]:
    memory = _dil_memory(tensor)
    return list(memory.described[1]) if memory and memory.described else []
