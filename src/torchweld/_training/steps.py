"""Training steps: forward and backward as one program, which waits in the middle for its results' gradients."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Graph

from .._backends.constants import Constants
from .._capture.adapters import from_host, to_host
from .._capture.errors import TraceFailed
from .._capture.step import StepFunction
from .._capture.symbols import sizes_of
from .._capture.trace import Output, Trace, trace
from .._ir.sizes import SizeValues
from .._passes import pipeline
from .._plan.plan import Plan
from .._plan.running import plain_torch
from .._plan.stencils import Stencils
from .._settings import Settings
from .versions import SavedVersions

Graded: TypeAlias = tuple[int, ...]  # the indices of the output's leaves that get a gradient


class StepTrace:
    def __init__(self, function: StepFunction, inputs: Sequence[Any], state: Sequence[Any], settings: Settings) -> None:
        varying = sizes_of(inputs).keys() - function.forward.guard.fixed.keys()
        try:
            self.trace = trace(function, inputs, state, varying)
        except TraceFailed:
            self.trace = trace(function, inputs, state, ())
        if not self.trace.guard.admit(inputs):
            self.trace = trace(function, inputs, state, ())
        self.trace.release_constants(range(len(inputs), len(inputs) + len(state) + len(self.trace.found)))
        self.graph: Graph = pipeline.fuse(self.trace.graph, settings)
        self.plans = weakref.WeakSet[Plan]()
        self._constants, self._stencils = Constants({}), Stencils(self.graph)

    def plan(self, values: Sequence[Any], inputs: int, settings: Settings) -> Plan:
        sizes = self.trace.guard.admit(values[:inputs]) or SizeValues({})
        with plain_torch():
            given = dict(enumerate((*values, *self.trace.found)))
            plan = Plan(self.graph, given, settings, self._constants, sizes, self._stencils)
        self.plans.add(plan)
        return plan


class PausedStep:
    """A step whose forward pass has run. Its program keeps its arena until backward, or until nobody can ask."""

    def __init__(self, traced: Trace, plan: Plan, graded: Graded, values: Sequence[Any]) -> None:
        self.graded, self._traced = graded, traced
        # Detached, a tensor keeps its memory even if its `.data` is replaced.
        self._values: list[Any] = [
            value if type(value) is int else value.detach() for value in (*values, *traced.found)
        ]
        self._run = plan.walk(self._values)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._handed: list[torch.Tensor] = next(self._run)
        self._versions = SavedVersions(self._values[position] for position in plan.read_after_pause)

    def take_handed(self) -> list[torch.Tensor]:
        """The new values of what forward writes, then its results."""
        handed, self._handed = self._handed, []
        return handed

    def finish(self, gradients: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
        """A gradient or None for each input and state tensor."""
        self._versions.check()
        with torch.autocast("cpu", enabled=False):
            results = self._run.send([to_host(gradient) for gradient in gradients])
        self._run.close()
        return [self._gradient(leaf, results, value) for leaf, value in zip(self._traced.outputs, self._values)]

    def _gradient(self, leaf: Output | None, results: Sequence[torch.Tensor], source: Any) -> torch.Tensor | None:
        if leaf is None:
            return None
        return results[leaf.position] if source.is_cpu else from_host(results[leaf.position], source.device.type)
