"""One saved trace, fused and planned. It is to a loaded model what `Compiled` is to an optimized one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .._backends.constants import RunInEager
from .._capture.trace import Output
from .._frontend.io.results import builder_of
from .._ir.movement import with_strides
from .._ir.sizes import SizeValues
from .._passes import pipeline
from .._plan.executable import Executable
from .._plan.plan import Plan
from .._plan.running import check_writes, plain_torch, run_plan
from .._runtime.views import View
from .._settings import Settings
from .constants import FileConstants
from .format.decoding import SavedTrace
from .format.errors import blaming
from .interpreter import Interpreter
from .meter import LoadedMeter
from .packed import PackedWeights


class Runner:
    def __init__(
        self, saved: SavedTrace, number: int, settings: Settings, read: Callable[[str], torch.Tensor], origin: str
    ) -> None:
        """`number` is the trace's place in the file, and `origin` names the file in errors."""
        self.saved, self.settings = saved, settings
        self.meter: LoadedMeter | None = None
        self._build = builder_of(saved.trace.structure)
        self._number, self._read, self._origin = number, read, origin
        self._names = {at: key for at, (key, _) in enumerate(saved.weights, len(saved.inputs))}
        self.executable: Executable | None = None
        outputs = [leaf for leaf in saved.trace.outputs if isinstance(leaf, Output) and not leaf.is_result]
        self.returned_weights = {self._names[leaf.position] for leaf in outputs if leaf.position in self._names}
        # Views of these inputs, and writes to them, hold only for the traced strides.
        self.shared_inputs = {*saved.trace.written, *(leaf.position for leaf in outputs if leaf.view)}
        self._returned_inputs = {leaf.position for leaf in outputs} - self.shared_inputs - self._names.keys()

    def plan(self, key: Hashable, values: Sequence[object], sizes: SizeValues, packed: PackedWeights) -> Plan:
        """The caller holds the model's lock. Raises RunInEager if these sizes have no program."""
        if self.executable is None and not packed.has_mark(mark := f"dry-run-{self._number}"):
            # Kernels trust the graph's types, so ATen confirms them first. This changes no tensor.
            with plain_torch(), torch.random.fork_rng([], self.saved.trace.is_random):
                self.interpreter(sizes).run(values)
            packed.set_mark(mark)
        with plain_torch(), blaming(self._origin):
            if self.executable is None:
                constants = FileConstants(self._names, self._read, packed, str(self.saved.default_dtype))
                graph = pipeline.fuse(self.saved.trace.graph, self.settings)
                self.executable = Executable(graph, self.settings, constants)
            executable = self.executable
            while True:
                plan = self.find(key) or executable.keep(key, executable.reshape(values, sizes))
                if not packed.share():
                    return plan
                executable.update({})  # the constants have moved to the cache's pages

    def find(self, key: Hashable) -> Plan | None:
        return self.executable.plans.get(key) if self.executable else None

    def executables(self) -> list[Executable]:
        return [self.executable] if self.executable else []

    def interpreter(self, sizes: SizeValues) -> Interpreter:
        with blaming(self._origin):
            return Interpreter(self.saved.trace.graph, sizes, lambda at: self._read(self._names[at]), self._origin)

    def run_measured(self, plan: Plan, values: Sequence[object]) -> Any:
        if self.meter is None:
            return self.run(plan, values)
        self.meter.before(plan, values, self.interpreter)
        result = self.run(plan, values)
        self.meter.after(plan, values, self.interpreter)
        return result

    def run(self, plan: Plan | Interpreter, values: Sequence[object]) -> Any:
        traced = self.saved.trace
        if traced.written:
            try:
                check_writes(traced.written, values)
            except RunInEager as error:
                raise ValueError(f"{error}, which a loaded model cannot follow: clone it") from None
        if self._returned_inputs:
            values = [self._as_traced(at, value, plan.sizes) for at, value in enumerate(values)]
        return self._build(run_plan(traced, plan, values))  # type: ignore[arg-type]

    def _as_traced(self, position: int, value: Any, sizes: SizeValues) -> Any:
        """`forward` may have returned an input only because it had these strides, as `contiguous()` does."""
        if position not in self._returned_inputs:
            return value
        strides = sizes.shape(self.saved.inputs[position].strides or ())
        return value if View.of_constant(value).has_strides(strides) else with_strides(value, strides)
