"""The `torch.compile` backend. Dynamo's graph is a function of tensors, and is compiled like any other."""

from __future__ import annotations

import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node

from .. import _torch
from .._backends.constants import RunInEager
from .._capture.errors import Uncapturable
from .._integrations import transformers
from .._ir.graph import Input
from .._progress import CAPTURING, working
from .._settings import Settings
from .._torch import TracingContext
from .budget import Budget
from .changes import FIRST_CALL, differences
from .compiled import Compiled
from .first_call import EagerCall, NeedsEagerRun
from .io.arguments import check_tensor
from .python_runs import NO_ISA, TRANSFORMED, PythonRuns, is_transformed, isa_or_warn, timed
from .strict import StrictMode

_MAX_FLOAT_SETTINGS = 8
# The graphs of `torch.compile`, each with the code that it was traced from. Dynamo keeps them alive.
_user_graphs: weakref.WeakKeyDictionary[DynamoGraph, set[types.CodeType]] = weakref.WeakKeyDictionary()


class _WithModulePaths(Interpreter):
    """Dynamo's paths start at whichever frame it compiled, so a node that reads a weight takes that weight's path."""

    def __init__(self, graph: GraphModule, path: list[str], owners: dict[int, list[str]]) -> None:
        super().__init__(graph)
        self.extra_traceback, self._path = False, path
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._owners = {placeholders[position]: paths for position, paths in owners.items()}

    def run_node(self, node: Node) -> Any:
        modules = list(node.meta.get("nn_module_stack", {}).values())
        own = _dotted(modules[-1][0]) if modules else ""
        owners = [path for source in node.all_input_nodes for path in self._owners.get(source, ())]
        self._path[-1] = next((path for path in owners if path.endswith(own)), owners[0] if owners else own)
        return super().run_node(node)


def _dotted(source: str) -> str:
    """L['self']._modules['a'].b, as a.b"""
    source = source.replace(".forward.module", "")  # the way through an optimized module's stand-in
    parts = source.replace("['", ".").replace("']", "").replace("[", ".").replace("]", "").split(".")
    return ".".join(part for part in parts[2:] if part not in (_torch.MODULES, "__self__", "_module"))


def _owners_of(root: torch.nn.Module | None, tensors: dict[int, torch.Tensor]) -> dict[int, list[str]]:
    """For each position, the paths of the modules that have its tensor as a parameter."""
    paths: dict[int, list[str]] = {}
    for name, parameter in root.named_parameters(remove_duplicate=False) if root is not None else ():
        paths.setdefault(id(parameter), []).append(name.rpartition(".")[0].partition(".parametrizations.")[0])
    return {position: paths.get(id(tensor), []) for position, tensor in tensors.items()}


class _Key(NamedTuple):
    """One graph serves every instance of a class, so the weights are part of the key."""

    floats: str
    weights: tuple[int, ...]  # their ids


