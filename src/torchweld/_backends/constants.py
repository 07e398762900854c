"""The values that follow from the weights alone: folded, packed, and computed only when a step needs them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._ir import movement
from .._ir.graph import frozen, with_ancestors
from .._runtime.memory import WeightPages

PAGES = WeightPages()


class RunInEager(Exception):
    """The call has no program. Eager runs it instead, and raises its own error if the input is bad."""


@dataclass(eq=False)
class _Constant:
    value: Any
    sources: list[torch.Tensor]  # kept, so that no other tensor can come to have an address in the key


# Graphs over the same weights, such as one for each set of keyword arguments, share the packed copies.
_shared: weakref.WeakValueDictionary[Hashable, _Constant] = weakref.WeakValueDictionary()


def evaluate(node: Node, value_of: Callable[[Node], Any], resolve: Callable[[Any], Any] = lambda tree: tree) -> Any:
    args, kwargs = map_arg(resolve((node.args, node.kwargs)), value_of)  # type: ignore[misc]
    try:
        return node.target(*args, **kwargs)  # type: ignore[operator]
    except (IndexError, RuntimeError) as error:
        raise RunInEager(f"{', '.join(node.meta['operators'])} raised: {error}") from error


class Constants:
    def __init__(self, weights: Mapping[int, tuple[torch.Tensor, Hashable]]) -> None:
        """`weights` has each constant placeholder's tensor, with a stamp that changes when its values do."""
        self._weights = {position: (tensor.detach(), stamp) for position, (tensor, stamp) in weights.items()}
        self._entries: dict[tuple[Node, Hashable], _Constant] = {}

    def get(self, node: Node, form: Hashable = None, shape: Callable[[Any], Any] = lambda value: value) -> Any:
        """The node's value, put through `shape`. `form` names what `shape` does. Nothing on the way is kept."""
        entry = self._entries.get((node, form))
        if entry is None:
            sources: list[torch.Tensor] = []
            key = self._key(node, sources), form
            entry = _shared.get(key) or _shared.setdefault(key, _Constant(shape(self._value(node)), sources))
            self._entries[node, form] = entry
        return entry.value

    def _value(self, node: Node) -> Any:
        values: dict[Node, Any] = {}
        for step in with_ancestors(node):
            is_weight = step.op == "placeholder"
            values[step] = self._weight(step.meta["position"]) if is_weight else evaluate(step, values.__getitem__)
        return values[node]

    def _weight(self, position: int) -> torch.Tensor:
        return self._weights[position][0]

    def _key(self, node: Node, sources: list[torch.Tensor]) -> Hashable:
        """The distinct steps that compute the node. Each names its inputs by number, so the key is flat."""
        steps: dict[Hashable, int] = {}
        numbers: dict[Node, int] = {}
        for step in with_ancestors(node):
            description: Hashable
            if step.op == "placeholder" or step.target is movement.literal:
                tensor: Any
                is_weight = step.op == "placeholder"
                tensor, stamp = self._weights[step.meta["position"]] if is_weight else (step.args[0], None)
                sources.append(tensor)
                description = tensor.const_data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), stamp
            else:
                description = step.target, frozen((step.args, step.kwargs), numbers.__getitem__)
            numbers[step] = steps.setdefault(description, len(steps))
        return tuple(steps)
