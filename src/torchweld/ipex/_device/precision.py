"""The precision that an eager operator runs in, and what calibration sees of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._amp.configure import CalibrationEntry
from .._amp.switches import Mixing
from .memory import InternalBuffer, memory_of, stored
from .operators import Operator

aten = torch.ops.aten
Precision = torch.dtype | CalibrationEntry  # an entry stands for int8, with its scales

_INT8_NAMES = {
    aten.relu.default: "Relu",
    aten.relu_.default: "Relu_",
    aten.native_batch_norm.default: "BatchNorm",
    aten.max_pool2d_with_indices.default: "MaxPooling",
    aten.max_pool3d_with_indices.default: "MaxPooling",
    aten.avg_pool2d.default: "AvgPool2d",
    aten._adaptive_avg_pool2d.default: "AdaptiveAvgPool2d",
}


def int8_name(op: Operator, args: Sequence[Any]) -> str | None:
    if op is aten.mean.dim:  # torch's adaptive pooling to one pixel
        return "AdaptiveAvgPool2d" if args[0].dim() in (3, 4) and args[1:] == ([-1, -2], True) else None
    return _INT8_NAMES.get(op)


def precision_of(mixing: Mixing, name: str | None, x: Tensor, weight: Tensor | None = None) -> Precision:
    """Steps past the operator's entry, if it has one."""
    if mixing.cursor and name and not mixing.cursor.calibrates:
        buffer = stored(x)
        # A weight that an operator has computed may differ from batch to batch, so it identifies no layer.
        is_computed = weight is not None and not weight.is_cpu and memory_of(weight).described is not None
        entry = mixing.cursor.next_entry(name, None if is_computed else weight, buffer.scale is not None)
        # A byte cannot be NaN, so such values go on in fp32.
        return entry if entry.quantized and (buffer.scale or buffer.tensor.sum().isfinite()) else torch.float32
    return torch.bfloat16 if mixing.dtype == torch.bfloat16 else torch.float32


def keeps_float32(mixing: Mixing, inputs: Sequence[Tensor]) -> bool:
    """In training only convolutions and products round. Another operator gives bf16 if its inputs are bf16 already."""
    trains_in_bf16 = mixing.train and mixing.dtype == torch.bfloat16
    return trains_in_bf16 and not all(_is_stored_in_bf16(x) for x in inputs if x.dim())


def _is_stored_in_bf16(x: Tensor) -> bool:
    buffer = None if x.is_cpu else memory_of(x).buffer
    return buffer is not None and buffer.tensor.dtype == torch.bfloat16


def is_observed(mixing: Mixing, name: str | None) -> bool:
    return bool(mixing.cursor and name and mixing.cursor.calibrates)


def observe(mixing: Mixing, name: str | None, source: Tensor, result: Tensor) -> None:
    """`source` is on the device, and `result` on the host."""
    if mixing.cursor and name and mixing.cursor.calibrates:
        mixing.cursor.observe(name, stored(source).real(), result)


def narrowed(real: Tensor, precision: Precision) -> InternalBuffer:
    if isinstance(precision, CalibrationEntry):
        return InternalBuffer.quantized(real, precision.outputs_scale[0], precision.outputs_uint8_used[0])
    return InternalBuffer(real.to(precision))


def is_updating_weights(mixing: Mixing) -> bool:
    """In training, arithmetic without gradients is the optimizer's, which works on the fp32 master weights."""
    return mixing.train and not torch.is_grad_enabled()
