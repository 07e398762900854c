"""Runs the saved steps of generation. Each is read from the file when it is first needed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..._backends.constants import RunInEager
from ..._frontend.decoding.appender import count_in_aten
from ..._frontend.decoding.graph import AppendingTrace, appending_trace, with_numbers
from ..._frontend.io.arguments import Slot
from ..._frontend.io.caches import Field
from ..._frontend.python_runs import NO_ISA, TRANSFORMED, is_transformed, timed
from ..._ir.sizes import SizeValues
from ..._plan.plan import Plan
from ..._plan.running import run_plan
from ..format.decoding import SavedTrace
from ..format.document import Generation
from ..format.errors import blaming, require
from ..runner import Context, Runner
from .cache import Cache


class Step:
    """One trace, from the new tokens and the cache to the logits and the new cache."""

    def __init__(self, saved: SavedTrace, number: int, context: Context) -> None:
        self._saved, self._context, self._plain = saved, context, Runner(saved, number, context)
        self._given = {name: slot.position for name, slot in saved.kwargs.items() if type(slot) is Slot}
        self._cached = [slot.position for slot in saved.kwargs["cache"]]
        require(
            sorted([*self._given.values(), *self._cached]) == list(range(len(saved.inputs))), "a step lacks an input"
        )
        for node in saved.trace.graph.find_nodes(op="placeholder"):
            if node.meta["position"] in self._cached and not node.users:  # such as one that stands for a number
                saved.trace.graph.erase_node(node)
        self._runner: Runner | None = None
        self._appending: AppendingTrace | None = None

    def runners(self) -> list[Runner]:
        return [self._runner] if self._runner else []

    def _inputs(self, given: Mapping[str, Any], cached: Sequence[Any]) -> list[Any]:
        inputs: list[Any] = [None] * len(self._saved.inputs)
        for at, value in zip(
            (*self._given.values(), *self._cached), (*map(given.get, self._given), *cached), strict=True
        ):
            inputs[at] = value
        return inputs

    def sizes_for(self, given: Mapping[str, Tensor], cache: Cache) -> SizeValues | None:
        return self._saved.sizes_for(self._inputs({name: each.shape for name, each in given.items()}, cache.shapes()))

    def run(self, given: Mapping[str, Tensor], cache: Cache, sizes: SizeValues) -> Tensor:
        context, plain = self._context, self._plain

        def values() -> list[Any]:
            return [*self._inputs(given, cache.whole()), *plain.no_weights]

        reason = TRANSFORMED if context.packed else NO_ISA
        if context.packed and not is_transformed():
            try:
                with context.lock:
                    runner = self._runner or self._prepare(values(), sizes)
                if self._appending:
                    return timed(self._append, runner, self._appending, given, cache, sizes)
                return _keep(timed(plain.run, self._plan(plain, values(), sizes), values()), cache)
            except RunInEager as error:
                reason = str(error)
        return _keep(
            context.python.run(reason, plain.run, (plain.interpreter(sizes), values()), {}, may_be_bad=True), cache
        )

    def _plan(self, runner: Runner, values: Sequence[object], sizes: SizeValues) -> Plan:
        with self._context.lock:
            plan = runner.reshape("the latest", values, sizes)
        if plan.fallback:
            self._context.strict_mode.permit_fallback(plan.fallback)
        return plan

    def _prepare(self, values: Sequence[object], sizes: SizeValues) -> Runner:
        """As for an optimized model, a twin of the trace writes the cache in place."""
        self._plain.dry_run(values, sizes)
        saved, fields = self._saved, [Field(0, key, at, key + 1) for key, at in enumerate(self._cached)]
        twins: list[tuple[int, Runner, AppendingTrace]] = []
        for counts in (True, False):
            with blaming(self._context.origin):
                appending = appending_trace(saved.trace, fields, len(saved.inputs), counts)
            if appending is None or (twins and not twins[0][0]):
                break
            inputs = [saved.inputs[at] for at in (*appending.sources, 0)]
            twin = Runner(replace(saved, trace=appending.trace, inputs=inputs), 0, self._context)
            twins.append((count_in_aten(twin.fused().graph), twin, appending))
            if not twins[-1][0]:
                break
        _, runner, self._appending = min(twins, key=lambda each: each[0], default=(0, self._plain, None))
        self._runner = runner
        return runner

    def _append(
        self, twin: Runner, appending: AppendingTrace, given: Mapping[str, Tensor], cache: Cache, sizes: SizeValues
    ) -> Tensor:
        rooms = cache.rooms_for([tuple(field.key for field in group.fields) for group in appending.groups])
        original = self._inputs(given, cache.values)
        inputs = [*map(original.__getitem__, appending.sources), None]
        inputs[-1], sizes = with_numbers(appending, sizes)
        for group, room in zip(appending.groups, rooms):
            inputs[group.position] = room.with_space(sizes(group.length))
        values = [*inputs, *twin.no_weights]
        logits, *cache.values = run_plan(appending.trace, self._plan(twin, values, sizes), values)
        for group, room in zip(appending.groups, rooms):
            room.commit(sizes(group.length), sizes(group.kept))
        return logits


def _keep(results: Sequence[Any], cache: Cache) -> Tensor:
    cache.replace(results[1:])
    return results[0]


class Steps:
    def __init__(self, saved: Generation, number: int, context: Context) -> None:
        """`number` is the first that no other trace of the file has."""
        self.chunk, self._number, self._context = saved.chunk, number, context
        self._reads, self._firsts = [*saved.first, *saved.later], len(saved.first)
        self._steps: dict[int, Step] = {}

    def runners(self) -> list[Runner]:
        return [runner for step in list(self._steps.values()) for runner in step.runners()]

    def _step(self, index: int) -> Step:
        if index not in self._steps:
            with self._context.lock, blaming(self._context.origin):
                self._steps[index] = self._steps.get(index) or Step(
                    self._reads[index](), self._number + index, self._context
                )
        return self._steps[index]

    def find(self, given: Mapping[str, Tensor], cache: Cache) -> Callable[[], Tensor] | None:
        """The step that holds for these sizes. It gives the logits, and moves the cache on."""
        for index in range(self._firsts, len(self._reads)) if cache.length else range(self._firsts):
            step = self._step(index)
            with blaming(self._context.origin):
                sizes = step.sizes_for(given, cache)
            if sizes:
                return functools.partial(step.run, given, cache, sizes)
        return None
