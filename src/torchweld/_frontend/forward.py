"""What stands in for `forward` on each module of an optimized model, and chooses how a call runs."""

from __future__ import annotations

import copy
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.fx import GraphModule

from .. import _torch
from .._backends.constants import RunInEager
from .._capture.errors import NeedsPython, Uncapturable
from .._capture.patches import tracing_thread
from .._integrations import transformers
from .._ir.graph import Input
from .._progress import CAPTURING, working
from .._quant.accuracy import Figure
from .._runtime.forks import new_lock
from .._runtime.paging import paging_out
from .._settings import Settings
from .backend import DynamoGraph
from .capture_table import Capture, CaptureTable
from .clone import STAND_IN, StandsForForward, StandsForMethod, own_attributes
from .compiled import Compiled
from .decoding.steps import NOT_RUN
from .decoding.table import Decodings
from .dynamo import under_dynamo
from .first_call import NeedsEagerRun
from .guards.observer import structure_of
from .guards.watches import are_same
from .io.arguments import Arguments
from .io.caches import Outcome
from .module_function import ModuleFunction
from .observed_call import ObservedCall
from .python_runs import NO_ISA, TRANSFORMED, PythonRuns, is_transformed, isa_or_warn, thread, timed
from .recurrent import with_first_state
from .strict import StrictMode

Method: TypeAlias = Callable[..., Any]
Reason: TypeAlias = Uncapturable | RunInEager


class Attempt(NamedTuple):
    """Of a call on a capture."""

    result: Any  # or NOT_RUN
    reason: Reason | None
    compiled: Compiled | None = None


def _bare(error: Reason) -> Reason:
    """Without the frames, which hold the call's tensors."""
    return type(error)(str(error))


