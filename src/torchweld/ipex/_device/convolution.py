"""Convolution on generated kernels. In fp32 and without gradients it is deferred, so that what follows can join it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._codegen.formula import operand
from ..._ir.compute import SUM, ConvGeometry
from ..._ir.graph import Spec
from ..._plan.plan import Plan
from ..._plan.single import Single
from .._amp.switches import mixing_now, switches
from .deferred import defer
from .epilogues import Step
from .inference import Geometry, infer_output
from .layers import host_isa, packed, run_layer, serves_one_call
from .lowered import run_lowered
from .memory import InternalBuffer, buffer_of, from_buffer, in_any_layout, memory_of, owned_memory
from .operands import are_float32, tensors_in
from .operators import aten
from .plain import Kernel, plain_kernel

_F32 = torch.float32
_MOST_REMEMBERED = 16  # kinds of call for each weight, and epilogues for each of those


class _Call:
    """One weight in fp32 on inputs of one geometry, with a plan for each epilogue."""

    def __init__(self, single: Single, geometry: ConvGeometry, reported: Geometry) -> None:
        self._single, self._geometry, self.reported = single, geometry, reported
        self._bias_shape = (-1, *[1] * len(geometry.stride))
        self._plans: dict[Hashable, Plan] = {}

    def run(self, bias: Tensor | None, x: Tensor, steps: Sequence[Step], operands: list[Tensor]) -> Tensor:
        """On host tensors."""
        operands = operands if bias is None else [bias.view(self._bias_shape), *operands]
        key = torch.get_num_threads(), x.stride(), *[step.key for step in steps], *map(Tensor.stride, operands)
        plan = self._plans.get(key)
        if plan is None:
            terms = (operand(position, _F32) for position in range(1, len(operands) + 1))
            total = SUM if bias is None else SUM + next(terms)
            for step in steps:
                total = step.formula(total, *[next(terms) for _ in step.operands])
            plan = self._single.plan(x, total, operands, (self._geometry,), Spec(tuple(self.reported.shape), _F32), {})
            if len(self._plans) < _MOST_REMEMBERED:
                self._plans[key] = plan
        return plan.run([None, x, *operands])[0]


def _kind_of_call(x: Tensor, weight: Tensor, bias: Tensor | None, options: Sequence[Any]) -> Hashable:
    """None unless the call is in fp32, with a weight on the device."""
    if switches.mixing.dtype is not None or not switches.auto_dnnl or weight.is_cpu:
        return None
    if bias is not None and buffer_of(bias):
        return None
    stride, padding, dilation, transposed, extra, groups = options
    return (
        *(x.dtype, x.shape, x.stride(), weight.dtype, weight.shape, weight.stride(), weight.storage_offset()),
        None if bias is None else (bias.dtype, bias.shape, bias.stride()),
        *(tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups),
    )


def _in_float32(call: _Call, x: Tensor, bias: Tensor | None) -> Tensor:
    run = functools.partial(call.run, bias if bias is None else in_any_layout(bias))
    sees_writes = owned_memory(x) and (bias is None or owned_memory(bias))
    if sees_writes and not torch.is_grad_enabled():
        return defer(run, x, call.reported.shape, call.reported.strides)
    return from_buffer(InternalBuffer(run(in_any_layout(x), (), [])), call.reported.strides)


def _geometry(axes: int, options: Sequence[Any]) -> ConvGeometry:
    stride, padding, dilation, transposed, extra, groups = options
    stride, padding, dilation, extra = (
        tuple(each) * axes if len(each) == 1 else tuple(each) for each in (stride, padding, dilation, extra)
    )
    after = tuple(amount - more for amount, more in zip(padding, extra)) if transposed else padding
    return ConvGeometry(stride, dilation, padding, after, groups, transposed)


def _convolution(*args: Any) -> Tensor | None:
    op, (x, weight, bias), options = aten._convolution.default, args[:3], args[3:9]
    kind = _kind_of_call(x, weight, bias, options)
    if kind and (call := memory_of(weight).derived.get(kind)):
        return _in_float32(call, x, bias)
    usable = switches.auto_dnnl and host_isa() and are_float32(tensors_in(args)) and 3 <= x.dim() <= 5
    is_worth_packing = mixing_now().dtype or not serves_one_call(weight)
    if usable and not is_worth_packing and options[3] and (results := run_lowered(aten.convolution.default, args[:9])):
        return results[0]
    reported = infer_output(op, args, {}) if usable and is_worth_packing else None
    if not reported or 0 in reported[0].shape:
        return plain_kernel(op)(*args)
    geometry = _geometry(x.dim() - 2, options)
    memory = owned_memory(weight)
    if kind and memory and len(memory.derived) < _MOST_REMEMBERED:
        call = memory.derived[kind] = _Call(packed(weight, _F32, geometry, False).single, geometry, reported[0])
        return _in_float32(call, x, bias)
    return run_layer("Convolution", x, weight, bias, geometry, reported[0])


def _convolution_backward(*args: Any) -> Any:
    """A plain convolution in fp32 keeps the CPU's kernel, since IPEX's users assert bit-equal gradients."""
    op, transposed, wanted = aten.convolution_backward.default, args[7], args[10]
    results = run_lowered(op, args, wanted) if transposed or switches.mixing.dtype == torch.bfloat16 else None
    return tuple(results) if results else plain_kernel(op)(*args)


def kernels() -> dict[Any, Kernel]:
    return {aten._convolution.default: _convolution, aten.convolution_backward.default: _convolution_backward}
