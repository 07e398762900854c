"""Has `torch.jit`'s functions hand our models and device modules to ours. All else goes where it went before."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .._frontend.clone import independent_copy
from .._torch import pytree
from . import _traced
from ._device.memory import NAME
from ._device.modules import was_moved
from ._jit import scripted
from ._models import forward_of


def _is_for_device(target: object, *examples: object) -> bool:
    if isinstance(target, torch.jit.ScriptModule):
        return False
    own = [*target.parameters(), *target.buffers()] if isinstance(target, nn.Module) else []
    tensors = [leaf for leaf in (*own, *pytree.tree_leaves(examples)) if isinstance(leaf, torch.Tensor)]
    return any(tensor.device.type == NAME for tensor in tensors) or (
        isinstance(target, nn.Module) and not own and was_moved(target)
    )


def _is_ours(target: object) -> bool:
    return isinstance(target, nn.Module) and (forward_of(target) is not None or _traced.is_loaded(target))


def _for_torch(target: Any) -> Any:
    """TorchScript cannot call our kernels, so a module around an optimized one goes to it without them."""
    if not isinstance(target, nn.Module) or not (
        parts := [path for path, each in target.named_modules() if _is_ours(each)]
    ):
        return target
    if any(map(_traced.is_loaded, target.modules())):
        raise TypeError("TorchScript cannot hold a model that was loaded from torchweld's file: call it from Python")
    warnings.warn(
        f"{parts[0]!r} runs uncompiled and in its original precision inside TorchScript: "
        f"pass the whole {type(target).__name__} to ipex.optimize or prepare",
        RuntimeWarning,
        stacklevel=4,
    )
    return independent_copy(target)


def _stock(name: str) -> Callable[..., Any]:
    def missing(*_: object, **__: object) -> None:
        raise RuntimeError(
            f"this torch has no torch.jit.{name}. torchweld's takes only a model from ipex.optimize, convert or "
            f"llm.optimize, a file that was saved from one, or a module on {NAME}"
        )

    missing.__name__ = name
    return getattr(torch.jit, name, missing)


def _script(stock: Callable[..., Any], obj: Any, *args: object, **kwargs: Any) -> Any:
    if _is_for_device(obj):
        return scripted.script(obj)
    if _is_ours(obj):
        return _traced.script(forward) if (forward := forward_of(obj)) else obj
    obj = _for_torch(obj)
    if isinstance(obj, type) and len(args) < 2:  # a class's names are looked up in the caller's frame
        kwargs["_frames_up"] = kwargs.get("_frames_up", 0) + 2
    return stock(obj, *args, **kwargs)


def _trace(stock: Callable[..., Any], func: Any, example_inputs: object = None, *args: object, **kwargs: Any) -> Any:
    keywords = kwargs.get("example_kwarg_inputs")
    if _is_for_device(func, example_inputs, keywords):
        return scripted.trace(func, example_inputs, keywords)
    if forward := forward_of(func):
        return _traced.trace(forward, example_inputs, keywords)
    return func if _traced.is_loaded(func) else stock(_for_torch(func), example_inputs, *args, **kwargs)


def _trace_module(
    stock: Callable[..., Any], mod: object, inputs: Mapping[str, Any], *args: object, **kwargs: object
) -> Any:
    """The model keeps all its methods, so only `forward` needs an example."""
    forward, example = forward_of(mod), inputs.get("forward") if _is_ours(mod) else None
    if forward is None:
        return mod if _traced.is_loaded(mod) else stock(_for_torch(mod), inputs, *args, **kwargs)
    if example is None:
        return _traced.script(forward)
    return _traced.trace(forward, *((None, example) if kwargs.get("example_inputs_is_kwarg") else (example, None)))


def _freeze(stock: Callable[..., Any], mod: Any, *args: object, **kwargs: object) -> Any:
    if scripted.is_scripted(mod):
        return mod
    return _traced.freeze(mod) if _is_ours(mod) else stock(mod, *args, **kwargs)


def _save(stock: Callable[..., Any], m: Any, *args: Any, **kwargs: Any) -> None:
    (_traced.save if _is_ours(m) else stock)(m, *args, **kwargs)


def _load(stock: Callable[..., Any], f: _traced.File, *args: Any, **kwargs: Any) -> Any:
    return (_traced.load if _traced.is_saved_model(f) else stock)(f, *args, **kwargs)


_ROUTES: dict[str, Callable[..., Any]] = {
    **{"script": _script, "trace": _trace, "trace_module": _trace_module, "save": _save, "load": _load},
    **dict.fromkeys(("freeze", "optimize_for_inference"), _freeze),
}


def _routed(route: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    routed = functools.wraps(stock)(lambda *args, **kwargs: route(stock, *args, **kwargs))
    routed.__module__, routed.__qualname__ = torch.jit.__name__, routed.__name__  # by which pickle finds it
    return routed


def route_torch_jit() -> None:
    for name, route in _ROUTES.items():
        setattr(torch.jit, name, _routed(route, _stock(name)))
