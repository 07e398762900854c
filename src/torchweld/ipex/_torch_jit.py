"""Has `torch.jit.script` and `trace` hand device modules to ours. All else goes where it went before."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._torch import pytree
from ._device.memory import NAME
from ._jit import scripted

# A module with no tensors has no other way to show that it was moved.
_MOVED = "_moved_to_dpcpp"


def _is_for_device(target: object, *examples: object) -> bool:
    if isinstance(target, torch.jit.ScriptModule):
        return False
    own = [*target.parameters(), *target.buffers()] if isinstance(target, nn.Module) else []
    tensors = [leaf for leaf in (*own, *pytree.tree_leaves(examples)) if isinstance(leaf, torch.Tensor)]
    return any(tensor.device.type == NAME for tensor in tensors) or (
        isinstance(target, nn.Module) and not own and _MOVED in vars(target)
    )


def _stock(name: str) -> Any:
    def missing(*_: object, **__: object) -> None:
        raise RuntimeError(f"this torch has no torch.jit.{name}, and torchweld's takes only modules on {NAME}")

    return getattr(torch.jit, name, missing)


def route_torch_jit() -> None:
    stock_script, stock_trace, stock_to = _stock("script"), _stock("trace"), nn.Module.to

    @functools.wraps(stock_script)
    def script(obj: Any, *args: object, **kwargs: Any) -> Any:
        if _is_for_device(obj):
            return scripted.script(obj)
        if isinstance(obj, type) and len(args) < 2:  # a class's names are looked up in the caller's frame
            kwargs["_frames_up"] = kwargs.get("_frames_up", 0) + 1
        return stock_script(obj, *args, **kwargs)

    @functools.wraps(stock_trace)
    def trace(func: Any, example_inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        keywords = kwargs.get("example_kwarg_inputs")
        if _is_for_device(func, example_inputs, keywords):
            return scripted.trace(func, example_inputs, keywords)
        return stock_trace(func, example_inputs, *args, **kwargs)

    @functools.wraps(stock_to)
    def to(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        result, device = stock_to(module, *args, **kwargs), _torch.parse_to(*args, **kwargs)[0]
        for part in module.modules() if device is not None else ():
            vars(part).pop(_MOVED, None)
            if device.type == NAME and next(itertools.chain(part.parameters(), part.buffers()), None) is None:
                vars(part)[_MOVED] = True
        return result

    torch.jit.script, torch.jit.trace, nn.Module.to = script, trace, to  # type: ignore[method-assign, assignment]
