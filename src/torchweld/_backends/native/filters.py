"""A layer's weights as its kernel reads them, in the arithmetic that suits their dtype and the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..._codegen.dots import BF16, FP32, Dot, has_bf16_dot, int8_dot
from ..._codegen.formats import WeightFormat
from ..._codegen.formula import HALF_DTYPES
from ..._ir.graph import dtype_of, is_constant
from ..._kernels.contraction import Filters
from ..._kernels.grouped_tile import grouped_dot
from ..._kernels.packing import launch_pack, pack_weights
from ..._kernels.tile import best_tile
from ..._runtime.memory import round_up
from ..._runtime.views import View, dense_strides
from ..constants import PAGES
from ..planner import Planner, precision_name
from .images import spare_channels

_WIDENED_ONCE = 1 << 16  # so few 16-bit weights stay in the cache, where widening them at each call gains nothing


class Layer(NamedTuple):
    """The weight's axes are (out channel, in channel, *taps)."""

    weight: Node
    bias: Node | None  # a constant one, from which the sums start
    groups: int = 1
    zero_point: int = 0


def choose_dot(planner: Planner, layer: Layer, source: torch.dtype, depth: int) -> Dot:
    """Also tells the report. `depth` is the length of each contiguous run of inputs."""
    stored, isa = dtype_of(layer.weight), planner.machine.isa
    if source == torch.bfloat16 and not is_constant(layer.weight):
        stored = source
    if stored == torch.int8:
        dot = int8_dot(isa, planner.shape(layer.weight)[1])
    else:
        # An odd depth would pair the last input with its neighbour, which may be NaN.
        dot = BF16 if source == stored == torch.bfloat16 and has_bf16_dot(isa) and depth % 2 == 0 else FP32
    planner.precision = precision_name(stored) + (" widened" if dot is FP32 and stored in HALF_DTYPES else "")
    return dot


def chosen_taps(weight: torch.Tensor, taps: Sequence[range]) -> torch.Tensor:
    slices = [slice(each.start, each.stop, each.step) for each in taps]
    return weight[(slice(None), slice(None), *slices)]


def in_lanes(filters: torch.Tensor, dot: Dot) -> torch.Tensor:
    """Neighbours along the last axis share a lane."""
    if dot.group == 1:
        return filters
    whole = F.pad(filters, (0, -filters.shape[-1] % dot.group))  # a copy, which is aligned
    return whole.flatten().view(dot.lane).view(*filters.shape[:-1], -1)


def _padded(values: torch.Tensor, count: int) -> torch.Tensor:
    return F.pad(values, (0, count)) if count else values


def _paged(values: torch.Tensor, dtype: torch.dtype) -> View:
    return View.of_constant(PAGES.zeros(values.shape, dtype).copy_(values))


def _cancelling(weight: torch.Tensor, layer: Layer, taps: Sequence[range]) -> torch.Tensor:
    return chosen_taps(weight, taps).flatten(1).sum(1, dtype=torch.int32) * -layer.zero_point


