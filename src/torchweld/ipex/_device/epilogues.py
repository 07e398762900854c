"""The operators that can join a deferred convolution. Each has a formula, and the CPU's kernel that it equals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._codegen.formula import Formula, apply, select
from .memory import CPU, on_host, owned_memory
from .operators import aten

_NORM, _SUM, _ACTIVATION = range(3)


class Step(NamedTuple):
    place: int  # in the order in which steps may join
    key: Hashable  # all that the formula depends on
    formula: Callable[..., Formula]  # of the values so far, and of the operands
    apply: Callable[..., Tensor]  # likewise
    operands: tuple[Any, ...] = ()  # on the host, or deferred


def _clamp(x: Formula, low: float = -1.0, high: float = 1.0) -> Formula:
    return apply("at_most", apply("at_least", x, low), high)


def _leak(x: Formula, slope: float = 0.01) -> Formula:
    return select(x > 0, x, x * slope)


_ACTIVATIONS: dict[str, Callable[..., Formula]] = {  # those whose formula rounds as the CPU's kernel does
    "relu": lambda x: apply("at_least", x, 0),
    "hardtanh": _clamp,
    "leaky_relu": _leak,
}


@functools.lru_cache(maxsize=16)
def activation(name: str, *settings: Any) -> Step | None:
    if name not in _ACTIVATIONS or not all(type(each) in (int, float) and abs(each) < 1e38 for each in settings):
        return None

    def with_settings(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x: function(x, *settings)

    return Step(_ACTIVATION, (name, settings), with_settings(_ACTIVATIONS[name]), with_settings(getattr(aten, name)))


def sum_with(other: Any) -> Step:
    return Step(_SUM, "sum", Formula.__add__, torch.add, (other,))


def batch_norm(x: Tensor, tensors: Sequence[Tensor | None], eps: float) -> Step | None:
    """In eval mode, from the weight, bias, mean and variance. It is kept until one of them is written to."""
    key: list[Any] = [x.dim(), x.shape[1], eps]
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        elif memory := owned_memory(tensor):
            key.append((memory.stamp(), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))
        else:
            return None
    if key[-1] is None or memory is None:
        return None
    known = memory.derived.get(batch_norm)
    if known is None or known[0] != key:
        aliases = [tensor if tensor is None else on_host(tensor) for tensor in tensors]
        known = memory.derived[batch_norm] = key, _new_batch_norm(x, aliases, eps)
    return known[1]


def _new_batch_norm(x: Tensor, tensors: Sequence[Tensor | None], eps: float) -> Step | None:
    weight, bias, mean, variance = tensors

    def normalized(values: Tensor, bias: Tensor | None = bias, mean: Tensor | None = mean) -> Tensor:
        return torch.batch_norm(values, weight, bias, mean, variance, False, 0.0, eps, False)

    # The CPU's kernel gives its own scale and shift, so the formula rounds as it does.
    zeros = torch.zeros(1, x.shape[1], *[1] * (x.dim() - 2), dtype=torch.float32, device=CPU)
    shift, scale = normalized(zeros)[0], normalized(zeros + 1, None, zeros.flatten())[0]
    if not math.isfinite((scale + shift).sum()):
        return None
    return Step(
        _NORM, "batch_norm", functools.partial(apply, "fma"), lambda values, *_: normalized(values), (scale, shift)
    )
