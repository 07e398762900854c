"""Matrices in the layout that tiles read: panels of a few vectors' width, each with its rows one after another."""

from __future__ import annotations

import torch

from .._codegen.isa import Isa
from .._codegen.jit import free_threads
from .._runtime.launch import Launch
from .._runtime.program import Program
from .._runtime.views import View
from .._runtime.weight_pages import WeightPages
from .copy import launch_copy
from .machine import Machine, ceil_div
from .pad import launch_pad

_WORTH_A_KERNEL = 1 << 18


def pack_weights(isa: Isa, weights: torch.Tensor, width: int, pages: WeightPages) -> torch.Tensor:
    """(group, column, tap, channel) becomes (group, panel, tap, channel, column), padded with zeros."""
    groups, columns, taps, depth = weights.shape
    packed = pages.zeros((groups, ceil_div(columns, width), taps, depth, width), weights.dtype)
    pack_into(isa, weights, packed)
    return packed


def pack_into(isa: Isa, weights: torch.Tensor, packed: torch.Tensor) -> None:
    columns, width = weights.shape[1], packed.shape[-1]
    by_column, full = packed.permute(0, 1, 4, 2, 3), columns // width
    _copy(isa, weights[:, : full * width].unflatten(1, (full, width)), by_column[:, :full])
    if columns % width:
        by_column[:, full, : columns % width] = weights[:, full * width :]


def _copy(isa: Isa, source: torch.Tensor, target: torch.Tensor) -> None:
    """torch moves one element at a time when it transposes."""
    if source.numel() < _WORTH_A_KERNEL or source.itemsize != 4:
        target.copy_(source)
        return
    machine = Machine(isa, free_threads())
    views = [View.of_constant(each.squeeze().view(torch.float32)) for each in (source.resolve_neg(), target)]
    Program(launch_copy(machine, *views), [], [], [], *machine).run([])


def launch_pack(machine: Machine, matrices: View, width: int, dtype: torch.dtype) -> tuple[list[Launch], View]:
    """At run time, (group, *rows, column) becomes (group, panel, *rows, column), padded with zeros."""
    (groups, *rows, columns), (group_step, *row_steps, step) = matrices.shape, matrices.strides
    packed = View.new(dtype, (groups, ceil_div(columns, width), *rows, width))
    whole, rest = divmod(columns, width)
    strides = (group_step, width * step, *row_steps, step)
    launches = launch_copy(
        machine, matrices.restride((groups, whole, *rows, width), strides), packed.narrow(1, 0, whole)
    )
    if rest:
        last = matrices.restride((groups, 1, *rows, rest), strides, whole * width * step)
        launches += launch_pad(machine, last, packed.narrow(1, whole, 1), [0] * len(strides), 0)
    return launches, packed
