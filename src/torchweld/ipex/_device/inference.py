"""What the CPU would report for an operator's result, so that it can be computed in another layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.views import extent


class Geometry(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


def described(value: Any) -> Any:
    """As a key."""
    if isinstance(value, Tensor):
        return Geometry(value.dtype, value.shape, value.stride())
    if isinstance(value, (list, tuple)):
        return tuple(map(described, value))
    return 1.0 if type(value) is float else value  # a float's value decides no layout


def _zeros(value: Any) -> Any:
    if type(value) is Geometry:
        memory = torch.zeros(extent(value.shape, value.strides), dtype=value.dtype, device="cpu")
        return memory.as_strided(value.shape, value.strides)
    return list(map(_zeros, value)) if type(value) is tuple else value


@functools.lru_cache(maxsize=4096)
def infer_described(op: Any, args: Any, names: tuple[str, ...] = (), values: Any = ()) -> list[Geometry] | None:
    """`args` has a Geometry for each tensor."""
    try:
        result = op(*_zeros(args), **dict(zip(names, _zeros(values))))
    except (IndexError, RuntimeError, ValueError):
        return None
    return list(described(result if isinstance(result, tuple) else [result]))


def infer_output(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Geometry] | None:
    """Runs the CPU's operator on zeros, once for each set of shapes. None if it refuses them."""
    return infer_described(op, described(args), tuple(kwargs), described(list(kwargs.values())))
