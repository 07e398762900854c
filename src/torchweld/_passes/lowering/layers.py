"""Rules for matrix products, convolution, attention and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..._ir import compute, movement
from ..._ir.compute import SUM, ConvGeometry, PoolGeometry
from ..._ir.graph import Size, dtype_of, shape_of
from .builder import Builder, Declined, lowers

aten = torch.ops.aten


def require_float(b: Builder, *inputs: Node | None) -> None:
    # Fake tensors let some mixed dtypes pass. ATen then raises eager's error.
    if not b.result.dtype.is_floating_point or any(x and dtype_of(x) != b.result.dtype for x in inputs):
        raise Declined("needs inputs of one floating-point dtype")


def _contract(b: Builder, op: Any, x: Node, weight: Node, bias: Node | None, shape: Sequence[Size], *rest: Any) -> Node:
    return b.add(op, x, weight, bias, SUM.to(b.result.dtype), [], *rest, shape=shape, dtype=b.result.dtype)


def _linear(b: Builder, x: Node, matrix: Node, bias: Node | None) -> Node:
    # torch flattens the leading axes for the product. Kept apart, they leave no reshape in the way of fusion.
    source = x.all_input_nodes[0] if x.target is movement.reshape else x
    source = source if shape_of(source)[-1:] == shape_of(x)[-1:] and len(shape_of(source)) <= 5 else x
    shape = (*shape_of(source)[:-1], shape_of(matrix)[-1])
    return b.reshape(_contract(b, compute.linear, source, b.permute(matrix, (1, 0)), bias, shape), b.result.shape)


@lowers(aten.mm.default, aten.bmm.default)
def product(b: Builder, left: Node, right: Node) -> Node:
    require_float(b, left, right)
    if len(shape_of(right)) == 2:
        return _linear(b, left, right, None)
    source = right.all_input_nodes[0] if right.target is movement.expand else right
    if len(shape_of(source)) == 2 and shape_of(source) == shape_of(right)[1:]:
        return _linear(b, left, source, None)
    return _contract(b, compute.matmul, left, right, None, b.result.shape)


@lowers(aten.addmm.default, aten.baddbmm.default)
def product_and_sum(b: Builder, addend: Node, left: Node, right: Node, *, beta: Any = 1, alpha: Any = 1) -> Node:
    require_float(b, addend, left, right)
    is_bias = shape_of(addend) == b.result.shape[-1:] and len(shape_of(right)) == 2
    if is_bias and alpha == 1 and beta == 1:
        return _linear(b, left, right, addend)
    if alpha == 0:
        raise Declined("with alpha 0, the product's NaNs may or may not show")
    if beta == 0:  # the addend's NaNs are ignored too
        return b.map(lambda total, alpha: total * alpha, product(b, left, right), alpha)
    return b.map(lambda total, alpha, x, beta: total * alpha + x * beta, product(b, left, right), alpha, addend, beta)


def per_axis(values: Sequence[Size] | int, rank: int) -> tuple[Size, ...]:
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * rank if len(listed) == 1 else listed


def swap_channels(b: Builder, weight: Node, groups: Size) -> Node:
    """The weight with each group's input and output channels exchanged."""
    first, second, *taps = shape_of(weight)
    grouped = b.reshape(weight, (groups, first // groups, second, *taps))
    swapped = b.permute(grouped, (0, 2, 1, *range(3, 3 + len(taps))))
    return b.reshape(swapped, (groups * second, first // groups, *taps))


@lowers(aten.convolution, aten._convolution)
def convolution(
    b: Builder,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    *_: Any,
) -> Node:
    require_float(b, x, weight, bias)
    first, second, *taps = shape_of(weight)
    stride, before, dilation, extra = (
        per_axis(each, len(taps)) for each in (stride, padding, dilation, output_padding)
    )
    if shape_of(x)[1] != (first if transposed else second * groups) or (bias and shape_of(bias) != b.result.shape[1:2]):
        raise Declined("the channels of input, weight and bias do not match")
    after = before
    if transposed:
        if any(isinstance(e, int) and e >= max(s, d) for e, s, d in zip(extra, stride, dilation)):
            raise Declined("the output padding is not below the stride or the dilation")
        weight = swap_channels(b, weight, groups)
        after = tuple(amount - more for amount, more in zip(before, extra))
    geometry = ConvGeometry(stride, dilation, before, after, groups, transposed)
    return _contract(b, compute.conv, x, weight, bias, b.result.shape, geometry)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    b: Builder,
    query: Node,
    key: Node,
    value: Node,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> list[Node | None]:
    require_float(b, query, key, value)
    if attn_mask and not dtype_of(attn_mask).is_floating_point:
        raise Declined("the mask is not additive")
    args, log_sum_exp = (query, key, value, attn_mask, scale, causal), None
    if b.is_read(1):  # mostly by the backward operator, whose rule has no use for it
        log_sum_exp = b.add(compute.log_sum_exp, *args, shape=b.results[1].shape, dtype=b.results[1].dtype)
        log_sum_exp.meta["reason"] = "no kernel gives the log-sum-exp"
    return [b.add_result(compute.attention, *args), log_sum_exp]


def _pool(b: Builder, kinds: Sequence[str], rank: int, x: Node, geometry: PoolGeometry | None) -> Any:
    require_float(b)
    batched, size = b.reshape(x, (1, *shape_of(x))[-rank - 2 :]), b.result.shape[-rank:]
    shape = (*shape_of(batched)[:2], *size)
    pooled = [
        b.add(
            compute.pool,
            batched,
            kind,
            size,
            geometry,
            shape=shape,
            dtype=torch.int64 if kind == "argmax" else dtype_of(x),
        )
        for kind in kinds
    ]
    results = [b.reshape(node, b.result.shape) for node in pooled]
    return results if len(results) > 1 else results[0]


def _max_pool(
    rank: int, b: Builder, x: Node, taps: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Any:
    sizes: Any = [per_axis(each, rank) for each in (taps, stride or taps, padding, dilation)]
    return _pool(b, ("max", "argmax"), rank, x, PoolGeometry(*sizes, ceil))  # type: ignore[call-arg]


def _average_pool(
    rank: int, b: Builder, x: Node, taps: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, *rest: Any
) -> Any:
    sizes: Any = [per_axis(each, rank) for each in (taps, stride or taps, padding, 1)]
    return _pool(b, ("mean",), rank, x, PoolGeometry(*sizes, ceil, *rest))  # type: ignore[call-arg]


def _adaptive_pool(kinds: Sequence[str], rank: int, b: Builder, x: Node, _: Any) -> Any:
    return _pool(b, kinds, rank, x, None)


for _rank in (2, 3):
    lowers(getattr(aten, f"max_pool{_rank}d_with_indices"))(partial(_max_pool, _rank))
    lowers(getattr(aten, f"avg_pool{_rank}d"))(partial(_average_pool, _rank))
    lowers(getattr(aten, f"_adaptive_avg_pool{_rank}d"))(partial(_adaptive_pool, ("mean",), _rank))
    lowers(getattr(aten, f"adaptive_max_pool{_rank}d"))(partial(_adaptive_pool, ("max", "argmax"), _rank))
