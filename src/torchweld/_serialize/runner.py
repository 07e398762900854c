"""One saved trace, fused and planned. It is to a loaded model what `Compiled` is to an optimized one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from .._backends.constants import RunInEager
from .._capture.trace import Output
from .._frontend.io.results import builder_of
from .._frontend.python_runs import PythonRuns
from .._frontend.strict import StrictMode
from .._ir.movement import with_strides
from .._ir.sizes import SizeValues
from .._passes import pipeline
from .._plan.executable import Executable
from .._plan.plan import Plan
from .._plan.running import check_writes, plain_torch, run_plan
from .._progress import PLANNING, working
from .._runtime.paging import LARGE_MODEL, release_leftovers
from .._runtime.views import View
from .._settings import Settings
from .constants import FileConstants
from .format.container import ModelFile
from .format.decoding import SavedTrace
from .format.errors import blaming
from .interpreter import Interpreter
from .meter import LoadedMeter
from .packed import PackedWeights


@dataclass(frozen=True)
class Context:
    """What all traces of one loaded model share."""

    settings: Settings
    file: ModelFile
    packed: PackedWeights | None  # None where there are no kernels
    lock: AbstractContextManager[object]  # for all that packs or plans
    python: PythonRuns
    strict_mode: StrictMode

    @property
    def origin(self) -> str:
        return self.file.name


class Runner:
    def __init__(self, saved: SavedTrace, number: int, context: Context) -> None:
        """`number` is the trace's place in the file."""
        self.saved, self._number, self._context = saved, number, context
        self.meter: LoadedMeter | None = None
        self.executable: Executable | None = None
        self.no_weights = [None] * len(saved.weights)  # among a call's values, these stand for the file's
        self._build = builder_of(saved.trace.structure)
        self._names = {at: key for at, (key, _) in enumerate(saved.weights, len(saved.inputs))}
        self._specs = dict(saved.weights)
        outputs = [leaf for leaf in saved.trace.outputs if isinstance(leaf, Output) and not leaf.is_result]
        self.returned_weights = {self._names[leaf.position] for leaf in outputs if leaf.position in self._names}
        # Views of these inputs, and writes to them, hold only for the traced strides.
        self.shared_inputs = {*saved.trace.written, *(leaf.position for leaf in outputs if leaf.view)}
        self._returned_inputs = {leaf.position for leaf in outputs} - self.shared_inputs - self._names.keys()

    def _read(self, key: str) -> torch.Tensor:
        return self._context.file.read(key, self._specs[key])

    def dry_run(self, values: Sequence[object], sizes: SizeValues) -> None:
        """Kernels trust the graph's types, so ATen confirms them first. This changes no tensor."""
        packed = self._context.packed
        if packed and not packed.has_mark(mark := f"dry-run-{self._number}"):
            with plain_torch(), torch.random.fork_rng([], self.saved.trace.is_random):
                self.interpreter(sizes).check(values)
            packed.set_mark(mark)

    def fused(self) -> Executable:
        """The caller holds the model's lock."""
        context = self._context
        if self.executable is None:
            assert context.packed
            with plain_torch(), blaming(context.origin):
                constants = FileConstants(self._names, self._read, context.packed, str(self.saved.default_dtype))
                graph = pipeline.fuse(self.saved.trace.graph, context.settings)
            self.executable = Executable(graph, context.settings, constants)
        return self.executable

    def plan(self, key: Hashable, values: Sequence[object], sizes: SizeValues) -> Plan:
        """The caller holds the model's lock. Raises RunInEager if these sizes have no program."""
        with working(f"Preparing {self._context.origin}", PLANNING, self._context.settings.spent):
            if self.executable is None:
                self.dry_run(values, sizes)
            return self.find(key) or self.reshape(key, values, sizes)

    def reshape(self, key: Hashable, values: Sequence[object], sizes: SizeValues) -> Plan:
        """A new plan, in place of any under this key."""
        executable, packed = self.fused(), self._context.packed
        with plain_torch(), blaming(self._context.origin):
            is_first = not executable.plans
            plan = executable.keep(key, executable.reshape(values, sizes))
            if has_moved := packed and packed.share():
                executable.update({})  # the constants have moved to the cache's pages
            if (is_first or has_moved) and self._context.file.nbytes >= LARGE_MODEL:
                release_leftovers()
        return plan if self.find(key) is plan else self.reshape(key, values, sizes)

    def find(self, key: Hashable) -> Plan | None:
        return self.executable.plans.get(key) if self.executable else None

    def executables(self) -> list[Executable]:
        return [self.executable] if self.executable else []

    def interpreter(self, sizes: SizeValues) -> Interpreter:
        with blaming(origin := self._context.origin):
            return Interpreter(self.saved.trace.graph, sizes, lambda at: self._read(self._names[at]), origin)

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
