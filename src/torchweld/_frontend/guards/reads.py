"""All the Python state that some blocks of code can read.

It starts from a module, and grows before each block runs: by the block's globals, and by every attribute of a known
object whose name the block mentions. So each value is recorded before the code can change it.
"""

from __future__ import annotations

import array
import builtins
import functools
import gc
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ... import _torch
from ..._capture.errors import NeedsPython
from ..._capture.patches import ABSENT
from ..._quant.files import in_units
from ..._training.versions import version_of
from .. import hooks
from . import known
from .namespaces import Namespaces, Route
from .state import StateGuard
from .watches import Entries, Hooks, Items, Value, Watch, attribute

_MOST_OBJECTS = 200_000
_LONGEST_LABEL = 200
_MOST_ARRAY_BYTES = 1 << 20
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_BUILT_IN = (OrderedDict, dict, list, set, deque, tuple, frozenset)
_BUFFERS = (np.ndarray, bytearray, array.array)
_READ_BY_NAME = (operator.attrgetter, operator.methodcaller)
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_FROZEN_DICT = getattr(builtins, "frozendict", None)  # from Python 3.15
_CACHED_FUNCTION = type(functools.cache(len))


def _dict_of_class(kind: type) -> dict[str, object]:
    return gc.get_referents(vars(kind))[0]


def _name_of(value: object) -> str:
    named = value if isinstance(value, (type, types.BuiltinFunctionType)) else type(value)
    name = ".".join(filter(None, (named.__module__ if named.__module__ != "builtins" else "", named.__name__)))
    return name if named is value else f"an object of type {name}"


class Found(NamedTuple):
    guard: StateGuard  # for the state as it was found
    changes: list[Watch]  # the parts of it that the code has changed


