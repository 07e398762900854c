"""Operators that compute nothing. The first few are views: they cost no step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(tuple(order))


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(shape)


def narrow(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def select(x: Tensor, axis: int, index: int) -> Tensor:
    return x.select(axis, index)


def with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    """The same values, laid out as eager has them."""
    if x.stride() == tuple(strides):
        return x
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


def restride(x: Tensor, layout: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Any view of the memory that `x` fills when it has the strides `layout`."""
    base = with_strides(x, layout)
    return base.as_strided(shape, strides, base.storage_offset() + offset)


VIEWS = (reshape, permute, expand, narrow, select, restride)


def writable(x: Tensor, layout: Sequence[int], in_place: bool) -> Tensor:
    """`x` with the strides `layout`. With `in_place`, nothing else needs its values, so a copy may be spared."""
    if in_place and x.stride() == tuple(layout):
        return x
    return torch.empty_strided(x.shape, layout, dtype=x.dtype, device=x.device).copy_(x)


def overwrite(
    x: Tensor, layout: Sequence[int], value: Tensor, strides: Sequence[int], offset: int, in_place: bool = False
) -> Tensor:
    """`x` after `value` is written through a view of it, which is given as in `restride`."""
    base = writable(x, layout, in_place)
    base.as_strided(value.shape, strides, base.storage_offset() + offset).copy_(value)
    return base


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(pieces), axis)


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: float) -> Tensor:
    """Pads every axis. A negative amount crops."""
    return F.pad(x, [amount for pair in reversed(list(zip(before, after))) for amount in pair], value=value)


def filled(value: float, dtype: torch.dtype) -> Tensor:
    return torch.full((), value, dtype=dtype, device="cpu")


def literal(tensor: Tensor) -> Tensor:
    """A tensor that the model's code spells out."""
    return tensor
