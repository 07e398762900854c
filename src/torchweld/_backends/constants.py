"""The values that follow from the weights alone: folded, packed, and computed only when a step needs them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import Node
from torch.fx.immutable_collections import immutable_list
from torch.fx.node import map_aggregate

from .._ir import movement
from .._ir.graph import Size, arguments, frozen, with_ancestors
from .._progress import PACKING, working
from .._quant.rounding import checksum_of
from .._runtime.views import Buffer, View
from .._runtime.weight_pages import WeightPages

PAGES = WeightPages()
_PLAIN = frozenset({int, bool, float, type(None), torch.dtype, torch.device})
_Name: TypeAlias = tuple[Node, Hashable]  # a node, and the form that its value is put in


class RunInEager(Exception):
    """The call has no program. Eager runs it instead, and raises its own error if the input is bad."""


@dataclass(eq=False)
class _Constant:
    value: Any
    sources: list[torch.Tensor]  # kept, so that no other tensor can come to have an address in the key


# Graphs over the same weights, such as one for each set of keyword arguments, share the packed copies.
_shared: weakref.WeakValueDictionary[Hashable, _Constant] = weakref.WeakValueDictionary()


def _filled(value_of: Callable[[Node], Any], size_of: Callable[[Size], Size], tree: Any) -> Any:
    """Not a closure: one that calls itself is a cycle, which would hold the values until a garbage collection."""
    kind = type(tree)
    if kind is Node:
        return value_of(tree)
    if kind in _PLAIN:
        return tree
    filled = partial(_filled, value_of, size_of)
    if kind is tuple or kind is immutable_list:  # the usual trees, for which fx's walk is too slow
        return (tuple if kind is tuple else list)(map(filled, tree))
    return map_aggregate(tree, filled) if isinstance(tree, (tuple, list, dict, slice)) else size_of(tree)


def evaluate(node: Node, value_of: Callable[[Node], Any], size_of: Callable[[Size], Size] = lambda size: size) -> Any:
    filled = partial(_filled, value_of, size_of)
    args, kwargs = filled(node.args), {name: filled(value) for name, value in node.kwargs.items()}
    try:
        return node.target(*args, **kwargs)  # type: ignore[operator]
    except (IndexError, RuntimeError) as error:
        raise RunInEager(f"{', '.join(node.meta['operators'])} raised: {error}") from error


class Weight(NamedTuple):
    tensor: torch.Tensor
    stamp: Hashable  # changes when the values do

    def identity(self) -> Hashable:
        return self.tensor.const_data_ptr(), self.tensor.dtype, self.tensor.shape, self.tensor.stride(), self.stamp  # type: ignore[attr-defined]


def _unchanged(value: object) -> Any:
    return value


def _is_same(new: Any, old: Any) -> bool:
    """A verdict on a weight often outlasts a change to it."""
    is_verdict = isinstance(new, torch.Tensor) and new.dtype == torch.bool
    return new is old or (is_verdict and torch.equal(new, old))


class Constants:
    """Of one graph. Steps reach a constant through a slot, so a weight can change under a plan."""

    def __init__(self, weights: Mapping[int, tuple[torch.Tensor, Hashable]]) -> None:
        """`weights` has each constant placeholder's tensor and stamp."""
        self._weights: dict[int, Weight] = {}
        self._entries: dict[_Name, _Constant] = {}
        self._positions: dict[Node, frozenset[int]] = {}
        self._slots: dict[_Name, tuple[View, Callable[[Any], View]]] = {}
        self._baked: dict[_Name, tuple[Any, Callable[[Any], Any]]] = {}
        self.update(weights)

    def value(self, node: Node, form: Hashable = None, shape: Callable[[Any], Any] = _unchanged) -> Any:
        """The node's value, put through `shape`. `form` names what `shape` does. Nothing on the way is kept."""
        entry = self._entries.get((node, form))
        if entry is None:
            sources: list[torch.Tensor] = []
            key = self._key(node, sources), form
            entry = _shared.get(key) or _shared.setdefault(key, _Constant(shape(self._value(node)), sources))
            self._entries[node, form] = entry
        return entry.value

    def get(self, node: Node, form: Hashable = None, shape: Callable[[Any], Any] = _unchanged) -> Any:
        """A value that a plan bakes in, so that no plan outlives it."""
        self._baked[node, form] = (value := self.value(node, form, shape)), shape
        return value

    def slot(self, node: Node, form: Hashable, pack: Callable[[Any], View]) -> View:
        """A view whose buffer follows the weights."""
        if (node, form) not in self._slots:
            with working("Packing weights", PACKING):
                view = self.value(node, form, pack)
            self._slots[node, form] = view._replace(buffer=Buffer(0, view.buffer.constant)), pack
        return self._slots[node, form][0]

    def positions_of(self, node: Node) -> frozenset[int]:
        """Of the weights that the node is computed from."""
        if node not in self._positions:
            weights = (step for step in with_ancestors(node) if step.op == "placeholder")
            self._positions[node] = frozenset(step.meta["position"] for step in weights)
        return self._positions[node]

    def update(self, weights: Mapping[int, tuple[torch.Tensor, Hashable]]) -> set[int]:
        """Gives the positions of those that have changed. `refresh` must follow."""
        new, old = {at: Weight(tensor.detach(), stamp) for at, (tensor, stamp) in weights.items()}, self._weights
        changed = {at for at in old if new[at].identity() != old[at].identity()}
        self._weights = new
        self._entries = {
            name: entry for name, entry in self._entries.items() if changed.isdisjoint(self.positions_of(name[0]))
        }
        return changed

    def refresh(self) -> bool:
        """Fills the slots with the present values. False if a plan would now be made otherwise."""
        try:
            for name, (old, shape) in self._baked.items():
                if not _is_same(self.value(*name, shape), old):
                    return False
            for name, (slot, pack) in self._slots.items():
                view = self.value(*name, pack)
                if view[1:] != slot[1:]:
                    return False
                slot.buffer.constant = view.buffer.constant
        except RunInEager:
            return False
        return True

    def forget_uses(self) -> None:
        """When all plans are dropped."""
        self._slots, self._baked = {}, {}

    def _value(self, node: Node) -> Any:
        values: dict[Node, Any] = {}
        for step in with_ancestors(node):
            is_weight = step.op == "placeholder"
            values[step] = self._weight(step.meta["position"]) if is_weight else evaluate(step, values.__getitem__)
        return values[node]

    def _weight(self, position: int) -> torch.Tensor:
        return self._weights[position].tensor

    def _key(self, node: Node, sources: list[torch.Tensor]) -> Hashable:
        """The distinct steps that compute the node. Each names its inputs by number, so the key is flat."""
        steps: dict[Hashable, int] = {}
        numbers: dict[Node, int] = {}
        for step in with_ancestors(node):
            description: Hashable
            if step.op == "placeholder":
                weight = self._weights[step.meta["position"]]
                sources.append(weight.tensor)
                description = weight.identity()
            elif step.target is movement.literal:  # each graph has its own copy of what calibration saw
                (tensor,) = arguments(step)
                description = tensor.dtype, tensor.shape, tensor.stride(), checksum_of(tensor.resolve_conj().flatten())
            else:
                description = step.target, frozen((step.args, step.kwargs), numbers.__getitem__)
            numbers[step] = steps.setdefault(description, len(steps))
        return tuple(steps)
