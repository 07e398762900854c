"""Sends torch's own MaxUnpool to ours in deterministic mode, where it would otherwise raise."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._capture.adapters import is_in_host_memory
from .operator import max_unpool

# Compilers trace through autograd, and so keep our operator whole. Inference mode skips that, and reaches the last.
_KEYS = ("AutogradCPU", "AutogradPrivateUse1", "BackendSelect")


def _detour(op: Any, key: str) -> Any:
    autograd = torch.library.get_kernel(op, _KEYS[0])

    def kernel(
        keys: torch.DispatchKeySet, x: torch.Tensor, indices: torch.Tensor, size: Sequence[int], *rest: Any
    ) -> torch.Tensor:
        if is_in_host_memory(x) and torch.are_deterministic_algorithms_enabled():
            return max_unpool(x, indices, size)
        if key != _KEYS[-1]:
            return autograd.call_boxed(keys, x, indices, size, *rest)
        return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), x, indices, size, *rest)

    return kernel


@functools.cache
def route_stock_unpool() -> torch.library.Library:
    """The kernels last as long as the library, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    for op in (torch.ops.aten.max_unpool2d.default, torch.ops.aten.max_unpool3d.default):
        for key, kernel in [(key, _detour(op, key)) for key in _KEYS]:
            library.impl(op, kernel, key, with_keyset=True)
    return library
