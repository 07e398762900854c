"""Copies of a module tree that share its tensors, or have others in their place."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from . import hooks
from .snapshot import Snapshot

# A second reference to the stand-in, by which it is found after the user has wrapped `forward`.
STAND_IN = "_torchweld_forward"


class StandsForForward:
    """A callable that takes the place of a module's forward. Copies get the module's own again."""

    replaced: Any  # the instance's own forward, if it had one


class StandsForMethod:
    """A callable that takes the place of another of the class's methods. Copies do without it."""


def is_wrapped(module: nn.Module) -> bool:
    """Whether the user has put a function of their own around the stand-in."""
    return "forward" in vars(module) and not isinstance(vars(module)["forward"], StandsForForward)


def _clone(modules: Sequence[nn.Module], memo: dict[int, Any], copy_value: Callable[[Any], Any]) -> nn.Module:
    # Built from their dicts, since some modules refuse to be copied or pickled. TorchScript's state is in C++.
    own = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
    memo.update(
        {id(module): module for module in modules} | {id(module): object.__new__(type(module)) for module in own}
    )
    for module in own:
        attributes = {
            name: value
            for name, value in vars(module).items()
            if name not in ("_compiled_call_impl", STAND_IN) and not isinstance(value, StandsForMethod)
        }
        if isinstance(attributes.get("forward"), StandsForForward):
            replaced = attributes.pop("forward").replaced
            attributes.update({} if replaced is None else {"forward": replaced})
        vars(memo[id(module)]).update({name: copy_value(value) for name, value in attributes.items()})
    return memo[id(modules[0])]


def independent_copy(root: nn.Module) -> nn.Module:
    """Shares the tensors, the user's hooks, and whatever cannot be copied, such as a lock."""
    snapshot = Snapshot(root)
    memo: dict[int, Any] = {id(tensor): tensor for tensor in snapshot.tensors}
    inside = set(map(id, snapshot.modules))
    for module in snapshot.modules:
        shared = [vars(module).get(name) for name in hooks.recomputed_attributes(module)]
        shared += [hook for table in hooks.hook_tables(module) for hook in table.values()]
        memo.update({id(item): item for item in shared if id(getattr(item, "__self__", None)) not in inside})

    def copy_value(value: Any) -> Any:
        known = set(memo)
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError, copy.Error):
            for half_made in set(memo) - known:
                del memo[half_made]
            return value

    return _clone(snapshot.modules, memo, lambda value: _rebuilt(value, memo, copy_value))


def with_tensors(snapshot: Snapshot, tensors: Sequence[torch.Tensor]) -> nn.Module:
    """A throwaway copy of the snapshot's modules, with other tensors. It shares every object but the containers."""
    memo: dict[int, Any] = {id(old): new for old, new in zip(snapshot.tensors, tensors, strict=True)}
    return _clone(snapshot.modules, memo, lambda value: _rebuilt(value, memo, lambda other: other))


def _rebuilt(value: Any, memo: dict[int, Any], copy_other: Callable[[Any], Any]) -> Any:
    def rebuilt(item: Any) -> Any:
        return _rebuilt(item, memo, copy_other)

    kind = type(value)
    if id(value) in memo:
        return memo[id(value)]
    if kind in (type(None), bool, int, float, str):
        return value
    if kind in (dict, OrderedDict, defaultdict, list):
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
    if kind is weakref.ref and id(value()) in memo:
        return weakref.ref(memo[id(value())])
    return copy_other(value)
