"""All the Python state that some lines of code can read.

It starts from a module, and grows before each line runs: by the line's globals, and by every attribute of a known
object whose name the line mentions. So each value is recorded before the code can change it.
"""

from __future__ import annotations

import array
import functools
import gc
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..._capture.errors import NeedsPython
from ..._capture.patches import ABSENT, unpatched
from ..._integrations import transformers
from .. import hooks
from . import known
from .bytecode import LONGEST_NAME
from .state import StateGuard
from .watches import Entries, Hooks, Items, Names, Value, Watch, attribute

_MOST_OBJECTS = 200_000
_MOST_ARRAY_BYTES = 1 << 20
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_BUILT_IN = (OrderedDict, dict, list, set, deque, tuple, frozenset)
_BUFFERS = (np.ndarray, bytearray, array.array)
_READ_BY_NAME = (operator.attrgetter, operator.methodcaller)
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_CACHED_FUNCTION = type(functools.cache(len))
# Python calls these without naming them.
_SPECIAL_METHODS = {
    *(name for kind in (int, list, dict, set, property, torch.Tensor) for name in dir(kind) if name.startswith("__")),
    *("__call__", "__getattr__", "__enter__", "__exit__", "__next__", "__missing__", "__post_init__"),
} - {"__doc__", "__dict__", "__module__", "__annotations__", "__weakref__"}


class _Path(NamedTuple):
    """How a value was reached."""

    label: str
    by_user: bool  # so the value must be known to be safe
    in_library: bool  # from a library's own variables, which are mostly caches and registries


@dataclass(eq=False)
class _Namespace:
    owner: Any
    items: dict[Any, Any]
    seen: dict[Any, Any]
    path: _Path
    has_attributes: bool = False  # so any name may be read from it, and not only its `keys`
    keys: set[Any] = field(default_factory=set)


def _dict_of_class(kind: type) -> dict[str, Any]:
    return gc.get_referents(vars(kind))[0]


def _name_of(value: Any) -> str:
    named = value if isinstance(value, (type, types.BuiltinFunctionType)) else type(value)
    name = ".".join(filter(None, (named.__module__ if named.__module__ != "builtins" else "", named.__name__)))
    return name if named is value else f"an object of type {name}"


def _ignored_in(owner: Any) -> set[str]:
    """Names that change by themselves, to no effect on a result."""
    if isinstance(owner, (torch.autocast, torch.no_grad, torch.enable_grad, torch.set_grad_enabled)):
        return {"prev", "prev_cache_enabled", "prev_fastdtype"}  # kept from entry to exit
    if owner is nn.Module:
        return {"__init__", "__setstate__", "___needs_generation_tag_patch"}  # at Dynamo's first use
    return {transformers.SETUP_FLAG, *hooks.recomputed_attributes(owner)} if isinstance(owner, nn.Module) else set()


