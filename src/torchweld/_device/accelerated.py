"""The operators that keep their data in the layout and precision that suit the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._fused.compute import ConvGeometry
from .configure import Entry
from .foresight import foresee
from .layers import host_isa, run_layer
from .memory import Held, held_by, holding, memory_of, on_device, on_host, stored
from .plain import Kernel, plain_kernel
from .switches import Mixing, mixing_now, switches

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
_IN_PLACE = [*(getattr(aten, f"{name}_").default for name in _ACTIVATIONS.split()), aten.add_.Tensor, aten.mul_.Tensor]
_INT8_NAMES = {
    aten.relu.default: "Relu",
    aten.relu_.default: "Relu_",
    aten.native_batch_norm.default: "BatchNorm",
    aten.max_pool2d_with_indices.default: "MaxPooling",
    aten.max_pool3d_with_indices.default: "MaxPooling",
    aten.avg_pool2d.default: "AvgPool2d",
    aten._adaptive_avg_pool2d.default: "AdaptiveAvgPool2d",
}


def _tensors(args: Sequence[Any]) -> list[Tensor]:
    return [leaf for arg in args for leaf in (arg if isinstance(arg, list) else [arg]) if isinstance(leaf, Tensor)]


def _are_float32(tensors: Sequence[Tensor]) -> bool:
    return all((tensor.dtype == _F32 or not tensor.dim()) and tensor.numel() for tensor in tensors)


def _real(value: Any, read: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list):
        return [_real(item, read) for item in value]
    return read(value) if isinstance(value, Tensor) else value


def _in_any_layout(tensor: Tensor) -> Tensor:
    held = held_by(tensor)
    return held.real() if held else on_host(tensor)


def _as_bf16(tensor: Tensor) -> Tensor:
    """Rounded, but computed on in fp32, which is quick on every CPU."""
    return _in_any_layout(tensor).to(_BF16).float()


def _int8_name(op: Any, args: Sequence[Any]) -> str | None:
    if op is aten.mean.dim:  # torch's adaptive pooling to one pixel
        return "AdaptiveAvgPool2d" if args[0].dim() == 4 and args[1:] == ([-1, -2], True) else None
    return _INT8_NAMES.get(op)


def _precision(mixing: Mixing, name: str | None, x: Tensor) -> torch.dtype | Entry:
    """Steps past the operator's entry, if it has one."""
    if mixing.cursor and name and not mixing.cursor.calibrates:
        entry, held = mixing.cursor.next_entry(name), stored(x)
        # A byte cannot be NaN, so such values go on in fp32.
        return entry if entry.quantized and (held.scale or held.tensor.isfinite().all()) else _F32
    return _BF16 if mixing.dtype == _BF16 else _F32


def _observe(mixing: Mixing, name: str | None, source: Tensor, result: Tensor) -> None:
    if mixing.cursor and name and mixing.cursor.calibrates:
        mixing.cursor.observe(name, source, result)


def _narrowed(real: Tensor, precision: torch.dtype | Entry) -> Held:
    return (
        Held.quantized(real, precision.outputs_scale[0]) if isinstance(precision, Entry) else Held(real.to(precision))
    )


def _is_updating_weights(mixing: Mixing) -> bool:
    """In training, arithmetic without gradients is the optimizer's, which works on the fp32 master weights."""
    return mixing.train and not torch.is_grad_enabled()


