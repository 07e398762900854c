"""Gathers the times that plans and Python runs have recorded."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from .._plan.executable import Executable
from .._profile.roofline import Rate, rates_of
from .._profile.step import Step
from .backend import DynamoGraph
from .compiled import Compiled
from .drivers import Driver
from .forward import Forward
from .python_runs import PythonRuns

_CHECKSUMS = "writes to some weights leave no sign, as in shared memory, so they are read at every call"


def _compiled_steps(compiled: Compiled, prefix: str) -> Iterable[Step]:
    weights = [variant.weights for variant in getattr(compiled, "variants", ()) if variant.weights]
    if seconds := sum(each.checksum_seconds for each in weights):
        yield dataclasses.replace(_python_step(prefix, _CHECKSUMS, seconds), operators=("checksum",), engine="python")
    for executable in compiled.executables():
        yield from _executable_steps(executable, prefix)


def _executable_steps(executable: Executable, prefix: str) -> Iterable[Step]:
    """A node's plans for different shapes make one step, which shows the newest shape."""
    rates = rates_of(list(executable.plans.values()))
    for key, (placed, seconds) in executable.plans.times().items():
        yield Step(
            module=".".join(filter(None, (prefix, placed.node.meta["module"]))),
            operators=placed.operators,
            engine=placed.engine,
            precision=placed.precision,
            shape=placed.shape,
            seconds=seconds,
            share=0.0,
            reason=placed.reason,
            **rates.get(key, Rate())._asdict(),
        )


def _python_step(path: str, reason: str, seconds: float) -> Step:
    return Step(
        module=path,
        operators=("forward",),
        engine="aten",
        precision="",
        shape=(),
        seconds=seconds,
        share=0.0,
        reason=reason,
    )


def _python_steps(runs: PythonRuns, path: str) -> Iterator[Step]:
    return (_python_step(path, reason, seconds) for reason, seconds in list(runs.seconds.items()))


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


def driver_steps(driver: Driver) -> Iterator[Step]:
    for step in _python_steps(driver.python, ""):
        yield dataclasses.replace(step, operators=(driver.name,), engine="python")


def with_shares(steps: list[Step]) -> list[Step]:
    total = sum(step.seconds for step in steps)
    return [dataclasses.replace(step, share=step.seconds / total if total else 0.0) for step in steps]
