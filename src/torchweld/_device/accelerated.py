"""The operators that keep their data in the layout and precision that suit the kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._fused.compute import ConvGeometry
from . import shortcuts
from .configure import Entry
from .foresight import foresee
from .layers import host_isa, plan_layer, serves_one_call
from .memory import Held, borrowed, held_by, holding, memory_of, on_device, on_host
from .plain import Kernel, plain_kernel
from .precision import int8_name, is_observed, is_updating_weights, narrowed, observe, precision_of
from .switches import mixing_now, switches

aten = torch.ops.aten
_F32, _BF16 = torch.float32, torch.bfloat16

_MOST_REMEMBERED = 16  # kinds of call, for each weight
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


def _any_held(args: Sequence[Any]) -> bool:
    for arg in args:
        if isinstance(arg, Tensor):
            if not arg.is_cpu and memory_of(arg).held is not None:
                return True
        elif type(arg) is list and _any_held(arg):
            return True
    return False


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
    return held.real() if held else borrowed(tensor)


def _as_bf16(tensor: Tensor) -> Tensor:
    """Rounded, but computed on in fp32, which is quick on every CPU."""
    return _in_any_layout(tensor).to(_BF16).float()


def _contiguous(tensor: Tensor) -> Tensor:
    return _in_any_layout(tensor).contiguous()


def _operator(op: Any) -> Kernel:
    plain, any_layout, optimizers_use = plain_kernel(op), op in _ANY_LAYOUT, op in _OPTIMIZERS_USE
    is_norm, is_product, is_3d = op is aten.native_batch_norm.default, op in _PRODUCTS, "pool3d" in op.__name__

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if switches.mixing.dtype is None and not (any_layout and _any_held(args)):
            return plain(*args, **kwargs)
        mixing, tensors = mixing_now(), _tensors(args)
        mixes = mixing.dtype is not None and not (optimizers_use and is_updating_weights(mixing))
        takes_statistics = is_norm and args[5]
        usable = mixes or (any_layout and switches.auto_dnnl and not takes_statistics)
        reported = foresee(op, args, kwargs) if usable and _are_float32(tensors) else None
        if not reported or reported[0].dtype != _F32 or not reported[0].shape:
            return plain(*args, **kwargs)
        name = int8_name(op, args)
        precision = precision_of(mixing, name, tensors[0]) if mixes else _F32
        if takes_statistics:  # which come from the CPU's kernel on the reported layout, and update the running ones
            first, *others = (on_host(tensor) for tensor in plain(*args, **kwargs))
        else:
            read = _as_bf16 if is_product and precision == _BF16 else _in_any_layout
            read = _contiguous if is_3d and tensors[0].dim() == 4 else read  # ATen refuses this one channels-last
            results = op(*[_real(arg, read) for arg in args], **kwargs)
            first, *others = results if isinstance(results, tuple) else [results]
        observe(mixing, name, tensors[0], first)
        result = holding(narrowed(first, precision), reported[0].strides)
        rest = [on_device(_laid_out(other, each.strides), True) for other, each in zip(others, reported[1:])]
        return (result, *rest) if rest else result

    return kernel


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _update_held(op: Any, target: Tensor, held: Held, precision: Any, args: Sequence[Any], kwargs: Any) -> None:
    """`held` is the target's part of what its memory holds."""
    memory = memory_of(target)
    whole = memory.held
    assert whole
    real = part = whole.real()
    if held is not whole:
        offset = real.storage_offset() + held.tensor.storage_offset() - whole.tensor.storage_offset()
        part = real.as_strided(held.tensor.shape, held.tensor.stride(), offset)
    op(part, *args, **kwargs)
    # What is stored in fp32 may be the caller's own, and a scale suits only the values that it was measured on.
    stays_narrow = part.numel() == real.numel() if isinstance(precision, Entry) else whole.tensor.dtype == precision
    memory.hold(narrowed(real, precision if stays_narrow else _F32), memory.reported_strides)


def _in_place(op: Any) -> Kernel:
    """A plain tensor stays in fp32, so the caller's own are never rounded."""
    plain = plain_kernel(op)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if (switches.mixing.cursor is None and not _any_held(args)) or not switches.auto_dnnl:
            return plain(*args, **kwargs)
        target, *rest = args
        if target.dtype != _F32 or not _are_float32(_tensors(args)):
            return plain(*args, **kwargs)
        mixing, name = mixing_now(), int8_name(op, args)
        precision = _F32 if op in _UPDATES and is_updating_weights(mixing) else precision_of(mixing, name, target)
        before = _in_any_layout(target).clone() if is_observed(mixing, name) else None
        if target.is_cpu or any(not other.is_cpu and memory_of(other) is memory_of(target) for other in _tensors(rest)):
            plain(*args, **kwargs)
        elif held := held_by(target):
            _update_held(op, target, held, precision, _real(rest, _in_any_layout), kwargs)
        else:
            op(on_host(target, writes=True), *_real(rest, _in_any_layout), **kwargs)
        if before is not None:
            observe(mixing, name, before, _in_any_layout(target))
        return target

    return kernel


