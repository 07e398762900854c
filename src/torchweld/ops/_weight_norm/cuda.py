"""Weight norm on CUDA tensors: cuts the work into tiles and launches the Triton kernel."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from typing import Any, NamedTuple

import torch

from . import definition
from .arguments import KERNEL_DTYPES, Axes

_TILE = 2048  # elements
_ELEMENTS_PER_WARP = 512
_RUN_BYTES = 256  # of neighbouring memory that a tile reads, at least
_BLOCKS = 1024  # that fill the GPU
_LEAST_STEPS_TO_SPLIT = 5  # a shorter loop costs less than a second launch
_MOST_PARTIAL_SUMS = 4096  # that one block joins


class Tiling(NamedTuple):
    tile: Axes
    parts: int  # into which each channel's tiles are dealt; more than one takes two launches
    blocks: int
    warps: int


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.lru_cache(512)
def tiling(axes: Axes, itemsize: int) -> Tiling:
    most = Axes(*map(_power_of_two, axes))
    inner = min(most.inner, _TILE)
    channels = min(most.channels, max(_RUN_BYTES // itemsize // inner, 1))
    tile = Axes(min(most.outer, _TILE // (channels * inner)), channels, inner)
    down, groups, along = (-(-size // step) for size, step in zip(axes, tile))
    steps = down * along
    parts = max(min(steps, _BLOCKS // groups, _MOST_PARTIAL_SUMS // channels), 1)
    parts = 1 if steps < _LEAST_STEPS_TO_SPLIT else -(-steps // -(-steps // parts))  # none is left without a tile
    return Tiling(tile, parts, groups * parts, max(tile.outer * channels * inner // _ELEMENTS_PER_WARP, 1))


@functools.cache
def _kernel() -> Any:
    if importlib.util.find_spec("triton") is None:
        warnings.warn("weight_norm runs unfused on CUDA without Triton: pip install 'torchweld[cuda]'", stacklevel=2)
        return None
    from .triton_kernel import weight_norm_kernel

    return weight_norm_kernel


def _has_kernel(v: torch.Tensor) -> bool:
    return v.dtype in KERNEL_DTYPES and v.numel() > 0 and _kernel() is not None


def _launch(dim: int, v: torch.Tensor, *others: torch.Tensor | None) -> None:
    axes = Axes.of(v.shape, dim)
    tile, parts, blocks, warps = tiling(axes, v.element_size())
    sums = v.new_empty(parts * axes.channels, dtype=torch.float32) if parts > 1 else None
    launch, room = _kernel()[(blocks,)], _power_of_two(parts)
    with torch.cuda.device_of(v):
        for scales in (False, True) if parts > 1 else (True,):
            launch(v, *others, sums, *axes, parts, *tile, room, scales, num_warps=warps, enable_fp_fusion=True)


def forward(v: torch.Tensor, g: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    if not _has_kernel(v):
        return definition.forward(v, g, dim)
    result, norms = v.new_empty(v.shape), g.new_empty(g.shape, dtype=torch.float32)
    _launch(dim, v.contiguous(), g.contiguous(), norms, result, None, None)
    return result, norms


def backward(
    grad: torch.Tensor, v: torch.Tensor, g: torch.Tensor, norms: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if not _has_kernel(v):
        return definition.backward(grad, v, g, norms, dim)
    grad_v, grad_g = v.new_empty(v.shape), g.new_empty(g.shape)
    _launch(dim, v.contiguous(), g.contiguous(), norms.contiguous(), grad_v, grad.contiguous(), grad_g)
    return grad_v, grad_g
