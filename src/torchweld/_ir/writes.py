"""Operators that let a write cost only what it writes. `_passes/in_place.py` puts them into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._runtime.undo import current_log
from .._torch import OpOverload
from .arguments import Arguments
from .graph import Size, Sizes, shape_of
from .movement import writable

aten = torch.ops.aten

_ALONG_ONE_AXIS = (aten.index_copy, aten.index_add, aten.index_fill, aten.index_reduce)
_BY_ELEMENT = (aten.scatter, aten.scatter_add, aten.scatter_reduce)
# These change their first argument only at the positions that a tensor gives.
INDEXED_WRITES = frozenset({aten.index_put, *_ALONG_ONE_AXIS, *_BY_ELEMENT})


class Region(NamedTuple):
    """A view of a tensor, as in `movement.restride`."""

    shape: Sizes
    strides: Sizes
    offset: Size

    def is_same(self, other: Region) -> bool:
        same_strides = all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides))
        return self.shape == other.shape and self.offset == other.offset and same_strides


class WriteArgs(Arguments):
    """Of `movement.overwrite` or `indexed_write`."""

    x: Node
    layout: Sizes
    in_place: bool


class OverwriteArgs(WriteArgs):
    value: Node
    strides: Sizes
    offset: Size

    @property
    def region(self) -> Region:
        return Region(shape_of(self.value), self.strides, self.offset)


def indexed_write(
    x: Tensor,
    layout: Sequence[int],
    region: Region,
    op: OpOverload,
    args: Sequence[object],
    options: Mapping[str, object],
    in_place: bool = False,
) -> Tensor:
    """`x` after a region of it is replaced with `op(region, *args, **options)`. `op` is one of INDEXED_WRITES."""
    base = writable(x, layout, in_place)
    part = base.as_strided(region.shape, region.strides, base.storage_offset() + region.offset)
    if current_log().covers(base):
        _log_old_values(part, op, args)
    name, overload = op.__name__.split(".")
    getattr(getattr(aten, f"{name}_"), overload)(part, *args, **options)
    return base


def _log_old_values(x: Tensor, op: OpOverload, args: Sequence[Any]) -> None:
    """The indices are copied, since the program may go on to change them."""
    if op.overloadpacket in _BY_ELEMENT:
        axis, index = args[0], args[1].clone()
        current_log().add(partial(x.scatter_, axis, index, x.gather(axis, index)))
        return
    if op.overloadpacket in _ALONG_ONE_AXIS:
        x = x if x.dim() else x.unsqueeze(0)
        indices = [*[None] * (args[0] % x.dim()), args[1].clone()]
    else:
        indices = [None if index is None else index.clone() for index in args[0]]
    current_log().add(partial(aten.index_put_.default, x, indices, aten.index.Tensor(x, indices)))


def borrow(x: Tensor, layout: Sequence[int], regions: Sequence[Region]) -> Tensor:
    """A caller's tensor in a form that later nodes may write to: by `overwrite` in `regions`, or by `indexed_write`.

    The native engine gives the tensor's own memory instead of this copy, while an undo log covers it.
    """
    return writable(x, layout, in_place=False)


def append(x: Tensor, new: Tensor) -> Tensor:
    """Writes the last positions of `x`, which are past the end of a cache and so need no undoing. Gives `x`."""
    x[..., x.shape[-2] - new.shape[-2] :, :] = new
    return x


def snapshot(x: Tensor) -> Tensor:
    """A copy, for those who read `x` after its memory has been overwritten."""
    return x.clone()
