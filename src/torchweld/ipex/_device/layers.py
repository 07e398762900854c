"""Convolution and linear layers on the engines, one at a time. Weights are packed once, until they are written to."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..._codegen.dots import int8_dot
from ..._codegen.formula import Formula, apply, operand
from ..._codegen.isa import Isa
from ..._frontend.python_runs import isa_or_warn
from ..._ir import compute
from ..._ir.compute import SUM, ConvGeometry
from ..._ir.graph import Spec
from ..._plan.plan import Plan
from ..._plan.single import Single
from ..._quant import scales
from ..._settings import Settings
from .._amp.configure import CalibrationEntry
from .._amp.switches import mixing_now
from .memory import BYTE_ZERO, CPU, InternalBuffer, Memory, from_buffer, memory_of, on_host, stored
from .precision import narrowed, observe, precision_of

_F32 = torch.float32


@functools.cache
def host_isa() -> Isa | None:
    return isa_or_warn()


class _Packed:
    """One weight in one precision, with a plan for each input."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, geometry: ConvGeometry | None, per_tensor: bool) -> None:
        isa, groups = host_isa(), geometry.groups if geometry else 1
        assert isa
        if geometry and geometry.transposed:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        if dtype == torch.int8:
            dot = int8_dot(isa, weight.shape[1])
            units = scales.filter_steps(weight, None, groups, dot.largest_weight, dot.chain)
            self.units = units.max().expand_as(units) if per_tensor else units
            weight = scales.rounded_weight(weight, None, groups, dot.largest_weight, self.units)
        self.single = Single(compute.conv if geometry else compute.linear, weight.to(dtype), Settings(isa))


def packed(
    weight: Tensor, dtype: torch.dtype, geometry: ConvGeometry | None, per_tensor: bool, zero_point: int = 0
) -> _Packed:
    """Each `zero_point` of an int8 input needs its own plans."""
    derived = {} if weight.is_cpu else _derived_from(memory_of(weight))
    place = weight.storage_offset(), weight.shape, weight.stride(), weight.is_neg()
    key = *place, dtype, geometry, per_tensor, zero_point
    if key not in derived:
        derived[key] = _Packed(on_host(weight), dtype, geometry, per_tensor)
        weight.untyped_storage()._was_packed = True  # type: ignore[attr-defined]
    return derived[key]


def _derived_from(memory: Memory) -> dict[Hashable, Any]:
    """A write through the memory's address shows only in its bytes."""
    if memory.is_exposed:
        now = torch.empty(0, dtype=torch.uint8, device=CPU).set_(memory.plain())
        before = memory.derived.get("bytes")
        if before is None or not torch.equal(before, now):
            memory.derived = {"bytes": now.clone()}
    return memory.derived


def serves_one_call(weight: Tensor) -> bool:
    """Whether a packed copy would be outdated before the next call, as in a training loop."""
    if weight.is_cpu or not weight.is_leaf:
        return True
    was_written = hasattr(weight.untyped_storage(), "_was_packed") and not memory_of(weight).derived
    return was_written and weight.requires_grad and torch.is_grad_enabled()


def _plan_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: ConvGeometry | None,
    shape: Sequence[int],
    precision: torch.dtype | CalibrationEntry,
    relu: bool = False,
) -> tuple[Plan, list[Any]]:
    """Gives the plan's tensors too. With no geometry the layer is linear. An entry stands for int8."""
    trailing = [1] * (len(shape) - 2) if geometry else []
    source, total = stored(x), SUM
    operands: list[Tensor] = []
    options: dict[str, Any] = {}

    def term(tensor: Tensor) -> Formula:
        operands.append(tensor)
        return operand(len(operands), _F32)

    if isinstance(precision, CalibrationEntry):
        source = (
            source
            if source.scale
            else InternalBuffer.quantized(source.real(), precision.inputs_scale[0], precision.inputs_uint8_used[0])
        )
        weights = packed(weight, torch.int8, geometry, precision.weight_granularity == "per_tensor", source.zero_point)
        total = total * term((weights.units / cast(float, source.scale)).view(-1, *trailing))
        options = {"zero_point": source.zero_point}
    else:
        weights = packed(weight, precision, geometry, False)
        source = InternalBuffer(source.real()) if source.scale else source
    total = total if bias is None else total + term(stored(bias).real().view(-1, *trailing))
    total = apply("at_least", total, 0) if relu else total
    if not isinstance(precision, CalibrationEntry):
        total = total.to(precision)
    elif not precision.outputs_uint8_used[0]:  # or else the values must first show whether they need a sign
        scale = term(torch.tensor(precision.outputs_scale[0], dtype=_F32, device="cpu"))
        total = Formula("byte", torch.uint8, (apply("fma", total, scale, BYTE_ZERO),))
    rest = (geometry,) if geometry else ()
    plan = weights.single.plan(source.tensor, total, operands, rest, Spec(tuple(shape), total.dtype), options)
    return plan, [None, source.tensor, *operands]


def run_layer(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, reported: Any, relu: bool = False
) -> Tensor:
    mixing = mixing_now()
    precision = precision_of(mixing, name, x, weight)
    plan, tensors = _plan_layer(x, weight, bias, geometry, reported.shape, precision, relu)
    result = plan.run(tensors)[0]
    if not isinstance(precision, CalibrationEntry):
        buffer = InternalBuffer(result)
    elif precision.outputs_uint8_used[0]:
        buffer = narrowed(result, precision)
    else:
        buffer = InternalBuffer(result, precision.outputs_scale[0])
    observe(mixing, name, x, buffer.tensor)
    return from_buffer(buffer, reported.strides)
