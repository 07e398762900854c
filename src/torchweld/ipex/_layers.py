"""IPEX's fused layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ._device.layers import linear_relu
from ._device.memory import NAME


class _LinearRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = linear_relu(x, weight, bias)
        ctx.save_for_backward(x, weight, bias, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, bias, result = ctx.saved_tensors
        passed = torch.ops.aten.threshold_backward(gradient, result, 0)
        rows = passed.reshape(-1, passed.shape[-1])
        return (
            (passed @ weight).to(x.device) if ctx.needs_input_grad[0] else None,
            (rows.t() @ x.reshape(-1, x.shape[-1])).to(weight.device) if ctx.needs_input_grad[1] else None,
            rows.sum(0).to(bias.device) if ctx.needs_input_grad[2] else None,
        )


class LinearFuseRelu(nn.Linear):
    """`relu(linear(x))`. On the device, one kernel computes both."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or NAME not in (input.device.type, self.weight.device.type):
            return torch.relu(super().forward(input))
        return _LinearRelu.apply(input, self.weight, self.bias)


LinearRelu = LinearFuseRelu
