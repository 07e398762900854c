"""Rules for layer, batch and group norm. RMS norm arrives as its parts, which fusion joins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.fx import Node

from ..._codegen.formula import Formula, Term, apply
from ..._ir.graph import Size, dtype_of, shape_of
from .builder import Builder, Declined, lowers

aten = torch.ops.aten
_mean = partial(apply, "mean")
_Affine = Node | None  # a norm may lack its weight or its bias
_LONGEST_ROW = 2.0**28  # whose sum of squares is shown not to overflow


def _require_dtypes(x: Node, *parameters: Node | None) -> None:
    """Fake tensors let other mixtures pass. ATen then raises eager's error."""
    dtypes = {dtype_of(parameter) for parameter in parameters if parameter}
    if not dtype_of(x).is_floating_point or not (dtypes <= {dtype_of(x)} or dtypes == {torch.float32}):
        raise Declined("needs a floating-point input, and parameters in its dtype or in float32")


def _inverse_root(variance: Formula, eps: Term) -> Formula:
    return 1 / apply("sqrt", variance + eps)


def _scale(mean: Formula, variance: Formula, eps: Term) -> Formula:
    """Where torch's sum of squares may overflow, its order decides between zero and NaN. Such calls go to eager."""
    return apply("unless_infinite", _inverse_root(variance, eps), (mean * mean + variance) * _LONGEST_ROW)


def _scale_of(x: Formula, eps: Term) -> Formula:
    centred = x - _mean(x)
    return _scale(_mean(x), _mean(centred * centred), eps)


def _affine(x: Formula, weight: Formula | None, bias: Formula | None) -> Formula:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalized(x: Formula, weight: Formula | None, bias: Formula | None, eps: Term) -> Formula:
    return _affine((x - _mean(x)) * _scale_of(x, eps), weight, bias)


def _with_statistics(
    b: Builder, x: Node, weight: _Affine, bias: _Affine, eps: float, axes: Sequence[int]
) -> list[Node]:
    _require_dtypes(x, weight, bias)
    statistics = (lambda value, _: _mean(value), _scale_of)
    return [
        b.map(_normalized, x, weight, bias, eps, axes=axes),
        *(
            b.reshape(b.map(statistic, x, eps, dtype=spec.dtype, axes=axes, collapse=True), spec.shape)
            for statistic, spec in zip(statistics, b.results[1:])
        ),
    ]


@lowers(aten.native_layer_norm)
def layer_norm(b: Builder, x: Node, shape: Sequence[Size], weight: _Affine, bias: _Affine, eps: float) -> list[Node]:
    rank = len(shape_of(x))
    return _with_statistics(b, x, weight, bias, eps, range(rank - len(shape), rank))


def per_channel(b: Builder, x: Node, vector: Node) -> Node:
    return b.reshape(vector, (math.prod(shape_of(vector)), *[1] * (len(shape_of(x)) - 2)))


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_of_batch(
    b: Builder, x: Node, weight: _Affine, bias: _Affine, training: bool, _: float, eps: float
) -> list[Node]:
    axes = (0, *range(2, len(shape_of(x))))
    return _with_statistics(b, x, weight and per_channel(b, x, weight), bias and per_channel(b, x, bias), eps, axes)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_of_running(
    b: Builder, x: Node, weight: _Affine, bias: _Affine, mean: Node, variance: Node, _: float, eps: float
) -> list[Node]:
    _require_dtypes(x, weight, bias, mean, variance)
    wide = partial(b.map, dtype=torch.float32)
    scale = wide(lambda variance, weight: _affine(_inverse_root(variance, eps), weight, None), variance, weight)
    shift = wide(lambda mean, scale, bias: _affine(-mean, scale, bias), mean, scale, bias)
    unused = [b.expand(b.scalar(0, spec.dtype), spec.shape) for spec in b.results[1:]]
    return [b.map(_affine, x, per_channel(b, x, scale), per_channel(b, x, shift)), *unused]


@lowers(aten.native_batch_norm.default)
def batch_norm(
    b: Builder,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    training: bool,
    *rest: float,
) -> list[Node]:
    if training:
        return batch_norm_of_batch(b, x, weight, bias, training, *rest)
    return batch_norm_of_running(b, x, weight, bias, mean, variance, *rest)


@lowers(aten.native_group_norm)
def group_norm(
    b: Builder,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: Size,
    channels: Size,
    _: Size,
    groups: Size,
    eps: float,
) -> list[Node]:
    """Averages over space first and over each group second, so that vectors are full in either layout."""
    _require_dtypes(x, weight, bias)
    shape = shape_of(x)
    space, grouped = range(2, len(shape)), (batch, groups, channels // groups)
    wide = partial(b.map, dtype=torch.float32)

    def group_mean(function: Callable[..., Formula], *inputs: Node) -> Node:
        by_channel = wide(lambda *terms: _mean(function(*terms)), *inputs, axes=space, collapse=True) if space else None
        return wide(_mean, b.reshape(by_channel or wide(function, *inputs), grouped), axes=(2,))

    def spread(statistic: Node) -> Node:
        return b.reshape(statistic, (batch, channels, *[1] * len(space)))

    mean = group_mean(lambda value: value, x)
    variance = group_mean(lambda value, mean: (value - mean) * (value - mean), x, spread(mean))
    inverse = wide(_scale, mean, variance, eps)
    parameters = (vector and per_channel(b, x, vector) for vector in (weight, bias))
    result = b.map(
        lambda v, m, scale, *rest: _affine((v - m) * scale, *rest), x, spread(mean), spread(inverse), *parameters
    )
    firsts = (b.reshape(b.narrow(statistic, 2, 0, 1), (batch, groups)) for statistic in (mean, inverse))
    return [result, *(b.cast(first, spec.dtype) for first, spec in zip(firsts, b.results[1:]))]
