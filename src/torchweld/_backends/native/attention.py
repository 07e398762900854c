"""Attention on generated kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from ..._codegen.dots import BF16, FP32, has_bf16_dot
from ..._ir import compute
from ..._kernels.attention import launch_attention
from ..._runtime.views import ShapeMismatch, View
from ..planner import Planner, precision_name


def _attention(
    planner: Planner, node: Node, q: Node, k: Node, v: Node, mask: Node | None, scale: float | None, causal: bool
) -> View:
    query, key, value = (planner.innermost(planner.view(source), 3) for source in (q, k, v))
    batch, heads, _, features = query.shape
    if key.shape[:3] != value.shape[:3] or (key.shape[0], heads % key.shape[1], key.shape[3]) != (batch, 0, features):
        raise ShapeMismatch(f"attention cannot take {query.shape}, {key.shape} and {value.shape}")
    result = planner.new(node, (0, 2, 1, 3))  # heads inside positions, as the next linear layer wants them
    scale = features**-0.5 if scale is None else scale
    has_pairs = key.dtype == torch.bfloat16 and features % 2 == key.strides[2] % 2 == 0
    dot = BF16 if has_pairs and has_bf16_dot(planner.machine.isa) else FP32
    planner.precision = precision_name(key.dtype) + " widened" * (key.dtype != dot.source)
    added = planner.view(mask) if mask else None
    planner.steps.append(launch_attention(planner.machine, dot, query, key, value, added, scale, causal, result))
    return result


PLANS: dict[Callable[..., object], Callable[..., View]] = {compute.attention: _attention}