def starts(planner: Planner, layer: Layer, taps: Sequence[range], padded_columns: int, dtype: torch.dtype) -> View:
    """Where each group's sums start: at the bias, or at what cancels the inputs' zero point."""
    columns = planner.shape(layer.weight)[0]

    def by_group(values: torch.Tensor) -> View:
        return _paged(F.pad(values.reshape(layer.groups, -1), (0, padded_columns - columns // layer.groups)), dtype)

    def cancelling(weight: torch.Tensor) -> View:
        return by_group(_cancelling(weight, layer, taps))

    form = "starts", layer.groups, padded_columns, dtype
    if layer.bias is not None:
        return planner.packed(layer.bias, form, by_group)
    if layer.zero_point:
        return planner.packed(layer.weight, (form, tuple(taps), layer.zero_point), cancelling)
    return planner.filled(0, dtype, padded_columns).restride((layer.groups, padded_columns), (0, 1))


def packed_now(planner: Planner, matrices: View) -> Filters:
    """Packs (batch, row, column) at each call."""
    width = best_tile(planner.machine.isa, matrices.shape[2]).width
    return _from_zero(planner, _panels_now(planner, matrices, 1, width, FP32))


def packed_matrices(planner: Planner, matrices: Node) -> Filters:
    """Packs a constant (batch, row, column)."""
    isa = planner.machine.isa
    width = best_tile(isa, planner.shape(matrices)[2]).width

    def pack(values: torch.Tensor) -> View:
        return View.of_constant(pack_weights(isa, values.float().mT[:, :, None], width, PAGES))

    return _from_zero(planner, planner.packed(matrices, ("matrices", width), pack))


def _from_zero(planner: Planner, panels: View) -> Filters:
    batches, columns = panels.shape[0], panels.shape[1] * panels.shape[-1]
    return Filters(panels, planner.filled(0, FP32.sums, columns).restride((batches, columns), (0, 1)), FP32)


def _panels_now(planner: Planner, matrices: View, taps: int, width: int, dot: Dot) -> View:
    """From (group, *the axes that are summed over, column)."""
    groups, *summed, columns = matrices.shape
    lanes = math.prod(summed) // dot.group
    if dot.group > 1:  # neighbours in the sum share a lane
        order = (0, len(summed) + 1, *range(1, len(summed) + 1))
        buffer = planner.copy(matrices, dense_strides(matrices.shape, order), dot.source).buffer
        matrices = View(buffer, dot.lane, (groups, lanes, columns), (lanes * columns, 1, lanes))
    launches, panels = launch_pack(planner.machine, matrices, width, dot.lane)
    planner.steps += launches
    shape = (*panels.shape[:2], taps, lanes // taps, width)
    return panels.restride(shape, dense_strides(shape))


def _chosen_now(planner: Planner, layer: Layer, taps: Sequence[range]) -> View:
    """A weight that is known only at run time, as (group, *taps, channel, column)."""
    view = planner.view(layer.weight)
    if taps and taps[-1].step > 2:  # each of the many phases would read every line of the weights
        view = planner.laid_out(view, dense_strides(view.shape, (*range(2, len(view.shape)), 1, 0)))
    for axis, each in enumerate(taps, 2):
        view = view.narrow(axis, each.start, len(each), each.step)
    columns, step = view.shape[0] // layer.groups, view.strides[0]
    shape, strides = (*view.shape[2:], view.shape[1], columns), (*view.strides[2:], view.strides[1], step)
    return view.restride((layer.groups, *shape), (columns * step, *strides))


def packed(planner: Planner, layer: Layer, dot: Dot, taps: Sequence[range] = (), run: int = 1) -> Filters:
    """Packs the chosen taps. Each `run` of neighbouring taps becomes one, with that many times the channels."""
    outputs, channels, *_ = planner.shape(layer.weight)
    groups, columns, count = layer.groups, outputs // layer.groups, math.prod(map(len, taps)) // run
    isa = planner.machine.isa
    width = best_tile(isa, columns, dot).width

    def pack(weight: torch.Tensor) -> View:
        filters = _padded(chosen_taps(weight, taps).movedim(1, -1), spare_channels(dot, channels, run))
        if dot is FP32 and filters.numel() <= _WIDENED_ONCE:
            filters = filters.float()
        lanes = in_lanes(filters.reshape(groups, columns, count, -1), dot)
        return View.of_constant(pack_weights(isa, lanes, width, PAGES))

    if is_constant(layer.weight):
        panels = planner.packed(layer.weight, ("panels", groups, width, dot, tuple(taps), run), pack)
    else:
        panels = _panels_now(planner, _chosen_now(planner, layer, taps), count, width, dot)
    return Filters(panels, starts(planner, layer, taps, round_up(columns, width), dot.sums), dot)


def in_groups(planner: Planner, layer: Layer, format: WeightFormat) -> Filters:
    """For a linear layer whose rows are in the format already."""
    isa, columns, planner.precision = planner.machine.isa, planner.shape(layer.weight)[0] // layer.groups, format.name
    dot = grouped_dot(isa, format)
    width = best_tile(isa, columns, dot).width

    def pack(rows: torch.Tensor) -> View:
        return View.of_constant(pack_weights(isa, rows.view(layer.groups, columns, 1, -1), width, PAGES))

    panels = planner.packed(layer.weight, ("panels", layer.groups, width), pack)
    return Filters(panels, starts(planner, layer, (), round_up(columns, width), dot.sums), dot)


def by_tap(planner: Planner, layer: Layer, taps: Sequence[range]) -> Filters:
    """For the depthwise kernel, as (tap, channel). Bytes that have no quick dot are summed in float32, exactly too."""
    isa, stored = planner.machine.isa, dtype_of(layer.weight)
    dot = int8_dot(isa) if stored == torch.int8 and int8_dot(isa).is_quick else FP32
    planner.precision = precision_name(stored) + " widened" * (stored in HALF_DTYPES)

    def transposed(weight: torch.Tensor) -> View:
        values = chosen_taps(weight, taps).flatten(1).T
        return _paged(values if dot is FP32 else values.view(torch.uint8), dot.lane)

    if is_constant(layer.weight):
        weights = planner.packed(layer.weight, ("by tap", tuple(taps), dot), transposed)
    else:
        chosen = _chosen_now(planner, layer, taps)
        shape = (chosen.numel // chosen.shape[-1], chosen.shape[-1])
        weights = planner.copy(chosen, dense_strides(chosen.shape), dot.lane).restride(shape, dense_strides(shape))
    return Filters(weights, starts(planner, layer, taps, weights.shape[1], dot.sums), dot)
