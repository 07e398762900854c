"""Slices and indices whose place depends on sizes. Torch would invent a symbol for one, or skip its check."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._ir.graph import Size
from .._torch import OpOverload
from .errors import NeedsPython

aten = torch.ops.aten
_MOST_PIECES = 1024  # each takes milliseconds to trace, again for every length


def fake_result(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's result on fake tensors."""
    if op is aten.slice.Tensor:
        return _slice(*args, **kwargs)
    if op is aten.select.int:
        return _select(*args, **kwargs)
    if op is aten.unbind.int:
        return _unbind(*args, **kwargs)
    return op(*args, **kwargs)


def _has_known_sign(bound: Size) -> bool:
    return bound is None or statically_known_true(bound >= 0) or statically_known_true(bound < 0)


def _clamped(bound: Size, size: Size) -> Size:
    """Each comparison becomes a guard, so the trace serves all sizes at which the bound falls on the same side."""
    if bound >= 0:
        return size if bound > size else bound
    return 0 if bound < -size else bound + size


def _slice(x: torch.Tensor, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1) -> torch.Tensor:
    if (_has_known_sign(start) and _has_known_sign(end)) or step <= 0:
        return aten.slice.Tensor(x, dim, start, end, step)
    shape, strides = list(x.shape), list(x.stride())
    first = 0 if start is None else _clamped(start, shape[dim])
    last = shape[dim] if end is None else _clamped(end, shape[dim])
    offset = x.storage_offset() + first * strides[dim]
    shape[dim] = (last - first + step - 1) // step if last >= first else 0
    strides[dim] *= step
    return x.as_strided(shape, strides, offset)


def _select(x: torch.Tensor, dim: int, index: Size) -> torch.Tensor:
    if not -x.dim() <= dim < x.dim():
        return aten.select.int(x, dim, index)
    shape, strides = list(x.shape), list(x.stride())
    size, stride = shape.pop(dim), strides.pop(dim)
    if not -size <= index < size:
        raise IndexError(f"select(): index {index} out of range for an axis of size {size}")
    return x.as_strided(shape, strides, x.storage_offset() + (index if index >= 0 else index + size) * stride)


def _unbind(x: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
    """Torch's own would keep an axis whose size it cannot show to be one."""
    count = int(x.size(dim))
    if count > _MOST_PIECES:
        raise NeedsPython(f"the model takes a tensor apart into more than {_MOST_PIECES} pieces")
    return [_select(x, dim, index) for index in range(count)]
