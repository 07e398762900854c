"""Times the methods that call a model many times, so that `explain` covers their whole call."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._capture.patches import is_tracing
from .._integrations import suppression
from .._integrations.generation import generates
from .._system import within_cores
from .clone import StandsForMethod
from .python_runs import PythonRuns
from .strict import StrictMode

_NAMES = ("generate", "encode")
_REASON = "its own code runs outside the compiler, between calls of the model"


class Driver(StandsForMethod):
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.python = PythonRuns(StrictMode())  # no fallback, since it is not the model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(getattr(type(self.module), self.name), self.module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.module, self.name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_tracing():
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        with within_cores():
            return self.python.run(_REASON, self.__wrapped__, args, kwargs)


class _Processors(StandsForMethod):
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return suppression.quickened(getattr(type(self.module), suppression.METHOD)(self.module, *args, **kwargs))


def install_drivers(root: nn.Module) -> None:
    if generates(root) and hasattr(type(root), suppression.METHOD):
        vars(root).setdefault(suppression.METHOD, _Processors(root))
    for name in _NAMES:
        defined = (vars(kind)[name] for kind in type(root).__mro__ if name in vars(kind))
        if name not in vars(root) and isinstance(next(defined, None), types.FunctionType):
            vars(root)[name] = Driver(root, name)


def drivers_of(model: nn.Module) -> list[Driver]:
    return [value for value in vars(model).values() if isinstance(value, Driver)]
