"""A function of tensors, with its traces and their plans. Both entry points end here."""

from __future__ import annotations

import operator
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _pipeline
from .._capture.adapters import from_host, to_host
from .._capture.errors import TraceFailed
from .._capture.symbols import Place, memory_order, sizes_of
from .._capture.trace import Function, Output, Shape, Trace, trace
from .._engines.constants import Constants, Refusal
from .._engines.plan import Plan
from .._engines.planner import is_dense
from .._fused.sizes import SizeValues
from .._quant.error import relative_error, warn_if_large
from .._settings import Settings
from .gate import Gate
from .gradients import with_gradients
from .writes import WriteWatch

MAX_TRACES = 32
MAX_PLANS = 64
_needs_gradient = operator.attrgetter("requires_grad")


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Constants outlive the call that computes them, so they take on none of its modes."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


def _description(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _kind_of(tensor: torch.Tensor, grad: bool) -> tuple[Hashable, ...]:
    return tensor.dtype, tensor.is_cpu, grad and tensor.requires_grad


class _Weights:
    """A trace's constants, for as long as the weights keep their values."""

    def __init__(self, positions: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        self.watch = WriteWatch(tensors)
        self.constants = Constants(dict(zip(positions, zip(map(to_host, tensors), self.watch.stamps))))


class Variant:
    """One trace, fused."""

    def __init__(
        self, traced: Trace, kind: Hashable, inputs: int, state: Sequence[torch.Tensor], settings: Settings
    ) -> None:
        self.trace, self.kind, self.graph = traced, kind, _pipeline.fuse(traced.graph, settings)
        self.descriptions = [_description(tensor) for tensor in (*state, *traced.found)]
        self.constant_positions = [
            at for at in range(inputs, inputs + len(self.descriptions)) if at not in traced.written
        ]
        self.weights: _Weights | None = None
        self.checked_gaps = {frozenset[int]()}  # the sets of inputs with gaps in their memory that eager has accepted
        self.is_retargeted = False  # so the weights' constants belong to an earlier graph
        self.differentiable = any(isinstance(leaf, Output) and leaf.requires_grad for leaf in traced.outputs)
        # Eager's views of an input, and its writes to one, depend on strides that the trace did not see.
        self.shares_inputs = {at for at in traced.written if at < inputs} | {
            leaf.position for leaf in traced.outputs if isinstance(leaf, Output) and not leaf.is_result and leaf.view
        } & set(range(inputs))


class Compiled:
    """Raises Uncapturable if the function has no graph, and Refusal if this call must run in eager."""

    def __init__(self, function: Function, name: str, settings: Settings, gate: Gate | None = None) -> None:
        self.name, self.settings, self.gate = name, settings, gate or Gate()
        self.error: float | None = None  # of lower precision, at the first call
        self.plans: dict[Hashable, tuple[Variant, _Weights, Plan]] = {}
        self.latest: Variant | None = None  # of the last call
        self._function = function
        self._variants: list[Variant] = []
        self._lock = threading.RLock()
        self._is_trained = False

    def __call__(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> Any:
        """`inputs` are tensors and ints. `state` is the same tensors at every call, though their values may change."""
        grad, autocast = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        modes = (
            tuple(map(_needs_gradient, state)) if grad else None,
            autocast and torch.get_autocast_dtype("cpu"),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
        )
        geometry = [
            value if type(value) is int else (*_kind_of(value, grad), value.shape, value.stride()) for value in inputs
        ]
        key = modes, torch.get_num_threads(), *geometry
        found = self.plans.get(key)
        values = [*inputs, *state, *found[0].trace.found] if found else []
        if not found or not found[1].watch.holds(_constants_of(found[0], values, len(inputs))):
            with self._lock:
                found = self._prepare(key, modes, inputs, state)
            values = [*inputs, *state, *found[0].trace.found]
        variant, _, plan = found
        self.latest = variant
        if plan.fallback:
            self.gate.permit_fallback(plan.fallback)
        if variant.trace.written:
            _check_writes(variant.trace.written, values)
        reference = self._reference(variant.trace, inputs, state) if self._awaits_measure() else None
        if variant.trace.lineage or (grad and variant.differentiable):
            leaves = self._run_with_gradients(variant, plan, values, len(inputs), len(state))
        else:
            leaves = _run(variant.trace, plan, values)
        if reference is not None:
            self.error = relative_error([(reference, leaves)])
            warn_if_large(self.error, f"on the first call of {self.name}")
        return pytree.tree_unflatten(leaves, variant.trace.structure)

    def _awaits_measure(self) -> bool:
        recipe = self.settings.recipe
        return self.error is None and self.settings.lowers_precision and (recipe is None or recipe._error is None)

    def _reference(self, traced: Trace, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> Any:
        """Eager's answer, with nothing changed by asking. None if that cannot be had."""
        values, written = [*inputs, *state], traced.written
        if any(at >= len(values) for at in written):
            return None
        with torch.random.fork_rng([], traced.is_random):
            values = [value.clone() if at in written else value for at, value in enumerate(values)]
            answer = self._function(values[: len(inputs)], values[len(inputs) :], None)
        return [pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, answer)]

    def _check_in_eager(self, traced: Trace, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> None:
        """Stand-ins accept dtypes, shapes and strides that real tensors refuse. They are also all on the CPU."""
        try:
            answer = self._reference(traced, inputs, state)
        except Exception as error:
            raise Refusal(f"eager raised {type(error).__name__}") from None
        tensors = [leaf for leaf in pytree.tree_leaves(answer) if isinstance(leaf, torch.Tensor)]
        outputs = [leaf for leaf in traced.outputs if isinstance(leaf, Output)]
        traced.devices = {
            output.position: tensor.device.type
            for output, tensor in zip(outputs, tensors)
            if output.is_result and not tensor.is_cpu
        }

    def retarget(self, settings: Settings) -> None:
        """Fuses the traces again under other settings."""
        with self._lock:
            self.settings, self.error, self.plans = settings, None, {}
            for variant in self._variants:
                variant.graph, variant.is_retargeted = _pipeline.fuse(variant.trace.graph, settings), True

    def found_tensors(self) -> list[torch.Tensor]:
        return [tensor for variant in self._variants for tensor in variant.trace.found]

    def _run_with_gradients(
        self, variant: Variant, plan: Plan, values: list[Any], inputs: int, state: int
    ) -> list[Any]:
        if self._is_trained:
            raise Refusal("gradients are being taken, and eager need not run forward twice")
        traced = variant.trace
        aliases = any(isinstance(leaf, Output) and leaf.requires_grad and not leaf.is_result for leaf in traced.outputs)
        if aliases or traced.writes_need_gradients:
            raise Refusal("an argument or a weight that needs a gradient is returned or changed in place")
        if not torch.is_grad_enabled():
            raise Refusal("the model turns gradients on, and returns a tensor that needs one")
        if any(at >= inputs + state for at in traced.written):
            raise Refusal("a global tensor is changed in place while gradients are on")

        def rerun(tensors: Sequence[Any]) -> Any:
            self._is_trained = True
            return self._function(tensors[:inputs], tensors[inputs:], None)

        return with_gradients(traced, lambda: _run(traced, plan, values), rerun, values[: inputs + state])

    def _prepare(
        self, key: Hashable, modes: Hashable, inputs: Sequence[Any], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, _Weights, Plan]:
        variant, sizes = self._variant_for(modes, inputs, state)
        values = [*inputs, *state, *variant.trace.found]
        gaps = frozenset(at for at, x in enumerate(inputs) if type(x) is not int and not is_dense(x.shape, x.stride()))
        if gaps & variant.shares_inputs:
            raise Refusal("an argument with gaps in its memory is changed in place, or a view of it is returned")
        if gaps not in variant.checked_gaps:
            self._check_in_eager(variant.trace, inputs, state)
            variant.checked_gaps.add(gaps)
        tensors, outdated = _constants_of(variant, values, len(inputs)), variant.weights
        with _plain_torch():
            if not variant.weights or variant.is_retargeted or not variant.weights.watch.holds(tensors):
                variant.weights, variant.is_retargeted = _Weights(variant.constant_positions, tensors), False
            plan = Plan(variant.graph, dict(enumerate(values)), self.settings, variant.weights.constants, sizes)
        # The outdated constants lived until now, so that those of unchanged weights were found again.
        del outdated
        current = [
            item for item in self.plans.items() if item[1][0] in self._variants and item[1][0].weights is item[1][1]
        ]
        self.plans = dict([*current[1 - MAX_PLANS :], (key, (variant, variant.weights, plan))])
        return variant, variant.weights, plan

    def _variant_for(
        self, modes: Hashable, inputs: Sequence[Any], state: Sequence[torch.Tensor]
    ) -> tuple[Variant, SizeValues]:
        grad = torch.is_grad_enabled()
        kind = (
            modes,
            *(None if type(value) is int else (*_kind_of(value, grad), memory_order(value)) for value in inputs),
        )
        self._variants = [
            v for v in self._variants if v.descriptions == list(map(_description, (*state, *v.trace.found)))
        ]
        similar = [variant for variant in self._variants if variant.kind == kind]
        for variant in similar:
            if sizes := variant.trace.guard.admit(inputs):
                return variant, sizes
        self.gate.count_capture(self.name, "no trace holds for these sizes" if similar else "a new kind of call")
        try:
            traced = trace(self._function, inputs, state, _varying(inputs, similar))
        except TraceFailed:
            traced = trace(self._function, inputs, state, ())
        if not traced.guard.admit(inputs):
            traced = trace(self._function, inputs, state, ())
        self._check_in_eager(traced, inputs, state)
        variant = Variant(traced, kind, len(inputs), state, self.settings)
        self._variants = [*self._variants[1 - MAX_TRACES :], variant]
        return variant, traced.guard.admit(inputs) or SizeValues({})


def _varying(inputs: Sequence[Any], earlier: Sequence[Variant]) -> set[Place]:
    """An image's other sizes stay fixed until they change, since tracing symbolic convolutions is slow."""

    def varies(place: Place, size: int) -> bool:
        position, axis = place
        changed = any(variant.trace.guard.fixed.get(place) != size for variant in earlier)
        return not axis or inputs[position].dim() < 4 or changed

    return {place for place, size in sizes_of(inputs).items() if varies(place, size)}


def _constants_of(variant: Variant, values: Sequence[Any], inputs: int) -> Sequence[torch.Tensor]:
    return [values[at] for at in variant.constant_positions] if variant.trace.written else values[inputs:]


def _check_writes(written: Sequence[int], values: Sequence[Any]) -> None:
    storages = [value.untyped_storage().data_ptr() if isinstance(value, torch.Tensor) else None for value in values]
    if any(storages.count(storages[at]) > 1 for at in written):
        raise Refusal("a tensor that is changed in place shares its memory with another")


def _run(traced: Trace, plan: Plan, values: Sequence[Any]) -> list[Any]:
    if torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # the graph has its casts already
            return _run(traced, plan, values)
    try:
        results = plan.run(values)
    except torch.linalg.LinAlgError:
        raise Refusal("a factorization failed, which the model may catch") from None
    for position, device in traced.devices.items():
        results[position] = from_host(results[position], device)
    for position, result in zip(traced.written, results):
        values[position].copy_(result)
    leaves = []
    for leaf in traced.outputs:
        if not isinstance(leaf, Output):
            leaves.append(torch.Size(plan.sizes.shape(leaf.sizes)) if type(leaf) is Shape else plan.sizes(leaf))
            continue
        tensor = (results if leaf.is_result else values)[leaf.position]
        if leaf.view:
            shape, strides, offset = plan.sizes.within(leaf.view)
            tensor = tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)
        leaves.append(tensor)
    return leaves
