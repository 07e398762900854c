"""What the user's code can name besides its arguments: globals, closures, and attributes of classes and modules."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

# Their globals are caches and registries, not the user's settings.
_LIBRARIES = frozenset({"torch", "torchweld", "transformers", "numpy", "einops", *sys.stdlib_module_names})
_CALLED_UNNAMED = ("forward", "__call__", "__getattr__", "__getitem__")


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


class Attributes:
    """An object's attributes as a container, for those that have no writable `__dict__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return vars(self._owner)[name] if isinstance(self._owner, type) else getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def functions_in(value: Any) -> Iterator[types.FunctionType]:
    """The functions behind a method, a property, a partial or a decorator."""
    if isinstance(value, types.FunctionType):
        yield value
        yield from functions_in(vars(value).get("__wrapped__"))
    elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
        yield from functions_in(value.__func__)
    elif isinstance(value, property):
        yield from functions_in(value.fget)
    elif isinstance(value, functools.partial):
        yield from functions_in(value.func)


class Surroundings:
    """Any attribute whose name occurs in the code so far may be read, and may lead to more code."""

    def __init__(self) -> None:
        self.names = set(_CALLED_UNNAMED)
        self.functions: set[types.FunctionType] = set()
        self._owners: dict[Any, set[str]] = {}  # classes and Python modules, with the names that were given out
        self._places: list[tuple[Any, list[str]]] = []
        self._globals: set[tuple[int, str]] = set()

    def add(self, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            owners: list[Any] = [] if is_library(value.__name__) else [value]
        else:
            kinds = (value if isinstance(value, type) else type(value)).__mro__
            owners = [kind for kind in kinds if not is_library(kind.__module__)]
        for owner in owners:
            self._owners.setdefault(owner, set())
        for function in functions_in(value):
            if function not in self.functions and not is_library(function.__globals__.get("__name__")):
                self._add_function(function)

    def _add_function(self, function: types.FunctionType) -> None:
        self.functions.add(function)
        names, namespace = _names_in(function.__code__), function.__globals__
        self.names |= names
        new = [name for name in names if name in namespace and (id(namespace), name) not in self._globals]
        self._globals.update((id(namespace), name) for name in new)
        self._places.append((namespace, new))
        cells = (cell for cell in function.__closure__ or () if cell != types.CellType())
        self._places += [(Attributes(cell), ["cell_contents"]) for cell in cells]

    def take(self) -> list[tuple[Any, list[str]]]:
        """The containers and keys that have come into reach since the last time."""
        places, self._places = self._places, []
        for owner, given in self._owners.items():
            if names := self.names.intersection(vars(owner)) - given:
                given |= names
                places.append((Attributes(owner) if isinstance(owner, type) else vars(owner), list(names)))
        return places
