"""Training steps: forward and backward as one program, which waits in the middle for its results' gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from .._backends.constants import RunInEager
from .._capture.adapters import from_host, to_host
from .._capture.errors import TraceFailed
from .._capture.step import StepFunction
from .._capture.symbols import sizes_of
from .._capture.trace import Output, Trace, trace
from .._ir.graph import Input
from .._passes import pipeline
from .._plan.executable import Executable, geometry_of
from .._plan.plan import Plan
from .._runtime.forks import new_lock
from .._settings import Settings
from .versions import SavedVersions

Graded: TypeAlias = tuple[int, ...]  # the indices of the output's leaves that get a gradient


class StepTrace:
    def __init__(
        self, function: StepFunction, inputs: Sequence[Input], state: Sequence[torch.Tensor], settings: Settings
    ) -> None:
        varying = sizes_of(inputs).keys() - function.forward.guard.fixed.keys()
        try:
            self.trace = trace(function, inputs, state, varying)
        except TraceFailed:
            self.trace = trace(function, inputs, state, ())
        if not self.trace.guard.admit(inputs):
            self.trace = trace(function, inputs, state, ())
        self.trace.release_constants(range(len(inputs), len(inputs) + len(state) + len(self.trace.found)))
        self.executable = Executable(pipeline.fuse(self.trace.graph, settings), settings)


class JointGraphs:
    """The steps that begin with one forward trace, by the results that get a gradient."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, new_lock()
        self._steps: dict[Graded, list[StepTrace]] = {}

    def executables(self) -> list[Executable]:
        return [step.executable for steps in list(self._steps.values()) for step in steps]

    def plan(
        self, function: StepFunction, graded: Graded, values: Sequence[Any], inputs: int, on_trace: Callable[[], None]
    ) -> tuple[Trace, Plan]:
        if self._settings.engine == "aten":
            raise RunInEager('engine="aten" was asked for')
        key = geometry_of(values)
        with self._lock:
            known = self._steps.setdefault(graded, [])
            for step in known:
                if plan := step.executable.plans.get(key):
                    return step.trace, plan
            found = next((step for step in known if step.trace.guard.admit(values[:inputs])), None)
            if found is None:
                on_trace()
                known.append(found := StepTrace(function, values[:inputs], values[inputs:], self._settings))
            plan = found.executable.reshape([*values, *found.trace.found], found.trace.guard.admit(values[:inputs]))
            return found.trace, found.executable.keep(key, plan)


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
