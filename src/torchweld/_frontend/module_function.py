"""A module's forward as a function of tensors alone, for tracing and for recomputing gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._capture.errors import Uncapturable
from .._capture.patches import sizes_are_ints
from . import hooks
from .clone import ModuleTree, is_wrapped, with_tensors
from .guards.state import StateGuard
from .guards.watches import are_same
from .io import caches
from .io.arguments import Flat, Template
from .torch_layers import keep_eager_behaviour


class ModuleFunction:
    def __init__(self, tree: ModuleTree, template: Template, guard: StateGuard) -> None:
        self.template, self.cached, self.state = template, template.cached, tree.tensors
        self.user_globals: dict[int, dict[str, object]] = {}
        self.update(tree, guard)

    def update(self, tree: ModuleTree, guard: StateGuard) -> None:
        """The tree has the same tensors as before, and differs only in what no earlier trace has read."""
        # A copy, so that a backward pass runs the module as it was, whatever was switched since.
        frozen = with_tensors(tree, tree.tensors)
        if is_wrapped(tree.modules[0]):  # the wrapper has run already
            del vars(frozen)["forward"]
        self._frozen = ModuleTree(frozen)
        places = {id(tensor): at for at, tensor in enumerate(tree.tensors)}
        self._order = [places[id(tensor)] for tensor in self._frozen.tensors]
        self._copied = {id(items) for module in tree.modules for items in _dicts_of(module)}
        self.guard = guard

    def __call__(self, inputs: Sequence[Any], state: Sequence[torch.Tensor], module_path: list[str] | None) -> Any:
        module = with_tensors(self._frozen, [state[at] for at in self._order])
        containers: dict[int, object] = {}
        args, kwargs = self.template.fill(inputs, containers)
        forward = _forward if module_path is None else functools.partial(self._traced, module_path=module_path)
        # The copy shares configs and globals, which may have changed since the forward pass.
        is_in_backward = _torch.is_in_backward()
        with self.guard.as_recorded(but=self._copied) if is_in_backward else nullcontext():
            return caches.outcome_of(forward(module, args, kwargs), list(containers.values()))

    def _traced(
        self, module: nn.Module, args: Sequence[object], kwargs: dict[str, object], module_path: list[str]
    ) -> object:
        """An eager call has changed nothing. It may still have stored a value that was there already."""
        keep_eager_behaviour(module)
        _follow_modules(module, module_path)
        tree, given = ModuleTree(module), Flat.of(args, kwargs)
        attributes = list(tree.leaves())
        try:
            with sizes_are_ints(self.user_globals.values()):
                result = _forward(module, args, kwargs)
        finally:
            left_fakes = self.guard.remove_fakes()
        if left_fakes or not are_same(list(tree.leaves()), attributes):
            raise Uncapturable("forward changes Python state, such as an attribute or a list")
        if not given.matches(Flat.of(args, kwargs)):
            raise Uncapturable("forward changes a list or a dict among its arguments")
        return result


def _dicts_of(module: nn.Module) -> list[Any]:
    return [
        vars(module),
        *(vars(module)[name] for name in (_torch.MODULES, _torch.PARAMETERS, _torch.BUFFERS)),
        *hooks.hook_tables(module),
    ]


def _forward(module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> object:
    # The module's own hooks have run on the real tensors already, but the copy needs its weights made too.
    for hook in hooks.weight_hooks(module):
        hook(module, args)
    return module.forward(*args, **kwargs)


def _follow_modules(root: nn.Module, path: list[str]) -> None:
    def leave(*_: object) -> None:
        path.pop()

    for name, module in root.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: path.append(name), prepend=True)
        module.register_forward_hook(leave)