class Forward(StandsForForward):
    saved_figure: Figure | None = None  # of a loaded model's error

    def __init__(self, module: nn.Module, replaced: Method | None, settings: Settings) -> None:
        self.module, self.replaced, self.settings = module, replaced, settings
        self.strict_mode = StrictMode()
        self.python = PythonRuns(self.strict_mode)
        self.dynamo_graphs: list[DynamoGraph] = []
        self.captures = CaptureTable(module, replaced)
        self._decodings = Decodings()
        self._set_up = ""  # why the last observed call stayed in eager, if it changed Python state
        self._recurrent = module if isinstance(module, nn.RNNBase) and replaced is None else None
        self._lock = new_lock()
        self._under_dynamo: Method | None = None

    @property
    def __wrapped__(self) -> Method:
        """The module's own forward. Under this name `inspect.signature` follows it, as `generate` needs."""
        return self.replaced or types.MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        return _on_this_cpu, (self.module, self.replaced, self.settings, type(self))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or tracing_thread.is_tracing or thread.all_eager:
            if self.replaced is None:
                return type(self.module).forward(self.module, *args, **kwargs)
            return self.replaced(*args, **kwargs)
        return self._route(args, kwargs) if _torch.frame_callback() is None else self._route_unwatched(args, kwargs)

    @_torch.disable_dynamo
    def _route_unwatched(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        return self._route(args, kwargs)

    def _route(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        if self.settings.isa is None or is_transformed():
            return self.python.run(
                TRANSFORMED if self.settings.isa else NO_ISA, self.__wrapped__, args, kwargs, all_eager=True
            )
        if self._recurrent is not None:
            args = with_first_state(self._recurrent, tuple(args), kwargs)
        result, reason, _ = self._attempt(args, kwargs)
        if result is not NOT_RUN:
            return result
        if isinstance(reason, RunInEager):
            return self.python.run(str(reason), self.__wrapped__, args, kwargs, all_eager=True, may_be_bad=True)
        if isinstance(reason, NeedsPython):
            return self.python.run(str(reason), self.__wrapped__, args, kwargs)
        return self.python.run(_reason_of(reason), self._dynamo(), args, kwargs)

    def _attempt(self, args: Sequence[object], kwargs: dict[str, object]) -> Attempt:
        """Runs the call on its capture, which is made first if need be. Or else says why there is none."""
        if transformers.collects_from(self.module):
            return Attempt(NOT_RUN, NeedsPython("a module around it runs in Python, and collects its hidden states"))
        if self._decodings.names and (result := timed(self._decodings.go_on, args, kwargs)) is not NOT_RUN:
            return Attempt(result, None)
        try:
            given = Arguments(args, kwargs)
        except (RunInEager, NeedsPython) as error:
            return self._in_python() or Attempt(NOT_RUN, _bare(error))
        key, entry = given.key, self.captures.find(given.key)
        if entry and not entry.known_tensors.isdisjoint(map(id, given.inputs)):  # forward may ask `x is self.default`
            key = key, *(id(each) in entry.known_tensors and id(each) for each in given.inputs)
            entry = self.captures.find(key)
        attempt = self._run(key, entry, given) if entry else self._after_a_miss(key, given)
        if self.strict_mode.is_warming_up and attempt.compiled and not attempt.reason:
            self._capture_edges(key, attempt.compiled, given.inputs)
        return attempt

    def _in_python(self) -> Attempt | None:
        reason = self.captures.why_in_python()
        return Attempt(NOT_RUN, NeedsPython(reason)) if reason else None

    def _run(self, key: Hashable, entry: Capture, given: Arguments) -> Attempt:
        compiled = entry.call
        if not isinstance(compiled, Compiled):
            return Attempt(NOT_RUN, compiled)
        try:
            if given.containers and (result := timed(self._decodings.begin, entry, compiled, given)) is not NOT_RUN:
                return Attempt(result, None, compiled)
            inputs, state = given.inputs, entry.state
            result = timed(compiled, inputs, state) if thread.in_python_run else compiled(inputs, state)
            return Attempt(result.apply(given.containers) if type(result) is Outcome else result, None, compiled)
        except RunInEager as error:
            return Attempt(NOT_RUN, _bare(error), compiled)
        except NeedsEagerRun as need:
            cause = str(need)
        return self._first_call(key, cause, given)  # outside the handler, so that an error of eager's comes alone

    def _after_a_miss(self, key: Hashable, given: Arguments) -> Attempt:
        if in_python := self._in_python():
            return in_python
        if not self.captures.permits_another():
            return Attempt(NOT_RUN, Uncapturable("attributes or arguments keep changing"))
        return self._first_call(key, self.captures.cause_of_miss(key, given.texts()), given)

    def _first_call(self, key: Hashable, cause: str, given: Arguments) -> Attempt:
        """Runs the call in eager, and then captures it if that is safe."""
        if cause:
            self.strict_mode.permit_capture(type(self.module).__name__, cause)
        capturing = working(f"Capturing {type(self.module).__name__}", CAPTURING, self.settings.spent)
        with capturing, paging_out(self.module.parameters() if self.settings.lowers_precision else ()):
            call = timed(ObservedCall, self.module, self.__wrapped__, given)
            with self.captures.lock:
                entry = self._entry_for(key, call)
            attempt = self._capture(entry, call, cause) if entry else None
        attempt = attempt or Attempt(call.result, NeedsPython(str(call.reason)))
        if attempt.reason is None:
            return attempt
        if isinstance(attempt.reason, Uncapturable):
            if call.undo():
                return Attempt(NOT_RUN, attempt.reason)
            self.strict_mode.put_off += 1
        self.python.add_time(_reason_of(attempt.reason), call.eager.seconds)
        return attempt

    def _capture(self, entry: Capture, call: ObservedCall, cause: str) -> Attempt:
        compiled = entry.call
        if not isinstance(compiled, Compiled):
            return Attempt(call.result, compiled)
        try:
            result = timed(compiled.capture, call.eager, cause)
        except RunInEager as error:
            return Attempt(call.result, _bare(error), compiled)
        except Uncapturable as error:
            self.captures.give_up(entry, reason := call.verdict(error))
            return Attempt(call.result, reason, compiled)
        if result is call.eager.result:
            return Attempt(call.result, None, compiled)
        return Attempt(result.apply(call.given.containers) if type(result) is Outcome else result, None, compiled)

    def _entry_for(self, key: Hashable, call: ObservedCall) -> Capture | None:
        """None after one call that changed Python state, which may only have filled a cache."""
        earlier, self._set_up = self._set_up, str(call.reason) if call.changed else ""
        state, has_objects, captures = call.tree.tensors, bool(call.given.reason), self.captures
        if call.changed and not earlier and not has_objects:
            return None
        if call.reason:
            guard = structure_of(self.module).finish().guard if call.changed or has_objects else call.guard
            return captures.add(key, Capture(guard, state, call.reason, call.texts))
        self.python.seconds.pop(earlier, None)  # the earlier call was part of this capture, and no fallback
        entry = captures.find(key)
        if entry is None or not isinstance(entry.call, Compiled) or not are_same(entry.state, state):
            function, name = ModuleFunction(call.tree, call.template, call.guard), type(self.module).__name__
            compiled = Compiled(function, name, self.settings, self.strict_mode, self._trains(), captures.budget)
            entry = captures.add(key, Capture(call.guard, state, compiled, call.texts))
        entry.extend(call)
        return entry

    def _capture_edges(self, key: Hashable, compiled: Compiled, inputs: Sequence[Input]) -> None:
        entry, function = self.captures.find(key), compiled.function
        if entry is None or not isinstance(function, ModuleFunction):
            return
        for edge in compiled.prepare_edges(inputs, entry.state):
            with suppress(Exception):  # the model need not take such sizes
                call = ObservedCall(self.module, self.__wrapped__, Arguments(*function.template.fill(edge)))
                if not call.reason and are_same(entry.state, call.tree.tensors):
                    with self.captures.lock:
                        entry.extend(call)
                    compiled.capture(call.eager, "a size of one, or of more than one, in warmup")

    def _trains(self) -> bool:
        return any(module.training for module in self.module.modules())

    def _dynamo(self) -> Method:
        with self._lock:
            if self._under_dynamo is None:
                self._under_dynamo = under_dynamo(self.__wrapped__, _backend_for(self), self.settings.spent)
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
        self.captures, self._decodings = CaptureTable(self.module, self.replaced), Decodings()


def _backend_for(owner: Forward) -> Callable[[GraphModule, Sequence[object]], Method]:
    """Dynamo keeps a backend and its graphs as long as the code that they came from, so it gets weak references."""
    forward = weakref.proxy(owner)

    def backend(graph: GraphModule, examples: Sequence[object]) -> Method:
        own = DynamoGraph(graph, examples, forward.settings, forward.module, forward.strict_mode)
        forward.dynamo_graphs.append(own)
        proxy = weakref.proxy(own)
        return lambda *values: proxy(*values)

    return backend


def _reason_of(reason: Reason | None) -> str:
    is_for_dynamo = not isinstance(reason, (NeedsPython, RunInEager))
    return f"between Dynamo's graphs, since {reason}" if is_for_dynamo else str(reason)


def _on_this_cpu(module: nn.Module, replaced: Method | None, settings: Settings, kind: type[Forward]) -> Forward:
    """A pickled model may be opened on another machine."""
    return kind(module, replaced, replace(settings, isa=isa_or_warn()))


def _is_worth_compiling(module: nn.Module) -> bool:
    """Alone, one of torch's layers with no weights is over before a compiled call has begun."""
    if type(module).forward is nn.Module.forward or isinstance(module, torch.jit.ScriptModule):
        return False
    return not type(module).__module__.startswith("torch.nn.") or any(
        vars(module)[name] for name in (_torch.MODULES, _torch.PARAMETERS)
    )


def _stand_in(forward: Forward) -> None:
    vars(forward.module).update({"forward": forward, STAND_IN: forward, "__reduce_ex__": _Reducer(forward.module)})


class _Reducer(StandsForMethod):
    """A shallow copy would share the stand-in, which runs the original."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, protocol: int) -> object:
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
