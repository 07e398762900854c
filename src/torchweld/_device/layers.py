"""Convolution and linear layers on the engines, one at a time. Weights are packed once, until they are written to."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._codegen.dots import int8_dot
from .._codegen.formula import Formula, apply, operand
from .._codegen.isa import Isa
from .._engines.plan import Plan
from .._engines.single import Single
from .._frontend.python_runs import isa_or_warn
from .._fused import compute
from .._fused.compute import SUM, ConvGeometry
from .._fused.graph import Spec
from .._quant import scales
from .._settings import Settings
from .configure import Entry
from .memory import BYTE_ZERO, Held, holding, memory_of, on_host, stored
from .precision import observe, precision_of
from .switches import mixing_now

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


def packed(weight: Tensor, *form: Any) -> _Packed:
    derived = {} if weight.is_cpu else memory_of(weight).derived
    key = weight.storage_offset(), weight.shape, weight.stride(), *form
    if key not in derived:
        derived[key] = _Packed(on_host(weight), *form)
        weight.untyped_storage()._was_packed = True  # type: ignore[attr-defined]
    return derived[key]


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
    precision: torch.dtype | Entry,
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

    if isinstance(precision, Entry):
        weights = packed(weight, torch.int8, geometry, precision.weight_granularity == "per_tensor")
        scale = source.scale or precision.input_scale
        source = source if source.scale else Held.quantized(source.real(), scale)
        total, options = total * term((weights.units / scale).view(-1, *trailing)), {"zero_point": BYTE_ZERO}
    else:
        weights = packed(weight, precision, geometry, False)
        source = Held(source.real()) if source.scale else source
    total = total if bias is None else total + term(stored(bias).real().view(-1, *trailing))
    total = apply("at_least", total, 0) if relu else total
    if isinstance(precision, Entry):
        total = Formula(
            "byte",
            torch.uint8,
            (apply("fma", total, term(torch.tensor(precision.output_scale, dtype=_F32, device="cpu")), BYTE_ZERO),),
        )
    else:
        total = total.to(precision)
    rest = (geometry,) if geometry else ()
    plan = weights.single.plan(source.tensor, total, operands, rest, Spec(tuple(shape), total.dtype), options)
    return plan, [None, source.tensor, *operands]


def run_layer(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any, reported: Any, relu: bool = False
) -> Tensor:
    mixing = mixing_now()
    precision = precision_of(mixing, name, x)
    plan, tensors = _plan_layer(x, weight, bias, geometry, reported.shape, precision, relu)
    held = Held(plan.run(tensors)[0], precision.output_scale if isinstance(precision, Entry) else None)
    observe(mixing, name, x, held.tensor)
    return holding(held, reported.strides)
