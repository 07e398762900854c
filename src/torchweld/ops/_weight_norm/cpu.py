"""Weight norm on the CPU: one program of generated kernels for each shape, dtype and thread count."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import torch

from ..._codegen.isa import Isa, select_isa
from ..._kernels.machine import Machine
from ..._kernels.weight_norm import Backward, Forward, launch_weight_norm
from ..._runtime.program import Program
from ..._runtime.views import Buffer, View, dense_strides, extent
from . import definition
from .arguments import KERNEL_DTYPES, Axes, norm_shape

_Direction: TypeAlias = Any  # the class Forward or Backward
_MOST_PROGRAMS = 512


def _external(dtype: torch.dtype, shape: torch.Size) -> View:
    strides = dense_strides(shape)
    return View(Buffer(extent(shape, strides) * dtype.itemsize, external=True), dtype, tuple(shape), strides)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    direction: _Direction,
    shape: torch.Size,
    dim: int,
    dtype: torch.dtype,
    g_dtype: torch.dtype,
    isa: Isa,
    threads: int,
) -> Program:
    """Takes the direction's tensors in order, apart from the last two, which it gives."""
    small, axes = norm_shape(torch.empty(shape, device="meta"), dim), Axes.of(shape, dim)
    kinds = {"g": (g_dtype, small), "grad_g": (g_dtype, small), "norms": (torch.float32, small)}
    views = [_external(*kinds.get(name, (dtype, shape))) for name in direction._fields]
    launches = launch_weight_norm(
        Machine(isa, threads), direction(views[0].restride(axes, dense_strides(axes)), *views[1:])
    )
    buffers = [view.buffer for view in views]
    return Program(launches, buffers[:-2], buffers[-2:], views[-2:], isa, threads)


def _run(
    direction: _Direction, dim: int, v: torch.Tensor, g: torch.Tensor, *others: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """None if there is no kernel for these tensors on this CPU."""
    isa = select_isa()
    if isa is None or v.dtype not in KERNEL_DTYPES or not v.numel():
        return None
    program = _program(direction, v.shape, dim, v.dtype, g.dtype, isa, torch.get_num_threads())
    large, small = program.run([tensor.contiguous() for tensor in (v, g, *others)])
    return large, small


def forward(v: torch.Tensor, g: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    return _run(Forward, dim, v, g) or definition.forward(v, g, dim)


def backward(
    grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    return _run(Backward, dim, v, g, norms, grad) or definition.backward(grad, v, g, norms, dim)
