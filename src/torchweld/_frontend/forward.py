"""What stands in for `forward` on each module of an optimized model, and chooses how a call runs."""

from __future__ import annotations

import copy
import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule

from .._backends.constants import RunInEager
from .._capture.errors import NeedsPython, Uncapturable
from .._capture.patches import is_tracing
from .._integrations import transformers
from .._runtime.forks import new_lock
from .._settings import Settings
from .backend import DynamoGraph
from .capture_table import Capture, CaptureTable
from .clone import STAND_IN, StandsForForward, StandsForMethod, own_attributes
from .compiled import Compiled
from .dynamo import under_dynamo
from .first_call import NeedsEagerRun
from .guards.observer import structure_of
from .guards.watches import are_same
from .io import arguments
from .io.caches import Outcome
from .module_function import ModuleFunction
from .observed_call import ObservedCall
from .python_runs import NO_ISA, TRANSFORMED, PythonRuns, is_transformed, isa_or_warn, thread, timed
from .strict import StrictMode

NOT_RUN = object()
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # set while Dynamo watches for frames


class Attempt(NamedTuple):
    """Of a call on a capture."""

    result: Any  # or NOT_RUN
    reason: Uncapturable | RunInEager | None
    compiled: Compiled | None = None


def _bare(error: Uncapturable | RunInEager) -> Uncapturable | RunInEager:
    """Without the frames, which hold the call's tensors."""
    return type(error)(str(error))


