"""Weight norm on the CPU: one program of generated kernels for each shape, dtype and thread count."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import torch

from ..._codegen.isa import select_isa
from ..._kernels.machine import Machine
from ..._kernels.weight_norm import Backward, Forward, launch_weight_norm
from ..._runtime.program import Program
from ..._runtime.views import Buffer, View, dense_strides, extent
from ..._system import thread_count
from . import definition
from .arguments import KERNEL_DTYPES, Axes, check_backward, check_forward

_Direction: TypeAlias = Any  # the class Forward or Backward
_MOST_PROGRAMS = 512


def _external(dtype: torch.dtype, shape: torch.Size) -> View:
    strides = dense_strides(shape)
    return View(Buffer(extent(shape, strides) * dtype.itemsize, external=True), dtype, tuple(shape), strides)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(direction: _Direction, dim: int, threads: int, *given: Any) -> Program | None:
    """`given` has each tensor's shape and dtype. They are checked here, once. None if there is no kernel for them.

    The program takes the direction's tensors in order, apart from the last two, which it gives.
    """
    v, g, *others = (torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in zip(given[::2], given[1::2]))
    if others:
        check_backward(others[1], v, g, others[0], dim)
    else:
        check_forward(v, g, dim)
    isa = select_isa()
    if isa is None or v.dtype not in KERNEL_DTYPES or not v.numel():
        return None
    axes = Axes.of(v.shape, dim)
    kinds = {"g": (g.dtype, g.shape), "grad_g": (g.dtype, g.shape), "norms": (torch.float32, g.shape)}
    views = [_external(*kinds.get(name, (v.dtype, v.shape))) for name in direction._fields]
    launches = launch_weight_norm(
        Machine(isa, threads), direction(views[0].restride(axes, dense_strides(axes)), *views[1:])
    )
    buffers = [view.buffer for view in views]
    return Program(launches, buffers[:-2], buffers[-2:], views[-2:], isa, threads)


def forward(v: torch.Tensor, g: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    program = _program(Forward, dim, thread_count(), v.shape, v.dtype, g.shape, g.dtype)
    if program is None:
        return definition.forward(v, g, dim)
    weight, norms = program.run([v.contiguous(), g.contiguous()])
    return weight, norms


def backward(
    grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    given = v.shape, v.dtype, g.shape, g.dtype, norms.shape, norms.dtype, grad.shape, grad.dtype
    program = _program(Backward, dim, thread_count(), *given)
    if program is None:
        return definition.backward(grad, v, g, norms, dim)
    grad_v, grad_g = program.run([v.contiguous(), g.contiguous(), norms.contiguous(), grad.contiguous()])
    return grad_v, grad_g
