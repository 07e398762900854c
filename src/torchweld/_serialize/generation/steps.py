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


class _Outline:
    """Which of a trace's inputs is what."""

    def __init__(self, saved: SavedTrace) -> None:
        self._saved = saved
        self._given = {name: slot.position for name, slot in saved.kwargs.items() if type(slot) is Slot}
        self.cached = [slot.position for slot in saved.kwargs["cache"]]
        self._positions = [*self._given.values(), *self.cached]
        require(sorted(self._positions) == list(range(len(saved.inputs))), "a step lacks an input")

    def inputs(self, given: Mapping[str, Any], cached: Sequence[Any]) -> list[Any]:
        inputs: list[Any] = [None] * len(self._positions)
        for at, value in zip(self._positions, (*map(given.__getitem__, self._given), *cached), strict=True):
            inputs[at] = value
        return inputs

    def sizes_for(self, given: Mapping[str, Tensor], cache: Cache) -> SizeValues | None:
        return self._saved.sizes_for(self.inputs({name: each.shape for name, each in given.items()}, cache.shapes()))


class _Step:
    """One trace, from the new tokens and the cache to the logits and the new cache."""

    def __init__(self, saved: SavedTrace, number: int, context: Context) -> None:
        self._saved, self._context, self._plain = saved, context, Runner(saved, number, context)
        self._outline = _Outline(saved)
        for node in saved.trace.graph.find_nodes(op="placeholder"):
            if node.meta["position"] in self._outline.cached and not node.users:  # such as one that stands for a number
                saved.trace.graph.erase_node(node)
        self._runner: Runner | None = None
        self._appending: AppendingTrace | None = None

    def runners(self) -> list[Runner]:
        return [self._runner] if self._runner else []

    def run(self, given: Mapping[str, Tensor], cache: Cache, sizes: SizeValues) -> Tensor:
        context, plain = self._context, self._plain

        def values() -> list[Any]:
            return [*self._outline.inputs(given, cache.whole()), *plain.no_weights]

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
        saved, fields = self._saved, [Field(0, key, at, key + 1) for key, at in enumerate(self._outline.cached)]
        twins: list[tuple[int, Runner, AppendingTrace]] = []
        for counts in (True, False):
            with blaming(self._context.origin):
                appending = appending_trace(saved.trace, fields, len(saved.inputs), counts)
            if appending is None:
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
        original = self._outline.inputs(given, cache.values)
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
        self._saved, self._firsts = [*saved.first, *saved.later], len(saved.first)
        self._outlines: dict[int, _Outline] = {}
        self._steps: dict[int, _Step] = {}

    def runners(self) -> list[Runner]:
        return [runner for step in list(self._steps.values()) for runner in step.runners()]

    def find(self, given: Mapping[str, Tensor], cache: Cache) -> Callable[[], Tensor] | None:
        """The step that holds for these sizes. It gives the logits, and moves the cache on."""
        with self._context.lock, blaming(self._context.origin):
            for at in range(self._firsts, len(self._saved)) if cache.length else range(self._firsts):
                if at not in self._outlines:
                    self._outlines[at] = _Outline(self._saved[at].read_outline())
                if sizes := self._outlines[at].sizes_for(given, cache):
                    if at not in self._steps:
                        self._steps[at] = _Step(self._saved[at].read(), self._number + at, self._context)
                    return functools.partial(self._steps[at].run, given, cache, sizes)
        return None
