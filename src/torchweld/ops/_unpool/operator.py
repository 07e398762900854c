"""The operator, for any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _empty_result(x: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
    rank = len(size)
    if x.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(f"max_unpool over {rank} axes takes {rank + 1} or {rank + 2} in all, not {tuple(x.shape)}")
    if indices.dtype != torch.int64 or indices.shape != x.shape:
        raise RuntimeError(
            f"max_unpool takes int64 indices of the input's shape {tuple(x.shape)}, "
            f"not {indices.dtype} of {tuple(indices.shape)}"
        )
    layout = _CHANNELS_LAST.get(x.dim()) if x.dim() == rank + 2 else None
    if layout is None or x.is_contiguous() or not x.is_contiguous(memory_format=layout):
        layout = torch.contiguous_format
    return torch.empty((*x.shape[:-rank], *size), dtype=x.dtype, device=x.device, memory_format=layout)


@torch.library.custom_op("torchweld::max_unpool", mutates_args=())
def max_unpool(x: Tensor, indices: Tensor, size: Sequence[int]) -> Tensor:
    result, plane = _empty_result(x, indices, size), math.prod(size)
    if not x.numel():
        return result.zero_()
    values, places = x.flatten(-len(size)), indices.flatten(-len(size))
    for extreme in torch.stack(places.aminmax()).tolist():
        if not 0 <= extreme < plane:
            raise RuntimeError(f"max_unpool: index {extreme} is outside its plane of {'x'.join(map(str, size))}")
    # The greatest position that names an output is the same in whatever order the positions are compared.
    positions = torch.arange(1, values.shape[-1] + 1, device=x.device).expand_as(places)
    winners = places.new_zeros(*places.shape[:-1], plane).scatter_reduce_(-1, places, positions, "amax")
    return result.copy_(torch.nn.functional.pad(values, (1, 0)).gather(-1, winners).view(result.shape))


def _keep_indices(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rank = len(inputs[2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """As in torch, every input gets the gradient of the output that it names, even if another has overwritten it."""
    (indices,) = ctx.saved_tensors
    return gradient.flatten(-ctx.rank).gather(-1, indices.flatten(-ctx.rank)).view(indices.shape), None, None


max_unpool.register_fake(_empty_result)
max_unpool.register_autograd(_backward, setup_context=_keep_indices)
