"""Fake tensors guess a result's strides, and for some operators the CPU kernel decides otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from .._fused.graph import leaves
from .._runtime.views import extent
from .symbols import SYMBOLIC, empty_in_order, memory_order

aten = torch.ops.aten
_PREDICTABLE = (aten.clone, aten._to_copy, aten.bmm, aten.copy, aten._scaled_dot_product_flash_attention_for_cpu)


def _example(number: Any) -> Any:
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def _real_zeros(value: Any, device: str = "cpu") -> Any:
    if not isinstance(value, torch.Tensor):
        return _example(value)
    shape, strides = ([_example(size) for size in sizes] for sizes in (value.shape, value.stride()))
    tensor = torch.empty_strided(shape, strides, dtype=value.dtype, device=device)
    if device == "cpu":
        tensor.as_strided((extent(shape, strides),), (1,)).zero_()
    return tensor


def _has_plain_layout(tensor: torch.Tensor) -> bool:
    strides = [_example(stride) for stride in tensor.stride()]
    return strides == sorted(strides, reverse=True)


def as_on_cpu(op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """The fake result in the layout that the real operator gives. Only unusual input layouts need asking."""
    if op.namespace != "aten" or op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket in _PREDICTABLE:
        return result
    tensors = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, torch.Tensor)]
    if op.overloadpacket is aten._unsafe_view or all(t.dim() < 3 or _has_plain_layout(t) for t in tensors):
        return result
    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad():
        try:
            real_args, real_kwargs = map_aggregate((args, kwargs), _real_zeros)  # type: ignore[misc]
            real = leaves(op(*real_args, **real_kwargs))
        except (IndexError, RuntimeError):
            return result  # zeros are no input for this operator
        orders = iter(
            [
                memory_order(true) if torch.is_tensor(true) and _differs(true, _real_zeros(fake, "meta")) else None
                for true, fake in zip(real, leaves(result))
            ]
        )

    def relaid(fake: Any) -> Any:
        order = next(orders)
        return fake if order is None else empty_in_order(fake.shape, order, fake.dtype)

    return type(result)(map(relaid, result)) if isinstance(result, (tuple, list)) else relaid(result)


def _differs(true: torch.Tensor, guess: torch.Tensor) -> bool:
    return true.shape == guess.shape and true.stride() != guess.stride()