class Reads:
    """Its methods raise NeedsPython when they come to something that no guard can follow."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[tuple[torch.Tensor, int | None]] = []  # each with its version, if it has one
        self._watches: dict[Hashable, Watch] = {}
        self._classes: dict[int, tuple[object, type]] = {}
        self._functions: dict[int, list[tuple[types.FunctionType, Route]]] = defaultdict(list)  # by their code
        self._running: dict[int, bool] = {}  # the code that has run, and whether it is the user's
        self._visited: dict[tuple[int, bool, bool], object] = {}
        self._pending: list[tuple[object, Route]] = []
        self.namespaces = Namespaces(self._pending.append)

    def add_root(self, value: object, label: str, by_user: bool) -> None:
        self._pending.append((value, Route(label, by_user, False)))
        self._drain()

    def add_names(self, names: Iterable[str], by_user: bool) -> None:
        self.namespaces.add_names(names, by_user)
        self._drain()

    def add_globals(self, frame: types.FrameType, names: Iterable[str], by_user: bool) -> None:
        is_library = known.is_library(frame.f_globals.get("__name__"))
        for name in names:
            for items in (frame.f_globals, frame.f_builtins) if by_user else (frame.f_globals,):
                if (value := self.namespaces.add_key(items, name, Route("", by_user, is_library))) is not ABSENT:
                    self._pending.append((value, Route(name, by_user, is_library)))
                    break
        self._drain()

    def add_running(self, code: types.CodeType, by_user: bool) -> bool:
        """Takes in the closures and defaults of the functions that have this code. Says whether there are any."""
        self._running[id(code)] = by_user
        for function, route in self._functions.get(id(code), ()):
            self._open_function(function, route)
        self._drain()
        return id(code) in self._functions

    def make_reflective(self) -> None:
        self.namespaces.make_reflective()
        self._drain()

    def has_reached(self, value: object) -> bool:
        return any((id(value), True, in_library) in self._visited for in_library in (False, True))

    def watch_tensors(self, name: str) -> None:
        for tensor, _ in self.tensors:
            self._watches[id(tensor), name] = attribute(f"a tensor's {name}", tensor, name)

    def watch_form(self, tensor: torch.Tensor) -> None:
        """For one that has no fake tensor until an operator takes it."""

        def form() -> Hashable:
            return tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_nested or tensor.shape

        self._watches[id(tensor), "form"] = Value("a tensor's dtype, shape or requires_grad", form, id, operator.eq)

    def watch_key(self, items: dict[Any, Any], key: str, label: str) -> None:
        self.namespaces.add_key(items, key, Route(label, True, True))

    def watch_values(self, tensor: torch.Tensor) -> None:
        self._visit_buffer(tensor.detach().numpy(), Route("a tensor", True, False))

    def _drain(self) -> None:
        while self._pending:
            value, route = self._pending.pop()
            key = id(value), route.by_user, route.in_library
            if type(value) not in _PLAIN and key not in self._visited and value is not ABSENT:
                self._visited[key] = value
                if len(self._visited) > _MOST_OBJECTS:
                    raise NeedsPython(
                        f"forward can reach more than {_MOST_OBJECTS:,} objects, as by way of {route.label}"
                    )
                is_known = self._visit(value, route._replace(label=route.label[-_LONGEST_LABEL:]))
                if not is_known and (route.by_user or known.is_generator(value)):
                    raise NeedsPython(f"forward uses {route.label} ({_name_of(value)}), which no guard can follow")

    def _visit(self, value: Any, route: Route) -> bool:
        """Says whether all that the value can do is known."""
        kind = type(value)
        if route.by_user and any(each is kind or each is value for each in _READ_BY_NAME):
            self.namespaces.make_reflective()
        if known.is_constant(value):
            if not known.is_native(kind) and not known.is_library(kind.__module__) and hasattr(value, "__dict__"):
                self._pending += [
                    (kind, route._replace(by_user=False)),
                    (vars(value).get("_value_"), route),
                ]  # an Enum's
                self.namespaces.add_attributes(value, vars(value), route)
            return True
        if issubclass(kind, types.ModuleType):
            self._visit_python_module(value, route)
        elif issubclass(kind, type):
            return self._visit_class(value, route)
        elif issubclass(kind, torch.Tensor):
            self._visit_tensor(value, route)
        elif issubclass(kind, _BUFFERS):
            return route.in_library or self._visit_buffer(value, route)
        elif kind is types.FunctionType:
            self._visit_function(value, route)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            return self._visit_native_function(value, route)
        elif kind in (types.MethodType, staticmethod, classmethod):
            self._pending += [(value.__func__, route), (getattr(value, "__self__", None), route)]
        elif kind is weakref.ref:
            self._watches[id(value)] = Value(route.label, lambda: id(value()) if value() is not None else 0, id)
            self._pending.append((value(), route))
        elif kind is _FROZEN_DICT:
            self._pending += [(each, route) for pair in value.items() for each in pair]
        elif kind is types.MappingProxyType:
            self._pending.append((gc.get_referents(value)[0], route))
        elif kind is _CACHED_FUNCTION:  # whose results come and go unseen
            return type(value.__wrapped__) is types.FunctionType and known.is_library(value.__wrapped__.__module__)
        elif kind.__module__.partition(".")[0] == "torchweld" and not issubclass(kind, nn.Module):
            self._pending.append((vars(value).get("replaced") if hasattr(value, "__dict__") else None, route))
        elif known.is_transparent(kind) and not known.is_generator(value):
            self._visit_instance(value, route)
        else:
            self._pending.append((getattr(value, "__self__", None) if callable(value) else None, route))
            return False
        return True

    def _visit_python_module(self, module: types.ModuleType, route: Route) -> None:
        name = vars(module).get("__name__", "")
        code = known.code_of(name)
        is_watched = code is known.Code.LIBRARY or name.partition(".")[0] == "torch" or name in known.RANDOM_MODULES
        if route.by_user or is_watched:
            self.namespaces.add_attributes(module, vars(module), Route(name, route.by_user, known.is_library(name)))
        if route.by_user and name.startswith("torch.backends"):  # whose settings are properties
            self._pending.append((type(module), route))

    def _visit_class(self, kind: type, route: Route) -> bool:
        for base in kind.__mro__:
            if not known.is_native(base):
                own = Route(base.__name__, route.by_user, known.is_library(base.__module__))
                if (id(base), own) not in self._visited:
                    self._visited[id(base), own] = base  # type: ignore[index]
                    self.namespaces.add_attributes(base, _dict_of_class(base), own)
        if type(kind) is not type:
            self._pending.append((type(kind), route._replace(by_user=False)))
        return all(known.is_pure_class(base) for base in kind.__mro__ if known.is_native(base))

    def _visit_tensor(self, tensor: torch.Tensor, route: Route) -> None:
        if not self.namespaces.has(vars(tensor)):
            with _torch.DisableTorchFunction():
                self.tensors.append((tensor, version_of(tensor)))
        self.namespaces.add_attributes(tensor, vars(tensor), route)

    def _visit_buffer(self, buffer: Any, route: Route) -> bool:
        values = buffer if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer))
        if values.dtype.hasobject:
            return False
        if values.nbytes > _MOST_ARRAY_BYTES:
            sizes = f"of {in_units(values.nbytes)}, and only up to {in_units(_MOST_ARRAY_BYTES)}"
            raise NeedsPython(
                f"forward uses {route.label}, an array {sizes} is compared at every call: make it a buffer"
            )

        def write(content: bytes) -> None:
            target = np.asarray(memoryview(buffer))
            target[...] = np.frombuffer(content, target.dtype).reshape(target.shape)

        read = buffer.tobytes if isinstance(buffer, np.ndarray) else functools.partial(bytes, buffer)
        self._watches[id(buffer)] = Value(route.label, read, write, operator.eq)
        return True

    def _visit_function(self, function: types.FunctionType, route: Route) -> None:
        self._functions[id(function.__code__)].append((function, route))
        if id(function.__code__) in self._running:
            self._open_function(function, route)
        if not known.is_library(function.__globals__.get("__name__")):
            self.namespaces.add_attributes(function, vars(function), route)
        if function.__code__ is _DISPATCHER and not route.in_library:
            self._pending.append((vars(function)["registry"], route))
        # A decorator's own code may not be watched, and the function inside it is.
        for cell in function.__closure__ or ():
            if type(inner := attribute("", cell, "cell_contents").values()[0]) is types.FunctionType:  # type: ignore[index]
                self._pending.append((inner, route))

    def _open_function(self, function: types.FunctionType, route: Route) -> None:
        by_user, code = self._running[id(function.__code__)], function.__code__
        places: list[tuple[str, Any, str]] = [
            (name, cell, "cell_contents") for name, cell in zip(code.co_freevars, function.__closure__ or ())
        ]
        places += [
            (f"{code.co_name}.{name}", function, name) for name in ("__defaults__", "__kwdefaults__", "__code__")
        ]
        for label, owner, name in places:
            watch = attribute(label, owner, name)
            if by_user:
                watch = self._watches.setdefault((id(owner), name), watch)  # type: ignore[assignment]
            self._pending += [(value, Route(label, by_user, not by_user)) for value in watch.values()]

    def _visit_native_function(self, function: Any, route: Route) -> bool:
        owner = function.__self__
        if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule":
            return known.is_pure_function(function)
        if type(owner).__module__.startswith("pybind11"):
            return known.is_pure_function(function)
        self._pending.append((owner, route))
        return True

    def _visit_instance(self, value: Any, route: Route) -> None:
        kind = type(value)
        if not known.is_native(kind):
            self._pending.append((kind, route._replace(by_user=False)))
            if not route.in_library:
                self._classes[id(value)] = value, kind
        if issubclass(kind, nn.Module):
            self._visit_module(value, route)
        elif kind.__dictoffset__ and kind not in _BUILT_IN:
            self.namespaces.add_attributes(value, object.__getattribute__(value, "__dict__"), route)
            if not route.in_library:
                self._watches[id(value), "__dict__"] = attribute(route.label, value, "__dict__")
        for base in kind.__mro__:
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType and not name.startswith("__"):
                    watch = attribute(f"{route.label}.{name}", value, name)
                    if not route.in_library:
                        watch = self._watches.setdefault((id(value), name), watch)  # type: ignore[assignment]
                    self._pending += [(item, route._replace(label=watch.label)) for item in watch.values()]
        if built_in := next((each for each in _BUILT_IN if issubclass(kind, each)), None):
            self._visit_container(value, built_in, route)

    def _visit_module(self, module: nn.Module, route: Route) -> None:
        if not self.namespaces.has(vars(module)):
            self.modules.append(module)
            for table in hooks.hook_tables(module):
                self.watch_hooks(table, f"the hooks of {route.label}")
        self.namespaces.add_attributes(module, vars(module), route._replace(in_library=False))

    def watch_hooks(self, table: dict[int, Any], label: str) -> None:
        self._watches[id(table)] = Hooks(label, table, OrderedDict)

    def _visit_container(self, container: Any, kind: Any, route: Route) -> None:
        if kind in (tuple, frozenset):
            self._pending += [(item, route) for item in kind.__iter__(container)]
        elif route.in_library:
            if issubclass(kind, dict):  # a registry, of which only the named entries matter
                self.namespaces.add_attributes(container, container, route)
        elif issubclass(kind, dict):
            entries = self._watches.setdefault(id(container), Entries(route.label, container, kind)).values()
            for key, item in zip(entries[::2], entries[1::2]):  # type: ignore[index]
                if route.by_user and issubclass(type(key), (nn.Module, torch.Tensor)):  # which a trace replaces
                    raise NeedsPython(f"forward uses {route.label}, whose keys are modules or tensors")
                if type(item) not in _PLAIN or type(key) not in _PLAIN:
                    label = f"{route.label}.{key}" if type(key) is str else route.label
                    self._pending += [(key, route), (item, route._replace(label=label))]
        else:
            items = self._watches.setdefault(id(container), Items(route.label, container, kind)).values()
            self._pending += [(item, route) for item in items if type(item) not in _PLAIN]

    def finish(self) -> Found:
        watches = self._watches | {(id(watch.versioned), watch.names): watch for watch in self.namespaces.watches()}
        return Found(StateGuard(watches, self._classes), [watch for watch in watches.values() if not watch.holds()])
