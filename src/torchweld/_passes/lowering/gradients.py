"""Rules for the backward pass, and for dropout. Elementwise gradients arrive as their parts, which fusion joins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..._codegen.formula import Formula, apply
from ..._ir import compute, gradients
from ..._ir.compute import SUM, ConvGeometry, PoolGeometry
from ..._ir.graph import Level, Size, Sizes, Spec, dtype_of, plain, shape_of
from .builder import Builder, Declined, lowers
from .layers import average_geometry, max_geometry, per_axis, require_attention_dtypes, require_float, swap_channels
from .norms import per_channel

aten = torch.ops.aten
_sum, _mean = partial(apply, "sum"), partial(apply, "mean")


def _total(b: Builder, spec: Spec, axes: Sequence[int], function: Callable[..., Formula], *inputs: Node) -> Node:
    """The gradient of a parameter that was broadcast along these axes."""
    summed = (lambda *terms: _sum(function(*terms))) if axes else function
    return b.reshape(b.map(summed, *inputs, dtype=spec.dtype, axes=axes, collapse=True), spec.shape)


def _same(x: Formula) -> Formula:
    return x


@lowers(aten.convolution_backward.default)
def convolution(
    b: Builder,
    gradient: Node,
    x: Node,
    weight: Node,
    _: object,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    __: object,
    groups: Size,
    wanted: Sequence[bool],
) -> list[Node | None]:
    require_float(b, gradient, x, weight)
    taps, dtype = shape_of(weight)[2:], dtype_of(x)
    stride, before, dilation = (per_axis(each, len(taps)) for each in (stride, padding, dilation))
    # Either way round, windows slide over one tensor and each gives a pixel of the other.
    image, pixels = (gradient, x) if transposed else (x, gradient)
    sizes = zip(shape_of(pixels)[2:], shape_of(image)[2:], taps, stride, dilation, before)
    after = tuple(plain((count - 1) * s + (k - 1) * d + 1 - p - size) for count, size, k, s, d, p in sizes)
    geometry = ConvGeometry(stride, dilation, before, after, groups, False)
    results: list[Node | None] = [None] * 3
    if wanted[0]:
        filters = weight if transposed else swap_channels(b, weight, groups)
        flipped = geometry._replace(transposed=not transposed)
        results[0] = b.add_result(compute.conv, gradient, filters, None, SUM.to(dtype), [], flipped)
    if wanted[1]:
        results[1] = b.add(
            gradients.filter_gradient, image, pixels, taps, geometry, shape=shape_of(weight), dtype=dtype
        )
    if wanted[2]:
        results[2] = _total(b, Spec(shape_of(gradient)[1:2], dtype), (0, *range(2, 2 + len(taps))), _same, gradient)
    return results


@lowers(aten.native_layer_norm_backward.default)
def layer_norm(
    b: Builder,
    gradient: Node,
    x: Node,
    shape: Sizes,
    mean: Node,
    inverse: Node,
    weight: Node | None,
    _: object,
    wanted: Sequence[bool],
) -> list[Node | None]:
    def of_input(g: Formula, x: Formula, mean: Formula, inverse: Formula, weight: Formula | None) -> Formula:
        g, normal = g if weight is None else g * weight, (x - mean) * inverse
        return (g - _mean(g) - normal * _mean(g * normal)) * inverse

    leading, inputs = len(shape_of(x)) - len(shape), (gradient, x, mean, inverse)
    within, across = range(leading, len(shape_of(x))), range(leading)
    return [
        b.map(of_input, *inputs, weight, dtype=dtype_of(x), axes=within) if wanted[0] else None,
        _total(b, b.results[1], across, lambda g, x, m, i: g * (x - m) * i, *inputs) if wanted[1] else None,
        _total(b, b.results[2], across, _same, gradient) if wanted[2] else None,
    ]


@lowers(aten.native_batch_norm_backward.default)
def batch_norm(
    b: Builder,
    gradient: Node,
    x: Node,
    weight: Node | None,
    running_mean: Node,
    running_variance: Node,
    mean: Node,
    inverse: Node,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Node | None]:
    shape, wide = shape_of(x), partial(b.map, dtype=torch.float32)
    axes = (0, *range(2, len(shape)))
    if not training:
        mean, inverse = running_mean, wide(lambda variance: 1 / apply("sqrt", variance + eps), running_variance)
    weight, mean, inverse = weight and per_channel(b, x, weight), per_channel(b, x, mean), per_channel(b, x, inverse)
    total = wide(_sum, gradient, axes=axes, collapse=True)
    moment = wide(lambda g, x, mean: _sum(g * (x - mean)), gradient, x, mean, axes=axes, collapse=True)
    scale = wide(lambda a, b: a * b, inverse, weight) if weight else inverse
    if training:
        count = math.prod(shape[axis] for axis in axes)
        level = wide(lambda total, count: total / count, total, count)
        slope = wide(lambda moment, inverse, count: moment * inverse * inverse / count, moment, inverse, count)
        terms = gradient, x, mean, level, slope, scale
        of_input = b.map(lambda g, x, m, level, slope, s: (g - level - (x - m) * slope) * s, *terms, dtype=dtype_of(x))
    else:
        of_input = b.map(lambda g, scale: g * scale, gradient, scale, dtype=dtype_of(x))
    return [
        of_input if wanted[0] else None,
        _total(b, b.results[1], (), lambda a, b: a * b, moment, inverse) if wanted[1] else None,
        _total(b, b.results[2], (), _same, total) if wanted[2] else None,
    ]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention(
    b: Builder,
    gradient: Node,
    query: Node,
    key: Node,
    value: Node,
    result: Node,
    log_sum_exp: Node,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> list[Node]:
    require_attention_dtypes(b, attn_mask, gradient, query, key, value)
    shapes = [shape_of(each) for each in (query, key, value)]
    args = gradient, query, key, value, attn_mask, scale, causal
    joined = b.add(gradients.attention_backward, *args, shape=(sum(map(math.prod, shapes)),), dtype=b.result.dtype)
    results, start = [], 0
    for batch, heads, positions, features in shapes:
        size = batch * heads * positions * features
        part = b.reshape(b.narrow(joined, 0, start, size), (batch, positions, heads, features))
        results.append(b.permute(part, (0, 2, 1, 3)))
        start += size
    return results


def _unpool(b: Builder, rank: int, gradient: Node, places: Node | None, geometry: PoolGeometry | None) -> Node:
    require_float(b, gradient)
    batched = (1, *shape_of(gradient))[-rank - 2 :]
    size = b.result.shape[-rank:]
    arguments = b.reshape(gradient, batched), places and b.reshape(places, batched), size, geometry
    spread = b.add(gradients.unpool, *arguments, shape=(*batched[:2], *size), dtype=b.result.dtype)
    return b.reshape(spread, b.result.shape)


def _max_pool(rank: int, b: Builder, gradient: Node, _: Node, *rest: Any) -> Node:
    *settings, places = rest
    return _unpool(b, rank, gradient, places, max_geometry(rank, *settings))


def _average_pool(rank: int, b: Builder, gradient: Node, _: Node, *settings: Any) -> Node:
    return _unpool(b, rank, gradient, None, average_geometry(rank, *settings))


def _adaptive_pool(rank: int, b: Builder, gradient: Node, _: Node, places: Node | None = None) -> Node:
    return _unpool(b, rank, gradient, places, None)


for _rank in (2, 3):
    lowers(getattr(aten, f"max_pool{_rank}d_with_indices_backward"))(partial(_max_pool, _rank))
    lowers(getattr(aten, f"avg_pool{_rank}d_backward"))(partial(_average_pool, _rank))
    lowers(getattr(aten, f"_adaptive_avg_pool{_rank}d_backward"))(partial(_adaptive_pool, _rank))
    lowers(getattr(aten, f"adaptive_max_pool{_rank}d_backward"))(partial(_adaptive_pool, _rank))


@lowers(gradients.pause, free=True, effects=True)
def pause(b: Builder, handed: Sequence[Node], layouts: Sequence[Sizes], views: Sequence[object]) -> Node:
    node = b.add(gradients.pause, handed, layouts, views, shape=(), dtype=torch.bool)
    node.meta.update(spec=b.results, level=Level.RUNTIME, has_effect=True, operators=("hand over",))
    return node


def _bernoulli(b: Builder, spec: Spec, chance: object) -> Node:
    if not isinstance(chance, (int, float)) or not 0 <= chance <= 1:
        raise Declined("the chance is not a number from 0 to 1")
    flips = b.add(gradients.bernoulli, spec.shape, spec.strides, chance, shape=spec.shape, dtype=torch.bool)
    flips.meta.update(spec=spec._replace(dtype=torch.bool), level=Level.RUNTIME, has_effect=True)
    return flips


@lowers(aten.bernoulli.p, effects=True)
def bernoulli(b: Builder, _: Node, chance: float, generator: None = None) -> Node:
    return b.cast(_bernoulli(b, b.result, chance), b.result.dtype)


@lowers(aten.native_dropout.default, effects=True)
def dropout(b: Builder, x: Node, chance: float, training: bool | None) -> list[Node]:
    require_float(b, x)
    if training is False:
        raise Declined("drops nothing")
    if chance == 1:  # eager draws nothing then
        return [b.map(lambda x: x * 0, x), b.expand(b.scalar(False, torch.bool), b.result.shape)]
    kept = _bernoulli(b, b.results[1], 1 - chance)
    return [scale_kept(b, x, kept, 1 / (1 - chance)), kept]


@lowers(aten.native_dropout_backward.default)
def scale_kept(b: Builder, x: Node, kept: Node, scale: float) -> Node:
    return b.map(lambda x, kept, scale: x * (kept * scale), x, kept, scale)
