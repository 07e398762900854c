"""Makes the device known to torch."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from ..._capture import adapters
from .._amp.switches import switches
from . import (
    accelerated,
    autocast,
    backend,
    composites,
    deferred,
    equality,
    inductor,
    mixed_devices,
    modules,
    storages,
    tiny,
    transforms,
)
from .memory import CPU, NAME, borrowed, is_ours, memory_of, on_device, on_host, with_cpu_kernel
from .operators import AUTOGRAD_KEY, BACKEND_KEY, Kernel, Operator, aten, has_kernel, with_kernel_for
from .plain import as_tensor, plain_kernel, up

# These touch no values, so an internal buffer stays as it is.
_GEOMETRY_ONLY = (
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Tensor, aten.is_set_to.default),
)
# Composite operators that the CPU has kernels for. Not `convolution`: a tracer would bake its result in.
_WHOLE = aten.native_layer_norm.default, aten.native_group_norm.default
# A sparse, nested or quantized CPU tensor together with a device tensor arrives at these.
_OTHER_KINDS = "Sparse", "SparseCsr", "NestedTensor", "Quantized"
_libraries: list[torch.library.Library] = []  # the kernels last as long as these
_activating = threading.RLock()


def _copy_from(source: Any, target: Tensor, non_blocking: bool = False) -> Tensor:
    values = borrowed(source) if isinstance(source, Tensor) else as_tensor(source, target)
    on_host(target, writes=True).copy_(values)
    return target


def _to_copy(x: Any, *, device: torch.device | None = None, non_blocking: bool = False, **options: Any) -> Tensor:
    """Every copy has finished when it returns, so none needs pinned memory."""
    stays = device is None or is_ours(device)
    if not isinstance(x, Tensor):
        x = as_tensor(x, torch.empty(0, dtype=options.get("dtype") or torch.bool, device=CPU))
    result = aten._to_copy.default(x if x.is_meta else borrowed(x), device=CPU if stays else device, **options)
    return up(result, False) if stays else result


def _can_share_data(a: Tensor, b: Tensor) -> bool:
    """Lets `param.data = tensor` cross devices, so that `.to()` keeps tied weights tied."""
    return a.layout == b.layout == torch.strided and {a.device.type, b.device.type} <= {"cpu", NAME}


def _any_operator(op: Operator, *args: object, **kwargs: object) -> Any:
    return plain_kernel(op)(*args, **kwargs)


def _kernels() -> dict[Operator, Kernel]:
    # By name, since composite kernels outrank a fallback, and a Python fallback fails under a dispatch mode.
    own = [
        op for op in with_kernel_for("CPU") if not (op.is_view or has_kernel(op.name(), "CompositeImplicitAutograd"))
    ]
    computing = {op: plain_kernel(op) for op in (*own, *_WHOLE)} | accelerated.kernels()
    return {
        **{op: tiny.with_shortcut(op, autocast.uncast(kernel)) for op, kernel in computing.items()},
        **{op: with_cpu_kernel(op) for op in _GEOMETRY_ONLY},
        **storages.kernels(),
        **composites.kernels(),
        aten._copy_from.default: _copy_from,
        aten._to_copy.default: _to_copy,
        aten._efficientzerotensor.default: plain_kernel(aten.zeros.default),  # the CPU's has no memory to share
    }


def announce() -> None:
    """Gives torch the device's name. All else waits for its first use, since a 2.x program never comes to that."""
    backend.announce(activate)
    storages.announce(activate)


def activate() -> None:
    with _activating:
        if not _libraries:
            _libraries.extend((torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")))
            _register(*_libraries)


def _register(operators: torch.library.Library, fallbacks: torch.library.Library) -> None:
    backend.register()
    for kind in ("", *_OTHER_KINDS):
        fallbacks.fallback(_any_operator, kind + BACKEND_KEY)
    for kind in _OTHER_KINDS:
        operators.impl(aten._to_copy.default, _to_copy, kind + BACKEND_KEY)
    kernels = _kernels()
    for op, kernel in kernels.items():
        operators.impl(op, kernel, BACKEND_KEY)
    for key in (BACKEND_KEY, AUTOGRAD_KEY):
        operators.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
    mixed_devices.register(operators, kernels)
    composites.register(operators)
    deferred.register(operators)
    autocast.register(operators, fallbacks)
    storages.register()
    inductor.register()
    transforms.register()
    modules.register()
    equality.register()
    adapter = adapters.Adapter(
        to_host=on_host,
        from_host=lambda tensor: on_device(tensor, switches.auto_dnnl),
        stamp_of=lambda tensor: memory_of(tensor).stamp(),
        note_write=lambda tensor: memory_of(tensor).before_write(),
    )
    adapters.register(NAME, adapter)
