"""Runs the calls that record gradients.

Which results will get a gradient is known only in backward. So the first call keeps nothing, and its backward runs a
whole step from the start. Later calls begin the step that the last backward needed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from .._backends.constants import RunInEager
from .._backends.generators import with_repeatable_draws
from .._capture.errors import Uncapturable
from .._capture.step import StepFunction, result_indices
from .._capture.trace import Function, Output, Trace
from .._plan.plan import Plan
from .._plan.running import leaves_of
from .._torch import saved_tensors_have_hooks
from .gradients import TrainingCall, check_differentiable, connect
from .replay import Replay
from .steps import Graded, JointGraphs, PausedStep

_PATIENCE = 16  # calls in a row with no backward, after which none is expected


class Permits(Protocol):
    """Either may raise, in a strict model."""

    def count_capture(self, name: str, cause: str) -> None: ...

    def permit_fallback(self, reason: str) -> None: ...


class Trainer:
    def __init__(self, function: Function, name: str, permits: Permits, in_train_mode: bool) -> None:
        self.in_train_mode = in_train_mode
        self.expected: Graded | None = None
        self._function, self._name, self._permits = function, name, permits
        self._reason = ""  # to compiled gradients. Once there is one, eager need not run forward twice.
        self._calls_since_backward = 0

    def check_usable(self) -> None:
        if self._reason:
            raise RunInEager(self._reason)
        if saved_tensors_have_hooks():
            raise RunInEager("saved tensors have hooks, as under checkpointing")

    def run(
        self, traced: Trace, joint_graphs: JointGraphs, plan: Plan, values: Sequence[Any], inputs: int
    ) -> list[Any]:
        """`plan` is of the forward pass alone. Gives the output's leaves."""
        own = values[: len(values) - len(traced.found)]
        check_differentiable(traced, own)

        def rerun(tensors: Sequence[Any]) -> Any:
            self._reason = self._reason or "gradients were taken in a way that needs eager's backward pass"
            return self._function(tensors[:inputs], tensors[inputs:], None)

        def begin(graded: Graded, given: Sequence[object]) -> PausedStep:
            try:
                function = StepFunction(self._function, traced, graded)
                step_trace, step_plan = joint_graphs.plan(function, graded, given, inputs, self._count_capture)
            except (RunInEager, Uncapturable) as error:
                self._reason = f"the backward pass needs eager: {error}"
                raise RunInEager(self._reason) from None
            if step_plan.fallback:
                self._permits.permit_fallback(step_plan.fallback)
            return PausedStep(step_trace, step_plan, graded, given)

        def forward() -> tuple[TrainingCall, Trace, list[Any]]:
            call = TrainingCall(Replay(traced, rerun, own), begin, self._expect)
            if graded is None or not set(graded) <= {output.indices[0] for output in traced.dependencies}:
                with torch.no_grad(), torch.autocast("cpu", enabled=False):  # the graph has its casts already
                    return call, traced, plan.run(values)
            call.step = begin(graded, call.replay.values(call.replay.saved))
            return call, _as_handed_over(traced), call.step.take_handed()

        self._calls_since_backward += 1
        graded = self.expected = self.expected if self._calls_since_backward <= _PATIENCE else None
        call, producer, results = with_repeatable_draws(forward) if traced.is_random else forward()
        with torch.no_grad():
            leaves = leaves_of(producer, plan.sizes, results, values)
        return connect(traced, call, leaves, own)

    def _count_capture(self) -> None:
        self._permits.count_capture(self._name, "a backward pass")

    def _expect(self, graded: Graded) -> None:
        self.expected, self._calls_since_backward = graded, 0


def _as_handed_over(traced: Trace) -> Trace:
    """A step hands over each result ready made, where the forward pass alone leaves its views to be taken."""
    outputs, devices = list(traced.outputs), {}
    for position, index in enumerate(result_indices(traced), len(traced.written)):
        if device := traced.devices.get(outputs[index].position):
            devices[position] = device
        outputs[index] = Output(position, True, None, outputs[index].requires_grad)
    return dataclasses.replace(traced, outputs=outputs, devices=devices)
