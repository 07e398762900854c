"""A fused graph, bound to one set of input shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Graph, Node

from .._backends import aten, onednn
from .._backends.constants import Constants, RunInEager
from .._backends.native import engine as native
from .._backends.native.bands import run_in_bands
from .._backends.planner import Evaluator, Planner, is_dense, precision_name
from .._backends.symbols import Symbols
from .._backends.views import VIEW_PLANS
from .._capture.adapters import to_host
from .._capture.raising import may_raise
from .._ir.graph import Level, Sizes, Spec, arguments, level_of
from .._ir.sizes import SizeValues
from .._kernels.machine import Machine
from .._passes.watch import placed_in_range
from .._runtime.garbage import collecting_rarely
from .._runtime.program import IndexFault, Program, TorchCall, shallow_copy
from .._runtime.symbolic import Values, examples_of, resolved
from .._runtime.views import Buffer, ShapeMismatch, View, dense_strides
from .._settings import Settings
from .._system import thread_count
from .clip_counts import ClipCounter
from .stencils import Stencils

_FAULT = (
    "an index is out of range, a divisor is 0, experts are tied, a norm met huge values, int8 met NaN or infinity, "
    "or such values might spread from the padding"
)


class Engine(Protocol):
    NAME: str

    def decline(self, planner: Planner, node: Node) -> str | None:
        """Why the engine cannot take this node, or None."""

    def plan(self, planner: Planner, node: Node) -> Any:
        """Adds the node's steps, and gives the view of its result."""


def _engines_for(settings: Settings) -> Sequence[Engine]:
    """In the order in which they are asked."""
    if settings.engine == "aten":
        return (aten,)
    if settings.uses_onednn:
        return onednn.OneDnn(takes_fp32=settings.engine == "onednn"), native, aten
    return native, aten


class Placement(NamedTuple):
    """Where one node runs."""

    node: Node
    operators: tuple[str, ...]
    engine: str
    reason: str
    precision: str
    shape: tuple[int, ...]
    steps: slice


