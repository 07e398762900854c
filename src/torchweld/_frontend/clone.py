"""Copies of a module tree that share its tensors, or have others in their place."""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _torch
from .._integrations import peft
from . import hooks

# A second reference to the stand-in, by which it is found after the user has wrapped `forward`.
STAND_IN = "_torchweld_forward"
_PLAIN = frozenset({type(None), bool, int, float, str})
_DICTS = (dict, OrderedDict, defaultdict)
_CONTAINERS = (*_DICTS, list, set, deque, np.ndarray)
_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))
_DEEPEST_COPY = 32


class StandsForForward:
    """A callable that takes the place of a module's forward. Copies get the module's own again."""

    replaced: Callable[..., object] | None  # the instance's own forward, if it had one


class StandsForMethod:
    """A callable that takes the place of another of the class's methods. Copies do without it."""


def is_wrapped(module: nn.Module) -> bool:
    """Whether the user has put a function of their own around the stand-in."""
    return "forward" in vars(module) and not isinstance(vars(module)["forward"], StandsForForward)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """As they would be without torchweld."""
    attributes = {
        name: value
        for name, value in vars(module).items()
        if name not in (_torch.COMPILED_CALL, STAND_IN) and not isinstance(value, StandsForMethod)
    }
    if isinstance(attributes.get("forward"), StandsForForward):
        replaced = attributes.pop("forward").replaced
        attributes.update({} if replaced is None else {"forward": replaced})
    return attributes


def _parts_of(value: Any) -> Iterable[object]:
    """Of the values that `_rebuilt` can make again."""
    kind = type(value)
    if kind in _DICTS:
        return list(value.values())
    if kind in (list, tuple, set):
        return list(value)
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    return (value.__self__,) if kind is types.MethodType else ()


