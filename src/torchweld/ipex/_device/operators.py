"""What the dispatcher knows about ATen's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from ... import _torch

Operator: TypeAlias = _torch.OpOverload
Kernel: TypeAlias = Callable[..., Any]

aten = torch.ops.aten
BACKEND_KEY = "PrivateUse1"
AUTOGRAD_KEY = f"Autograd{BACKEND_KEY}"
has_kernel = _torch.has_kernel


@functools.cache
def _names() -> list[str]:
    return [name for name in _torch.all_operator_names() if name.startswith("aten::")]


def with_kernel_for(key: str) -> Iterator[Operator]:
    for name in _names():
        if has_kernel(name, key):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet), overload or "default")


def parameters(op: Operator) -> list[torch.Argument]:
    return _torch.schema_of(op).arguments


def takes_numbers_as_tensors(op: Operator) -> bool:
    return op.namespace == "aten" and _torch.allows_numbers_as_tensors(op.overloadpacket.__name__)


def takes_two_tensors(op: Operator) -> bool:
    """And nothing else by position."""
    return [str(each.type) for each in parameters(op) if not each.kwarg_only] == ["Tensor", "Tensor"]
