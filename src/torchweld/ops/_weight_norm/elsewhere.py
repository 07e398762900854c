"""Weight norm on every other device: the CPU's kernels if its memory is the host's, and else the definition."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._capture.adapters import from_host, is_adapted, to_host
from . import cpu, definition


def _run(direction: str, *args: Any) -> tuple[Tensor, Tensor]:
    device = args[0].device
    if not is_adapted(device):
        return getattr(definition, direction)(*args)
    large, small = getattr(cpu, direction)(*map(to_host, args))
    return from_host(large, device.type), from_host(small, device.type)


def forward(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _run("forward", v, g, dim)


def backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return _run("backward", grad, v, g, norms, dim)
