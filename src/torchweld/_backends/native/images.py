"""A convolution's tensors, seen as its kernels take them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..._codegen.dots import BF16, FEW_CHANNELS, Dot
from ..._ir.compute import ConvGeometry
from ..._kernels.pad import launch_pad
from ..._kernels.windows import Window
from ..._runtime.views import View, dense_strides
from ..planner import Planner, axis_last


def takes_rows_of_taps(geometry: ConvGeometry, depth: int) -> bool:
    return geometry.groups == 1 and depth < FEW_CHANNELS and not geometry.transposed and geometry.dilation[-1] == 1


def spare_channels(dot: Dot, channels: int, taps: int) -> int:
    """A channel of zeros makes a row of taps a whole number of bf16 pairs."""
    return channels * taps % 2 if dot is BF16 else 0


def in_groups(view: View, groups: int) -> View:
    """(batch, channel, *space) as (group, batch, *space, channel of the group)."""
    batch, channels, *space = view.shape
    batch_stride, channel_stride, *strides = view.strides
    each = channels // groups
    return view.restride((groups, batch, *space, each), (channel_stride * each, batch_stride, *strides, channel_stride))


def rows_of_taps(planner: Planner, source: View, window: Window, outputs: int, dot: Dot, zero_point: int) -> View:
    """The source with each window along the last axis as one run of channels. That needs its padding in memory."""
    order, channels = axis_last(len(source.shape), 1), source.shape[1]
    channels += spare_channels(dot, channels, window.taps)
    reach = (outputs - 1) * window.step + window.taps
    if window.start or reach > source.shape[-1] or channels > source.shape[1]:
        shape = (source.shape[0], channels, *source.shape[2:-1], reach)
        padded = View.new(dot.source, shape, dense_strides(shape, order))
        planner.steps += launch_pad(
            planner.machine, source, padded, (*[0] * (len(shape) - 1), -window.start), zero_point
        )
        source = padded
    source = planner.laid_out(source, dense_strides(source.shape, order), dot.source)
    shape = (source.shape[0], channels * window.taps, *source.shape[2:-1], outputs)
    return source.restride(shape, (*source.strides[:-1], channels * window.step))


def windows_of(geometry: ConvGeometry, taps: Sequence[int]) -> list[Window]:
    """Of a convolution that is not transposed."""
    axes = zip(taps, geometry.stride, geometry.dilation, geometry.before)
    return [Window(count, step, dilation if count > 1 else 1, -before) for count, step, dilation, before in axes]


def patches(planner: Planner, source: View, windows: Sequence[Window], pixels: Sequence[int]) -> View:
    """A padded copy of the source, seen as (batch, *pixels, channel, *taps)."""
    reach = [(count - 1) * w.step + (w.taps - 1) * w.dilation + 1 for count, w in zip(pixels, windows)]
    shape = (*source.shape[:2], *reach)
    padded = View.new(source.dtype, shape, dense_strides(shape, source.order))
    planner.steps += launch_pad(planner.machine, source, padded, (0, 0, *(-window.start for window in windows)), 0)
    batch, channel, *space = padded.strides
    by_pixel, by_tap = zip(*((w.step * stride, w.dilation * stride) for w, stride in zip(windows, space)))
    return padded.restride(
        (shape[0], *pixels, shape[1], *(w.taps for w in windows)), (batch, *by_pixel, channel, *by_tap)
    )


def unfolded(planner: Planner, source: View, windows: Sequence[Window], pixels: Sequence[int]) -> View:
    """As (1, pixel, channel and tap), which is the order of a filter's own weights.

    With fewer pixels than filters, this copy is smaller than a rearranged copy of the weights.
    """
    seen = patches(planner, source, windows, pixels)
    rows = source.shape[0] * math.prod(pixels)
    shape = (1, rows, seen.numel // rows)
    return planner.copy(seen, dense_strides(seen.shape), torch.float32).restride(shape, dense_strides(shape))
