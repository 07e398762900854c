"""A convolution's tensors, seen as its kernels take them."""

from __future__ import annotations

from .._codegen.dots import Dot
from .._fused.compute import ConvGeometry
from .._kernels.pad import launch_pad
from .._kernels.windows import Window
from .._runtime.views import View, dense_strides
from .planner import Planner, axis_last

_FEW_CHANNELS = 16  # too few to pay for a tap's own loop


def takes_rows_of_taps(geometry: ConvGeometry, depth: int) -> bool:
    return geometry.groups == 1 and depth < _FEW_CHANNELS and not geometry.transposed and geometry.dilation[-1] == 1


def in_groups(view: View, groups: int) -> View:
    """(batch, channel, *space) as (group, batch, *space, channel of the group)."""
    batch, channels, *space = view.shape
    batch_stride, channel_stride, *strides = view.strides
    each = channels // groups
    return view.restride((groups, batch, *space, each), (channel_stride * each, batch_stride, *strides, channel_stride))


def rows_of_taps(planner: Planner, source: View, window: Window, outputs: int, dot: Dot, zero_point: int) -> View:
    """The source with each window along the last axis as one run of channels. That needs its padding in memory."""
    order, channels = axis_last(len(source.shape), 1), source.shape[1]
    reach = (outputs - 1) * window.step + window.taps
    if window.start or reach > source.shape[-1]:
        shape = (*source.shape[:-1], reach)
        padded = View.new(dot.source, shape, dense_strides(shape, order))
        planner.steps += launch_pad(
            planner.machine, source, padded, (*[0] * (len(shape) - 1), -window.start), zero_point
        )
        source = padded
    source = planner.laid_out(source, dense_strides(source.shape, order), dot.source)
    shape = (source.shape[0], channels * window.taps, *source.shape[2:-1], outputs)
    return source.restride(shape, (*source.strides[:-1], channels * window.step))
