"""A module's forward as a function of tensors alone, for tracing and for recomputing gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from .._capture.ambient import sizes_are_ints
from .._capture.errors import NeedsPython, Uncapturable
from . import caches, hooks
from .arguments import Template
from .clone import is_wrapped, with_tensors
from .snapshot import Snapshot
from .torch_layers import keep_eager_behaviour


class ModuleFunction:
    def __init__(self, module: nn.Module, tensors: Sequence[torch.Tensor], template: Template) -> None:
        # A copy, so that a backward pass runs the module as it was, whatever was switched since.
        frozen = with_tensors(Snapshot(module), tensors)
        if is_wrapped(module):  # the wrapper has run already
            del vars(frozen)["forward"]
        self._frozen = Snapshot(frozen)
        self._template, self.cached = template, template.cached

    def __call__(self, inputs: Sequence[Any], state: Sequence[torch.Tensor], module_path: list[str] | None) -> Any:
        module = with_tensors(self._frozen, state)
        containers: dict[int, Any] = {}
        args, kwargs = self._template.fill(inputs, containers)
        forward = _forward if module_path is None else functools.partial(_traced_forward, module_path=module_path)
        return caches.outcome_of(forward(module, args, kwargs), list(containers.values()))


def _traced_forward(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], module_path: list[str]) -> Any:
    keep_eager_behaviour(module)
    _follow_modules(module, module_path)
    snapshot, (given, structure) = Snapshot(module), pytree.tree_flatten((args, kwargs), caches.is_leaf)
    if kind := snapshot.unwatchable():
        raise NeedsPython(f"forward uses an object of type {kind}, which changes unseen")
    try:
        with sizes_are_ints(snapshot.functions):
            result = _forward(module, args, kwargs)
    finally:
        changed = snapshot.was_changed_by_forward()
        snapshot.restore()
    if changed:
        raise Uncapturable("forward changes Python state, such as an attribute or a list")
    left, left_structure = pytree.tree_flatten((args, kwargs), caches.is_leaf)
    if left_structure != structure or any(now is not before for now, before in zip(left, given)):
        raise Uncapturable("forward changes a list or a dict among its arguments")
    return result


def _forward(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # The module's own hooks have run on the real tensors already, but the copy needs its weights made too.
    for hook in hooks.weight_hooks(module):
        hook(module, args)
    return module.forward(*args, **kwargs)


def _follow_modules(root: nn.Module, path: list[str]) -> None:
    def leave(*_: Any) -> None:
        path.pop()

    for name, module in root.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: path.append(name), prepend=True)
        module.register_forward_hook(leave)
