"""The dicts that hold attributes and globals, and which of their names some code has mentioned."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import _torch
from ..._capture.patches import ABSENT, unpatched
from ..._integrations import transformers
from .. import hooks
from . import known
from .bytecode import LONGEST_NAME
from .watches import Names

# Python calls these without naming them.
_SPECIAL_METHODS = {
    *(name for kind in (int, list, dict, set, property, torch.Tensor) for name in dir(kind) if name.startswith("__")),
    *("__call__", "__getattr__", "__enter__", "__exit__", "__next__", "__missing__", "__post_init__"),
} - {"__doc__", "__dict__", "__module__", "__annotations__", "__weakref__"}


class Route(NamedTuple):
    """How a value was reached."""

    label: str
    by_user: bool  # so the value must be known to be safe
    in_library: bool  # from a library's own variables, which are mostly caches and registries


@dataclass(eq=False)
class _Namespace:
    owner: Any
    items: dict[Any, Any]
    seen: dict[Any, Any]
    route: Route
    has_attributes: bool = False  # so any name may be read from it, and not only its `keys`
    keys: set[Any] = field(default_factory=set)


def _ignored_in(owner: object) -> set[str]:
    """Names that change by themselves, to no effect on a result."""
    if isinstance(owner, (torch.autocast, torch.no_grad, torch.enable_grad, torch.set_grad_enabled)):
        return {"prev", "prev_cache_enabled", "prev_fastdtype"}  # kept from entry to exit
    if isinstance(owner, torch.Tensor):
        return {_torch.STATIC_MARK}  # which Dynamo puts on each weight that it meets
    if owner is nn.Module:
        return {"__init__", "__setstate__", "___needs_generation_tag_patch"}  # at Dynamo's first use
    return {transformers.SETUP_FLAG, *hooks.recomputed_attributes(owner)} if isinstance(owner, nn.Module) else set()


class Namespaces:
    def __init__(self, reach: Callable[[tuple[Any, Route]], None]) -> None:
        """`reach` is given each value that a mentioned name leads to."""
        self.names = dict.fromkeys(_SPECIAL_METHODS, False)  # each with whether the user's code mentions it
        self.is_reflective = False
        self._reach = reach
        self._waiting: dict[Any, list[_Namespace]] = defaultdict(list)  # by the names that they hold
        self._namespaces: dict[int, _Namespace] = {}

    def has(self, items: dict[Any, Any]) -> bool:
        return id(items) in self._namespaces

    def add_key(self, items: dict[Any, Any], key: str, route: Route) -> Any:
        """For a dict of which only some keys are read, such as globals. Gives the value as first seen, or ABSENT."""
        namespace = self._namespace(None, items, route)
        namespace.keys.add(key)
        return unpatched(namespace.seen.get(key, ABSENT))

    def make_reflective(self) -> None:
        """From now on, the user's code may read any attribute of the user's objects."""
        if not self.is_reflective:
            self.is_reflective = True
            for namespace in list(self._namespaces.values()):
                self._follow_all(namespace)

    def add_names(self, names: Iterable[str], by_user: bool) -> None:
        for name in names:
            if name not in self.names or (by_user and not self.names[name]):
                self.names[name] = by_user
                for namespace in self._waiting.get(name, ()):
                    self._follow(namespace, name)

    def _namespace(self, owner: object, items: dict[Any, Any], route: Route) -> _Namespace:
        if id(items) not in self._namespaces:
            self._namespaces[id(items)] = _Namespace(owner, items, dict.copy(items), route)
        return self._namespaces[id(items)]

    def add_attributes(self, owner: Any, items: dict[Any, Any], route: Route) -> None:
        namespace = self._namespace(owner, items, route)
        is_new, before = not namespace.has_attributes, namespace.route
        namespace.owner, namespace.has_attributes = owner, True
        namespace.route = (
            route
            if is_new
            else Route(before.label, before.by_user or route.by_user, before.in_library and route.in_library)
        )
        for name in namespace.seen:
            if is_new:
                self._waiting[name].append(namespace)
            if name in self.names:
                self._follow(namespace, name)
        self._follow_all(namespace)

    def _follow(self, namespace: _Namespace, name: str, by_user: bool = False) -> None:
        owner, route, value = namespace.owner, namespace.route, unpatched(namespace.seen[name])
        by_user = by_user or self.names.get(name, False)
        if isinstance(owner, nn.Module):
            if name in _torch.HOOK_TABLES or name in hooks.recomputed_attributes(owner):
                return
            if name == _torch.UNSAVED_BUFFERS and not by_user:  # only for state_dict, and slow to check
                return
            by_user = True  # a library's layer may call whatever the user gave it
        elif isinstance(owner, types.ModuleType):
            by_user = by_user and route.by_user
        if type(value) is str and len(value) <= LONGEST_NAME:  # such as the key of an implementation in a registry
            self.add_names((value,), self.is_reflective)
        label = route.label if name in (_torch.MODULES, _torch.PARAMETERS, _torch.BUFFERS) else f"{route.label}.{name}"
        self._reach((value, Route(label, by_user, route.in_library)))

    def _is_read_whole(self, namespace: _Namespace) -> bool:
        """Libraries are too large for that. Reflection on them goes by the strings that are in reach."""
        owner = namespace.owner
        if isinstance(owner, types.ModuleType) and known.code_of(owner.__name__) is not known.Code.USER:
            return False
        if not namespace.has_attributes or namespace.route.in_library:
            return False
        module = str((owner if isinstance(owner, type) else type(owner)).__module__)
        if module == "logging":  # whose use is a reason anyway
            return False
        # The methods of these read attributes unwatched.
        return self.is_reflective or type(owner) is types.SimpleNamespace or module.partition(".")[0] == "numpy"

    def _follow_all(self, namespace: _Namespace) -> None:
        if self._is_read_whole(namespace):
            for name in namespace.seen:
                if isinstance(name, str) and not name.startswith(("__", "_abc_")):
                    self._follow(namespace, name, by_user=self.is_reflective)

    def watches(self) -> Iterator[Names]:
        names, by_user = frozenset(self.names), any(self.names.values())
        for namespace in self._namespaces.values():
            if by_user or not isinstance(namespace.owner, torch.Tensor):
                yield self._watch_of(namespace, names)

    def _watch_of(self, namespace: _Namespace, names: frozenset[str]) -> Names:
        owner, items = namespace.owner, namespace.items
        chosen: frozenset[str] | None = frozenset(namespace.keys)
        if self._is_read_whole(namespace):
            chosen = None
        elif namespace.has_attributes:
            chosen = names.union(namespace.keys) if namespace.keys else names
        # A library fills its own caches at the first call.
        seen = items if namespace.route.in_library else namespace.seen
        return Names(namespace.route.label, owner, items, chosen, _ignored_in(owner), seen)