class DynamoGraph:
    def __init__(
        self,
        graph: GraphModule,
        examples: Sequence[object],
        settings: Settings,
        root: torch.nn.Module | None = None,
        strict_mode: StrictMode | None = None,
    ) -> None:
        self._root = None if root is None else weakref.ref(root)
        self.strict_mode = strict_mode or StrictMode()
        self.settings, self.python = settings, PythonRuns(self.strict_mode)
        self.compiled: dict[_Key, Compiled] = {}
        self._graph, self._floats = graph, _unwrap_floats(graph)
        self._state = [at for at, value in enumerate(examples) if _is_weight(value) and at not in self._floats]
        self._buffers = {
            at: weakref.ref(examples[at]) for at in self._state if not isinstance(examples[at], torch.nn.Parameter)
        }
        self._uncapturable = "" if settings.isa else NO_ISA
        self._float_settings: dict[str, dict[str, str]] = {}  # for each key's floats, their names and values
        self._cause = _cause_of_recompile()  # of the next first trace
        self._budget, self._most_instances = Budget(), 0  # for weights that are replaced

    def __call__(self, *given: Any) -> Any:
        values = (
            [value.item() if at in self._floats else value for at, value in enumerate(given)] if self._floats else given
        )
        reason = self._uncapturable or (TRANSFORMED if is_transformed() else "")
        if not reason:
            try:
                compiled, inputs, state = self._compiled_for(values)
                return timed(compiled, inputs, state)
            except NeedsEagerRun as need:
                cause = self._cause if str(need) == FIRST_CALL else str(need)
            except (RunInEager, Uncapturable) as error:
                reason = self._note(error)
        # Outside the handlers, so that an error of eager's comes alone.
        if reason:
            return self.python.run(reason, self._graph.forward, values, {})
        return self._first_call(compiled, cause, EagerCall(inputs, state), values)

    def _first_call(self, compiled: Compiled, cause: str, eager: EagerCall, values: Sequence[object]) -> Any:
        if cause:
            self.strict_mode.permit_capture(compiled.name, cause)
        with working("Capturing a graph", CAPTURING, self.settings.spent):
            timed(eager.run, self._graph.forward, values, {})
            try:
                return timed(compiled.capture, eager, cause)
            except (RunInEager, Uncapturable) as error:
                reason = self._note(error)
        self.python.add_time(reason, eager.seconds)
        return eager.result

    def _note(self, reason: RunInEager | Uncapturable) -> str:
        if isinstance(reason, Uncapturable):
            self._uncapturable = str(reason)
        return str(reason)

    def _compiled_for(self, values: Sequence[Any]) -> tuple[Compiled, list[Input], list[torch.Tensor]]:
        # A buffer that is replaced from call to call is no constant.
        for at in [at for at, buffer in self._buffers.items() if buffer() is not values[at]]:
            self._buffers.pop(at)
            self._state = [other for other in self._state if other != at]
        weights, is_weight = self._state, set(self._state)
        state, inputs, places, baked = [values[at] for at in weights], [], [], {}
        for at, value in enumerate(values):
            if at in is_weight:
                continue
            if isinstance(value, torch.Tensor):
                check_tensor(value)
            elif not isinstance(value, (int, float)):
                raise Uncapturable(f"the graph takes an object of type {type(value).__name__}")
            elif type(value) is not int:
                baked[at] = value
                continue
            inputs.append(value)
            places.append(at)
        key = _Key(repr(baked), tuple(map(id, state)))
        compiled = self.compiled.get(key)
        if compiled is None:
            self._permit(key, baked)
            return self._compile(key, [*places, *weights], baked, state), inputs, state
        self._budget.calls += 1
        return compiled, inputs, state

    def _permit(self, key: _Key, baked: dict[int, float]) -> None:
        """Raises RunInEager if another Compiled would not pay, and else notes why it is needed."""
        is_new = key.floats not in self._float_settings
        if is_new and len(self._float_settings) >= _MAX_FLOAT_SETTINGS:
            raise RunInEager("a float argument keeps changing")
        if not self._budget.permits():
            raise RunInEager("the weights keep being replaced, and more captures would not pay")
        placeholders = self._graph.graph.find_nodes(op="placeholder")
        texts = {_name_of(placeholders[at]): repr(value) for at, value in baked.items()}
        if self._float_settings:
            changes = differences(list(self._float_settings.values())[-1], texts) if is_new else ()
            self._cause = changes[0] if changes else "the graph is called with other weights"
        self._float_settings[key.floats] = texts

    def forget(self, key: _Key) -> None:
        """One of its weights has died. Layers that share this graph are replaced together, so they share the cost."""
        self._most_instances = max(self._most_instances, len(self.compiled))
        if self.compiled.pop(key, None):
            self._budget.spend(1 / self._most_instances)

    def _compile(self, key: _Key, places: list[int], baked: dict[int, float], state: list[torch.Tensor]) -> Compiled:
        graph, weights = self._graph, dict(zip(places[len(places) - len(state) :], state))
        owners = _owners_of(self._root() if self._root else None, weights)

        def function(inputs: Sequence[Input], state: Sequence[torch.Tensor], module_path: list[str] | None) -> Any:
            by_place = dict(zip(places, (*inputs, *state))) | baked
            values = [by_place[at] for at in range(len(by_place))]
            if module_path is None:
                return graph.forward(*values)
            return _WithModulePaths(graph, module_path, owners).run(*values)

        self.compiled[key] = compiled = Compiled(function, "a graph of Dynamo's", self.settings, self.strict_mode)
        for tensor in state:
            weakref.finalize(tensor, _forget, weakref.ref(self), key)
        return compiled


def _forget(graph: weakref.ref[DynamoGraph], key: _Key) -> None:
    if alive := graph():
        alive.forget(key)


def _name_of(placeholder: Node) -> str:
    """Dynamo calls `self.scale` l_self_scale, and `scale` l_scale_."""
    return placeholder.name.removeprefix("l_").rstrip("_").replace("self_", "self.", 1)


def _cause_of_recompile() -> str:
    guard = _torch.recompile_reason().partition(": ")[2].partition("\n")[0].partition("  #")[0].strip()
    return f"Dynamo's guard has failed: {guard}" if guard else FIRST_CALL


def _is_weight(example: object) -> bool:
    return isinstance(example, torch.nn.Parameter) or _torch.is_static_input(example)


def _unwrap_floats(graph: GraphModule) -> set[int]:
    """Dynamo passes a Python float that varies as a tensor. Here it is a float again, baked into each trace."""
    positions = set()
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        if node.users and all(user.op == "call_method" and user.target == "item" for user in node.users):
            positions.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.graph.erase_node(user)
    graph.recompile()
    return positions


def compile_graph(graph: GraphModule, example_inputs: Sequence[object], **_: object) -> DynamoGraph:
    """`mode` and `options` tune other backends."""
    transformers.keep_collector_by_thread()
    runner = DynamoGraph(graph, example_inputs, Settings(isa_or_warn()))
    _user_graphs[runner] = set(TracingContext.get_traced_code() or ())
    return runner


def is_compiled(model: torch.nn.Module) -> bool:
    return any(
        hasattr(module, _torch.COMPILED_ORIGINAL) or getattr(module, _torch.COMPILED_CALL) for module in model.modules()
    )


def graphs_of(model: torch.nn.Module) -> list[tuple[DynamoGraph, list[Compiled]]]:
    """The graphs that `torch.compile` has run for the model. Dynamo does not say whose a graph is; its weights do."""
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    code = {getattr(type(module).forward, "__code__", None) for module in model.modules()}
    found = []
    for graph, origin in list(_user_graphs.items()) if is_compiled(model) else ():
        weighted = any(key.weights for key in graph.compiled)
        compiled = [each for key, each in graph.compiled.items() if own.issuperset(key.weights)]
        if compiled if weighted else code & origin:
            found.append((graph, compiled))
    return found
