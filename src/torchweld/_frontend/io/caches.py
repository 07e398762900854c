"""Key-value caches as arguments and results: a graph takes their tensors, and its changes to them are replayed.

A cache's form is a tree of tuples. An int in it is a position among the values, which are tensors and sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from ..._capture.errors import Uncapturable
from ..._capture.symbols import SYMBOLIC
from ..._capture.trace import PLAIN_TYPES
from ..._torch import pytree
from .results import Builder, builder_of

Form: TypeAlias = Any
_PLAIN, _REPEATED = "plain", "repeated"
_COMMON_PLAIN = frozenset({type(None), bool, str, torch.dtype, torch.device})


@functools.lru_cache(maxsize=1024)
def is_cache(kind: type) -> bool:
    """These keep all their state in attributes. A user's subclass may read anything, so it is left to Dynamo."""
    return kind.__module__ == "transformers.cache_utils"


def is_leaf(value: object) -> bool:
    return type(value) is torch.Size or is_cache(type(value))  # type: ignore[arg-type]


class Contents:
    """Gathers the values and the containers of what it describes, each tensor and container once."""

    def __init__(self, containers: Sequence[object] = ()) -> None:
        self.values: list[Any] = []
        self.containers = list(containers)
        self.positions: dict[int, int] = {}
        self._numbers = {id(container): number for number, container in enumerate(containers)}
        self._described: set[int] = set()

    def describe(self, value: Any) -> Form:
        kind: Any = type(value)
        if kind in _COMMON_PLAIN:
            return _PLAIN, kind, value
        if isinstance(value, torch.Tensor):
            position = self.positions.setdefault(id(value), len(self.values))
            if position == len(self.values):
                self.values.append(value)
            return position
        if kind is int or kind in SYMBOLIC:
            self.values.append(value)
            return len(self.values) - 1
        if kind in (list, tuple, dict) or is_cache(kind):
            return self._describe_container(kind, value)
        if kind is torch.Size and any(type(size) is not int for size in value):
            return kind, None, None, tuple(map(self.describe, value))
        if isinstance(value, (*PLAIN_TYPES, type)):
            return _PLAIN, repr(value), value
        raise Uncapturable(f"an object of type {kind.__name__} is returned, or is held by a cache")

    def _describe_container(self, kind: type, value: Any) -> Form:
        if kind is tuple:
            return kind, None, None, tuple(map(self.describe, value))
        number = self._numbers.setdefault(id(value), len(self.containers))
        if number in self._described:
            return _REPEATED, None, number
        self._described.add(number)
        if number == len(self.containers):
            self.containers.append(value)
        if kind is list:
            return kind, number, None, tuple(map(self.describe, value))
        items = value if kind is dict else vars(value)
        return kind, number, tuple(items), tuple(map(self.describe, items.values()))


def build(form: Form, values: Sequence[object], containers: dict[int, Any]) -> Any:
    """Fills the containers that are given in place, and adds those that it makes."""
    if type(form) is int:
        return values[form]
    if len(form) == 3:
        return form[2] if form[0] == _PLAIN else containers[form[2]]
    kind, number, keys, forms = form
    if number is not None and number not in containers:
        containers[number] = kind.__new__(kind)
    items = [build(each, values, containers) for each in forms]
    if number is None:
        return kind(items)
    container = containers[number]
    if kind is list:
        container[:] = items
    else:
        attributes = container if kind is dict else vars(container)
        attributes.clear()
        attributes.update(zip(keys, items))
    return container


class Field(NamedTuple):
    """A place in a cache that holds a tensor or a size, with that value's position before a call and after it."""

    container: int
    key: Any
    before: int
    after: int


def fields_of(before: Form, after: Form) -> list[Field] | None:
    """None unless the call changes nothing but those values."""
    if type(before) is int or type(after) is int or len(before) == 3 or before[1] is None:
        return [] if before == after and not _has_values(before) else None
    if before[:3] != after[:3] or len(before[3]) != len(after[3]):
        return None
    _, number, keys, forms = before
    fields = []
    for key, old, new in zip(keys or range(len(forms)), forms, after[3]):
        inner = [Field(number, key, old, new)] if type(old) is type(new) is int else fields_of(old, new)
        if inner is None:
            return None
        fields += inner
    return fields


def _has_values(form: Form) -> bool:
    return type(form) is int or (len(form) == 4 and any(map(_has_values, form[3])))


@dataclass(frozen=True)
class Change:
    arguments: tuple[Form, ...]  # of the containers among the arguments, after the call
    results: tuple[Form, ...]
    structure: pytree.TreeSpec

    @functools.cached_property
    def builder(self) -> Builder:
        return builder_of(self.structure)


class Outcome:
    """What a call with caches returns, and what it leaves in them. To pytree, it is a node over those values."""

    def __init__(self, values: Sequence[object], change: Change) -> None:
        self.values, self.change = values, change

    def apply(self, containers: Sequence[object]) -> Any:
        """Changes the caller's caches, and gives the result."""
        known = dict(enumerate(containers))
        for form in self.change.arguments:
            build(form, self.values, known)
        leaves = [build(form, self.values, known) for form in self.change.results]
        return self.change.builder(leaves)


def _unflatten(values: Any, change: Change) -> Any:
    outcome = Outcome(list(values), change)
    return outcome if change.arguments else outcome.apply(())


@functools.cache
def _register() -> None:
    pytree.register_pytree_node(Outcome, lambda outcome: (list(outcome.values), outcome.change), _unflatten)


def outcome_of(result: object, containers: Sequence[object]) -> Any:
    """The result itself, if no cache came in and none goes out."""
    leaves, structure = pytree.tree_flatten(result, is_leaf=is_leaf)
    if not containers and not any(is_cache(type(leaf)) for leaf in leaves):  # type: ignore[arg-type]
        return result
    _register()
    contents = Contents(containers)
    arguments = tuple(map(contents.describe, containers))
    return Outcome(contents.values, Change(arguments, tuple(map(contents.describe, leaves)), structure))
