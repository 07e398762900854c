"""What can be told of modules on the device."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ... import _torch
from .memory import NAME, memory_of

# A module with no tensors has no other way to show that it was moved.
_MOVED = "_moved_to_dpcpp"


def was_moved(module: nn.Module) -> bool:
    return _MOVED in vars(module)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for each in subclasses:
        yield from _with_subclasses(each)


def is_parameter(tensor: Tensor) -> bool:
    """Also of a parameter's `.data`. Memory does not know its tensors, so the live parameters are searched."""
    if tensor.device.type != NAME or isinstance(tensor, nn.Parameter):
        return tensor.device.type == NAME
    found = (each for each in gc.get_referrers(*_with_subclasses(nn.Parameter)) if issubclass(type(each), nn.Parameter))
    return any(each.device.type == NAME and memory_of(each) is memory_of(tensor) for each in found)


def register() -> None:
    stock = nn.Module.to

    @functools.wraps(stock)
    def to(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        result, device = stock(module, *args, **kwargs), _torch.parse_to(*args, **kwargs)[0]
        for part in module.modules() if device is not None else ():
            vars(part).pop(_MOVED, None)
            if device.type == NAME and next(itertools.chain(part.parameters(), part.buffers()), None) is None:
                vars(part)[_MOVED] = True
        return result

    nn.Module.to = to  # type: ignore[method-assign, assignment]
