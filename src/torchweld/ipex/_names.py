"""Lets `torchweld.ipex` and its submodules be imported under another name."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from ._missing import lacking

_PACKAGE = __name__.rpartition(".")[0]


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Python would load each submodule a second time, as one of the other name."""

    def __init__(self, name: str) -> None:
        self._prefix = f"{name}."

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname.startswith(self._prefix) else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.removeprefix(self._prefix)
        parent = importlib.import_module(f"{_PACKAGE}.{name}".rpartition(".")[0])
        if not (hasattr(parent, "__path__") and importlib.util.find_spec(f"{_PACKAGE}.{name}")):
            raise ModuleNotFoundError(lacking(name), name=module.__name__)
        sys.modules[module.__name__] = importlib.import_module(f"{_PACKAGE}.{name}")


def answer_to(name: str) -> None:
    sys.modules[name] = sys.modules[_PACKAGE]
    sys.meta_path.insert(0, _Aliases(name))
