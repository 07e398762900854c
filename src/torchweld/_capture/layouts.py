"""Fake tensors guess a result's strides, and for some operators the CPU kernel decides otherwise."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from .._ir.graph import Size, leaves
from .._ir.sizes import SizeValues
from .._runtime.views import extent
from .._torch import OpOverload, disable_current_modes, no_python_dispatcher
from .symbols import SYMBOLIC, empty_in_order, expression_of, memory_order

aten = torch.ops.aten
_PREDICTABLE = {
    *(aten.clone, aten._to_copy, aten.copy, aten._unsafe_view),
    *(aten.mm, aten.addmm, aten.bmm, aten._grouped_mm, aten._scaled_dot_product_flash_attention_for_cpu),
}

Example = Callable[[Any], Any]  # gives a value to a number that may be symbolic
Orders = list[tuple[int, ...] | None]  # of each result's axes in memory, where the guess is wrong


def _at_hand(number: object) -> Size:
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def _without_ones(number: object) -> Size:
    """An axis of one fits any layout, so it shows nothing about the other sizes that the trace will serve."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression, hints = number.node.expr, number.node.shape_env.backed_var_to_val
    values = SizeValues({symbol.name: max(int(hints[symbol]), 2) for symbol in expression.free_symbols})
    return values(expression)


def _real(value: object, example: Example, filling: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return example(value)
    shape, strides = list(map(example, value.shape)), list(map(example, value.stride()))
    tensor = torch.empty_strided(shape, strides, dtype=value.dtype, device="cpu")
    tensor.as_strided((extent(shape, strides),), (1,)).fill_(filling)
    return tensor


def _tied_sizes(tensor: torch.Tensor) -> list[tuple[Size, Size]]:
    """Of the axes that have the same stride, as after `unfold`. Kernels order those by size."""
    axes = [(size, _without_ones(stride)) for size, stride in zip(tensor.shape, tensor.stride())]
    pairs = itertools.combinations([axis for axis in axes if _without_ones(axis[0]) > 1 and axis[1]], 2)
    return [(one, other) for (one, stride), (other, same) in pairs if stride == same]


def _has_plain_layout(tensor: torch.Tensor) -> bool:
    strides = list(map(_without_ones, tensor.stride()))
    return strides == sorted(strides, reverse=True) and not _tied_sizes(tensor)


def _real_results(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], example: Example) -> list[Any]:
    """Empty if the operator takes neither zeros, as an index would, nor ones, as a divisor would."""
    with disable_current_modes(), no_python_dispatcher(), torch.no_grad():
        for filling in (0, 1):
            try:
                real_args, real_kwargs = map_aggregate((args, kwargs), lambda value: _real(value, example, filling))  # type: ignore[misc]  # noqa: B023
                return leaves(op(*real_args, **real_kwargs))
            except (IndexError, RuntimeError, ValueError):
                continue
    return []


def _wrong_axes(real: object, fake: object, example: Example) -> list[int]:
    """The sizes of the axes whose strides were guessed wrongly."""
    if not torch.is_tensor(real) or not torch.is_tensor(fake) or list(real.shape) != list(map(example, fake.shape)):
        return []
    return [size for size, true, guess in zip(real.shape, real.stride(), fake.stride()) if true != example(guess)]


def _is_misplaced(reals: Sequence[object], fakes: Sequence[object], example: Example) -> bool:
    return any(size > 1 for real, fake in zip(reals, fakes) for size in _wrong_axes(real, fake, example))


def grouped_product(x: torch.Tensor, weights: torch.Tensor, *_: object) -> torch.Tensor:
    """The fake result of `_grouped_mm`, whose own rule takes only bf16. Real rows are padded to 16 bytes."""
    columns, step = weights.shape[2], 16 // x.itemsize
    return x.new_empty_strided((x.shape[0], columns), (-(-columns // step) * step, 1))


class CpuLayouts:
    """Of one trace, whose repeated layers ask the same questions."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Orders] = {}

    def relaid(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """The fake result in the layout that the real operator gives."""
        if op.namespace != "aten" or op.is_view or op.overloadpacket in _PREDICTABLE:
            return result
        key: Any = op, map_aggregate((args, kwargs), _outline)
        if key not in self._known:
            self._known[key] = _true_orders(op, args, kwargs, result)
        if not self._known[key]:
            return result
        orders = iter(self._known[key])

        def in_order(fake: Any) -> Any:
            order = next(orders, None)
            return fake if order is None else empty_in_order(fake.shape, order, fake.dtype)

        return type(result)(map(in_order, result)) if isinstance(result, (tuple, list)) else in_order(result)


def _outline(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, *map(expression_of, (*value.shape, *value.stride()))
    return type(value), expression_of(value)


def _true_orders(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Orders:
    """Only unusual input layouts need asking."""
    tensors = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, torch.Tensor)]
    if all(map(_has_plain_layout, tensors)):
        return []
    for one, other in itertools.chain(*map(_tied_sizes, tensors)):
        bool(one > other), bool(one < other)  # guards
    fakes, reals = leaves(result), _real_results(op, args, kwargs, _at_hand)
    sizes = [size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)]
    has_ones = any(_at_hand(size) == 1 != _without_ones(size) for size in sizes)
    if _is_misplaced(reals, fakes, _at_hand) or (
        has_ones and _is_misplaced(_real_results(op, args, kwargs, _without_ones), fakes, _without_ones)
    ):
        for size in sizes:
            bool(size == 1)  # a guard, since the kernel's choice may turn on it
    elif has_ones or not reals:
        return []
    with disable_current_modes(), no_python_dispatcher():
        return [memory_order(real) if _wrong_axes(real, fake, _at_hand) else None for real, fake in zip(reals, fakes)]
