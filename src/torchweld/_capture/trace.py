"""One call of a function on fake tensors, and all that is needed to repeat it without the function."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Graph, Node

from .. import _torch
from .._ir.graph import Input, Level, Size
from .._runtime.garbage import collecting_rarely
from .._torch import pytree
from .adapters import is_in_host_memory
from .ambient import tracing
from .composites import EagerComposites
from .dependencies import OutputDependencies, dependencies_of
from .errors import NeedsPython, TraceFailed, Uncapturable
from .symbols import SYMBOLIC, FakeTensor, Place, ShapeGuard, Symbols, as_expressions, memory_order
from .tracer import Geometry, Tracer, fills_storage

PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


class Function(Protocol):
    def __call__(self, inputs: Sequence[Any], state: Sequence[torch.Tensor], module_path: list[str] | None) -> Any:
        """Runs on these tensors alone. Keeps the name of the running module at the end of `module_path`."""


class Output(NamedTuple):
    """A tensor that the function returns: one of the graph's results or of the call's own tensors, or a view of it."""

    position: int
    is_result: bool
    view: Geometry | None
    requires_grad: bool


@dataclass
class Trace:
    """Positions count the inputs, then the state, then the tensors that were found on the way."""

    graph: Graph
    guard: ShapeGuard
    found: list[torch.Tensor]
    written: list[int]  # the positions whose new values are the graph's first results
    writes_need_gradients: bool
    outputs: list[Any]  # Outputs, Shapes, sizes and plain values
    structure: pytree.TreeSpec
    is_random: bool
    dependencies: list[OutputDependencies]
    devices: dict[int, str] = field(default_factory=dict)  # of the results that eager has elsewhere than on the CPU

    def __post_init__(self) -> None:
        self.graph.output_node().meta["written"] = self.written  # for the passes, which see only the graph

    def release_constants(self, positions: Collection[int]) -> None:
        """These tensors will be read at each call, and nothing is folded or packed from them ahead of it."""
        for node in self.graph.find_nodes(op="placeholder"):
            if node.meta["position"] in positions:
                node.meta["level"] = Level.RUNTIME


def flatten(tree: object) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(tree, is_leaf=lambda value: type(value) is torch.Size)


class Shape(NamedTuple):
    """A `torch.Size` that the function returns."""

    sizes: tuple[Size, ...]


def _maker_of(tensor: torch.Tensor) -> str:
    """The name of its node in autograd's graph."""
    try:
        return type(tensor.grad_fn).__name__
    except RuntimeError:  # a view that was taken without gradients, of a parameter that was then written
        return ""


class _TracedCall:
    """The tensors of the call that is being traced, each beside its fake tensor."""

    def __init__(self, varying: Collection[Place], inputs: int) -> None:
        self._inputs = inputs
        self.symbols, self.tracer = Symbols(varying), Tracer(self._adopt)
        self.real: list[Any] = []
        self.fake: list[Any] = []
        self.placeholders: dict[int, Node] = {}

    def add(self, real: object, fake: object) -> Any:
        if isinstance(fake, torch.Tensor):
            self.placeholders[len(self.real)] = self.tracer.add_placeholder(fake, len(self.real))
        self.real.append(real)
        self.fake.append(fake)
        return fake

    def add_state(self, tensor: torch.Tensor) -> torch.Tensor:
        if (
            type(tensor) not in (torch.Tensor, torch.nn.Parameter)
            or not is_in_host_memory(tensor)
            or tensor.layout != torch.strided
        ):
            raise Uncapturable("the model holds a tensor that is not a plain, dense CPU tensor")
        if tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            raise Uncapturable("the model holds a quantized or lazily conjugated tensor")
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        fake.__dict__.update(tensor.__dict__, _is_param=isinstance(tensor, torch.nn.Parameter))
        return self.add(tensor, fake.requires_grad_(tensor.requires_grad))

    def _adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        # Not an input that happens to be this tensor, since the next call's may be another.
        known = [fake for real, fake in zip(self.real[self._inputs :], self.fake[self._inputs :]) if real is tensor]
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Uncapturable("the model reaches a tensor that needs a gradient by way of a global or a closure")
        return known[0] if known else self.add_state(tensor)

    def check_untraced_changes(self) -> None:
        """Python can change a tensor in ways that involve no operator."""
        if any(_torch.gradient_hooks_of(tensor) or tensor.retains_grad for tensor in self.tracer.tensors()):
            raise NeedsPython("the model watches the gradient of one of its tensors")
        makers = set(map(_maker_of, self.tracer.tensors()))
        if self.tracer.hooks_saved_tensors or "CheckpointFunctionBackward" in makers:
            raise NeedsPython("the model uses checkpointing")
        for position in self.placeholders:
            real, fake = self.real[position], self.fake[position]
            if self.tracer.storage_of(fake).owner != position:
                raise NeedsPython("the model assigns to the .data of a weight or an argument")
            if fake.is_leaf and (fake.grad is not None or fake.requires_grad != real.requires_grad):
                raise NeedsPython("the model sets the .grad or requires_grad of a weight or an argument")

    def output(self, value: object, results: dict[Hashable, Any]) -> Any:
        if isinstance(value, torch.Size):
            return Shape(tuple(value))
        if isinstance(value, (*PLAIN_TYPES, *SYMBOLIC)):
            return value
        if not isinstance(value, torch.Tensor):
            raise Uncapturable(f"the model returns an object of type {type(value).__name__}")
        tensor = value if isinstance(value, FakeTensor) else self._adopt(value)
        storage = self.tracer.storage_of(tensor)
        if storage.owner is None or storage.reinterpreted:
            position, view = self.tracer.hand_over(tensor, results)
            return Output(position, True, view, tensor.requires_grad)
        view = None if tensor is self.fake[storage.owner] else Geometry.of(tensor)
        return Output(storage.owner, False, view, tensor.requires_grad)


