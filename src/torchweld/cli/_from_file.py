"""Loads `file.py:function`."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import torch

from torchweld.cli._errors import InputError, blame_input
from torchweld.cli._workload import Workload

# Not the file's own name, which could replace a module that is already imported.
_MODULE_NAME = "_torchweld_user_model"


def load_from_file(path: Path, function_name: str) -> Workload:
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    with blame_input(f"cannot import {path}"):
        function = getattr(_import(path), function_name, None)
    if not callable(function):
        raise InputError(f"{path} has no function named {function_name!r}")
    with blame_input(f"{function_name}() in {path} failed"):
        returned = function()

    match returned:
        case (torch.nn.Module() as model, Mapping() as kwargs):
            return Workload(model.eval(), (), dict(kwargs))
        case (torch.nn.Module() as model, torch.Tensor() | tuple() | list() as args):
            return Workload(model.eval(), _as_tuple(args), {})
        case (torch.nn.Module() as model, torch.Tensor() | tuple() | list() as args, Mapping() as kwargs):
            return Workload(model.eval(), _as_tuple(args), dict(kwargs))
    raise InputError(
        f"{function_name}() must return (model, args) or (model, args, kwargs), but returned {_outline(returned)}"
    )


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path)
    assert spec is not None and spec.loader is not None  # Always so for a name that ends in .py.
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    # As under `python file.py`, the file may import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module


def _as_tuple(args: torch.Tensor | tuple | list) -> tuple:
    return (args,) if isinstance(args, torch.Tensor) else tuple(args)


def _outline(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(type(item).__name__ for item in value)})"
    return type(value).__name__
