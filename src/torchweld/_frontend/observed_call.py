"""A module's call that runs in eager, while all that it reads and changes in Python is recorded."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from .._capture.errors import NeedsPython, Uncapturable
from .._torch import pytree
from . import hooks
from .clone import ModuleTree
from .first_call import EagerCall
from .guards.observer import Observer
from .guards.state import StateGuard
from .guards.watches import are_same, change_of, is_plain
from .io import caches
from .io.arguments import Arguments
from .python_runs import thread

_READS_VALUES = frozenset({"tolist", "numpy", "asarray", "array"})  # which no operator shows
_READS_STRIDES = frozenset({"stride", "is_contiguous", "dim_order"})


class ObservedCall:
    """The call has run once this is made. Eager's error, if there is one, is raised."""

    def __init__(self, module: nn.Module, forward: Callable[..., object], given: Arguments) -> None:
        self.given, self.template, self.texts = given, given.template, given.texts()
        self.tree = ModuleTree(module)
        self.eager = EagerCall(given.inputs, self.tree.tensors)
        self._observer = Observer(module, on_reason=_compile_submodules)
        self._tensors = [value for value in given.inputs if isinstance(value, torch.Tensor)]
        attributes = [dict(vars(tensor)) for tensor in self._tensors]
        self._run(forward)
        self.result = self.eager.result
        self._kept_arguments = given.are_unchanged()
        self.reason = self._observer.reason or self._reason_in_arguments(attributes) or self._other_reason(module)
        self._is_watched_whole = self._observer.reason is None
        self.guard, changes = self._observer.reads.finish()
        self.changed = change_of(changes[0]) if changes else ""
        if changes and not self.reason:
            self.reason = Uncapturable(f"forward changes Python state ({self.changed})")
        # Dynamo mishandles a deque with a limit, raises past a `try`, and misses a new environment variable.
        is_missed = self._observer.catches_errors or self._observer.reads.has_reached(os.environ)
        # It also leaves recurrent layers to ATen, where Python would call their kernels.
        is_recurrent = any(isinstance(each, nn.RNNBase) for each in self.tree.modules)
        self._suits_dynamo = all(map(is_plain, changes)) and not is_missed and not is_recurrent
        self.reason = self.reason and self.verdict(self.reason)
        self.known_tensors = frozenset(
            id(tensor) for tensor in (*self.tree.tensors, *(each for each, _ in self._observer.reads.tensors))
        )

    def verdict(self, reason: Uncapturable) -> Uncapturable:
        """Without the error's frames, which hold the call's tensors."""
        return (type(reason) if self._suits_dynamo else NeedsPython)(str(reason))

    @contextmanager
    def checking(self, guard: StateGuard) -> Iterator[None]:
        """Around a trace of this call."""
        with self._observer.path.followed() if self._observer.path.places else nullcontext():
            yield
        if not guard.holds():
            raise NeedsPython(f"{guard.change()} changed while forward was being traced")

    @property
    def reads_strides(self) -> bool:
        return bool(self._observer.user_reads & _READS_STRIDES)

    @property
    def user_globals(self) -> dict[int, dict[str, object]]:
        return self._observer.user_globals

    def _run(self, forward: Callable[..., object]) -> None:
        given = self.given

        def watched() -> object:
            # Objects that no graph can take are watched all the same, since Dynamo misses some effects.
            with self._observer.watching(given.flat.leaves if given.reason else ()):
                return forward(*given.args, **given.kwargs)

        thread.all_eager = True
        try:
            self.eager.run(watched, (), {})
        finally:
            thread.all_eager = False

    def _reason_in_arguments(self, attributes: list[dict[str, object]]) -> Uncapturable | None:
        """A graph's inputs and results are values alone, with no Python attributes."""
        if self.given.reason:
            return Uncapturable(self.given.reason)
        reads = self._observer.reads
        for tensor, before in zip(self._tensors, attributes):
            if vars(tensor).keys() != before.keys() or not are_same(vars(tensor).values(), before.values()):
                return NeedsPython("forward sets an attribute on a tensor among its arguments")
            if before and (reads.namespaces.is_reflective or before.keys() & reads.namespaces.names.keys()):
                return NeedsPython("forward may read an attribute of a tensor among its arguments")
        known = {id(tensor) for tensor in (*self._tensors, *self.tree.tensors, *(each for each, _ in reads.tensors))}
        for leaf in pytree.tree_leaves(self.result):
            if type(leaf) is torch.Tensor and vars(leaf) and id(leaf) not in known:
                return NeedsPython("forward sets an attribute on a tensor that it returns")
        return None

    def _other_reason(self, module: nn.Module) -> Uncapturable | None:
        reads, names = self._observer.reads, self._observer.user_reads
        if any(hooks.has_effects(each) for each in reads.modules if each is not module):
            return NeedsPython("a submodule has hooks, which run in Python")
        if not self._kept_arguments:
            return Uncapturable("forward changes a list or a dict among its arguments")
        try:
            if "requires_grad" in names:
                reads.watch_tensors("requires_grad")
            inside = set(map(id, self.tree.tensors))
            for tensor in [tensor for tensor, _ in reads.tensors if id(tensor) not in inside]:
                reads.watch_form(tensor)
                if names & _READS_VALUES:
                    reads.watch_values(tensor)
            self.eager.result = caches.outcome_of(self.result, self.given.containers)
        except Uncapturable as reason:
            return type(reason)(str(reason))
        return None

    def undo(self) -> bool:
        """Says whether the call may now be made again, as if it had not run."""
        reads = self._observer.reads
        if (
            self.changed
            or not self._is_watched_whole
            or not self._kept_arguments
            or "data" in self._observer.user_reads
        ):
            return False
        try:
            self.eager.check_forms()
        except NeedsPython:
            return False
        if not self.eager.wrote_nothing(reads.tensors) or not self.eager.rewind_generator():
            return False
        self.template.fill(self.eager.inputs, dict(enumerate(self.given.containers)))
        return True


def _compile_submodules() -> None:
    thread.all_eager = False
