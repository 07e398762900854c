"""Fake tensors accept dtypes and numbers that the CPU's kernels refuse. A run on a few elements finds those."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ..._ir.graph import dtype_of, shape_of
from .builder import Builder, Declined


def miniature(value: object) -> Any:
    """A small tensor that broadcasts as this node does, or a number of this size's type."""
    if isinstance(value, Node):
        shape = [1 if size == 1 else 2 for size in shape_of(value)]
        return torch.ones(shape, dtype=dtype_of(value), device="cpu")
    if isinstance(value, sympy.Basic):
        return (1 if value.is_integer else 1.0) if isinstance(value, sympy.Expr) else True
    return value


def dry_run(b: Builder, *args: Any, **kwargs: Any) -> None:
    """Declines a call that eager would refuse, so that ATen raises eager's error."""
    small_args, small_kwargs = map_aggregate((args, kwargs), miniature)  # type: ignore[misc]
    try:
        with torch.autocast("cpu", enabled=False):
            result = b.operator(*small_args, **small_kwargs)
    except (IndexError, RuntimeError, OverflowError) as error:
        raise Declined(f"torch refuses these arguments: {error}") from error
    if (result[0] if isinstance(result, tuple) else result).dtype != b.result.dtype:
        raise Declined("the result's dtype is not the traced one")
