"""The kernel of every operator: the CPU's, on CPU tensors over the same memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .memory import CPU, NAME, follow_host, on_device, on_host, set_geometry
from .switches import switches

Kernel = Callable[..., Any]


def check_index(device: torch.device) -> None:
    if device.index not in (None, 0):
        raise RuntimeError(f"there is no device {device}: the only one is {NAME}:0")


def _down(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, Tensor):
        return on_host(value)
    if kind is list or kind is tuple:
        return [_down(item) for item in value]
    if kind is torch.device and value.type == NAME:
        check_index(value)
        return CPU
    return value


def _up(value: Any, is_dil: bool) -> Any:
    if isinstance(value, Tensor):
        return on_device(value, is_dil)
    return type(value)([_up(item, is_dil) for item in value]) if isinstance(value, (list, tuple)) else value


def _follow(tensor: Tensor, alias: Tensor) -> None:
    """The CPU's kernel may have resized what it wrote to."""
    storage, host = tensor.untyped_storage(), alias.untyped_storage()
    if storage.data_ptr() != host.data_ptr() or storage.nbytes() != host.nbytes():
        follow_host(storage, host)
    geometry = alias.storage_offset(), alias.shape, alias.stride()
    if geometry != (tensor.storage_offset(), tensor.shape, tensor.stride()):
        set_geometry(tensor, storage, *geometry)


def _written(op: Any) -> list[tuple[int, str]]:
    # BatchNorm updates its statistics although its schema does not say so.
    hidden = ("running_mean", "running_var") if "batch_norm" in op.__name__ else ()
    parameters = enumerate(op._schema.arguments)
    return [(at, p.name) for at, p in parameters if (p.alias_info and p.alias_info.is_write) or p.name in hidden]


@functools.cache
def plain_kernel(op: Any) -> Kernel:
    written = _written(op)
    makes_dil = any(isinstance(parameter.type, torch.TensorType) for parameter in op._schema.arguments)

    def reading(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _down(value) for name, value in kwargs.items()} if kwargs else kwargs
        return _up(op(*map(_down, args), **kwargs), makes_dil and switches.auto_dnnl)

    def writing(*args: Any, **kwargs: Any) -> Any:
        aliases: dict[int, Tensor] = {}
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in written]
        targets = [
            t for each in targets for t in (each if isinstance(each, (list, tuple)) else [each]) if t is not None
        ]
        for tensor in targets:
            aliases[id(tensor)] = on_host(tensor, writes=True)

        def down(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [down(item) for item in value]
            return aliases[id(value)] if id(value) in aliases else _down(value)

        result = op(*map(down, args), **{name: down(value) for name, value in kwargs.items()})
        owners = {id(aliases[id(tensor)]): tensor for tensor in targets}
        for tensor in targets:
            if not tensor.is_cpu:
                _follow(tensor, aliases[id(tensor)])

        def up(value: Any) -> Any:
            return owners[id(value)] if id(value) in owners else _up(value, switches.auto_dnnl)

        return tuple(map(up, result)) if isinstance(result, tuple) else up(result)

    return writing if written else reading
