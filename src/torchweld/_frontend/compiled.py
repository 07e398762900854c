"""A function of tensors, with its traces and their plans. Both entry points end here."""

from __future__ import annotations

import gc
import logging
import operator
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph

from .. import _pipeline
from .._capture.adapters import to_host
from .._capture.errors import TraceFailed, Uncapturable
from .._capture.symbols import Place, memory_order, sizes_of
from .._capture.trace import Function, Output, Trace, flatten, trace
from .._engines.constants import Constants, Refusal
from .._engines.plan import Plan
from .._engines.planner import is_dense
from .._engines.stencils import Stencils
from .._fused.graph import is_constant
from .._fused.sizes import SizeValues
from .._quant.error import relative_error, warn_if_large
from .._runtime.forks import new_lock
from .._settings import Settings
from .caches import Outcome
from .edge_sizes import edge_inputs
from .gate import Gate
from .plan_store import PlanStore
from .results import builder_of
from .running import check_writes, plain_torch, run_plan
from .steps import Graded, StepTrace
from .training import Trainer
from .writes import WriteWatch

MAX_TRACES = 32
_LARGE_GRAPH = 400
_log = logging.getLogger("torchweld")
_needs_gradient = operator.attrgetter("requires_grad")


def _description(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _kind_of(tensor: torch.Tensor, grad: bool) -> tuple[Hashable, ...]:
    return tensor.dtype, tensor.is_cpu, grad and tensor.requires_grad


def _key_of(inputs: Sequence[Any], state: Sequence[torch.Tensor], trainer: Trainer) -> tuple[Any, ...]:
    """All that a plan is made for. The modes come first."""
    grad, autocast = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    if grad:
        trainer.check_usable()
    modes = (
        tuple(map(_needs_gradient, state)) if grad else None,
        autocast and torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
        torch._C._get_deterministic_algorithms(),
        # While they are being trained, weights are read at each call, however they were written.
        tuple(map(_description, state)) if trainer.in_train_mode or (grad and trainer.expected) else None,
    )
    geometry = [
        value
        if type(value) is int
        else (value.dtype, value.is_cpu, grad and value.requires_grad, value.shape, value.stride())
        for value in inputs
    ]
    return modes, torch.get_num_threads(), *geometry


class _Weights:
    """A trace's constants, for as long as the weights keep their values."""

    def __init__(self, positions: Sequence[int], tensors: Sequence[torch.Tensor], graph: Graph) -> None:
        self.stencils = Stencils(graph)
        self.watch = WriteWatch(tensors)
        self.constants = Constants(dict(zip(positions, zip(map(to_host, tensors), self.watch.stamps))))


class Variant:
    """One trace, fused."""

    def __init__(
        self, traced: Trace, kind: Hashable, inputs: int, state: Sequence[torch.Tensor], settings: Settings
    ) -> None:
        self.trace, self.kind, self.graph = traced, kind, _pipeline.fuse(traced.graph, settings)
        self.descriptions = [_description(tensor) for tensor in (*state, *traced.found)]
        placeholders = traced.graph.find_nodes(op="placeholder")
        self.constant_positions = [node.meta["position"] for node in placeholders if is_constant(node)]
        self.steps: dict[Graded, list[StepTrace]] = {}
        self.weights: _Weights | None = None
        self.build = builder_of(traced.structure)
        self.checked_gaps = {frozenset[int]()}  # the sets of inputs with gaps in their memory that eager has accepted
        self.is_retargeted = False  # so the weights' constants belong to an earlier graph
        self.differentiable = any(isinstance(leaf, Output) and leaf.requires_grad for leaf in traced.outputs)
        # Eager's views of an input, and its writes to one, depend on strides that the trace did not see.
        self.shares_inputs = {at for at in traced.written if at < inputs} | {
            leaf.position for leaf in traced.outputs if isinstance(leaf, Output) and not leaf.is_result and leaf.view
        } & set(range(inputs))

    def values_of(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> list[Any]:
        return [*inputs, *state, *self.trace.found]

    def constants_among(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if len(self.constant_positions) == len(state) and not self.trace.found:
            return state
        values = self.values_of(inputs, state)
        return [values[at] for at in self.constant_positions]

    def describes(self, state: Sequence[torch.Tensor]) -> bool:
        """Whether the weights still have the dtypes and the geometry that they were traced with."""
        return self.descriptions == list(map(_description, (*state, *self.trace.found)))


class Compiled:
    """Raises Uncapturable if the function has no graph, and Refusal if this call must run in eager."""

    def __init__(
        self, function: Function, name: str, settings: Settings, gate: Gate | None = None, trains: bool = False
    ) -> None:
        self.name, self.settings, self.gate = name, settings, gate or Gate()
        self.error: float | None = None  # of lower precision, at the first call
        self.plans = PlanStore()
        self.latest: Variant | None = None  # of the last call
        self._function = function
        self._variants: list[Variant] = []
        self.lock = new_lock()
        self._trainer = Trainer(function, trains)

    def __call__(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> Any:
        """`inputs` are tensors and ints. `state` is the same tensors at every call, though their values may change."""
        key = _key_of(inputs, state, self._trainer)
        found = self.plans.get(key)
        if not found or not found[1].watch.holds(found[0].constants_among(inputs, state)):
            with self.lock:
                known = self._variants[-1:]
                found = self._prepare(key, key[0], inputs, state)
                if known != self._variants[-1:] and key[0][-1] is None and not self.settings.observations:
                    self._prepare_edges(found[0], inputs, state, may_capture=False)
        variant, _, plan = found
        if self.gate.is_warming_up:
            self._prepare_edges(variant, inputs, state, may_capture=True)
        values = variant.values_of(inputs, state)
        self.latest = variant
        if plan.fallback:
            self.gate.permit_fallback(plan.fallback)
        if variant.trace.written:
            check_writes(variant.trace.written, values)
        reference = self._reference(variant.trace, inputs, state) if self._awaits_measure() else None
        if variant.trace.lineage or (variant.differentiable and torch.is_grad_enabled()):
            leaves = self._trainer.run(self, variant, plan, values, len(inputs))
        else:
            leaves = run_plan(variant.trace, plan, values)
        if reference is not None:
            self.error = relative_error([(reference[0], leaves)])
            warn_if_large(self.error, f"on the first call of {self.name}")
        return variant.build(leaves)

    def _awaits_measure(self) -> bool:
        recipe = self.settings.recipe
        return self.error is None and self.settings.lowers_precision and (recipe is None or recipe._error is None)

    def _reference(self, traced: Trace, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> Any:
        """Eager's leaves and their structure, with nothing changed by asking. None if that cannot be had."""
        values, written = [*inputs, *state], traced.written
        if any(at >= len(values) for at in written):
            return None
        with torch.random.fork_rng([], traced.is_random):
            values = [value.clone() if at in written else value for at, value in enumerate(values)]
            answer = self._function(values[: len(inputs)], values[len(inputs) :], None)
        leaves, structure = flatten(answer)
        return [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], structure

    def _check_in_eager(self, traced: Trace, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> None:
        """Stand-ins accept dtypes, shapes and strides that real tensors refuse. They are also all on the CPU."""
        try:
            answer = self._reference(traced, inputs, state)
        except Exception as error:
            raise Refusal(f"eager raised {type(error).__name__}") from None
        leaves, structure = answer or ([], traced.structure)
        if structure.type is Outcome and structure != traced.structure:
            raise Uncapturable("a cache is left otherwise than tracing foresaw")
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        outputs = [leaf for leaf in traced.outputs if isinstance(leaf, Output)]
        traced.devices = {
            output.position: tensor.device.type
            for output, tensor in zip(outputs, tensors)
            if output.is_result and not tensor.is_cpu
        }

    def retarget(self, settings: Settings) -> None:
        """Fuses the traces again under other settings."""
        with self.lock:
            self.settings, self.error, self.plans = settings, None, PlanStore()
            for variant in self._variants:
                variant.steps = {}
                variant.graph, variant.is_retargeted = _pipeline.fuse(variant.trace.graph, settings), True

    def found_tensors(self) -> list[torch.Tensor]:
        return [tensor for variant in self._variants for tensor in variant.trace.found]

    def _prepare(
        self, key: Hashable, modes: tuple[Any, ...], inputs: Sequence[Any], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, _Weights, Plan]:
        variant, sizes = self._variant_for(modes, inputs, state)
        values = variant.values_of(inputs, state)
        gaps = frozenset(at for at, x in enumerate(inputs) if type(x) is not int and not is_dense(x.shape, x.stride()))
        if gaps & variant.shares_inputs:
            raise Refusal("an argument with gaps in its memory is changed in place, or a view of it is returned")
        if gaps not in variant.checked_gaps:
            self._check_in_eager(variant.trace, inputs, state)
            variant.checked_gaps.add(gaps)
        tensors, outdated = variant.constants_among(inputs, state), variant.weights
        with plain_torch():
            weights = variant.weights
            if not weights or variant.is_retargeted or not weights.watch.holds(tensors):
                weights = _Weights(variant.constant_positions, tensors, variant.graph)
                variant.weights, variant.is_retargeted = weights, False
            given = dict(enumerate(values))
            plan = Plan(variant.graph, given, self.settings, weights.constants, sizes, weights.stencils)
        # The outdated constants have lived until now, so that those of unchanged weights were found again.
        if outdated is not weights:
            self.plans.keep_only(lambda owner, its: owner in self._variants and owner.weights is its)
        self.plans.add(key, (variant, weights, plan))
        return variant, weights, plan

    def _prepare_edges(
        self, variant: Variant, inputs: Sequence[Any], state: Sequence[torch.Tensor], may_capture: bool
    ) -> None:
        for edge in edge_inputs(inputs, variant.trace.guard):
            key = _key_of(edge, state, self._trainer)
            if key not in self.plans and (may_capture or variant.trace.guard.admit(edge)):
                with self.lock, suppress(Refusal, Uncapturable):  # the model need not take such sizes
                    self._prepare(key, key[0], edge, state)

    def _variant_for(
        self, modes: tuple[Any, ...], inputs: Sequence[Any], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, SizeValues]:
        grad = torch.is_grad_enabled()
        kind = (
            modes,
            *(None if type(value) is int else (*_kind_of(value, grad), memory_order(value)) for value in inputs),
        )
        self._variants = [each for each in self._variants if each.describes(state)]
        similar = [variant for variant in self._variants if variant.kind == kind]
        for variant in similar:
            if sizes := variant.trace.guard.admit(inputs):
                return variant, sizes
        self.gate.count_capture(self.name, self._cause(kind, similar, inputs))
        try:
            traced = trace(
                self._function, inputs, state, _varying(inputs, similar, getattr(self._function, "cached", ()))
            )
        except TraceFailed as failure:
            _log.debug("%s is traced for these sizes alone: %s", self.name, failure)
            traced = trace(self._function, inputs, state, ())
        if not traced.guard.admit(inputs):
            traced = trace(self._function, inputs, state, ())
        self._check_in_eager(traced, inputs, state)
        if modes[-1] is not None:
            traced.release_constants(range(len(inputs), len(inputs) + len(state)))
        variant = Variant(traced, kind, len(inputs), state, self.settings)
        if len(traced.graph.nodes) > _LARGE_GRAPH:
            gc.collect()  # or so many new objects bring on a full collection during some later call
        self._variants = [*self._variants[1 - MAX_TRACES :], variant]
        return variant, traced.guard.admit(inputs) or SizeValues({})

    def _cause(self, kind: Any, similar: Sequence[Variant], inputs: Sequence[Any]) -> str:
        if similar:
            return similar[-1].trace.guard.objection(inputs)
        if not self._variants:
            return "the first call with these arguments, attributes and weights"
        earlier: Any = self._variants[-1].kind
        changed = next((at for at, (now, before) in enumerate(zip(kind, earlier)) if now != before), 0)
        if changed:
            return f"input {changed - 1} has another dtype, rank, layout or need of a gradient"
        return "gradients, autocast or the default dtype were switched"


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
