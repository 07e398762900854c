"""Rules for operators that need no arithmetic: views, plain copies and fills."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._codegen.formula import DTYPES
from ..._ir import compute, movement
from ..._ir.arguments import ContractionArgs
from ..._ir.graph import Level, Size, Sizes, dtype_of, level_of, shape_of
from .builder import Builder, Declined, lowers

aten = torch.ops.aten


@lowers(aten.clone, aten.alias, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, free=True)
def same(b: Builder, x: Node, **_: object) -> Node:
    if dtype_of(x).is_complex:
        raise Declined("no kernel for complex numbers")  # the copy may resolve a lazy conjugate
    return x


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, free=True)
def reshape(b: Builder, x: Node, *_: object) -> Node:
    shape, layer = b.result.shape, x.all_input_nodes[0] if x.target is movement.reshape else x
    is_product = layer.target is compute.linear and b.is_only_reader() and shape[-1:] == shape_of(layer)[-1:]
    if not (is_product and 2 < len(shape) <= 5 and shape != shape_of(layer)):
        return b.reshape(x, shape)
    # torch flattens the leading axes for the product. Kept apart, they leave no reshape in the way of fusion.
    args = ContractionArgs(layer)
    source = b.reshape(args.x, (*shape[:-1], shape_of(args.x)[-1]))
    unflattened = b.add_result(compute.linear, *args.replacing(x=source))
    unflattened.meta.update({key: layer.meta[key] for key in ("module", "operators", "captured")})
    return unflattened


@lowers(aten.permute, free=True)
def permute(b: Builder, x: Node, order: Sequence[int]) -> Node:
    return b.permute(x, [axis % len(order) for axis in order])


@lowers(aten.transpose, aten.t, free=True)
def transpose(b: Builder, x: Node, first: int = 0, second: int = -1) -> Node:
    order = list(range(len(shape_of(x))))
    if order:
        order[first], order[second] = order[second], order[first]
    return b.permute(x, order)


@lowers(aten.expand, free=True)
def expand(b: Builder, x: Node, *_: object, **__: object) -> Node:
    return b.expand(x, b.result.shape)


@lowers(aten.slice, free=True)
def narrow(b: Builder, x: Node, axis: int = 0, start: Size = None, stop: Size = None, step: Size = 1) -> Node:
    if b.result.shape == shape_of(x):
        return x
    return b.add_result(movement.narrow, x, axis % len(shape_of(x)), start, stop, step)


@lowers(aten.select, free=True)
def select(b: Builder, x: Node, axis: int, index: Size) -> Node:
    return b.add_result(movement.select, x, axis % len(shape_of(x)), index)


@lowers(aten.split, aten.unsafe_split, aten.split_with_sizes, free=True)
def split(b: Builder, x: Node, _: object, axis: int = 0) -> list[Node]:
    axis %= len(shape_of(x))
    sizes = [spec.shape[axis] for spec in b.results]
    return [b.narrow(x, axis, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes)]


@lowers(aten.unbind, free=True)
def unbind(b: Builder, x: Node, axis: int = 0) -> list[Node]:
    return [select(b, x, axis, index) for index in range(len(b.results))]


@lowers(movement.restride, free=True)
def restride(b: Builder, x: Node, layout: Sizes, shape: Sizes, strides: Sizes, offset: Size) -> Node:
    moves = any(size != 1 and old != new for size, old, new in zip(shape, layout, strides))
    if tuple(shape) == shape_of(x) and offset == 0 and not moves:
        return x
    return b.add_result(movement.restride, x, layout, shape, strides, offset)


@lowers(movement.overwrite)
def overwrite(b: Builder, *args: object) -> Node:
    return b.add_result(movement.overwrite, *args)


@lowers(aten.copy, free=True)
def copy(b: Builder, _: Node, source: Node, non_blocking: bool = False) -> Node:
    dtypes = {dtype_of(source), b.result.dtype}
    if len(dtypes) > 1 and (level_of(source) is not Level.RUNTIME or not dtypes <= set(DTYPES)):
        cast = b.add(aten.to.dtype, source, b.result.dtype, shape=shape_of(source), dtype=b.result.dtype)
        cast.meta.update(reason=f"no kernel for {dtypes - set(DTYPES)}")
        source = cast
    shape = shape_of(source)[max(len(shape_of(source)) - len(b.result.shape), 0) :]
    return b.expand(b.reshape(b.cast(source, b.result.dtype), shape), b.result.shape)


@lowers(aten.repeat)
def repeat(b: Builder, x: Node, counts: Sequence[Size]) -> Node:
    shape = [1] * (len(counts) - len(shape_of(x))) + list(shape_of(x))
    spaced = b.reshape(x, [size for each in shape for size in (1, each)])
    return b.reshape(b.expand(spaced, [size for pair in zip(counts, shape) for size in pair]), b.result.shape)


def _fill(b: Builder, value: float) -> Node:
    return b.expand(b.scalar(value, b.result.dtype), b.result.shape)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, free=True)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
def zeros(b: Builder, *_: object, **__: object) -> Node:
    return _fill(b, 0)


@lowers(aten.ones, aten.ones_like, aten.new_ones, free=True)
def ones(b: Builder, *_: object, **__: object) -> Node:
    return _fill(b, 1)


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, free=True)
def full(b: Builder, *args: Any, **_: object) -> Node:
    return _fill(b, args[-1])


lowers(aten.fill.Tensor)(copy)
