"""The Python state that a module's forward can read: attributes, containers, configs, globals and closures.

A trace has all this baked in, so it holds only while the snapshot does.
"""

from __future__ import annotations

import operator
import random
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from .._capture.trace import PLAIN_TYPES
from . import hooks, tripwires
from .surroundings import Attributes, Surroundings

_MAX_DEPTH = 4
_MAX_TRIPS = 8
_MAX_ITEMS = 256  # of a longer container, such as a vocabulary, only the length is watched
_OWN_TO_MODULES = frozenset(vars(nn.Module())) - {"training"}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_UNWATCHED_PACKAGES = ("logging", "torchweld")
_CHANGE_UNSEEN = (Iterator, deque, random.Random, np.random.Generator, np.random.RandomState)


class _QuickCheck:
    """Passes only if nothing was touched at all. Dicts that are watched whole go on a tripwire."""

    def __init__(self, sized: list[Any], containers: list[Any], keys: list[Any]) -> None:
        dicts = [each for each in sized if type(each) in (dict, OrderedDict)]
        self._tripwire = tripwires.on_dicts(dicts)
        wired = set(map(id, dicts))
        self._sized = [each for each in sized if id(each) not in wired]
        self._lengths = list(map(len, self._sized))
        self._containers = [each for each in containers if id(each) not in wired]
        self._keys = [key for each, key in zip(containers, keys) if id(each) not in wired]
        self._values = _items(self._containers, self._keys)

    def holds(self) -> bool:
        if not self._tripwire.is_intact() or list(map(len, self._sized)) != self._lengths:
            return False
        if not self._keys:
            return True
        now = _items(self._containers, self._keys)
        return now is not None and self._values is not None and all(map(operator.is_, now, self._values))


def _items(containers: list[Any], keys: list[Any]) -> list[Any] | None:
    try:
        return list(map(operator.getitem, containers, keys))
    except (AttributeError, LookupError, ValueError):
        return None


