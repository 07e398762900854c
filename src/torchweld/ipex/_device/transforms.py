"""Python numbers inside `torch.func.grad`, `vjp` and `jvp`.

These wrap a number as a tensor with no storage, which torch cannot hand to a kernel written in Python. So while they
differentiate with respect to a device tensor, numbers become ordinary tensors first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import _torch
from ..._torch import pytree
from .memory import NAME
from .plain import as_tensor

_ARITHMETIC = "add sub subtract rsub mul multiply div divide true_divide truediv floor_divide floordiv"
_NAMES = {form.format(name) for name in _ARITHMETIC.split() for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")}
_NUMBERS = bool, int, float, complex


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == NAME


class _NumbersAsTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _NAMES and len(args) == 2 and (partners := list(filter(_is_on_device, args))):
            args = [as_tensor(arg, partners[0]) if type(arg) in _NUMBERS else arg for arg in args]
        try:
            return func(*args, **kwargs or {})
        except RuntimeError as error:
            if "Cannot access data pointer" not in str(error):
                raise
            raise RuntimeError(
                f"inside a torch.func transform, {name} combined a {NAME} tensor with a Python number: "
                "make the number a tensor, or use torch.autograd"
            ) from error


def _with_numbers_as_tensors(transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform)
    def wrapper(*args: object, **kwargs: object) -> Any:
        if torch.compiler.is_compiling() or not any(map(_is_on_device, pytree.tree_leaves(args))):
            return transform(*args, **kwargs)
        with _NumbersAsTensors():
            return transform(*args, **kwargs)

    return wrapper


def register() -> None:
    for transform in _torch.GRADIENT_TRANSFORMS:
        transform.set(_with_numbers_as_tensors(transform.get()))
