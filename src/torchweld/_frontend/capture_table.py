"""A module's captures, each for one kind of arguments and one Python state, and the budget for more."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from .._capture.errors import Uncapturable
from .._runtime.forks import new_lock
from . import hooks
from .budget import Budget
from .changes import FIRST_CALL, differences
from .clone import is_wrapped
from .compiled import Compiled
from .guards.observer import structure_of
from .guards.state import StateGuard
from .module_function import ModuleFunction
from .observed_call import ObservedCall

_MAX_CAPTURES = 64
_FAILED_TRACE = 3  # costs as much as this many more captures
_OTHER_WEIGHTS = 0.5  # another checkpoint is likelier to stay than another value
_NAMED_CHANGES = 3


@dataclass(eq=False)
class Capture:
    guard: StateGuard
    state: Sequence[torch.Tensor]
    call: Compiled | Uncapturable
    arguments: dict[str, str]  # for the log
    known_tensors: frozenset[int] = frozenset()  # the ids of those that forward can reach by itself

    def extend(self, call: ObservedCall) -> None:
        """Other sizes or modes may take another branch, which reads more."""
        compiled = self.call
        if not isinstance(compiled, Compiled) or not isinstance(compiled.function, ModuleFunction):
            return  # another thread has given it up
        if self.guard is not call.guard:
            self.guard = self.guard.joined(call.guard)
            compiled.function.update(call.tree, self.guard)
        compiled.function.user_globals |= call.user_globals
        compiled.reads_strides |= call.reads_strides
        self.known_tensors |= call.known_tensors
        call.eager.checking = functools.partial(call.checking, self.guard)


class _Structure(NamedTuple):
    guard: StateGuard
    why_in_python: str


def _why_in_python(modules: Sequence[nn.Module], replaced: Callable[..., object] | None) -> str:
    if any(map(hooks.has_effects, modules[1:])):
        return "a submodule has hooks, which run in Python"
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return "a submodule is TorchScript"
    if replaced is not None and is_wrapped(modules[0]):
        return "forward was replaced both before and after optimize"
    if any(map(nn.parameter.is_lazy, modules[0].parameters())):
        return "a lazy module has no weights yet"
    return ""


class CaptureTable:
    """Any thread may read it; whoever changes it holds its lock."""

    def __init__(self, module: nn.Module, replaced: Callable[..., object] | None) -> None:
        self._module, self._replaced = module, replaced
        self._entries: dict[Hashable, list[Capture]] = {}
        self._structure: _Structure | None = None
        self.budget, self.lock = Budget(), new_lock()

    def find(self, key: Hashable) -> Capture | None:
        table = self._entries
        entries = table.get(key)
        if not entries:
            return None
        if entries[0].guard.holds():
            return entries[0]
        found = next((entry for entry in entries[1:] if entry.guard.holds()), None) or self._with_equal_lists(entries)
        if found:  # if another thread has added an entry since, this table is no longer in use
            table[key] = [found, *(entry for entry in entries if entry is not found)]
        return found

    def _with_equal_lists(self, entries: Sequence[Capture]) -> Capture | None:
        """Code that switches back to an earlier state often builds its lists anew."""
        for entry in entries:
            guard = entry.guard
            if moved := guard.moved_to_equal_lists():
                with self.lock:
                    if entry.guard is guard:
                        entry.guard = moved
                        return entry
        return None

    def entries(self) -> list[Capture]:
        return [entry for entries in list(self._entries.values()) for entry in entries]

    def current(self) -> list[Capture]:
        """For each kind of arguments, the entry that a call would take now."""
        return [entry for key in list(self._entries) if (entry := self.find(key))]

    def cause_of_miss(self, key: Hashable, arguments: dict[str, str]) -> str:
        if entries := self._entries.get(key):
            return entries[0].guard.describe_change()
        if not self._entries:
            return FIRST_CALL
        fewest = min((differences(entry.arguments, arguments) for entry in reversed(self.entries())), key=len)
        return "; ".join(fewest[:_NAMED_CHANGES]) or "the arguments' order, structure or identity has changed"

    def why_in_python(self) -> str:
        """If the module itself must run in Python, while its submodules may still be compiled."""
        known = self._structure
        if known is None or not known.guard.holds():
            reads = structure_of(self._module)
            known = self._structure = _Structure(reads.finish().guard, _why_in_python(reads.modules, self._replaced))
        return known.why_in_python

    def permits_another(self) -> bool:
        return sum(map(len, self._entries.values())) < _MAX_CAPTURES and self.budget.permits()

    def add(self, key: Hashable, entry: Capture) -> Capture:
        present = set(map(id, entry.state))
        # One that holds a replaced tensor would only keep it alive.
        kept = {
            other: [old for old in entries if present.issuperset(map(id, old.state))]
            for other, entries in self._entries.items()
        }
        has_other_weights = kept != self._entries
        kept[key] = [entry, *kept.get(key, ())]
        self._entries = {other: entries for other, entries in kept.items() if entries}
        self.budget.spend(_OTHER_WEIGHTS if has_other_weights else 1)
        for old in self.entries():
            if old is not entry and isinstance(old.call, Compiled):
                old.call.release_outdated(old.state)
        return entry

    def give_up(self, entry: Capture, reason: Uncapturable) -> None:
        entry.call = reason
        self.budget.spend(_FAILED_TRACE)
