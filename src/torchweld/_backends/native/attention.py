"""Attention and its gradients on generated kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from ..._codegen.dots import BF16, FP32, Dot, has_bf16_dot
from ..._codegen.formula import apply, operand
from ..._ir import compute, gradients
from ..._kernels.attention import launch_attention
from ..._kernels.attention_backward import Gradients, Operands, launch_attention_backward
from ..._kernels.attention_decoding import MOST_FEATURES, launch_decoding_attention
from ..._kernels.machine import ceil_div
from ..._kernels.map_reduce import launch_map_reduce
from ..._runtime.views import ShapeMismatch, View, dense_strides
from ..planner import Planner, precision_name

_HEADS_INSIDE = 0, 2, 1, 3  # of positions, as the linear layers on both sides want them
# Few heads are cut into parts. The cut does not follow the threads, so that the order of each sum does not either.
_LEAST_TASKS = 8


def _inputs(planner: Planner, *sources: Node) -> tuple[View, View, View]:
    query, key, value = (planner.innermost(planner.view(source), 3) for source in sources)
    batch, heads, _, features = query.shape
    if key.shape[:3] != value.shape[:3] or (key.shape[0], heads % key.shape[1], key.shape[3]) != (batch, 0, features):
        raise ShapeMismatch(f"attention cannot take {query.shape}, {key.shape} and {value.shape}")
    return query, key, value


def _precision(stored: torch.dtype, dot: Dot) -> str:
    return precision_name(stored) if stored == dot.source else f"{precision_name(stored)} widened"


def _attention(
    planner: Planner,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    scale: float | None,
    causal: bool,
    queries: Node | None = None,
    keys: Node | None = None,
    fill: float | None = None,
    bias: Node | None = None,
) -> View:
    query, key, value = _inputs(planner, q, k, v)
    result, features = planner.new(node, _HEADS_INSIDE), query.shape[3]
    scale = features**-0.5 if scale is None else scale
    added = planner.view(mask) if mask else None
    is_plain = not causal and keys is None and fill is None
    if query.shape[2] == 1 and is_plain and max(features, value.shape[3]) <= MOST_FEATURES:
        planner.precision = _precision(key.dtype, FP32)
        planner.steps += launch_decoding_attention(planner.machine, query, key, value, added, scale, result)
        return result
    has_pairs = key.dtype == torch.bfloat16 and features % 2 == key.strides[2] % 2 == 0
    dot = BF16 if has_pairs and has_bf16_dot(planner.machine.isa) else FP32
    planner.precision = _precision(key.dtype, dot)
    runs = planner.view_if(queries), planner.view_if(keys)
    inputs, biased = (query, key, value, added), planner.view_if(bias)
    planner.steps.append(launch_attention(planner.machine, dot, *inputs, scale, causal, result, runs, fill, biased))
    return result


def _sum_parts(planner: Planner, partial: View, parts: int, result: View) -> None:
    def by_part(view: View, count: int) -> View:
        (batch, _, *rest), (batch_stride, stride, *strides) = result.shape, view.strides
        return view.restride((batch, result.shape[1], count, *rest), (batch_stride, stride * count, stride, *strides))

    source, total = by_part(partial, parts), apply("sum", operand(0, torch.float32)).to(result.dtype)
    planner.steps += launch_map_reduce(planner.machine, total, [source], by_part(result, 1), source.shape, (2,))


def _attention_backward(
    planner: Planner,
    node: Node,
    g: Node,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    scale: float | None,
    causal: bool,
) -> View:
    (query, key, value), gradient = _inputs(planner, q, k, v), planner.innermost(planner.view(g), 3)
    if value.shape != key.shape or gradient.shape != query.shape:
        raise ShapeMismatch(f"{gradient.shape} is no gradient of attention over {query.shape} and {value.shape}")
    batch, key_heads, keys, features = key.shape
    scale = features**-0.5 if scale is None else scale
    planner.precision = _precision(key.dtype, FP32)
    operands = Operands(gradient, query, key, value, planner.view(mask) if mask else None)
    joined = planner.new(node)
    results = written = Gradients(
        query=joined.restride(query.shape, dense_strides(query.shape, _HEADS_INSIDE)),
        key=joined.restride(key.shape, dense_strides(key.shape, _HEADS_INSIDE), query.numel),
        value=joined.restride(key.shape, dense_strides(key.shape, _HEADS_INSIDE), query.numel + key.numel),
    )
    parts = ceil_div(_LEAST_TASKS, batch * key_heads)
    if parts > 1:
        shape = batch, key_heads * parts, keys, features
        written = Gradients(results.query, View.new(torch.float32, shape), View.new(torch.float32, shape))
    planner.steps.append(launch_attention_backward(planner.machine, operands, scale, causal, written, parts))
    if parts > 1:
        _sum_parts(planner, written.key, parts, results.key)
        _sum_parts(planner, written.value, parts, results.value)
    return joined


PLANS: dict[Callable[..., object], Callable[..., View]] = {
    compute.attention: _attention,
    gradients.attention_backward: _attention_backward,
}