class Reads:
    """Its methods raise NeedsPython when they come to something that no guard can follow."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[tuple[torch.Tensor, int | None]] = []  # each with its version, if it has one
        self.names = dict.fromkeys(_SPECIAL_METHODS, False)  # each with whether the user's code mentions it
        self.is_reflective = False
        self._waiting: dict[Any, list[_Namespace]] = defaultdict(list)  # by the names that they hold
        self._namespaces: dict[int, _Namespace] = {}
        self._watches: dict[Hashable, Watch] = {}
        self._classes: dict[int, tuple[object, type]] = {}
        self._functions: dict[int, list[tuple[types.FunctionType, _Path]]] = defaultdict(list)  # by their code
        self._running: dict[int, bool] = {}  # the code that has run, and whether it is the user's
        self._visited: dict[tuple[int, bool, bool], Any] = {}
        self._pending: list[tuple[Any, _Path]] = []

    def add_root(self, value: Any, label: str, by_user: bool) -> None:
        self._pending.append((value, _Path(label, by_user, False)))
        self._drain()

    def add_names(self, names: Iterable[str], by_user: bool) -> None:
        self._add_names(names, by_user)
        self._drain()

    def add_globals(self, frame: types.FrameType, names: Iterable[str], by_user: bool) -> None:
        is_library = known.is_library(frame.f_globals.get("__name__"))
        for name in names:
            for items in (frame.f_globals, frame.f_builtins) if by_user else (frame.f_globals,):
                namespace = self._namespace(None, items, _Path("", by_user, is_library))
                namespace.keys.add(name)
                if (value := unpatched(namespace.seen.get(name, ABSENT))) is not ABSENT:
                    self._pending.append((value, _Path(name, by_user, is_library)))
                    break
        self._drain()

    def add_running(self, code: types.CodeType, by_user: bool) -> bool:
        """Takes in the closures and defaults of the functions that have this code. Says whether there are any."""
        self._running[id(code)] = by_user
        for function, path in self._functions.get(id(code), ()):
            self._open_function(function, path)
        self._drain()
        return id(code) in self._functions

    def make_reflective(self) -> None:
        """From now on, the user's code may read any attribute of the user's objects."""
        if not self.is_reflective:
            self.is_reflective = True
            for namespace in list(self._namespaces.values()):
                self._follow_all(namespace)
            self._drain()

    def has_reached(self, value: Any) -> bool:
        return any((id(value), True, in_library) in self._visited for in_library in (False, True))

    def watch_tensors(self, name: str) -> None:
        for tensor, _ in self.tensors:
            self._watches[id(tensor), name] = attribute(f"a tensor's {name}", tensor, name)

    def watch_form(self, tensor: torch.Tensor) -> None:
        """For one that has no stand-in until an operator takes it."""

        def form() -> Hashable:
            return tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_nested or tensor.shape

        self._watches[id(tensor), "form"] = Value("a tensor's dtype, shape or requires_grad", form, id, operator.eq)

    def watch_key(self, items: dict[Any, Any], key: str, label: str) -> None:
        self._namespace(None, items, _Path(label, True, True)).keys.add(key)

    def watch_values(self, tensor: torch.Tensor) -> None:
        self._visit_buffer(tensor.detach().numpy(), _Path("a tensor", True, False))

    def _add_names(self, names: Iterable[str], by_user: bool) -> None:
        for name in names:
            if name not in self.names or (by_user and not self.names[name]):
                self.names[name] = by_user
                for namespace in self._waiting.get(name, ()):
                    self._follow(namespace, name)

    def _namespace(self, owner: Any, items: dict[Any, Any], path: _Path) -> _Namespace:
        if id(items) not in self._namespaces:
            self._namespaces[id(items)] = _Namespace(owner, items, dict.copy(items), path)
        return self._namespaces[id(items)]

    def _add_attributes(self, owner: Any, items: dict[Any, Any], path: _Path) -> _Namespace:
        namespace = self._namespace(owner, items, path)
        is_new, before = not namespace.has_attributes, namespace.path
        namespace.owner, namespace.has_attributes = owner, True
        namespace.path = (
            path
            if is_new
            else _Path(before.label, before.by_user or path.by_user, before.in_library and path.in_library)
        )
        for name in namespace.seen:
            if is_new:
                self._waiting[name].append(namespace)
            if name in self.names:
                self._follow(namespace, name)
        self._follow_all(namespace)
        return namespace

    def _follow(self, namespace: _Namespace, name: str, by_user: bool = False) -> None:
        owner, path, value = namespace.owner, namespace.path, unpatched(namespace.seen[name])
        by_user = by_user or self.names.get(name, False)
        if isinstance(owner, nn.Module):
            if name in hooks.TABLES or name in hooks.recomputed_attributes(owner):
                return
            if name == "_non_persistent_buffers_set" and not by_user:  # only for state_dict, and slow to check
                return
            by_user = True  # a library's layer may call whatever the user gave it
        elif isinstance(owner, types.ModuleType):
            by_user = by_user and path.by_user
        if type(value) is str and len(value) <= LONGEST_NAME:  # such as the key of an implementation in a registry
            self._add_names((value,), self.is_reflective)
        label = path.label if name in ("_modules", "_parameters", "_buffers") else f"{path.label}.{name}"
        self._pending.append((value, _Path(label, by_user, path.in_library)))

    def _is_read_whole(self, namespace: _Namespace) -> bool:
        """Libraries are too large for that. Reflection on them goes by the strings that are in reach."""
        owner = namespace.owner
        if isinstance(owner, types.ModuleType) and known.code_of(owner.__name__) is not known.Code.USER:
            return False
        if not namespace.has_attributes or namespace.path.in_library:
            return False
        module = str((owner if isinstance(owner, type) else type(owner)).__module__)
        if module == "logging":  # whose use is an obstacle anyway
            return False
        # The methods of these read attributes unwatched.
        return self.is_reflective or type(owner) is types.SimpleNamespace or module.partition(".")[0] == "numpy"

    def _follow_all(self, namespace: _Namespace) -> None:
        if self._is_read_whole(namespace):
            for name in namespace.seen:
                if isinstance(name, str) and not name.startswith(("__", "_abc_")):
                    self._follow(namespace, name, by_user=self.is_reflective)

    def _drain(self) -> None:
        while self._pending:
            value, path = self._pending.pop()
            key = id(value), path.by_user, path.in_library
            if type(value) not in _PLAIN and key not in self._visited and value is not ABSENT:
                self._visited[key] = value
                if len(self._visited) > _MOST_OBJECTS:
                    raise NeedsPython(
                        f"forward can reach more than {_MOST_OBJECTS:,} objects, as by way of {path.label}"
                    )
                if not self._visit(value, path._replace(label=path.label[-200:])) and (
                    path.by_user or known.is_generator(value)
                ):
                    raise NeedsPython(f"forward uses {path.label} ({_name_of(value)}), which no guard can follow")

    def _visit(self, value: Any, path: _Path) -> bool:
        """Says whether all that the value can do is known."""
        kind = type(value)
        if path.by_user and any(each is kind or each is value for each in _READ_BY_NAME):
            self.make_reflective()
        if known.is_constant(value):
            if not known.is_native(kind) and not known.is_library(kind.__module__) and hasattr(value, "__dict__"):
                self._pending += [(kind, path._replace(by_user=False)), (vars(value).get("_value_"), path)]  # an Enum's
                self._add_attributes(value, vars(value), path)
            return True
        if issubclass(kind, types.ModuleType):
            self._visit_python_module(value, path)
        elif issubclass(kind, type):
            return self._visit_class(value, path)
        elif issubclass(kind, torch.Tensor):
            self._visit_tensor(value, path)
        elif issubclass(kind, _BUFFERS):
            return path.in_library or self._visit_buffer(value, path)
        elif kind is types.FunctionType:
            self._visit_function(value, path)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            return self._visit_native_function(value, path)
        elif kind in (types.MethodType, staticmethod, classmethod):
            self._pending += [(value.__func__, path), (getattr(value, "__self__", None), path)]
        elif kind is weakref.ref:
            self._watches[id(value)] = Value(path.label, lambda: id(value()) if value() is not None else 0, id)
            self._pending.append((value(), path))
        elif kind is types.MappingProxyType:
            self._pending.append((gc.get_referents(value)[0], path))
        elif kind is _CACHED_FUNCTION:  # whose results come and go unseen
            return type(value.__wrapped__) is types.FunctionType and known.is_library(value.__wrapped__.__module__)
        elif kind.__module__.partition(".")[0] == "torchweld" and not issubclass(kind, nn.Module):
            self._pending.append((vars(value).get("replaced") if hasattr(value, "__dict__") else None, path))
        elif known.is_transparent(kind) and not known.is_generator(value):
            self._visit_instance(value, path)
        else:
            self._pending.append((getattr(value, "__self__", None) if callable(value) else None, path))
            return False
        return True

    def _visit_python_module(self, module: types.ModuleType, path: _Path) -> None:
        name = vars(module).get("__name__", "")
        code = known.code_of(name)
        is_watched = code is known.Code.LIBRARY or name.partition(".")[0] == "torch" or name in known.RANDOM_MODULES
        if path.by_user or is_watched:
            self._add_attributes(module, vars(module), _Path(name, path.by_user, known.is_library(name)))
        if path.by_user and name.startswith("torch.backends"):  # whose settings are properties
            self._pending.append((type(module), path))

    def _visit_class(self, kind: type, path: _Path) -> bool:
        for base in kind.__mro__:
            if not known.is_native(base):
                own = _Path(base.__name__, path.by_user, known.is_library(base.__module__))
                if (id(base), own) not in self._visited:
                    self._visited[id(base), own] = base  # type: ignore[index]
                    self._add_attributes(base, _dict_of_class(base), own)
        if type(kind) is not type:
            self._pending.append((type(kind), path._replace(by_user=False)))
        return all(known.is_pure_class(base) for base in kind.__mro__ if known.is_native(base))

    def _visit_tensor(self, tensor: torch.Tensor, path: _Path) -> None:
        if id(vars(tensor)) not in self._namespaces:
            with torch._C.DisableTorchFunction():
                self.tensors.append((tensor, None if tensor.is_inference() else tensor._version))
        self._add_attributes(tensor, vars(tensor), path)

    def _visit_buffer(self, buffer: Any, path: _Path) -> bool:
        values = buffer if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer))
        if values.dtype.hasobject:
            return False
        if values.nbytes > _MOST_ARRAY_BYTES:
            raise NeedsPython(f"forward uses {path.label}, an array that is too large to compare at every call")

        def write(content: bytes) -> None:
            target = np.asarray(memoryview(buffer))
            target[...] = np.frombuffer(content, target.dtype).reshape(target.shape)

        read = buffer.tobytes if isinstance(buffer, np.ndarray) else functools.partial(bytes, buffer)
        self._watches[id(buffer)] = Value(path.label, read, write, operator.eq)
        return True

    def _visit_function(self, function: types.FunctionType, path: _Path) -> None:
        self._functions[id(function.__code__)].append((function, path))
        if id(function.__code__) in self._running:
            self._open_function(function, path)
        if not known.is_library(function.__globals__.get("__name__")):
            self._add_attributes(function, vars(function), path)
        if function.__code__ is _DISPATCHER and not path.in_library:
            self._pending.append((vars(function)["registry"], path))
        # A decorator's own code may not be watched, and the function inside it is.
        for cell in function.__closure__ or ():
            if type(inner := attribute("", cell, "cell_contents").values()[0]) is types.FunctionType:  # type: ignore[index]
                self._pending.append((inner, path))

    def _open_function(self, function: types.FunctionType, path: _Path) -> None:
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
            self._pending += [(value, _Path(label, by_user, not by_user)) for value in watch.values()]

    def _visit_native_function(self, function: Any, path: _Path) -> bool:
        owner = function.__self__
        if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule":
            return known.is_pure_function(function)
        if type(owner).__module__.startswith("pybind11"):
            return known.is_pure_function(function)
        self._pending.append((owner, path))
        return True

    def _visit_instance(self, value: Any, path: _Path) -> None:
        kind = type(value)
        if not known.is_native(kind):
            self._pending.append((kind, path._replace(by_user=False)))
            if not path.in_library:
                self._classes[id(value)] = value, kind
        if issubclass(kind, nn.Module):
            self._visit_module(value, path)
        elif kind.__dictoffset__ and kind not in _BUILT_IN:
            self._add_attributes(value, object.__getattribute__(value, "__dict__"), path)
            if not path.in_library:
                self._watches[id(value), "__dict__"] = attribute(path.label, value, "__dict__")
        for base in kind.__mro__:
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType and not name.startswith("__"):
                    watch = attribute(f"{path.label}.{name}", value, name)
                    if not path.in_library:
                        watch = self._watches.setdefault((id(value), name), watch)  # type: ignore[assignment]
                    self._pending += [(item, path._replace(label=watch.label)) for item in watch.values()]
        if built_in := next((each for each in _BUILT_IN if issubclass(kind, each)), None):
            self._visit_container(value, built_in, path)

    def _visit_module(self, module: nn.Module, path: _Path) -> None:
        if id(vars(module)) not in self._namespaces:
            self.modules.append(module)
            for table in hooks.hook_tables(module):
                self.watch_hooks(table, f"the hooks of {path.label}")
        self._add_attributes(module, vars(module), path._replace(in_library=False))

    def watch_hooks(self, table: dict[int, Any], label: str) -> None:
        self._watches[id(table)] = Hooks(label, table, OrderedDict)

    def _visit_container(self, container: Any, kind: Any, path: _Path) -> None:
        if kind in (tuple, frozenset):
            self._pending += [(item, path) for item in kind.__iter__(container)]
        elif path.in_library:
            if issubclass(kind, dict):  # a registry, of which only the named entries matter
                self._add_attributes(container, container, path)
        elif issubclass(kind, dict):
            entries = self._watches.setdefault(id(container), Entries(path.label, container, kind)).values()
            for key, item in zip(entries[::2], entries[1::2]):  # type: ignore[index]
                if path.by_user and issubclass(type(key), (nn.Module, torch.Tensor)):  # which a trace replaces
                    raise NeedsPython(f"forward uses {path.label}, whose keys are modules or tensors")
                if type(item) not in _PLAIN or type(key) not in _PLAIN:
                    label = f"{path.label}.{key}" if type(key) is str else path.label
                    self._pending += [(key, path), (item, path._replace(label=label))]
        else:
            items = self._watches.setdefault(id(container), Items(path.label, container, kind)).values()
            self._pending += [(item, path) for item in items if type(item) not in _PLAIN]

    def finish(self) -> tuple[StateGuard, list[Watch]]:
        """The guard for the state as it was found, and the parts of it that the code has changed."""
        names, by_user = frozenset(self.names), any(self.names.values())
        watches = dict(self._watches)
        for namespace in self._namespaces.values():
            if by_user or not isinstance(namespace.owner, torch.Tensor):
                watch = self._watch_of(namespace, names)
                watches[id(namespace.items), watch.names] = watch
        return StateGuard(watches, self._classes), [watch for watch in watches.values() if not watch.holds()]

    def _watch_of(self, namespace: _Namespace, names: frozenset[str]) -> Names:
        owner, items = namespace.owner, namespace.items
        chosen: frozenset[str] | None = frozenset(namespace.keys)
        if self._is_read_whole(namespace):
            chosen = None
        elif namespace.has_attributes:
            chosen = names.union(namespace.keys) if namespace.keys else names
        # A library fills its own caches at the first call.
        seen = items if namespace.path.in_library else namespace.seen
        return Names(namespace.path.label, owner, items, chosen, _ignored_in(owner), seen)