class Forward(StandsForForward):
    def __init__(self, module: nn.Module, replaced: Any, settings: Settings) -> None:
        self.module, self.replaced, self.settings = module, replaced, settings
        self.strict_mode = StrictMode()
        self.python = PythonRuns(self.strict_mode)
        self.dynamo_graphs: list[DynamoGraph] = []
        self.captures = CaptureTable(module, replaced)
        self._set_up = ""  # why the last observed call stayed in eager, if it changed Python state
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
        result, reason, _ = self._attempt(args, kwargs)
        if result is not NOT_RUN:
            return result
        if isinstance(reason, RunInEager):
            return self.python.run(str(reason), self.__wrapped__, args, kwargs, all_eager=True, may_be_bad=True)
        if isinstance(reason, NeedsPython):
            return self.python.run(str(reason), self.__wrapped__, args, kwargs)
        return self.python.run(_reason_of(reason), self._dynamo(), args, kwargs)

    def _attempt(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Attempt:
        if transformers.collects_from(self.module):
            return Attempt(NOT_RUN, NeedsPython("a module around it runs in Python, and collects its hidden states"))
        containers: list[Any] = []
        try:
            tensors, key = arguments.split_simple(args, kwargs)
            if key is None:
                tensors, _, key = arguments.split(args, kwargs, containers)
        except (RunInEager, NeedsPython) as error:
            in_python = self.captures.why_in_python()
            return Attempt(NOT_RUN, NeedsPython(in_python) if in_python else _bare(error))
        except Uncapturable as error:
            tensors, key = [], str(error)
        entry = self.captures.find(key)
        if entry and not entry.known_tensors.isdisjoint(map(id, tensors)):  # forward may ask `x is self.default`
            key = key, *(id(each) in entry.known_tensors and id(each) for each in tensors)
            entry = self.captures.find(key)
        if entry is None:
            if in_python := self.captures.why_in_python():
                return Attempt(NOT_RUN, NeedsPython(in_python))
            if self.captures.is_full():
                return Attempt(NOT_RUN, Uncapturable("attributes or arguments keep changing"))
            attempt = self._first_call(key, self.captures.cause_of_miss(key), args, kwargs, containers)
        elif not isinstance(compiled := entry.call, Compiled):
            return Attempt(NOT_RUN, compiled)
        else:
            cause = None
            try:
                result = timed(compiled, tensors, entry.state)
                attempt = Attempt(result.apply(containers) if type(result) is Outcome else result, None, compiled)
            except RunInEager as error:
                return Attempt(NOT_RUN, _bare(error), compiled)
            except NeedsEagerRun as need:
                cause = str(need)
            if cause is not None:  # outside the handler, so that an error of eager's comes alone
                attempt = self._first_call(key, cause, args, kwargs, containers)
        if self.strict_mode.is_warming_up and attempt.compiled and not attempt.reason:
            self._capture_edges(key, attempt.compiled, tensors)
        return attempt

    def _first_call(
        self, key: Hashable, cause: str, args: Sequence[Any], kwargs: dict[str, Any], containers: list[Any]
    ) -> Attempt:
        """Runs the call in eager, and then captures it if that is safe."""
        if cause:
            self.strict_mode.permit_capture(type(self.module).__name__, cause)
        call = timed(ObservedCall, self.module, self.__wrapped__, args, kwargs)
        with self._lock:
            entry = self._entry_for(key, call)
        reason: Uncapturable | RunInEager
        compiled = entry.call if entry and isinstance(entry.call, Compiled) else None
        if entry is None:
            reason = NeedsPython(str(call.reason))
        elif compiled is None:
            reason = entry.call  # type: ignore[assignment]
        else:
            try:
                result = timed(compiled.capture, call.eager, cause)
                if result is call.eager.result:
                    return Attempt(call.result, None, compiled)
                return Attempt(result.apply(containers) if type(result) is Outcome else result, None, compiled)
            except RunInEager as error:
                reason = _bare(error)
            except Uncapturable as error:
                self.captures.give_up(entry, reason := call.verdict(error))
        if not isinstance(reason, RunInEager):
            if call.undo():
                return Attempt(NOT_RUN, reason)
            self.strict_mode.put_off += 1
        self.python.add_time(_reason_of(reason), call.eager.seconds)
        return Attempt(call.result, reason, compiled)

    def _entry_for(self, key: Hashable, call: ObservedCall) -> Capture | None:
        """None after one call that changed Python state, which may only have filled a cache."""
        earlier, self._set_up = self._set_up, str(call.reason) if call.changed else ""
        state = call.tree.tensors
        if call.changed and not earlier and not call.has_objects:
            return None
        if call.reason:
            guard = structure_of(self.module).finish()[0] if call.changed or call.has_objects else call.guard
            return self.captures.add(key, Capture(guard, state, call.reason))
        self.python.seconds.pop(earlier, None)  # the earlier call was part of this capture, and no fallback
        entry = self.captures.find(key)
        if entry is None or not isinstance(entry.call, Compiled) or not are_same(entry.state, state):
            function = ModuleFunction(call.tree, call.template, call.guard)
            compiled = Compiled(function, type(self.module).__name__, self.settings, self.strict_mode, self._trains())
            entry = self.captures.add(key, Capture(call.guard, state, compiled))
        self._extend(entry, call)
        return entry

    @staticmethod
    def _extend(entry: Capture, call: ObservedCall) -> None:
        """Other sizes or modes may take another branch, which reads more."""
        compiled: Any = entry.call
        if entry.guard is not call.guard:
            entry.guard = entry.guard.joined(call.guard)
            compiled.function.update(call.tree, entry.guard)
        compiled.function.user_globals |= call.user_globals
        compiled.reads_strides |= call.reads_strides
        entry.known_tensors |= call.known_tensors
        call.eager.checking = functools.partial(call.checking, entry.guard)

    def _capture_edges(self, key: Hashable, compiled: Compiled, inputs: Sequence[Any]) -> None:
        entry, function = self.captures.find(key), compiled.function
        if entry is None or not isinstance(function, ModuleFunction):
            return
        for edge in compiled.prepare_edges(inputs, entry.state):
            with suppress(Exception):  # the model need not take such sizes
                call = ObservedCall(self.module, self.__wrapped__, *function.template.fill(edge))
                if not call.reason and are_same(entry.state, call.tree.tensors):
                    with self._lock:
                        self._extend(entry, call)
                    compiled.capture(call.eager, "a size of one, or of more than one, in warmup")

    def _trains(self) -> bool:
        return any(module.training for module in self.module.modules())

    def _dynamo(self) -> Callable[..., Any]:
        def backend(graph: GraphModule, examples: Sequence[Any]) -> DynamoGraph:
            self.dynamo_graphs.append(DynamoGraph(graph, examples, self.settings, self.module, self.strict_mode))
            return self.dynamo_graphs[-1]

        with self._lock:
            if self._under_dynamo is None:
                self._under_dynamo = under_dynamo(self.__wrapped__, backend)
            return self._under_dynamo

    def compiled(self) -> list[Compiled]:
        return [entry.call for entry in self.captures.entries() if isinstance(entry.call, Compiled)]

    def tensors(self) -> list[torch.Tensor]:
        """Those that constants may have been made from."""
        own = [tensor for entry in self.captures.entries() for tensor in entry.state]
        return own + [tensor for compiled in self.compiled() for tensor in compiled.found_tensors()]

    def retarget(self, settings: Settings) -> None:
        """Keeps the traces, and compiles them again under other settings."""
        self.settings, self.python = (
            replace(settings, module_path=self.settings.module_path),
            PythonRuns(self.strict_mode),
        )
        for graph in self.dynamo_graphs:
            graph.settings, graph.python = self.settings, PythonRuns(self.strict_mode)
        for compiled in self.all_compiled():
            compiled.retarget(self.settings)

    def all_compiled(self) -> list[Compiled]:
        return self.compiled() + [compiled for graph in self.dynamo_graphs for compiled in graph.compiled.values()]

    def forget_traces(self) -> None:
        self.captures = CaptureTable(self.module, self.replaced)


def _reason_of(reason: Uncapturable | RunInEager | None) -> str:
    is_for_dynamo = not isinstance(reason, (NeedsPython, RunInEager))
    return f"between Dynamo's graphs, since {reason}" if is_for_dynamo else str(reason)


def _on_this_cpu(module: nn.Module, replaced: Any, settings: Settings) -> Forward:
    """A pickled model may be opened on another machine."""
    return Forward(module, replaced, replace(settings, isa=isa_or_warn()))


def _is_worth_compiling(module: nn.Module) -> bool:
    """Alone, one of torch's layers with no weights is over before a compiled call has begun."""
    if type(module).forward is nn.Module.forward or isinstance(module, torch.jit.ScriptModule):
        return False
    return not type(module).__module__.startswith("torch.nn.") or bool(module._modules or module._parameters)


def _stand_in(forward: Forward) -> None:
    vars(forward.module).update({"forward": forward, STAND_IN: forward, "__reduce_ex__": _Reducer(forward.module)})


class _Reducer(StandsForMethod):
    """A shallow copy would share the stand-in, which runs the original."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, protocol: int) -> Any:
        if sys._getframe(1).f_code is copy.copy.__code__:
            return _shallow_copy, (self.module,)
        return type(self.module).__reduce_ex__(self.module, protocol)


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin, forward = object.__new__(type(module)), vars(module)[STAND_IN]
    vars(twin).update(own_attributes(module))
    _stand_in(type(forward)(twin, vars(twin).get("forward"), forward.settings))
    return twin


def install(root: nn.Module, settings: Settings, kind: type[Forward] = Forward) -> None:
    """Submodules get a Forward too. It serves when they are called directly, or by a parent that runs in Python."""
    transformers.keep_collector_by_thread()
    for path, module in root.named_modules():
        if module is root or _is_worth_compiling(module):
            _stand_in(kind(module, vars(module).get("forward"), replace(settings, module_path=path)))


def forwards_of(model: nn.Module) -> dict[str, Forward]:
    found = {path: vars(module).get(STAND_IN) for path, module in model.named_modules()}
    return {path: forward for path, forward in found.items() if isinstance(forward, Forward)}
