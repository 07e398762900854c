"""Keeps upsampling whole. Torch's Python dispatcher would take it apart, into parts that differ from its kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import DispatchKey

from .. import _torch
from .._ir.graph import Size

_NAMES = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"""
_DECOMPOSING_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _with_sizes(operator: Any, x: torch.Tensor, size: Sequence[Size] | None, *settings: Any) -> torch.Tensor:
    *align_corners, scales = settings
    size = size or [
        old * int(scale) if scale == int(scale) else torch.sym_int(old * scale)
        for old, scale in zip(x.shape[2:], scales)
    ]
    return operator(x, size, *align_corners, *scales or ())


@contextmanager
def whole_upsampling() -> Iterator[None]:
    with ExitStack() as stack:
        for packet in (getattr(torch.ops.aten, name) for name in _NAMES.split()):
            for overload in (packet.default, packet.vec):
                stack.enter_context(mock.patch.dict(overload.py_kernels))
                stack.callback(_torch.dispatch_cache_of(overload).clear)
                _torch.dispatch_cache_of(overload).clear()
            for key in _DECOMPOSING_KEYS:
                packet.default.py_kernels.pop(key, None)
                packet.vec.py_kernels[key] = partial(_with_sizes, packet.default)
        yield
