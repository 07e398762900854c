"""Matches a call's arguments to those that were saved, whether they come by position or by keyword."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._frontend.io.arguments import Slot
from .records import Row

_PLAIN = (type(None), bool, int, float, str)


class Signature(NamedTuple):
    """What is kept of `forward`'s. Parameters that come by position alone have no name here."""

    positional: list[str | None]
    keyword_only: list[str]
    defaults: dict[str, Any]

    @staticmethod
    def of(forward: Callable[..., Any]) -> Signature:
        try:
            parameters = list(inspect.signature(forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        return Signature(
            [
                each.name if each.kind is each.POSITIONAL_OR_KEYWORD else None
                for each in parameters
                if each.kind <= each.POSITIONAL_OR_KEYWORD
            ],
            [each.name for each in parameters if each.kind is each.KEYWORD_ONLY],
            {
                each.name: each.default
                for each in parameters
                if type(each.default) in _PLAIN and each.kind is not each.POSITIONAL_ONLY
            },
        )

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str | int, Any]:
        """By name or else by position, without defaults. Keywords for `**kwargs` keep their order, which it can see."""
        names = [*self.positional, *[None] * len(args)]
        bound: dict[str | int, Any] = {names[at] or at: value for at, value in enumerate(args)}
        if twice := bound.keys() & kwargs.keys():
            raise TypeError(f"forward() got multiple values for argument {twice.pop()!r}")
        bound |= {key: kwargs[key] for key in (*self.positional, *self.keyword_only) if key and key in kwargs}
        return {key: value for key, value in (bound | kwargs).items() if not self._is_default(key, value)}  # type: ignore[operator]

    def _is_default(self, key: object, value: object) -> bool:
        return key in self.defaults and type(value) in _PLAIN and repr(value) == repr(self.defaults[key])


def pattern_of(value: object, tensors: list[Any]) -> Hashable:
    """A key for all but the tensors, or their slots, which are added to the list."""
    if isinstance(value, (torch.Tensor, Slot)):
        tensors.append(value)
        return None
    if isinstance(value, Mapping):
        return dict, *[(repr(key), pattern_of(item, tensors)) for key, item in value.items()]
    if isinstance(value, (tuple, list)):
        kind = list if isinstance(value, list) else getattr(value, "_fields", ())
        return kind, *[pattern_of(item, tensors) for item in value]
    # repr tells 1 from 1.0 and True, and makes NaN equal to itself.
    return repr(value)


class _Text(str):
    __repr__ = str.__str__


def with_slots(value: object, fill: Callable[[Any], Any]) -> Any:
    """The arguments with another value in each tensor's or slot's place."""
    if isinstance(value, (torch.Tensor, Slot)):
        return fill(value)
    if isinstance(value, Mapping):
        return {key: with_slots(item, fill) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [with_slots(item, fill) for item in value]
        if isinstance(value, list) or not hasattr(value, "_fields"):
            return items if isinstance(value, list) else tuple(items)
        return Row(items, getattr(value, "_name", type(value).__name__), value._fields)
    return value


def describe(bound: Mapping[str | int, Any], tensor_text: Callable[[Any], str]) -> str:
    filled = with_slots(bound, lambda tensor: _Text(tensor_text(tensor)))
    return f"({', '.join(f'{key}={value!r}' if type(key) is str else repr(value) for key, value in filled.items())})"


def tensor_text(dtype: torch.dtype, shape: Sequence[object]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"
