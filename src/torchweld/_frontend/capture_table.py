"""A module's captures, each for one kind of arguments and one Python state, and the limit on their number."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._capture.errors import Uncapturable
from . import hooks
from .clone import is_wrapped
from .compiled import Compiled
from .guards.observer import structure_of
from .guards.state import StateGuard

# Past this many captures for changed attributes or arguments, Dynamo takes over, and makes numbers into inputs.
_MAX_CAPTURES = 16
_FAILED_TRACE = 4  # counts as this many
_KEPT_STATES = 4  # for each kind of arguments


@dataclass(eq=False)
class Capture:
    guard: StateGuard
    state: Sequence[torch.Tensor]
    call: Compiled | Uncapturable
    known_tensors: frozenset[int] = frozenset()  # the ids of those that forward can reach by itself


def _why_in_python(modules: Sequence[nn.Module], replaced: Any) -> str:
    if any(map(hooks.has_effects, modules[1:])):
        return "a submodule has hooks, which run in Python"
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return "a submodule is TorchScript"
    if any(isinstance(module, nn.RNNBase) for module in modules):
        return "a recurrent layer runs in ATen, since its trace would be unrolled for each length"
    if replaced is not None and is_wrapped(modules[0]):
        return "forward was replaced both before and after optimize"
    if any(map(nn.parameter.is_lazy, modules[0].parameters())):
        return "a lazy module has no weights yet"
    return ""


class CaptureTable:
    """Any thread may read it; one at a time may change it."""

    def __init__(self, module: nn.Module, replaced: Any) -> None:
        self._module, self._replaced = module, replaced
        self._entries: dict[Hashable, list[Capture]] = {}
        self._structure: tuple[StateGuard, str] | None = None
        self._parameters: list[int] = []
        self._captures = 0

    def find(self, key: Hashable) -> Capture | None:
        for entry in self._entries.get(key, ()):
            if entry.guard.holds():
                return entry
        return None

    def entries(self) -> list[Capture]:
        return [entry for entries in list(self._entries.values()) for entry in entries]

    def current(self) -> list[Capture]:
        """For each kind of arguments, the entry that a call would take now."""
        return [entry for key in list(self._entries) if (entry := self.find(key))]

    def cause_of_miss(self, key: Hashable) -> str:
        if entries := self._entries.get(key):
            return f"{entries[0].guard.change()} has changed"
        return "other arguments" if self._entries else "the first call with these arguments, attributes and weights"

    def why_in_python(self) -> str:
        """If the module itself must run in Python, while its submodules may still be compiled."""
        known = self._structure
        if known is None or not known[0].holds():
            reads = structure_of(self._module)
            known = self._structure = reads.finish()[0], _why_in_python(reads.modules, self._replaced)
            parameters = [id(tensor) for tensor, _ in reads.tensors if isinstance(tensor, nn.Parameter)]
            if parameters != self._parameters and any(isinstance(entry.call, Compiled) for entry in self.entries()):
                self._captures = 0  # another checkpoint, not a value that keeps changing
            self._parameters = parameters
        return known[1]

    def is_full(self) -> bool:
        return self._captures >= _MAX_CAPTURES

    def add(self, key: Hashable, entry: Capture) -> Capture:
        present = set(map(id, entry.state))
        # One that holds a replaced tensor would only keep it alive.
        kept = {
            other: [old for old in entries if present.issuperset(map(id, old.state))]
            for other, entries in self._entries.items()
        }
        kept[key] = [entry, *kept.get(key, ())][:_KEPT_STATES]
        self._entries = {other: entries for other, entries in kept.items() if entries}
        self._captures += 1
        return entry

    def give_up(self, entry: Capture, reason: Uncapturable) -> None:
        entry.call = reason
        self._captures += _FAILED_TRACE - 1
