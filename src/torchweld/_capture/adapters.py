"""Devices whose memory is the host's. Their tensors are traced and run as CPU tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Adapter(NamedTuple):
    to_host: Callable[[Tensor], Tensor]  # these two give a tensor over the same memory
    from_host: Callable[[Tensor], Tensor]
    stamp_of: Callable[[Tensor], object]
    note_write: Callable[[Tensor], object]


_adapters: dict[str, Adapter] = {}


def register(device_type: str, adapter: Adapter) -> None:
    _adapters[device_type] = adapter


def is_adapted(device: torch.device) -> bool:
    return device.type in _adapters


def is_in_host_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu or is_adapted(tensor.device)


def to_host(value: object) -> Any:
    return _adapters[value.device.type].to_host(value) if isinstance(value, Tensor) and not value.is_cpu else value


def from_host(tensor: Tensor, device_type: str) -> Tensor:
    return tensor if device_type == "cpu" else _adapters[device_type].from_host(tensor)


def stamp_of(tensor: Tensor) -> object:
    """The same object until the tensor is written."""
    return _adapters[tensor.device.type].stamp_of(tensor)


def note_write(tensor: Tensor) -> None:
    _adapters[tensor.device.type].note_write(tensor)
