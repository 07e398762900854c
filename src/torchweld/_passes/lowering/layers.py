"""Rules for matrix products, convolution, attention and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..._ir import compute, movement
from ..._ir.compute import SUM, ConvGeometry, PoolGeometry
from ..._ir.graph import Size, dtype_of, shape_of
from .builder import Builder, Declined, PerAxis, lowers

aten = torch.ops.aten


def require_float(b: Builder, *inputs: Node | None) -> None:
    # Fake tensors let some mixed dtypes pass. ATen then raises eager's error.
    if not b.result.dtype.is_floating_point or any(x and dtype_of(x) != b.result.dtype for x in inputs):
        raise Declined("needs inputs of one floating-point dtype")


def _contract(
    b: Builder,
    op: Callable[..., object],
    x: Node,
    weight: Node,
    bias: Node | None,
    shape: Sequence[Size],
    *rest: ConvGeometry,
) -> Node:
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
def product_and_sum(b: Builder, addend: Node, left: Node, right: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    require_float(b, addend, left, right)
    is_bias = shape_of(addend) == b.result.shape[-1:] and len(shape_of(right)) == 2
    if is_bias and alpha == 1 and beta == 1:
        return _linear(b, left, right, addend)
    if alpha == 0:
        raise Declined("with alpha 0, the product's NaNs may or may not show")
    if beta == 0:  # the addend's NaNs are ignored too
        return b.map(lambda total, alpha: total * alpha, product(b, left, right), alpha)
    return b.map(lambda total, alpha, x, beta: total * alpha + x * beta, product(b, left, right), alpha, addend, beta)


def per_axis(values: PerAxis, rank: int) -> tuple[Size, ...]:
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
    *_: object,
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


def require_attention_dtypes(b: Builder, mask: Node | None, *inputs: Node) -> None:
    require_float(b, *inputs)
    if mask and not dtype_of(mask).is_floating_point:
        raise Declined("the mask is not additive")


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
    require_attention_dtypes(b, attn_mask, query, key, value)
    args, log_sum_exp = (query, key, value, attn_mask, scale, causal), None
    if b.is_read(1):  # mostly by the backward operator, whose rule has no use for it
        log_sum_exp = b.add(compute.log_sum_exp, *args, shape=b.results[1].shape, dtype=b.results[1].dtype)
        log_sum_exp.meta["reason"] = "no kernel gives the log-sum-exp"
    return [b.add_result(compute.attention, *args), log_sum_exp]


def max_geometry(
    rank: int, taps: PerAxis, stride: PerAxis = (), padding: PerAxis = 0, dilation: PerAxis = 1, ceil_mode: bool = False
) -> PoolGeometry:
    """From the settings of ATen's max pools."""
    taps, stride, padding, dilation = (per_axis(each, rank) for each in (taps, stride or taps, padding, dilation))
    return PoolGeometry(taps, stride, padding, dilation, ceil_mode)


def average_geometry(
    rank: int,
    taps: PerAxis,
    stride: PerAxis = (),
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> PoolGeometry:
    """From the settings of ATen's average pools."""
    geometry = max_geometry(rank, taps, stride, padding, 1, ceil_mode)
    return geometry._replace(counts_padding=counts_padding, divisor=divisor)


def _pool(b: Builder, kind: str, rank: int, x: Node, geometry: PoolGeometry | None) -> Node:
    require_float(b)
    batched, size = b.reshape(x, (1, *shape_of(x))[-rank - 2 :]), b.result.shape[-rank:]
    shape, dtype = (*shape_of(batched)[:2], *size), torch.int64 if kind == "argmax" else dtype_of(x)
    return b.reshape(b.add(compute.pool, batched, kind, size, geometry, shape=shape, dtype=dtype), b.result.shape)


def _max_pool(rank: int, is_adaptive: bool, b: Builder, x: Node, *settings: Any) -> list[Node]:
    geometry = None if is_adaptive else max_geometry(rank, *settings)
    return [_pool(b, kind, rank, x, geometry) for kind in ("max", "argmax")]


def _average_pool(rank: int, is_adaptive: bool, b: Builder, x: Node, *settings: Any) -> Node:
    return _pool(b, "mean", rank, x, None if is_adaptive else average_geometry(rank, *settings))


for _rank in (2, 3):
    lowers(getattr(aten, f"max_pool{_rank}d_with_indices"))(partial(_max_pool, _rank, False))
    lowers(getattr(aten, f"adaptive_max_pool{_rank}d"))(partial(_max_pool, _rank, True))
    lowers(getattr(aten, f"avg_pool{_rank}d"))(partial(_average_pool, _rank, False))
    lowers(getattr(aten, f"_adaptive_avg_pool{_rank}d"))(partial(_average_pool, _rank, True))
