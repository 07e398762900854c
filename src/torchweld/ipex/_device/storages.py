"""The backend has no allocator, so whatever makes, reads or writes a device storage goes by way of the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ... import _torch
from . import addresses
from .memory import CPU, NAME, device_storage, follow_host, is_ours, memory_of_storage, set_geometry
from .operators import Kernel, Operator, aten

_READS = "__getitem__", "clone", "new", "tolist", "_write_file"
_WRITES = "__setitem__", "fill_", "copy_", "resize_", "_byteswap", "_set_from_file"


def _is_on_device(value: object) -> bool:
    return isinstance(value, UntypedStorage) and value.device.type == NAME


def _readable(value: Any) -> Any:
    return memory_of_storage(value).plain() if _is_on_device(value) else value


def _by_way_of_host(name: str) -> Any:
    original = getattr(UntypedStorage, name)

    def method(storage: UntypedStorage, *args: object, **kwargs: object) -> Any:
        args, kwargs = tuple(map(_readable, args)), {key: _readable(value) for key, value in kwargs.items()}
        if not _is_on_device(storage):
            return original(storage, *args, **kwargs)
        memory = memory_of_storage(storage)
        host = memory.before_write() if name in _WRITES else memory.plain()
        result = original(host, *args, **kwargs)
        if name == "resize_":
            follow_host(storage, host)
        if result is host:
            return storage
        if name == "__getitem__" and isinstance(result, UntypedStorage):
            raise RuntimeError(f"a {NAME} storage cannot be sliced: slice a tensor over it instead")
        return device_storage(result) if isinstance(result, UntypedStorage) else result

    return method


def _new(activate: Callable[[], object], cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> UntypedStorage:
    place = kwargs.get("device")
    if isinstance(place, int) or (place is not None and is_ours(torch.device(place))):
        is_ours(torch.device(place))
        activate()
        return device_storage(UntypedStorage(*args, **kwargs | {"device": CPU}))
    return _torch.StorageBase.__new__(cls, *args, **kwargs)


def _set_storage(
    x: Tensor, storage: UntypedStorage, offset: int = 0, size: Sequence[int] | None = None, stride: Sequence[int] = ()
) -> Tensor:
    if not _is_on_device(storage):
        raise RuntimeError(f"a {NAME} tensor cannot be set to a storage on {storage.device}")
    size = (storage.nbytes() // x.element_size(),) if size is None else size
    extent = torch.empty(0, dtype=x.dtype, device="meta").set_(UntypedStorage(device="meta"), offset, size, stride)
    if extent.numel() and extent.untyped_storage().nbytes() > storage.nbytes():
        storage.resize_(extent.untyped_storage().nbytes())
    return set_geometry(x, storage, offset, size, stride)


def kernels() -> dict[Operator, Kernel]:
    return {
        aten.set_.default: lambda x: _set_storage(x, device_storage(UntypedStorage())),
        aten.set_.source_Storage: _set_storage,
        aten.set_.source_Storage_storage_offset: _set_storage,
        aten._lazy_clone.default: torch.clone,
    }


def register() -> None:
    for name in (*_READS, *_WRITES):
        setattr(UntypedStorage, name, _by_way_of_host(name))
    addresses.register()


def announce(activate: Callable[[], object]) -> None:
    """A new storage or `torch.load` may be the device's first use. torch would crash on its missing allocator."""
    UntypedStorage.__new__ = staticmethod(functools.partial(_new, activate))  # type: ignore[method-assign, assignment]

    def restore(storage: Any, location: str) -> Any:
        if not (location.startswith(NAME) and is_ours(torch.device(location))):
            return None
        activate()
        return device_storage(storage)

    torch.serialization.register_package(5, lambda storage: f"{NAME}:0" if _is_on_device(storage) else None, restore)
