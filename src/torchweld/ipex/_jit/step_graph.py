"""What `graph_for` gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from ..._frontend.forward import forwards_of
from ..._plan.plan import Plan
from .._amp.switches import mixing_now
from .kinds import kind_of


@dataclass(frozen=True)
class GraphNode:
    _kind: str

    def kind(self) -> str:
        return self._kind


@dataclass(frozen=True)
class StepGraph:
    _nodes: tuple[GraphNode, ...]

    def nodes(self) -> Iterator[GraphNode]:
        return iter(self._nodes)

    def __str__(self) -> str:
        return "\n".join(node.kind() for node in self._nodes)


def graph_for(module: nn.Module, /, *args: object, **kwargs: object) -> StepGraph:
    """Runs the module, and lists the steps that ran."""
    forwards, cursor = forwards_of(module), mixing_now().cursor

    def plans() -> list[Plan]:
        every = (compiled for forward in forwards.values() for compiled in forward.all_compiled())
        return [plan for compiled in every for each in compiled.executables() for plan in each.plans.values()]

    before = {plan: plan.program.seconds().tolist() for plan in plans()}
    in_python = {forward.python: forward.python.seconds.total() for forward in forwards.values()}
    position = cursor.position if cursor else 0
    with torch.no_grad():
        module(*args, **kwargs)
    if cursor:  # looking is not a batch
        cursor.position = position
    ran = [plan for plan in plans() if plan.program.seconds().tolist() != before.get(plan)]
    steps = [step for plan in ran for step in plan.placements if step.reason != "calibration"]
    kinds = [kind_of(step, forwards[""].settings.fuses) for step in steps]
    used_python = any(each.python.seconds.total() != in_python.get(each.python, 0) for each in forwards.values())
    return StepGraph(tuple(map(GraphNode, ["prim::PythonOp"] * used_python + kinds)))