@collecting_rarely()
def trace(
    function: Function, inputs: Sequence[Input], state: Sequence[torch.Tensor], varying: Collection[Place]
) -> Trace:
    """`inputs` are tensors and ints. The `varying` sizes stay symbolic, unless the model fixes them."""
    call = _TracedCall(varying, len(inputs))
    try:
        return _traced(call, function, inputs, state)
    finally:
        # Autograd's nodes close cycles that the garbage collector cannot see.
        call.real.clear()
        call.fake.clear()
        call.tracer.forget_tensors()


def _traced(call: _TracedCall, function: Function, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> Trace:
    orders = [memory_order(value) if isinstance(value, torch.Tensor) else None for value in inputs]
    symbols, tracer = call.symbols, call.tracer
    with tracing(), symbols.active():
        for position, (value, order) in enumerate(zip(inputs, orders)):
            call.add(
                value,
                symbols.number(value, (position, None)) if order is None else symbols.input(value, position, order),
            )
        for tensor in state:
            call.add_state(tensor)
        given = len(call.fake)
        returned = _run(
            lambda: function(call.fake[: len(inputs)], call.fake[len(inputs) :], tracer.module_path), tracer
        )
        call.check_untraced_changes()
        values, structure = flatten(returned)
        dependencies = dependencies_of(values, call.fake)
        written = [position for position in call.placeholders if tracer.storage_of(call.fake[position]).writes]
        if not all(fills_storage(call.fake[at]) for at in written if at >= len(inputs)):
            raise NeedsPython("a tensor with gaps in its memory is changed in place")
        results: dict[Any, Any] = {("written", at): (tracer.read(call.fake[at]), None) for at in written}
        outputs = [call.output(value, results) for value in values]
        tracer.copies.guard()
    tracer.graph.output(as_expressions(list(results.values())))
    for position, node in call.placeholders.items():
        if position >= len(inputs) and position not in written:
            node.meta["level"] = Level.CONSTANT
    simplified = symbols.simplifier()
    for node in tracer.graph.nodes:
        node.args, node.kwargs = simplified(node.args), simplified(node.kwargs)
        node.meta["spec"] = simplified(node.meta.get("spec"))
    found, tracked = call.real[given:], any(call.fake[at].requires_grad for at in written)
    outputs = simplified(outputs)
    return Trace(
        tracer.graph, symbols.guard(), found, written, tracked, outputs, structure, tracer.is_random, dependencies
    )


def _run(function: Callable[[], object], tracer: Tracer) -> object:
    try:
        with tracer, EagerComposites():
            return function()
    except Uncapturable:
        raise
    except Exception as error:
        raise TraceFailed(f"tracing raised {type(error).__name__}: {str(error).partition(chr(10))[0]}") from error
    finally:
        if tracer.reason:  # even if the function caught it, and went on along a path that eager never takes
            raise tracer.reason