class Snapshot:
    def __init__(self, root: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self.outside_modules: list[nn.Module] = []  # reached through a global or a closure
        self._tensors: dict[int, torch.Tensor] = {}
        self._containers: list[Any] = []
        self._keys: list[Any] = []
        self._sized: list[Any] = hooks.global_hook_tables()
        self._of_modules: list[Any] = []  # sized too, but libraries add to these when they set themselves up
        self._arrays: list[np.ndarray] = []
        self._seen: set[int] = set()
        self._surroundings, self._shared = Surroundings(), False
        self._visit(root, 0)
        self._shared = True
        while places := self._surroundings.take():
            for container, keys in places:
                self._watch(container, keys, _MAX_DEPTH - 1)
        self.functions = self._surroundings.functions
        self.tensors = list(self._tensors.values())
        self._values = list(map(operator.getitem, self._containers, self._keys))
        self._copies = [container.copy() for container in self._sized]
        self._names = [set(vars(module)) for module in self.modules]
        self._all_sized = self._sized + self._of_modules
        self._lengths = list(map(len, self._all_sized))
        self._array_copies = [array.copy() for array in self._arrays]
        self._quick: _QuickCheck | None = None
        self._trips = 0  # in a row

    def _watch(self, container: Any, keys: Any, depth: int) -> None:
        for key in keys:
            self._containers.append(container)
            self._keys.append(key)
            self._visit(container[key], depth)

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, PLAIN_TYPES) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        self._surroundings.add(value)
        if isinstance(value, torch.Tensor):
            if not self._shared:  # a global tensor is not the module's: tracing finds it, if it is used
                self._tensors[id(value)] = value
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, np.ndarray):
            self._arrays += [value] * (value.size <= _MAX_ITEMS and not value.dtype.hasobject)
        elif depth <= _MAX_DEPTH and not isinstance(value, _OPAQUE):
            self._visit_container(value, depth + 1)

    def _visit_module(self, module: nn.Module) -> None:
        (self.outside_modules if self._shared else self.modules).append(module)
        attributes = vars(module)
        self._of_modules += [attributes, *hooks.hook_tables(module)]
        for table in hooks.hook_tables(module):
            self._containers += [table] * len(table)
            self._keys += table
        if isinstance(module, torch.jit.ScriptModule):
            return
        for members in (module._parameters, module._buffers, module._modules):
            self._sized.append(members)
            self._watch(members, list(members), 0)
        ignored = _OWN_TO_MODULES | hooks.recomputed_attributes(module)
        self._watch(attributes, [name for name in attributes if name not in ignored], 0)

    def _visit_container(self, value: Any, depth: int) -> None:
        if isinstance(value, (tuple, frozenset)):
            for item in value if len(value) <= _MAX_ITEMS else ():
                self._visit(item, depth)
            return
        if type(value).__module__.partition(".")[0] in _UNWATCHED_PACKAGES:
            return
        slots = [name for name, member in vars(type(value)).items() if isinstance(member, types.MemberDescriptorType)]
        if hasattr(type(value), "__slots__"):
            self._watch(Attributes(value), [name for name in slots if hasattr(value, name)], depth)
        items = value if isinstance(value, (dict, list, set)) else getattr(value, "__dict__", None)
        if isinstance(items, (dict, list, set)):
            self._sized.append(items)
            if len(items) <= _MAX_ITEMS and not isinstance(items, set):
                self._watch(items, list(items) if isinstance(items, dict) else range(len(items)), depth)

    def unwatchable(self) -> str | None:
        """The type of an object that the code names, and whose changes cannot be seen."""
        named = self._surroundings.names | {"cell_contents"}
        found = (value for key, value in zip(self._keys, self._values) if key in named)
        return next((type(value).__name__ for value in found if isinstance(value, _CHANGE_UNSEEN)), None)

    def _items_hold(self) -> bool:
        now = _items(self._containers, self._keys)
        if now is None:
            return False
        return all(map(operator.is_, now, self._values)) or all(map(_is_same, now, self._values))

    def _changed_arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [pair for pair in zip(self._arrays, self._array_copies) if pair[0].tobytes() != pair[1].tobytes()]

    def holds(self) -> bool:
        arrays_hold = not self._arrays or not self._changed_arrays()
        if arrays_hold and self._quick and self._quick.holds():
            self._trips = 0
            return True
        if not (arrays_hold and self._all_hold()):
            return False
        # Setting the wire costs many checks, so a model that keeps tripping it does without.
        self._trips += 1
        if self._trips <= _MAX_TRIPS and tripwires.has_dict_versions():
            quick = _QuickCheck(self._all_sized, self._containers, self._keys)
            self._quick = quick if self._all_hold() else None  # another thread may have made a change meanwhile
        return True

    def _all_hold(self) -> bool:
        return list(map(len, self._all_sized)) == self._lengths and self._items_hold()

    def was_changed_by_forward(self) -> bool:
        """Like `not holds()`, but a new private flag or hook is taken for a library setting itself up."""
        added = (
            not name.startswith("_") or not isinstance(value, bool)
            for module, names in zip(self.modules, self._names)
            for name, value in vars(module).items()
            if name not in names
        )
        grown = any(len(now) != len(before) for now, before in zip(self._sized, self._copies))
        return any(added) or grown or not self._items_hold() or bool(self._changed_arrays())

    def restore(self) -> None:
        """Undoes a traced call's writes, which would leave fake tensors in the user's objects."""
        for container, before in zip(self._sized, self._copies):
            if len(container) != len(before):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
        for container, key, value in zip(self._containers, self._keys, self._values):
            if (isinstance(container, dict) and key not in container) or container[key] is not value:
                container[key] = value
        for array, values in self._changed_arrays():
            array[...] = values


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, PLAIN_TYPES) and repr(now) == repr(before))