def _layer(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, reported: Any, relu: bool = False
) -> Tensor:
    mixing = mixing_now()
    precision = precision_of(mixing, name, x)
    plan, tensors = plan_layer(x, weight, bias, geometry, reported.shape, precision, relu)
    held = Held(plan.run(tensors)[0], precision.output_scale if isinstance(precision, Entry) else None)
    observe(mixing, name, x, held.tensor)
    return holding(held, reported.strides)


def _repeated_call(x: Tensor, weight: Tensor, bias: Tensor | None, options: Sequence[Any]) -> Hashable:
    """All that an fp32 convolution's plan depends on. None if the call is of another kind."""
    if switches.mixing.dtype is not None or not switches.auto_dnnl or weight.is_cpu:
        return None
    held = held_by(x)
    if (held and held.tensor.dtype != _F32) or (bias is not None and held_by(bias)):
        return None
    return (
        *(x.dtype, x.shape, x.stride(), held and held.tensor.stride()),
        *(weight.dtype, weight.shape, weight.stride(), weight.storage_offset()),
        None if bias is None else (bias.dtype, bias.shape, bias.stride()),
        *(repr(options), torch.get_num_threads()),
    )


def _convolution(*args: Any) -> Tensor:
    op = aten._convolution.default
    x, weight, bias, stride, padding, dilation, transposed, extra, groups, *_ = args
    key = _repeated_call(x, weight, bias, args[3:9])
    if key and (known := memory_of(weight).derived.get(key)):
        plan, strides, bias_shape = known
        operands = [] if bias is None else [_in_any_layout(bias).view(bias_shape)]
        return holding(Held(plan.run([None, _in_any_layout(x), *operands])[0]), strides)
    usable = switches.auto_dnnl and host_isa() and _are_float32(_tensors(args)) and 3 <= x.dim() <= 5
    is_worth_packing = mixing_now().dtype or not serves_one_call(weight)
    reported = foresee(op, args, {}) if usable and is_worth_packing else None
    if not reported or 0 in reported[0].shape:
        return plain_kernel(op)(*args)
    stride, padding, dilation, extra = (
        tuple(each) * (x.dim() - 2) if len(each) == 1 else tuple(each) for each in (stride, padding, dilation, extra)
    )
    after = tuple(amount - more for amount, more in zip(padding, extra)) if transposed else padding
    geometry = ConvGeometry(stride, dilation, padding, after, groups, transposed)
    if key and len(derived := memory_of(weight).derived) < _MOST_REMEMBERED:
        plan, tensors = plan_layer(x, weight, bias, geometry, reported[0].shape, _F32)
        derived[key] = plan, reported[0].strides, tensors[-1].shape
    return _layer("Convolution", x, weight, bias, geometry, reported[0])


def _linear_or(general: Kernel, op: Any) -> Kernel:
    """A linear layer arrives as a product with its weight transposed. In fp32 the CPU's own kernel serves."""
    plain = plain_kernel(op)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if switches.mixing.dtype is None:
            return plain(*args, **kwargs)
        *bias, x, matrix = args
        is_linear = matrix.dim() == 2 and matrix.stride(0) == 1 and all(b.shape == matrix.shape[1:] for b in bias)
        usable = is_linear and not kwargs and mixing_now().dtype and host_isa() and _are_float32(args)
        reported = foresee(op, args, {}) if usable else None
        if not reported:
            return general(*args, **kwargs)
        return _layer("Linear", x, matrix.t(), bias[0] if bias else None, None, reported[0])

    return kernel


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
    table |= {op: _linear_or(table[op], op) for op in (aten.mm.default, aten.addmm.default)}
    table |= {op: _in_place(op) for op in _IN_PLACE}
    arithmetic = [*(getattr(aten, name).default for name in _ACTIVATIONS.split()), aten.add.Tensor, aten.mul.Tensor]
    table |= {op: shortcuts.elementwise(op, table[op], plain_kernel(op)) for op in (*arithmetic, *_IN_PLACE)}
    return table | {aten._convolution.default: _convolution, aten.clone.default: _clone}
