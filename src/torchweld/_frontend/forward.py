"""What stands in for `forward` on each module of an optimized model, and chooses how a call runs."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from .._capture.ambient import is_tracing
from .._capture.errors import NeedsPython, TraceFailed, Uncapturable
from .._engines.constants import Refusal
from .._runtime.forks import new_lock
from .._settings import Settings
from . import arguments, hooks
from .backend import DynamoGraph
from .caches import Outcome
from .clone import STAND_IN, StandsForForward, is_wrapped
from .compiled import Compiled
from .gate import Gate
from .module_function import ModuleFunction
from .python_runs import NO_ISA, TRANSFORMED, PythonRuns, booked, is_transformed, isa_or_warn, thread
from .snapshot import Snapshot

# Past this many traces for changed attributes or arguments, Dynamo takes over: it guards only what is read.
_MAX_KINDS_OF_CALL = 16
_FAILED_TRACE = 4  # counts as this many, so that a forward that counts its calls is soon left to Dynamo
_KEPT_STATES = 3
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # set while Dynamo watches for frames


class _State:
    """How the module runs while its Python state stays as it is."""

    def __init__(self, module: nn.Module, replaced: Any, trains: bool) -> None:
        self.snapshot = Snapshot(module)
        self.trains, self.in_python = trains, _why_in_python(self.snapshot, replaced)
        self.calls: dict[Hashable, Compiled | Uncapturable] = {}


def _why_in_python(snapshot: Snapshot, replaced: Any) -> str:
    """If the module itself must run in Python, while its submodules may still be compiled."""
    modules = snapshot.modules
    if any(map(hooks.has_effects, modules[1:] + snapshot.outside_modules)):
        return "a submodule has hooks, which run in Python"
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        return "a submodule is TorchScript"
    if any(isinstance(module, nn.RNNBase) for module in modules):
        return "a recurrent layer runs in ATen, since its trace would be unrolled for each length"
    if replaced is not None and is_wrapped(modules[0]):
        return "forward was replaced both before and after optimize"
    if any(map(nn.parameter.is_lazy, modules[0].parameters())):
        return "a lazy module has no weights yet"
    return ""


def _parameters(state: _State) -> list[int]:
    return [id(tensor) for tensor in state.snapshot.tensors if isinstance(tensor, nn.Parameter)]


class Forward(StandsForForward):
    def __init__(self, module: nn.Module, replaced: Any, settings: Settings) -> None:
        self.module, self.replaced, self.settings = module, replaced, settings
        self.gate = Gate()
        self.python = PythonRuns(self.gate)
        self.dynamo_graphs: list[DynamoGraph] = []
        self._states: list[_State] = []
        self._kinds_of_call = 0
        self._lock = new_lock()
        self._under_dynamo: Callable[..., Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward. Under this name `inspect.signature` follows it, as `generate` needs."""
        return self.replaced or types.MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return _on_this_cpu, (self.module, self.replaced, self.settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_tracing() or thread.all_eager:
            if self.replaced is None:
                return type(self.module).forward(self.module, *args, **kwargs)
            return self.replaced(*args, **kwargs)
        return self._route(args, kwargs) if _frame_callback() is None else self._route_unwatched(args, kwargs)

    @torch._disable_dynamo  # unlike torch.compiler.disable, it does not import Dynamo until it is called
    def _route_unwatched(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._route(args, kwargs)

    def _route(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.settings.isa is None or is_transformed():
            return self.python.run(
                TRANSFORMED if self.settings.isa else NO_ISA, self.__wrapped__, args, kwargs, all_eager=True
            )
        state = self._state()
        if state.in_python:
            return self.python.run(state.in_python, self.__wrapped__, args, kwargs)
        key: Hashable = None
        try:
            containers: list[Any] = []
            tensors, key = arguments.split_simple(args, kwargs)
            call = state.calls.get(key)
            if call is None:
                tensors, template, key = arguments.split(args, kwargs, containers)
                call = state.calls.get(key) or self._new_call(state, key, template)
            if isinstance(call, Compiled):
                result = booked(call, tensors, state.snapshot.tensors)
                return result.apply(containers) if type(result) is Outcome else result
            obstacle: Uncapturable | Refusal = call
        except (Refusal, Uncapturable) as error:
            obstacle = type(error)(str(error))  # without the frames, which hold the call's tensors
        # Outside the handler, so that an error of eager's comes alone.
        if isinstance(obstacle, (Refusal, TraceFailed)):
            result = self.python.run(str(obstacle), self.__wrapped__, args, kwargs, all_eager=True, may_be_bad=True)
            if isinstance(obstacle, TraceFailed):  # so the input was good
                state.calls[key] = Uncapturable(str(obstacle))
            return result
        if isinstance(state.calls.get(key), Compiled):
            state.calls[key] = obstacle
            self._kinds_of_call += _FAILED_TRACE - 1
        if isinstance(obstacle, NeedsPython):
            return self.python.run(str(obstacle), self.__wrapped__, args, kwargs)
        return self.python.run(f"between Dynamo's graphs, since {obstacle}", self._dynamo(), args, kwargs)

    def _trains(self) -> bool:
        return any(module.training for module in self.module.modules())

    def _state(self) -> _State:
        for state in self._states:
            if state.snapshot.holds():
                return state
        with self._lock:
            if self._states and self._states[0].snapshot.holds():  # another thread was first
                return self._states[0]
            state = _State(self.module, self.replaced, self._trains())
            tensors = set(map(id, state.snapshot.tensors))
            # One that holds a replaced tensor would only keep it alive.
            earlier = [old for old in self._states if tensors.issuperset(map(id, old.snapshot.tensors))]
            if self.compiled() and _parameters(state) != _parameters(self._states[0]):
                self._kinds_of_call = 0  # another checkpoint, not a value that keeps changing
            self._states = [state, *earlier][:_KEPT_STATES]
        return state

    def _new_call(self, state: _State, key: Hashable, template: arguments.Template) -> Compiled | Uncapturable:
        with self._lock:
            if key not in state.calls:
                self.gate.permit_capture(type(self.module).__name__, "other arguments, attributes or weights")
                self._kinds_of_call += 1
                if self._kinds_of_call > _MAX_KINDS_OF_CALL:
                    return Uncapturable("attributes or arguments keep changing")
                function = ModuleFunction(self.module, state.snapshot.tensors, template)
                state.calls[key] = Compiled(
                    function, type(self.module).__name__, self.settings, self.gate, state.trains
                )
            return state.calls[key]

    def _dynamo(self) -> Callable[..., Any]:
        def backend(graph: GraphModule, examples: Sequence[Any]) -> DynamoGraph:
            self.dynamo_graphs.append(DynamoGraph(graph, examples, self.settings, self.module, self.gate))
            return self.dynamo_graphs[-1]

        with self._lock:
            if self._under_dynamo is None:
                # Or all models of one library would share Dynamo's small limit on recompiles.
                options: dict[str, Any] = {"isolate_recompiles": True}
                self._under_dynamo = _with_eagers_errors(torch.compile(self.__wrapped__, backend=backend, **options))
            return self._under_dynamo

    def compiled(self) -> list[Compiled]:
        return [call for state in self._states for call in state.calls.values() if isinstance(call, Compiled)]

    def tensors(self) -> list[torch.Tensor]:
        """Those that constants may have been made from."""
        own = [tensor for state in self._states for tensor in state.snapshot.tensors]
        return own + [tensor for compiled in self.compiled() for tensor in compiled.found_tensors()]

    def retarget(self, settings: Settings) -> None:
        """Keeps the traces, and compiles them again under other settings."""
        self.settings, self.python = replace(settings, module_path=self.settings.module_path), PythonRuns(self.gate)
        for graph in self.dynamo_graphs:
            graph.settings, graph.python = self.settings, PythonRuns(self.gate)
        for compiled in self.all_compiled():
            compiled.retarget(self.settings)

    def all_compiled(self) -> list[Compiled]:
        return self.compiled() + [compiled for graph in self.dynamo_graphs for compiled in graph.compiled.values()]

    def forget_traces(self) -> None:
        self._states, self._kinds_of_call = [], 0


def _with_eagers_errors(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo meets bad input on stand-ins. It must then run that frame in Python, and not raise its own error."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # By default Dynamo would draw NumPy's random numbers from torch's generator.
        with torch._dynamo.config.patch(suppress_errors=True, use_numpy_random_stream=True):
            return compiled(*args, **kwargs)

    return call


def _on_this_cpu(module: nn.Module, replaced: Any, settings: Settings) -> Forward:
    """A pickled model may be opened on another machine."""
    return Forward(module, replaced, replace(settings, isa=isa_or_warn()))


def _is_worth_compiling(module: nn.Module) -> bool:
    """Alone, one of torch's layers with no weights is over before a compiled call has begun."""
    if type(module).forward is nn.Module.forward or isinstance(module, torch.jit.ScriptModule):
        return False
    return not type(module).__module__.startswith("torch.nn.") or bool(module._modules or module._parameters)


def install(root: nn.Module, settings: Settings, kind: type[Forward] = Forward) -> None:
    """Submodules get a Forward too. It serves when they are called directly, or by a parent that runs in Python."""
    for path, module in root.named_modules():
        if module is root or _is_worth_compiling(module):
            forward = kind(module, vars(module).get("forward"), replace(settings, module_path=path))
            vars(module).update({"forward": forward, STAND_IN: forward})


def forwards_of(model: nn.Module) -> dict[str, Forward]:
    found = {path: vars(module).get(STAND_IN) for path, module in model.named_modules()}
    return {path: forward for path, forward in found.items() if isinstance(forward, Forward)}
