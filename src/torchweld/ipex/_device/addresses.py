"""`data_ptr()` gives the address of a tensor's plain values, which its caller may then read and write."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, TypedStorage, UntypedStorage

from ... import _torch
from .._amp.callers import is_library
from .memory import Memory


def _memory_of_tensor(tensor: Tensor) -> Memory | None:
    with _torch.DisableTorchFunction():
        has_storage = not tensor.is_cpu and _torch.has_storage(tensor)
        return _memory_of_storage(tensor.untyped_storage()) if has_storage else None


def _memory_of_storage(storage: UntypedStorage) -> Memory | None:
    return getattr(storage, "_memory", None)


def _exposing(original: Callable[[Any], int], find_memory: Callable[[Any], Memory | None]) -> Callable[[Any], int]:
    @functools.wraps(original)
    def address_of(owner: object) -> int:
        # torch and torchweld only compare the addresses of device tensors, and that must not cost a reorder.
        if not is_library(sys._getframe(1)) and (memory := find_memory(owner)):
            memory.before_write()
            memory.is_exposed = True
        return original(owner)

    return address_of


def register() -> None:
    finders: dict[type, Callable[[Any], Memory | None]] = {
        Tensor: _memory_of_tensor,
        UntypedStorage: _memory_of_storage,
        TypedStorage: lambda storage: _memory_of_storage(_torch.untyped_storage_of(storage)),
    }
    for owner, find_memory in finders.items():
        for name in ("data_ptr", "const_data_ptr"):
            if hasattr(owner, name):
                setattr(owner, name, _exposing(getattr(owner, name), find_memory))
