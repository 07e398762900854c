"""The operators that keep their data in the layout and precision that suit the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._amp.configure import CalibrationEntry
from .._amp.switches import mixing_now, switches
from . import layers
from .deferred import with_joining
from .inference import infer_output
from .memory import (
    InternalBuffer,
    buffer_of,
    from_buffer,
    in_any_layout,
    materialize_all,
    memory_of,
    on_device,
    on_host,
)
from .operands import any_internal, are_float32, tensors_in
from .operators import Kernel, Operator
from .plain import plain_kernel
from .precision import (
    Precision,
    int8_name,
    is_observed,
    is_updating_weights,
    keeps_float32,
    narrowed,
    observe,
    precision_of,
)

aten = torch.ops.aten
_F32, _BF16 = torch.float32, torch.bfloat16

_ACTIVATIONS = "relu sigmoid tanh gelu silu hardtanh elu leaky_relu hardswish hardsigmoid"
# In any layout, these give the CPU's values.
_ANY_LAYOUT = [
    *(getattr(aten, name).default for name in _ACTIVATIONS.split()),
    *(aten.add.Tensor, aten.mul.Tensor, aten.cat.default, aten.mean.dim, aten.native_batch_norm.default),
    *(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default),
    *(aten.avg_pool2d.default, aten.avg_pool3d.default),
    *(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default),
    *(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default),
]
_ROW_MAJOR = [aten.native_layer_norm.default, aten._softmax.default, aten._log_softmax.default]
_PRODUCTS = [aten.mm.default, aten.bmm.default, aten.addmm.default, aten.addbmm.default, aten.baddbmm.default]
_UPDATES = [aten.add_.Tensor, aten.mul_.Tensor]
_IN_PLACE = [*(getattr(aten, f"{name}_").default for name in _ACTIVATIONS.split()), *_UPDATES]
_OPTIMIZERS_USE = [aten.add.Tensor, aten.mul.Tensor, aten.cat.default, aten.mean.dim, *_PRODUCTS]


def _real(value: object, read: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list):
        return [_real(item, read) for item in value]
    return read(value) if isinstance(value, Tensor) else value


def _as_bf16(tensor: Tensor) -> Tensor:
    """Rounded, but computed on in fp32, which is quick on every CPU."""
    return in_any_layout(tensor).to(_BF16).float()


def _contiguous(tensor: Tensor) -> Tensor:
    return in_any_layout(tensor).contiguous()


def _operator(op: Operator) -> Kernel:
    plain, any_layout, optimizers_use = plain_kernel(op), op in _ANY_LAYOUT, op in _OPTIMIZERS_USE
    is_product, is_3d = op in _PRODUCTS, "pool3d" in op.__name__
    is_norm = op in (aten.native_batch_norm.default, aten.native_layer_norm.default)  # whose weights stay in fp32

    def kernel(*args: object, **kwargs: object) -> Any:
        if switches.mixing.dtype is None and not (any_layout and any_internal(args)):
            return plain(*args, **kwargs)
        mixing, tensors = mixing_now(), tensors_in(args)
        mixes = mixing.dtype is not None and not (optimizers_use and is_updating_weights(mixing))
        mixes = mixes and (is_product or not keeps_float32(mixing, tensors[:1] if is_norm else tensors))
        usable = mixes or (any_layout and switches.auto_dnnl)
        reported = infer_output(op, args, kwargs) if usable and are_float32(tensors) else None
        if not reported or reported[0].dtype != _F32 or not reported[0].shape:
            return plain(*args, **kwargs)
        name = int8_name(op, args)
        precision = precision_of(mixing, name, tensors[0]) if mixes else _F32
        read = _as_bf16 if is_product and precision == _BF16 else in_any_layout
        read = _contiguous if is_3d and tensors[0].dim() == 4 else read  # ATen refuses this one channels-last
        results = op(*[_real(arg, read) for arg in args], **kwargs)
        first, *others = results if isinstance(results, tuple) else [results]
        observe(mixing, name, tensors[0], first)
        result = from_buffer(narrowed(first, precision), reported[0].strides)
        rest = [on_device(_laid_out(other, each.strides), True) for other, each in zip(others, reported[1:])]
        return (result, *rest) if rest else result

    return kernel


def _batch_norm(with_running_statistics: Kernel) -> Kernel:
    """A batch's own statistics come from the CPU's kernel on the reported layout, to be the CPU's to the bit."""
    op = aten.native_batch_norm.default
    plain = plain_kernel(op)

    def kernel(x: Tensor, *rest: object) -> Any:
        if not rest[4]:
            return with_running_statistics(x, *rest)
        result, *statistics = plain(x, *rest)
        mixing, name = mixing_now(), int8_name(op, (x, *rest))
        if mixing.dtype is not None and are_float32(tensors_in((x, *rest))) and not keeps_float32(mixing, [x]):
            precision, real = precision_of(mixing, name, x), on_host(result)
            observe(mixing, name, x, real)
            result = from_buffer(narrowed(real, precision), real.stride())
        return result, *statistics

    return kernel


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _update_buffer(
    op: Operator,
    target: Tensor,
    buffer: InternalBuffer,
    precision: Precision,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> None:
    """`buffer` is the target's part of its memory's."""
    materialize_all()
    memory = memory_of(target)
    whole = memory.buffer
    assert whole
    real = part = whole.real()
    if buffer is not whole:
        offset = real.storage_offset() + buffer.tensor.storage_offset() - whole.tensor.storage_offset()
        part = real.as_strided(buffer.tensor.shape, buffer.tensor.stride(), offset)
    op(part, *args, **kwargs)
    # What is stored in fp32 may be the caller's own, and a scale suits only the values that it was measured on.
    stays_narrow = (
        part.numel() == real.numel() if isinstance(precision, CalibrationEntry) else whole.tensor.dtype == precision
    )
    memory.store(narrowed(real, precision if stays_narrow else _F32), memory.reported_strides)


def _in_place(op: Operator) -> Kernel:
    """A plain tensor stays in fp32, so the caller's own are never rounded."""
    plain = plain_kernel(op)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if (switches.mixing.cursor is None and not any_internal(args)) or not switches.auto_dnnl:
            return plain(*args, **kwargs)
        target, *rest = args
        if target.dtype != _F32 or not are_float32(tensors_in(args)):
            return plain(*args, **kwargs)
        mixing, name = mixing_now(), int8_name(op, args)
        stays_wide = op in _UPDATES and (is_updating_weights(mixing) or keeps_float32(mixing, tensors_in(args)))
        precision = _F32 if stays_wide else precision_of(mixing, name, target)
        before = in_any_layout(target).clone() if is_observed(mixing, name) else None
        if target.is_cpu or any(
            not other.is_cpu and memory_of(other) is memory_of(target) for other in tensors_in(rest)
        ):
            plain(*args, **kwargs)
        elif buffer := buffer_of(target):
            _update_buffer(op, target, buffer, precision, _real(rest, in_any_layout), kwargs)
        else:
            op(on_host(target, writes=True), *_real(rest, in_any_layout), **kwargs)
        if before is not None:
            observe(mixing, name, before, in_any_layout(target))
        return target

    return kernel


def _clone(x: Tensor, **kwargs: object) -> Tensor:
    buffer = buffer_of(x) if switches.auto_dnnl else None
    reported = infer_output(aten.clone.default, (x,), kwargs) if buffer else None
    if not buffer or not reported:
        return plain_kernel(aten.clone.default)(x, **kwargs)
    return from_buffer(buffer._replace(tensor=buffer.tensor.clone()), reported[0].strides)


def kernels() -> dict[Operator, Kernel]:
    table = {op: _operator(op) for op in (*_ANY_LAYOUT, *_ROW_MAJOR, *_PRODUCTS)}
    table |= {op: layers.linear_or(table[op], op) for op in (aten.mm.default, aten.addmm.default)}
    table[aten.native_batch_norm.default] = _batch_norm(table[aten.native_batch_norm.default])
    table |= {op: _in_place(op) for op in _IN_PLACE}
    table = {op: with_joining(op, kernel) for op, kernel in table.items()}
    return table | layers.kernels() | {aten.clone.default: _clone}
