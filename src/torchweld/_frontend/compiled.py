"""A function of tensors, with its traces and their plans. Both entry points end here."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from .._backends.constants import RunInEager
from .._capture.errors import TraceFailed, Uncapturable
from .._capture.symbols import Place, sizes_of
from .._capture.trace import Function, Output, Trace, flatten, trace
from .._ir.graph import Input
from .._ir.sizes import SizeValues
from .._plan.executable import Executable
from .._plan.plan import Plan
from .._plan.running import check_writes, plain_torch, run_plan
from .._runtime.forks import new_lock
from .._settings import Settings
from .._training.trainer import Trainer
from .budget import OVER_BUDGET, Budget, StepBudget
from .changes import FIRST_CALL, differences
from .comparison import difference
from .edge_sizes import edge_inputs
from .error_meter import ErrorMeter
from .first_call import EagerCall, NeedsEagerRun
from .guards.weights import WeightGuard
from .io.caches import Outcome
from .io.result_layouts import follow_eager_layouts
from .keys import Key, Kind, key_of
from .strict import StrictMode
from .variant import Variant

MAX_TRACES = 64
_OTHER_WEIGHTS = "a weight's dtype, shape or layout has changed"
_log = logging.getLogger("torchweld")


class Compiled:
    """Raises Uncapturable if the function has no graph, and RunInEager if this call must run in eager."""

    def __init__(
        self,
        function: Function,
        name: str,
        settings: Settings,
        strict_mode: StrictMode | None = None,
        trains: bool = False,
        budget: Budget | None = None,
    ) -> None:
        self.name, self.settings, self.strict_mode = name, settings, strict_mode or StrictMode()
        self.function, self.budget = function, budget or Budget()
        self.reads_strides = False  # so it can tell an input with gaps from the dense one that a trace sees
        self.meter = ErrorMeter(settings.accuracy, name) if settings.accuracy else None
        self.variants: list[Variant] = []
        self.latest: Variant | None = None  # of the last call
        self.lock = new_lock()
        self._steps = StepBudget(self.strict_mode)
        self._trainer = Trainer(function, name, self._steps, trains)
        self._has_traced = False  # whoever made this has paid for the first trace

    def __call__(self, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> Any:
        """`inputs` are tensors and ints. `state` is the same tensors at every call, though their values may change.

        After NeedsEagerRun, the caller runs the function in eager and passes that run to `capture`.
        """
        key = key_of(inputs, state, self._trainer)
        found = self._find(key, inputs, state)
        if not found:
            with self.lock:
                found = self._prepare(key, inputs, state)
        variant, weights, plan = found
        values, meter = variant.values_of(inputs, state), self.meter
        if meter:
            learns = key.modes.trained_weights is not None and key.modes.gradients is not None
            if meter.wants_eager(variant, weights, values, len(inputs), learns):
                raise NeedsEagerRun()
        self.budget.calls += 1
        leaves = self._run(variant, plan, values, len(inputs))
        if meter and meter.wants_repeat(variant, plan):
            raise NeedsEagerRun()
        return variant.build(leaves)

    def _find(
        self, key: Key, inputs: Sequence[Input], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, WeightGuard, Plan] | None:
        for variant in self.variants:
            weights, plan = variant.weights, variant.executable.plans.get(key)
            if plan and weights and not variant.mismatch and weights.holds(variant.constants_among(inputs, state)):
                return variant, weights, plan
        return None

    def key_of(self, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> Key:
        return key_of(inputs, state, self._trainer)

    def checked_variant(self, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> Variant | None:
        """The one that holds for these inputs, if it has agreed with eager. The caller holds the lock."""
        variant, _ = self._admitting(self.key_of(inputs, state).kind(inputs), inputs, state) or (None, None)
        return variant if variant and variant.gaps.has_served and not variant.mismatch else None

    def is_ready(self, variant: Variant, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> bool:
        """Brings a variant's twin up to date for a call. False if that call needs a capture, or is to be measured."""
        weights = variant.weights
        if not (weights and weights.holds(variant.constants_among(inputs, state))):
            with self.lock:
                if not variant.describes(state):
                    return False
                weights = variant.follow_weights(inputs, state)
        if self.meter and not self.meter.is_current(variant, weights, variant.values_of(inputs, state), len(inputs)):
            return False
        self.budget.calls += 1
        return True

    def executables(self) -> list[Executable]:
        return [executable for variant in self.variants for executable in variant.executables()]

    def _run(self, variant: Variant, plan: Plan, values: Sequence[object], inputs: int) -> list[Any]:
        self.latest = variant
        if plan.fallback:
            self.strict_mode.permit_fallback(plan.fallback)
        if variant.trace.written:
            check_writes(variant.trace.written, values)
        if variant.trace.dependencies or (variant.differentiable and torch.is_grad_enabled()):
            return self._trainer.run(variant.trace, variant.joint_graphs, plan, values, inputs)
        return run_plan(variant.trace, plan, values)

    def capture(self, eager: EagerCall, cause: str) -> Any:
        """Traces the call that eager has just run, and checks the trace against it. Gives the call's result."""
        inputs, state = eager.inputs, eager.state
        eager.check_forms()
        key = key_of(inputs, state, self._trainer)
        kind = key.kind(inputs)
        with self.lock:
            variant, sizes = self._admitting(kind, inputs, state) or self._trace(kind, eager, cause)
            variant.gaps.compare(inputs, sizes, flatten(eager.result)[0])
            found = self._plan(key, variant, sizes, inputs, state)
            result = self._check(*found, eager)
            variant.gaps.accept(inputs)
            variant.executable.keep(key, found[2])
        if key.modes.trained_weights is None and not self.settings.observations:
            self.prepare_edges(inputs, state)
            found[1].page_out()  # the eager run has read every weight
        return result

    def _check(self, variant: Variant, weights: WeightGuard, plan: Plan, eager: EagerCall) -> Any:
        """Runs the plan on what eager was given. Where eager's writes or draws cannot be undone, its result stands."""
        traced, before = variant.trace, eager.values_before(variant.trace.written)
        self.latest = variant
        if before is None or (traced.is_random and not eager.rewind_generator()):
            return eager.result
        after, values = variant.values_of(eager.inputs, eager.state), [*before, *traced.found]
        try:
            if traced.written:
                check_writes(traced.written, after)
                leaves = run_plan(traced, plan, values)
            else:
                leaves = self._run(variant, plan, values, len(eager.inputs))
        finally:
            eager.restore_generator()
        wanted, structure = flatten(eager.result)
        got, want = ([*a, *(b[at] for at in traced.written)] for a, b in ((leaves, values), (wanted, after)))
        is_exact = self.settings.compares_values and not (self.settings.lowers_precision or self.settings.chooser)
        with plain_torch():
            found = difference(got, want, is_exact, variant.has_halves())
        if found or structure != traced.structure:
            self._set_aside(variant, found or "it has another structure")
        if self.meter:
            self.meter.measure(variant, weights, plan, after, len(eager.inputs), (wanted, leaves))
        return eager.result if traced.written else variant.build(leaves)

    def _set_aside(self, variant: Variant, found: str) -> None:
        variant.mismatch = f"its compiled result differs from eager's: {found}"
        warnings.warn(
            f"{self.name} runs in eager, since {variant.mismatch}. Unless rounding alone can move its result that far, "
            "this is a fault in torchweld: please report it, with the model's forward, the dtypes, shapes and strides "
            f"of its inputs, and torch {torch.__version__} on {self.settings.isa and self.settings.isa.name}",
            RuntimeWarning,
            stacklevel=2,
        )
        raise RunInEager(variant.mismatch)

    def retarget(self, settings: Settings) -> None:
        """Fuses the traces again under other settings."""
        with self.lock:
            self.settings = settings
            self.meter = ErrorMeter(settings.accuracy, self.name) if settings.accuracy else None
            for variant in self.variants:
                variant.retarget(settings)

    def release_outdated(self, state: Sequence[torch.Tensor]) -> None:
        """Frees the packed copies of weights that have changed since. The traces stay."""
        with self.lock:
            for variant in self.variants:
                tensors = variant.constants_among([0] * len(variant.kind.inputs), state)  # no input is a constant
                if variant.weights and not variant.weights.holds(tensors):
                    variant.weights = variant.appender = None
                    variant.executable = Executable(variant.graph, self.settings)

    def found_tensors(self) -> list[torch.Tensor]:
        return [tensor for variant in self.variants for tensor in variant.trace.found]

    def prepare_edges(self, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> list[Sequence[Input]]:
        """Plans for sizes on the other side of one. Gives the inputs of those that need a capture first."""
        uncaptured = []
        for edge in edge_inputs(inputs, self.latest.trace.guard) if self.latest else ():
            key = key_of(edge, state, self._trainer)
            try:
                with self.lock, suppress(RunInEager):  # the model need not take such sizes
                    if not self._find(key, edge, state):
                        self._prepare(key, edge, state)
            except NeedsEagerRun:
                uncaptured.append(edge)
        return uncaptured

    def _prepare(
        self, key: Key, inputs: Sequence[Input], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, WeightGuard, Plan]:
        kind = key.kind(inputs)
        admitting = self._admitting(kind, inputs, state)
        if admitting is None:
            if self._is_on_budget() and (len(self.variants) >= MAX_TRACES or not self.budget.permits()):
                raise RunInEager(OVER_BUDGET)
            raise NeedsEagerRun(self._cause(kind, inputs))
        found = self._plan(key, *admitting, inputs, state)
        # Fake tensors accept strides that real tensors refuse.
        if not found[0].gaps.knows(inputs):
            raise NeedsEagerRun()
        found[0].executable.keep(key, found[2])
        return found

    def _plan(
        self, key: Key, variant: Variant, sizes: SizeValues, inputs: Sequence[Input], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, WeightGuard, Plan]:
        if variant.mismatch:
            raise RunInEager(variant.mismatch)
        variant.gaps.check(inputs, self.reads_strides)
        weights, executable = variant.follow_weights(inputs, state), variant.executable
        plan = executable.plans.get(key) or executable.reshape(variant.values_of(inputs, state), sizes)
        variant.outdated = None
        return variant, weights, plan

    def _is_on_budget(self) -> bool:
        """The captures of warm-up and of calibration were asked for. A strict model refuses others by itself."""
        is_asked_for = self.strict_mode.is_warming_up or self.settings.observations is not None
        return self._has_traced and not is_asked_for and not self.strict_mode.is_strict

    def _similar(self, kind: Kind) -> list[Variant]:
        return [variant for variant in self.variants if variant.kind == kind]

    def _admitting(
        self, kind: Kind, inputs: Sequence[Input], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, SizeValues] | None:
        self.variants = [each for each in self.variants if each.describes(state)]
        for variant in self._similar(kind):
            if sizes := variant.trace.guard.admit(inputs):
                return variant, sizes
        return None

    def _trace(self, kind: Kind, eager: EagerCall, cause: str) -> tuple[Variant, SizeValues]:
        inputs, state = eager.inputs, eager.state
        self.strict_mode.count_capture(self.name, cause)
        if self._is_on_budget():
            self.budget.spend()
        self._has_traced = True
        self._steps.left += 1
        varying = _varying(inputs, self._similar(kind), getattr(self.function, "cached", ()))

        def checked_trace(varying: Collection[Place]) -> Trace:
            with eager.checking():
                return trace(self.function, inputs, state, varying)

        # A symbolic size never broadcasts, so the second attempt keeps each size of one as it is.
        but_ones = {place for place, size in sizes_of(inputs).items() if size != 1} & varying
        for attempt in (varying, but_ones) if but_ones and but_ones != varying else (varying,):
            try:
                if (traced := checked_trace(attempt)).guard.admit(inputs):
                    break
            except TraceFailed as failure:
                _log.info("%s cannot be traced with %d varying sizes: %s", self.name, len(attempt), failure)
        else:
            traced = checked_trace(())
        _take_from_eager(traced, eager.result)
        follow_eager_layouts(traced, inputs, flatten(eager.result)[0])
        if kind.modes.trained_weights is not None:
            traced.release_constants(range(len(inputs), len(inputs) + len(state)))
        variant = Variant(traced, kind, state, self.settings)
        self.variants = [*self.variants[1 - MAX_TRACES :], variant]
        return variant, traced.guard.admit(inputs) or SizeValues({})

    def _cause(self, kind: Kind, inputs: Sequence[Input]) -> str:
        if similar := self._similar(kind):
            return similar[-1].trace.guard.objection(inputs)
        if not self.variants:
            return _OTHER_WEIGHTS if self._has_traced else FIRST_CALL
        changes = differences((self.latest or self.variants[-1]).kind.texts(), kind.texts())
        return changes[0] if changes else _OTHER_WEIGHTS


def _take_from_eager(traced: Trace, result: object) -> None:
    """Fake tensors are all on the CPU, so only eager knows each result's device."""
    leaves, structure = flatten(result)
    if structure.type is Outcome and structure != traced.structure:
        raise Uncapturable("a cache is left otherwise than tracing foresaw")
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    outputs = [leaf for leaf in traced.outputs if isinstance(leaf, Output)]
    traced.devices = {
        output.position: tensor.device.type
        for output, tensor in zip(outputs, tensors)
        if output.is_result and not tensor.is_cpu
    }


def _varying(inputs: Sequence[Any], earlier: Sequence[Variant], cached: Collection[int]) -> set[Place]:
    """An image's other sizes stay fixed until they change, since tracing symbolic convolutions is slow.

    So do a cache's ints, which are mostly settings.
    """

    def varies(place: Place, size: int) -> bool:
        position, axis = place
        changed = any(variant.trace.guard.fixed.get(place) != size for variant in earlier)
        if position in cached:
            return axis is not None or changed
        return not axis or inputs[position].dim() < 4 or changed

    return {place for place, size in sizes_of(inputs).items() if varies(place, size)}
