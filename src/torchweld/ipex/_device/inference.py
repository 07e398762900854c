"""What the CPU would report for an operator's results, so that they can be computed in another layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.views import extent
from .operators import Operator


class Geometry(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """A call without its tensors. `infer_call` gives one object for equal calls, which makes a quick key."""

    op: Operator
    args: tuple[Any, ...]  # with a Geometry for each tensor
    results: tuple[Geometry, ...]  # None in the place of a gradient that was not asked for
    chained_at: int | None  # the argument that is the first result of the call before

    @property
    def result(self) -> Geometry:
        return self.results[0]


def described(value: Any) -> Any:
    """As a key."""
    if isinstance(value, Tensor):
        return Geometry(value.dtype, value.shape, value.stride())
    is_sequence = isinstance(value, (list, tuple)) and type(value) is not Geometry
    return tuple(map(described, value)) if is_sequence else value


def _zeros(value: object) -> Any:
    if type(value) is Geometry:
        memory = torch.zeros(extent(value.shape, value.strides), dtype=value.dtype, device="cpu")
        return memory.as_strided(value.shape, value.strides)
    return list(map(_zeros, value)) if type(value) is tuple else value


@functools.lru_cache(maxsize=4096)
def _infer(
    op: Operator, args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...], chained_at: int | None
) -> OperatorCall | None:
    try:
        result = op(*_zeros(args), **{name: _zeros(value) for name, value in keywords})
    except (IndexError, RuntimeError, ValueError):
        return None
    return OperatorCall(op, args, described(result if isinstance(result, tuple) else [result]), chained_at)


def infer_call(op: Operator, args: Sequence[object], chained_at: int | None = None) -> OperatorCall | None:
    """Runs the CPU's operator on zeros, once for each set of shapes and settings. None if it refuses them."""
    return _infer(op, described(args), (), chained_at)


def infer_output(op: Operator, args: Sequence[object], kwargs: dict[str, Any]) -> Sequence[Geometry] | None:
    """As `infer_call`, but once for all values of a float, since those decide no layout."""
    given = [1.0 if type(value) is float else described(value) for value in (*args, *kwargs.values())]
    call = _infer(op, tuple(given[: len(args)]), tuple(zip(kwargs, given[len(args) :])), None)
    return call.results if call else None