class ModuleTree:
    """The modules and the tensors that a module holds, directly or in plain containers."""

    def __init__(self, root: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        self._holders: dict[int, list[int]] = defaultdict(list)  # of each value, by id
        self.walk(root, self._parts_in_tree)

    def _parts_in_tree(self, value: object) -> Iterable[object]:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            if not isinstance(value, torch.jit.ScriptModule):  # whose state is in C++
                recomputed = hooks.recomputed_attributes(value)
                return [item for name, item in own_attributes(value).items() if name not in recomputed]
        elif type(value) is weakref.ref:
            self._holders[id(value())].append(id(value))
        return _parts_of(value)

    def walk(self, root: object, parts_of: Callable[[Any], Iterable[Any]]) -> None:
        waiting, seen = [root], set()
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen.add(id(value))
                parts = [part for part in parts_of(value) if type(part) not in _PLAIN]
                for part in parts:
                    self._holders[id(part)].append(id(value))
                waiting += reversed(parts)

    def holders_of(self, values: Iterable[object]) -> set[int]:
        """The ids of all that leads to these values."""
        waiting, found = list(map(id, values)), set()
        while waiting:
            if (key := waiting.pop()) not in found:
                found.add(key)
                waiting += self._holders.get(key, ())
        return found

    def leaves(self) -> Iterator[object]:
        """What the modules' attributes hold, down to what a copy with other tensors shares."""
        rebuilt, seen = self.holders_of((*self.modules, *self.tensors)), set()
        for module in self.modules:
            ignored = hooks.recomputed_attributes(module)
            waiting = [item for name, item in vars(module).items() if name not in ignored]
            while waiting:
                yield (value := waiting.pop())
                if id(value) in rebuilt and id(value) not in seen:
                    seen.add(id(value))
                    waiting += _parts_of(value)


def _clone(
    modules: Sequence[nn.Module], memo: dict[int, Any], copy_value: Callable[[nn.Module, str], Any]
) -> nn.Module:
    # Built from their dicts, since some modules refuse to be copied or pickled.
    own = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
    memo.update({id(module): module for module in modules})
    memo.update({id(module): object.__new__(type(module)) for module in own})
    for module in own:
        vars(memo[id(module)]).update({name: copy_value(module, name) for name in list(own_attributes(module))})
    return memo[id(modules[0])]


def _attribute(module: nn.Module, name: str) -> Any:
    value = vars(module)[name]
    return value.replaced if isinstance(value, StandsForForward) else value


def with_tensors(tree: ModuleTree, tensors: Sequence[torch.Tensor]) -> nn.Module:
    """A throwaway copy with other tensors. It shares all that leads to no module and no tensor."""
    memo: dict[int, object] = {id(old): new for old, new in zip(tree.tensors, tensors, strict=True)}
    holders = tree.holders_of((*tree.modules, *tree.tensors))

    def copy_value(module: nn.Module, name: str) -> Any:
        value = _attribute(module, name)
        return value.copy() if name in _TABLES and id(value) not in holders else _rebuilt(value, memo, holders)

    return _clone(tree.modules, memo, copy_value)


def independent_copy(root: nn.Module) -> nn.Module:
    """New modules, which share the tensors and all that the user may hold too, such as a config object.

    An object that points back at a module is copied, and so is a container that nothing else refers to.
    """
    tree = ModuleTree(root)
    inside = set(map(id, tree.modules))
    shared = {id(tensor): tensor for tensor in tree.tensors}
    handles: list[RemovableHandle] = []

    def parts_with_objects(value: Any) -> Iterable[Any]:
        if id(value) in inside:
            return [item for name, item in own_attributes(value).items() if name not in _torch.HOOK_TABLES]
        is_object = not isinstance(value, (type, types.ModuleType, types.FunctionType, torch.Tensor))
        attributes = vars(value).values() if is_object and type(value).__dictoffset__ else ()
        if is_object and type(value) not in (*_CONTAINERS, tuple):
            shared[id(value)] = value
        if type(value) is RemovableHandle:
            handles.append(value)
        if type(value) is weakref.ref:
            return [value()] if id(value()) in inside else []
        return [*_parts_of(value), *attributes]

    tree.walk(root, parts_with_objects)
    tables = {id(table): table for module in tree.modules for name, table in vars(module).items() if name in _TABLES}
    # A hook's handle must remove the copy's hook, not the original's.
    holders = tree.holders_of((*tree.modules, *(each for each in handles if id(each.hooks_dict_ref()) in tables)))
    memo = {key: value for key, value in shared.items() if key not in holders}
    memo |= {key: table.copy() for key, table in tables.items() if key not in holders}
    shared.clear()

    def copy_object(value: object) -> Any:
        known = set(memo)
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):
            for half_made in set(memo) - known:
                del memo[half_made]
            return value

    def copy_value(module: nn.Module, name: str) -> Any:
        if name in _TABLES or id(_attribute(module, name)) in holders:
            return _rebuilt(_attribute(module, name), memo, holders, copy_object)
        is_shared = name == "forward" or name in peft.RECORDS_OF_WEIGHTS
        return _attribute(module, name) if is_shared else _copy_if_private(vars(module), name, _DEEPEST_COPY)

    return _clone(tree.modules, memo, copy_value)


def _copy_if_private(owner: Any, key: Any, depth: int) -> Any:
    """The owner's item. It is copied if it is a container to which nothing else refers."""
    is_private = sys.getrefcount(owner[key]) == 2  # the owner's reference, and the argument
    value = owner[key]
    if not is_private or not depth or type(value) not in _CONTAINERS:
        return value
    if type(value) is list:
        return [_copy_if_private(value, at, depth - 1) for at in range(len(value))]
    items = {name: _copy_if_private(value, name, depth - 1) for name in value} if type(value) in _DICTS else {}
    twin = copy.copy(value)
    for name, item in items.items():
        twin[name] = item
    return twin


def _rebuilt(
    value: Any, memo: dict[int, Any], holders: set[int], copy_object: Callable[[Any], Any] = lambda value: value
) -> Any:
    """The value, with the memo's replacements in it if it is among their holders."""

    def rebuilt(item: object) -> Any:
        return _rebuilt(item, memo, holders, copy_object)

    kind = type(value)
    if id(value) in memo or id(value) not in holders:
        return memo.get(id(value), value)
    if kind in (*_DICTS, list):
        memo[id(value)] = twin = value.copy()
        for key, item in enumerate(value) if kind is list else value.items():
            twin[key] = rebuilt(item)
        return twin
    if kind in (tuple, set):
        return kind(map(rebuilt, value))
    if kind is types.MethodType:
        return types.MethodType(value.__func__, rebuilt(value.__self__))
    if kind is functools.partial:
        return functools.partial(rebuilt(value.func), *map(rebuilt, value.args), **rebuilt(value.keywords))
    if kind is weakref.ref:
        return weakref.ref(memo[id(value())]) if id(value()) in memo else value
    return copy_object(value)
