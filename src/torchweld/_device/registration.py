"""Makes the device known to torch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from .._capture import adapters
from . import accelerated, mixed_devices
from .memory import NAME, device_storage, memory_of_storage, on_device, on_host, set_geometry, with_cpu_kernel
from .plain import Kernel, plain_kernel
from .switches import switches

aten = torch.ops.aten
_KEY = "PrivateUse1"
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

# These touch no values, so held data stays held.
_GEOMETRY_ONLY = (
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Tensor, aten.is_set_to.default),
)
# Composite operators that the CPU has kernels for. Not `convolution`: a tracer would bake its result in.
_WHOLE = {"aten::convolution_backward", "aten::native_layer_norm", "aten::native_group_norm"}


class _Module(_DummyBackendModule):
    """`torch.dpcpp`"""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None) -> None:
        torch.set_rng_state(state)

    def synchronize(self, device: Any = None) -> None:
        """Every operator has finished when it returns."""

    def device(self, device: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


def _set_storage(x: Tensor, storage: UntypedStorage, offset: int = 0, size: Any = None, stride: Any = ()) -> Tensor:
    return set_geometry(x, storage, offset, (storage.nbytes() // x.element_size(),) if size is None else size, stride)


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    values = on_host(source)
    on_host(target, writes=True).copy_(values)
    return target


def _can_share_data(a: Tensor, b: Tensor) -> bool:
    """Lets `param.data = tensor` cross devices, so that `.to()` keeps tied weights tied."""
    return a.layout == b.layout == torch.strided and {a.device.type, b.device.type} <= {"cpu", NAME}


def _cpu_operators() -> Iterator[Any]:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and (
            name in _WHOLE or (_has_kernel(name, "CPU") and not _has_kernel(name, "CompositeImplicitAutograd"))
        ):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if not op.is_view:
                yield op


def _kernels() -> dict[Any, Kernel]:
    # By name, since composite kernels outrank a fallback, and a Python fallback fails under a dispatch mode.
    table = {op: plain_kernel(op) for op in _cpu_operators()} | accelerated.kernels()
    table |= {op: with_cpu_kernel(op) for op in _GEOMETRY_ONLY}
    table |= dict.fromkeys((aten.set_.source_Storage, aten.set_.source_Storage_storage_offset), _set_storage)
    return table | {
        aten._copy_from.default: _copy_from,
        aten._has_compatible_shallow_copy_type.default: _can_share_data,
    }


def _register_storages() -> None:
    """The backend has no allocator, so whatever would make a storage goes by way of the host."""
    clone = UntypedStorage.clone

    def clone_storage(storage: UntypedStorage) -> UntypedStorage:
        return (
            device_storage(memory_of_storage(storage).plain().clone())
            if storage.device.type == NAME
            else clone(storage)
        )

    UntypedStorage.clone = clone_storage  # type: ignore[method-assign, assignment]
    torch.serialization.register_package(
        5,
        lambda storage: f"{NAME}:0" if storage.device.type == NAME else None,
        lambda storage, location: device_storage(storage) if location.startswith(NAME) else None,  # type: ignore[arg-type]
    )


@functools.cache
def register() -> list[torch.library.Library]:
    """The kernels last as long as the libraries, which the cache keeps."""
    _setup_privateuseone_for_python_backend(NAME, backend_module=_Module())
    operators, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallbacks.fallback(lambda op, *args, **kwargs: plain_kernel(op)(*args, **kwargs), _KEY)
    kernels = _kernels()
    for op, kernel in kernels.items():
        operators.impl(op, kernel, _KEY)
    operators.impl("_has_compatible_shallow_copy_type", _can_share_data, f"Autograd{_KEY}")
    mixed_devices.register(operators, kernels)
    _register_storages()
    adapters.register(NAME, on_host, lambda tensor: on_device(tensor, switches.auto_dnnl))
    return [operators, fallbacks]
