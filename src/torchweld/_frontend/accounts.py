"""Gathers the times that plans and Python runs have booked."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from .._report import Step
from .backend import DynamoGraph
from .compiled import Compiled
from .forward import Forward
from .python_runs import PythonRuns


def _compiled_steps(compiled: Compiled, prefix: str) -> Iterable[Step]:
    """A node's plans for different shapes make one step, which shows the newest shape."""
    steps: dict[object, Step] = {}
    for _, _, plan in compiled.plans.values():
        seconds = plan.program.seconds()
        for placed in plan.placements if any(seconds) else ():
            key = placed.node, placed.operators, placed.engine
            steps[key] = Step(
                module=".".join(filter(None, (prefix, placed.node.meta["module"]))),
                operators=placed.operators,
                engine=placed.engine,
                precision=placed.precision,
                shape=placed.shape,
                seconds=sum(seconds[placed.steps]) + (steps[key].seconds if key in steps else 0),
                share=0.0,
                reason=placed.reason,
            )
    return steps.values()


def _python_steps(runs: PythonRuns, path: str) -> Iterator[Step]:
    for reason, seconds in runs.seconds.items():
        yield Step(
            module=path,
            operators=("forward",),
            engine="aten",
            precision="",
            shape=(),
            seconds=seconds,
            share=0.0,
            reason=reason,
        )


def graph_steps(graph: DynamoGraph, compiled: Iterable[Compiled], path: str = "") -> Iterator[Step]:
    yield from _python_steps(graph.python, path)
    for each in compiled:
        yield from _compiled_steps(each, path)


def forward_steps(forward: Forward, path: str) -> Iterator[Step]:
    yield from _python_steps(forward.python, path)
    for compiled in forward.compiled():
        yield from _compiled_steps(compiled, path)
    for graph in forward.dynamo_graphs:
        yield from graph_steps(graph, list(graph.compiled.values()), path)


def with_shares(steps: list[Step]) -> list[Step]:
    total = sum(step.seconds for step in steps)
    return [dataclasses.replace(step, share=step.seconds / total if total else 0.0) for step in steps]
