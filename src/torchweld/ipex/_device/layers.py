"""Convolution and linear layers on generated kernels. A weight is packed once, until it is written to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .._amp.configure import CalibrationEntry
from .._amp.int8 import input_range
from .._amp.switches import mixing_now, switches
from .deferred import can_wait, defer
from .inference import OperatorCall, infer_call
from .lowered import WEIGHT_AT, Chain, LayerPrecision, PackedWeight, host_isa, run_lowered
from .memory import CPU, adopted, from_buffer, in_any_layout, memory_of, on_host
from .operands import are_float32, tensors_in
from .operators import Kernel, Operator, aten
from .plain import plain_kernel
from .precision import narrowed, observe, precision_of


def _packed(weight: Tensor) -> PackedWeight:
    if weight.is_cpu:  # its writes are unseen
        return PackedWeight(weight)
    memory = memory_of(weight)
    if memory.is_exposed:  # a write through its address shows only in its bytes
        now = torch.empty(0, dtype=torch.uint8, device=CPU).set_(memory.plain())
        if "bytes" not in memory.derived or not torch.equal(memory.derived["bytes"], now):
            memory.derived = {"bytes": now.clone()}
    derived, key = memory.derived, (weight.storage_offset(), weight.shape, weight.stride(), weight.is_neg())
    if key not in derived:
        derived[key], memory.was_packed = PackedWeight(on_host(weight).resolve_neg()), True
    return derived[key]


def _serves_one_call(weight: Tensor) -> bool:
    """Whether a packed copy would be outdated before the next call, as in a training loop."""
    if weight.is_cpu or not (weight if (base := _torch.base_of(weight)) is None else base).is_leaf:
        return True
    memory = memory_of(weight)
    return memory.was_packed and not memory.derived and weight.requires_grad and torch.is_grad_enabled()


def _lowerable(op: Operator, args: Sequence[object]) -> OperatorCall | None:
    """The call, if generated kernels take it."""
    call = infer_call(op, args) if switches.auto_dnnl and host_isa() and are_float32(tensors_in(args)) else None
    return call if call and all(0 not in result.shape for result in call.results if result) else None


def _host_tensors(args: Sequence[object]) -> list[Tensor]:
    return [in_any_layout(tensor).resolve_neg() for tensor in tensors_in(args)]


def _run_layer(name: str, chain: Chain, args: Sequence[Any]) -> Tensor:
    """In the precision that is in force. `name` is the layer's in a calibration file."""
    at, mixing, tensors = WEIGHT_AT[chain[0].op], mixing_now(), _host_tensors(args)
    x, weight = args[at - 1], args[at]
    precision = precision_of(mixing, name, x, weight)
    inner: LayerPrecision
    if isinstance(precision, CalibrationEntry):
        inner = input_range(precision, precision.inputs_uint8_used[0] and bool(tensors[at - 1].min() >= 0))
    else:
        inner = precision
    packs = isinstance(precision, CalibrationEntry) or not _serves_one_call(weight)
    (result,) = run_lowered(chain, tensors, _packed(weight) if packs else None, inner)
    observe(mixing, name, x, result)
    return from_buffer(narrowed(result, precision), chain[-1].result.strides)


def _convolution(*args: Any) -> Tensor:
    """In fp32 and without gradients it is deferred, so that what follows can join it."""
    x, weight, _, _, _, _, transposed, *_ = args
    is_mixed, is_changing = mixing_now().dtype is not None, _serves_one_call(weight)
    pays = is_mixed or transposed or not is_changing
    call = _lowerable(aten.convolution.default, args[:9]) if pays and 3 <= x.dim() <= 5 else None
    if call is None:
        return plain_kernel(aten._convolution.default)(*args)
    if is_mixed or is_changing or torch.is_grad_enabled() or not can_wait(tensors_in(args[:3])):
        return _run_layer("Convolution", (call,), args[:3])
    return defer(call, _host_tensors(args[:3]), _packed(weight))


def _convolution_backward(*args: Any) -> Sequence[Tensor | None]:
    """A plain convolution in fp32 keeps the CPU's kernel, since IPEX's users assert bit-equal gradients."""
    op, (*_, transposed, _, _, wanted) = aten.convolution_backward.default, args
    may_differ = transposed or switches.mixing.dtype == torch.bfloat16
    call = _lowerable(op, args) if may_differ and any(wanted) else None
    if call is None:
        return plain_kernel(op)(*args)
    results = iter(run_lowered((call,), _host_tensors(args)))
    return tuple(adopted(next(results), is_dil=True) if is_wanted else None for is_wanted in wanted)


def linear_or(general: Kernel, op: Operator) -> Kernel:
    """A linear layer arrives as a product with its weight transposed. In fp32 the CPU's own kernel serves."""

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if mixing_now().dtype is None or kwargs:
            return general(*args, **kwargs)
        *bias, _, matrix = args
        is_linear = matrix.dim() == 2 and matrix.stride(0) == 1 and all(b.shape == matrix.shape[1:] for b in bias)
        call = _lowerable(op, args) if is_linear else None
        return _run_layer("Linear", (call,), args) if call else general(*args)

    return kernel


def linear_relu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One kernel for both. It takes no gradient."""
    if x.dim() and x.numel():
        args = [*([] if bias is None else [bias]), x.reshape(-1, x.shape[-1]), weight.t()]
        product = _lowerable(aten.mm.default if bias is None else aten.addmm.default, args)
        if product and (relu := infer_call(aten.relu.default, [product.result], chained_at=0)):
            return aten._unsafe_view(_run_layer("LinearFuseEltwise", (product, relu), args), (*x.shape[:-1], -1))
    return torch.relu(torch.nn.functional.linear(x, weight, bias))


def kernels() -> dict[Operator, Kernel]:
    return {aten._convolution.default: _convolution, aten.convolution_backward.default: _convolution_backward}
