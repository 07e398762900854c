"""The signatures of `torch.nn.functional.max_unpool1d`, `2d` and `3d`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ... import _torch
from .operator import max_unpool

Sizes = int | Sequence[int]


def _unpool(
    rank: int, x: Tensor, indices: Tensor, taps: Sizes, stride: Sizes | None, padding: Sizes, size: Sequence[int] | None
) -> Tensor:
    settings = []
    for name, value in (("kernel_size", taps), ("stride", taps if stride is None else stride), ("padding", padding)):
        settings.append([value] * rank if isinstance(value, int) else list(value))
        if len(settings[-1]) != rank:
            raise ValueError(f"max_unpool{rank}d takes one {name} or {rank}, not {value}")
    if x.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(f"max_unpool{rank}d takes {rank + 1} or {rank + 2} axes, not {tuple(x.shape)}")
    wanted = None if size is None else list(size[-rank:] if len(size) == x.dim() else size)
    return max_unpool(x, indices, _torch.unpool_output_size(x, *settings, wanted))


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """As torch's, but where indices repeat the last one wins, whatever the thread count."""
    return _unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """As `max_unpool1d`, over two axes."""
    return _unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """As `max_unpool1d`, over three axes."""
    return _unpool(3, input, indices, kernel_size, stride, padding, output_size)