def _operator(op: Any) -> Kernel:
    plain, any_layout = plain_kernel(op), op in _ANY_LAYOUT

    def kernel(*args: Any, **kwargs: Any) -> Any:
        mixing, tensors = mixing_now(), _tensors(args)
        mixes = mixing.dtype is not None and not _is_updating_weights(mixing)
        if not (mixes or (any_layout and switches.auto_dnnl and any(map(held_by, tensors)))) or not _are_float32(
            tensors
        ):
            return plain(*args, **kwargs)
        reported = foresee(op, args, kwargs)
        if not reported or reported[0].dtype != _F32 or not reported[0].shape:
            return plain(*args, **kwargs)
        name = _int8_name(op, args)
        precision = _precision(mixing, name, tensors[0]) if mixes else _F32
        if op is aten.native_batch_norm.default and args[5]:
            # A batch's statistics come from the CPU's kernel on the reported layout, and update the running ones.
            first, *others = (on_host(tensor) for tensor in plain(*args, **kwargs))
        else:
            read = _as_bf16 if op in _PRODUCTS and precision == _BF16 else _in_any_layout
            results = op(*[_real(arg, read) for arg in args], **kwargs)
            first, *others = results if isinstance(results, tuple) else [results]
        if mixing.cursor:
            _observe(mixing, name, _in_any_layout(tensors[0]), first)
        result = holding(_narrowed(first, precision), reported[0].strides)
        rest = [on_device(_laid_out(other, geometry.strides)) for other, geometry in zip(others, reported[1:])]
        return (result, *rest) if rest else result

    return kernel


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _in_place(op: Any) -> Kernel:
    """A tensor keeps the precision that it is stored in, so the caller's own are never rounded."""
    plain = plain_kernel(op)

    def kernel(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        mixing, others, held = mixing_now(), _tensors(args), held_by(target) if switches.auto_dnnl else None
        name = _int8_name(op, args) if target.dtype == _F32 and target.numel() else None
        precision = _precision(mixing, name, target)
        before = _in_any_layout(target).clone() if name and mixing.cursor and mixing.cursor.calibrates else None
        memory = held and memory_of(target)
        aliased = any(not other.is_cpu and memory_of(other) is memory for other in others)
        if memory and held is memory.held and held and not aliased and _are_float32(others):
            real = op(held.real(), *[_real(arg, _in_any_layout) for arg in args], **kwargs)
            stays = (
                precision if held.scale and isinstance(precision, Entry) else _F32 if held.scale else held.tensor.dtype
            )
            memory.hold(_narrowed(real, stays), memory.reported_strides)
        else:
            plain(target, *args, **kwargs)
        if before is not None:
            _observe(mixing, name, before, _in_any_layout(target))
        return target

    return kernel


def _layer(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, reported: Any, relu: bool = False
) -> Tensor:
    mixing = mixing_now()
    held = run_layer(x, weight, bias, geometry, reported.shape, _precision(mixing, name, x), relu)
    if mixing.cursor:
        _observe(mixing, name, _in_any_layout(x), held.tensor)
    return holding(held, reported.strides)


def _convolution(*args: Any) -> Tensor:
    op = aten._convolution.default
    x, weight, bias, stride, padding, dilation, transposed, extra, groups, *_ = args
    usable = switches.auto_dnnl and host_isa() and _are_float32(_tensors(args)) and 3 <= x.dim() <= 5
    reported = foresee(op, args, {}) if usable else None
    if not reported or 0 in reported[0].shape:
        return plain_kernel(op)(*args)
    stride, padding, dilation, extra = (
        tuple(each) * (x.dim() - 2) if len(each) == 1 else tuple(each) for each in (stride, padding, dilation, extra)
    )
    after = tuple(amount - more for amount, more in zip(padding, extra)) if transposed else padding
    return _layer(
        "Convolution", x, weight, bias, ConvGeometry(stride, dilation, padding, after, groups, transposed), reported[0]
    )


def _linear_or(general: Kernel, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A linear layer arrives as a product with its weight transposed. In fp32 the CPU's own kernel serves."""
    *bias, x, matrix = args
    is_linear = (
        matrix.dim() == 2 and matrix.stride(0) == 1 and not kwargs and all(b.shape == matrix.shape[1:] for b in bias)
    )
    mixing = mixing_now()
    usable = is_linear and mixing.dtype and not _is_updating_weights(mixing) and host_isa() and _are_float32(args)
    reported = foresee(op, args, {}) if usable else None
    if not reported:
        return general(*args, **kwargs)
    return _layer("Linear", x, matrix.t(), bias[0] if bias else None, None, reported[0])


def linear_relu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One kernel for both. It takes no gradient."""
    usable = switches.auto_dnnl and host_isa() and _are_float32(_tensors([x, weight, bias])) and x.dim() <= 5
    reported = foresee(aten.linear.default, (x, weight, bias), {}) if usable else None
    if not reported:
        return torch.relu(torch.nn.functional.linear(x, weight, bias))
    return _layer("LinearFuseEltwise", x, weight, bias, None, reported[0], relu=True)


def _clone(x: Tensor, **kwargs: Any) -> Tensor:
    held = held_by(x) if switches.auto_dnnl else None
    reported = foresee(aten.clone.default, (x,), kwargs) if held else None
    if not held or not reported:
        return plain_kernel(aten.clone.default)(x, **kwargs)
    return holding(held._replace(tensor=held.tensor.clone()), reported[0].strides)


def kernels() -> dict[Any, Kernel]:
    table = {op: _operator(op) for op in (*_ANY_LAYOUT, *_ROW_MAJOR, *_PRODUCTS)}
    table |= {op: partial(_linear_or, table[op], op) for op in (aten.mm.default, aten.addmm.default)}
    table |= {op: _in_place(op) for op in _IN_PLACE}
    return table | {aten._convolution.default: _convolution, aten.clone.default: _clone}