class Plan:
    @collecting_rarely()
    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[int, Any],
        settings: Settings,
        constants: Constants,
        sizes: SizeValues,
        stencils: Stencils | None = None,
        symbols: Symbols | None = None,
    ) -> None:
        """`inputs` has a tensor for each run-time placeholder's position. Only its dtype and geometry matter.

        `stencils` carry work over from one plan of the graph to the next. With `symbols` it can only be `resized`.
        """
        self.graph, self.sizes, self._constants, self._engines = graph, sizes, constants, _engines_for(settings)
        self._checks: list[Node] = []  # nothing reads them, but they may raise
        self._placements: list[Placement] = []
        self.positions: list[int] = []
        self.origin: Plan | None = None  # which it was resized from
        self._numbers: Values | None = None
        assert settings.isa
        self.machine = machine = Machine(settings.isa, thread_count())
        planner = Planner(machine, constants, sizes, symbols)
        buffers: list[Buffer] = []
        likenesses, all_sizes = (stencils.likenesses, planner.sizes.shape(stencils.sizes)) if stencils else ({}, ())
        watched = graph.output_node().meta.get("watched", ())
        self.clip_counter = counter = ClipCounter(watched) if watched else None
        try:
            for node in graph.nodes:
                if node.target is placed_in_range:
                    pass  # the counter has its steps
                elif stencils and node in likenesses:
                    self._plan_or_repeat(planner, node, stencils, all_sizes)
                elif node.op == "output":
                    results = self._plan_results(planner, arguments(node)[0], set(buffers))
                elif level_of(node) is not Level.RUNTIME:
                    if not node.users and may_raise(node):
                        planner.evaluator(node)
                        self._checks.append(node)
                elif node.op == "placeholder":
                    tensor = inputs[node.meta["position"]]
                    planner.values[node] = planner.external(tensor.dtype, *planner.geometry(node, tensor))
                    self.positions.append(node.meta["position"])
                    buffers.append(planner.values[node].buffer)
                else:
                    self._plan_node(planner, node)
                if counter and node in watched:
                    counter.plan(planner, node)
        except ShapeMismatch as mismatch:
            raise RunInEager(str(mismatch)) from mismatch
        self._results = [planner.export(view) for view in results]
        outputs = [export.buffer for export in self._results]
        if counter and counter.samples:
            outputs.append(planner.export(counter.counts).buffer)
        if settings.fuses:
            run_in_bands(planner)
        self.program = Program(planner.steps, buffers, outputs, list(planner.allocated.values()), *machine)
        self._sized = planner.sized
        self._hold(planner.evaluator)
        if stencils:
            stencils.age()
        in_aten = (placed for placed in self._placements if placed.engine == aten.NAME)
        self.fallback = next((f"{' + '.join(placed.operators)}: {placed.reason}" for placed in in_aten), "")

    def _plan_or_repeat(self, planner: Planner, node: Node, stencils: Stencils, all_sizes: Sequence[object]) -> None:
        kind, own_sizes, sources, _, packed = like = stencils.likenesses[node]
        buffers: list[Buffer] = []
        parts = [kind, planner.machine.threads, own_sizes(all_sizes)]
        for source in sources:
            view = planner.values.get(source) or planner.view(source)
            buffer = view.buffer
            buffers.append(buffer)
            parts += view[1:], buffers.index(buffer), buffer.external, buffer.constant is None
        key, first = tuple(parts), len(planner.steps)
        stencil = stencils.recent.get(key)
        if stencil is None and (stencil := stencils.older.get(key)):
            stencils.recent[key] = stencil
        repeated = stencil and stencil.apply(planner, buffers, packed)
        if stencil is None or repeated is None:
            nbytes, planner.is_repeatable = [buffer.nbytes for buffer in buffers], True
            self._plan_node(planner, node)
            if planner.is_repeatable and (
                new := stencils.record(planner, like, first, buffers, nbytes, planner.values[node])
            ):
                stencils.recent[key] = new
            return
        planner.values[node] = view = repeated
        if not stencil.launches:
            return
        # Plans share their placements, or the garbage collector would have many more objects to go through.
        last = stencils.placed.get(node)
        if last and last[0] is stencil and last[1].steps.start == first:
            self._placements.append(last[1])
        else:
            operators = ("copy",) if node.target in VIEW_PLANS else node.meta["operators"]
            self._note(planner, node, operators, native.NAME, "", view, first)
            stencils.placed[node] = stencil, self._placements[-1]

    def _plan_node(self, planner: Planner, node: Node) -> None:
        first, engine, reason, operators, planner.precision = len(planner.steps), "", "", node.meta["operators"], ""
        if node.target is operator.getitem:
            value = planner.values[arguments(node)[0]][node.args[1]]
        elif node.target in VIEW_PLANS:
            source, *rest = planner.sizes.within(node.args)
            value, operators = VIEW_PLANS[node.target](planner, planner.view(source), *rest), ("copy",)
        else:
            reason = 'engine="aten" was asked for'
            for candidate in self._engines:
                declined = candidate.decline(planner, node)
                if declined is None:
                    break
                reason = declined
            value, engine = candidate.plan(planner, node), candidate.NAME
        if isinstance(node.meta["spec"], Spec) and value.shape != planner.shape(node):
            raise ShapeMismatch(f"{node.name} has the shape {value.shape}, not the traced {planner.shape(node)}")
        planner.values[node] = value
        shown = value if isinstance(value, View) or not value else value[0]
        self._note(planner, node, operators, engine, reason if engine == aten.NAME else "", shown, first)

    def _note(
        self,
        planner: Planner,
        node: Node,
        operators: tuple[str, ...],
        engine: str,
        reason: str,
        view: View | None,
        first: int,
    ) -> None:
        if len(planner.steps) == first:
            return
        if not engine:
            in_torch = isinstance(planner.steps[first], TorchCall)
            engine, reason = (
                (aten.NAME, "copies an empty tensor, or a dtype with no kernel") if in_torch else (native.NAME, "")
            )
        precision = planner.precision or (precision_name(view.dtype) if view else "")
        steps = slice(first, len(planner.steps))
        self._placements.append(
            Placement(node, operators, engine, reason, precision, view.shape if view else (), steps)
        )

    def _plan_results(
        self, planner: Planner, results: Sequence[tuple[Node, Sizes | None]], taken: set[Buffer]
    ) -> list[View]:
        """Each result gets memory of its own, with eager's strides. A step's buffer that is just so serves."""
        views = []
        for node, layout in results:
            view, first, planner.precision = planner.view(node), len(planner.steps), ""
            strides = view.strides if layout is None else planner.sizes.shape(layout)
            strides = strides if is_dense(view.shape, strides) else dense_strides(view.shape)
            own = view.buffer not in taken and view.buffer.constant is None and planner.fills_buffer(view)
            view = (
                view.restride(view.shape, strides) if own and view.has_strides(strides) else planner.copy(view, strides)
            )
            self._note(planner, node, ("copy",), "", "", view, first)
            taken.add(view.buffer)
            views.append(view)
        return views

    @property
    def placements(self) -> list[Placement]:
        numbers = self._numbers
        shapes = [placed.shape for placed in self._placements]
        shapes = examples_of(shapes) if numbers is None else resolved(shapes, numbers)
        return [placed._replace(shape=shape) for placed, shape in zip(self._placements, shapes)]

    def text(self) -> str:
        lines = [f"sizes {dict(self.sizes.symbols)}, {self.machine.threads} threads"]
        for each in self.placements:
            tasks = self.program.tasks()[each.steps]
            lines.append(
                f"{each.node.name}{list(each.shape)}: {each.engine} {each.precision}, tasks {tasks} {each.reason}"
            )
        return "\n".join(lines)

    def _hold(self, evaluator: Evaluator) -> None:
        """Computes the values that follow from the sizes."""
        for node in self._checks:
            evaluator(node)
        self._held = {buffer: evaluator(node).resolve_neg() for node, buffer in self._sized.items()}
        self.nbytes = self.program.nbytes + sum(each.untyped_storage().nbytes() for each in self._held.values())

    def drop_sized_values(self) -> None:
        """Each resized plan has its own."""
        self._held = dict.fromkeys(self._held, torch.empty(0, device="cpu"))
        for buffer, nothing in self._held.items():
            buffer.constant = nothing
        self.program = self.program.relinked(self._held)

    def resized(self, numbers: Values, sizes: SizeValues, evaluator: Evaluator) -> Plan:
        plan = shallow_copy(self)
        plan.origin, plan.sizes, plan._numbers = self, sizes, numbers
        plan._hold(evaluator)
        plan.clip_counter = self.clip_counter and self.clip_counter.resized(numbers)
        plan._results, plan.program = resolved(self._results, numbers), self.program.resized(numbers, plan._held)
        return plan

    def relink(self, changed: set[int]) -> bool:
        """After the weights at these positions have changed. False if the plan cannot follow."""
        if any(changed & self._constants.positions_of(node) for node in (*self._checks, *self._sized)):
            strides = [tensor.stride() for tensor in self._held.values()]
            try:
                self._hold(Evaluator(self._constants, self.sizes))
            except RunInEager:
                return False
            if strides != [tensor.stride() for tensor in self._held.values()]:
                return False
            for buffer, tensor in self._held.items() if self.origin is None else ():
                buffer.constant = tensor
        self.program = self.program.relinked(self._held)
        return True

    def run(self, tensors: Sequence[object]) -> list[torch.Tensor]:
        """`tensors` is indexed by position."""
        try:
            results = self.program.run([to_host(tensors[position]) for position in self.positions])
        except IndexFault:
            raise RunInEager(_FAULT) from None
        if self.clip_counter and self.clip_counter.samples:
            self.clip_counter.keep(results[-1])
        return [export(tensor) for export, tensor in zip(self._results, results)]

    def walk(self, tensors: Sequence[object]) -> Generator[Any, Any, None]:
        """As `run`, for a training step. It yields at the pause, and then its results."""
        try:
            results = yield from self.program.walk([to_host(tensors[position]) for position in self.positions])
        except IndexFault:
            raise RunInEager(_FAULT) from None
        yield [export(tensor) for export, tensor in zip(self._results, results)]

    @functools.cached_property
    def read_after_pause(self) -> list[int]:
        return [self.positions[index] for index in self.program.inputs_after_pause()]
