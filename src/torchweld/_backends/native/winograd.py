"""When a convolution takes Winograd's way, and its weights as that kernel reads them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..._codegen.dots import BF16, FP32, Dot
from ..._codegen.formula import Formula, operand
from ..._ir import compute
from ..._ir.arguments import MapReduceArgs
from ..._ir.graph import is_constant, shape_of
from ..._kernels.balancing import SHORT_DENOMINATOR
from ..._kernels.machine import ceil_div
from ..._kernels.packing import pack_weights
from ..._kernels.patches import Axis, bind_grid, launch_points
from ..._kernels.tile import best_tile
from ..._kernels.toom_cook import MOST_POINTS, Scheme, matrices
from ..._kernels.windows import Window
from ..._kernels.winograd import Method, cycles, launch_winograd, with_fetching
from ..._runtime.views import View, dense_strides
from ..constants import PAGES
from ..planner import Planner
from . import filters
from .filters import Layer
from .usual import usual_size

_ALONE = Scheme(1, 1)
_MOST_POINTS_IN_A_PLANE = 6  # along each axis, since the two axes' rounding errors multiply
_LEAST_DEPTH = 16
_WORTHWHILE = 0.85  # of the direct kernel's time
_TRAINING_BATCH = 8
_LEAST_DENSITY = 0.75  # the share of a filter's weights that are not zero
_NOTABLE = 1 / 16  # of a filter's largest weight


def _methods(down: int, across: int, in_bf16: bool) -> Iterator[Method]:
    # Points in bf16 are rounded, and only these small patches magnify that by less than 1.7.
    if in_bf16 and down == across == 3:
        yield Method(Scheme(2, 3), Scheme(2, 3), dot=BF16)
    if in_bf16 and down == 1 and across > 2:
        yield Method(_ALONE, Scheme(3, 3), ceil_div(across, 3), BF16)
    if down > 1:
        for outputs in (2, 3, 4):
            schemes = Scheme(outputs, down), Scheme(outputs, across) if across > 1 else _ALONE
            if max(scheme.points for scheme in schemes) <= _MOST_POINTS_IN_A_PLANE:
                yield Method(*schemes)
    elif across > 1:
        yield from (
            Method(_ALONE, Scheme(outputs, across)) for outputs in (4, 6) if outputs + across - 1 <= MOST_POINTS
        )
        yield Method(_ALONE, Scheme(4, 4), ceil_div(across, 4))


@functools.lru_cache(maxsize=1024)
def _cheapest(
    lanes: int,
    dot: Dot,
    in_bf16: bool,
    windows: tuple[Window, ...],
    batch: int,
    outputs: tuple[int, ...],
    depth: int,
    columns: int,
) -> Method | None:
    def cost(method: Method) -> float:
        down, across = (
            (ceil_div(count, abs(window.dilation) * scheme.outputs) + more) * abs(window.dilation)
            for count, window, scheme, more in zip(outputs, windows, method[:2], (0, method.pieces - 1))
        )
        weights = method.dot.source.itemsize * method.points * method.pieces * depth * columns
        return with_fetching(cycles(method, lanes, batch * down * across, depth, columns), weights)

    taps = math.prod(window.taps for window in windows)
    direct = batch * math.prod(outputs) * (taps * depth / dot.group + 8) * ceil_div(columns, lanes) / 2
    weights = dot.source.itemsize * taps * depth * columns
    best = min(_methods(windows[0].taps, windows[1].taps, in_bf16), key=cost, default=None)
    return best if best and cost(best) < _WORTHWHILE * with_fetching(direct, weights) else None


def _two(windows: Sequence[Window]) -> tuple[Window, ...]:
    return (Window(), *windows)[-2:]


def _skips_a_channel(weight: torch.Tensor, peaks: torch.Tensor) -> torch.Tensor:
    """The filters that ignore a channel on which another relies. They cannot tell of a no-data value in it."""
    sizes = weight.flatten(2).abs().amax(2)
    is_relied_on = (sizes > _NOTABLE * peaks[:, None]).any(0)
    return ((sizes == 0) & is_relied_on).any(1)


def _is_handmade(weight: torch.Tensor) -> torch.Tensor:
    """Whether any filter has a structure that gives exact zeros, signs or counts, which learnt weights do not."""
    rows = weight.flatten(1).float()
    least, most = rows.aminmax(dim=1)
    has_one_sign = (least >= 0) | (most <= 0)
    is_sparse = rows.count_nonzero(1) < _LEAST_DENSITY * rows.shape[1]
    is_short = (rows * SHORT_DENOMINATOR).frac_().count_nonzero(1) == 0
    is_used = (least != 0) | (most != 0)
    is_odd = has_one_sign | is_sparse | is_short | _skips_a_channel(weight, torch.maximum(most, -least))
    return ((is_used & is_odd) | ~(most - least).isfinite()).any().reshape(1)


def _has_handmade_filters(planner: Planner, layer: Layer, taps: Sequence[range]) -> bool:
    def judge(weight: torch.Tensor) -> torch.Tensor:
        return _is_handmade(filters.chosen_taps(weight, taps))

    if not is_constant(layer.weight) or not planner.constants.get(layer.weight, ("handmade", tuple(taps)), judge):
        return False
    # These steps must not serve other layers. Nor will theirs serve this one, which never has points.
    planner.is_repeatable = False
    return True


def choose_method(
    planner: Planner,
    node: Node,
    layer: Layer,
    dot: Dot,
    taps: Sequence[range],
    windows: Sequence[Window],
    spacing: Sequence[int],
) -> Method | None:
    """`spacing` is that of the outputs which these windows give. `dot` is the direct kernel's."""
    columns, depth, *_ = planner.shape(layer.weight)
    if dot.sums != FP32.sums or len(windows) > 2 or depth < _LEAST_DEPTH or any(window.step != 1 for window in windows):
        return None
    if node.meta.get("is_sensitive"):
        return None
    sizes = [ceil_div(usual_size(size, len(windows)), step) for size, step in zip(shape_of(node)[2:], spacing)]
    batch = 1 if is_constant(layer.weight) else _TRAINING_BATCH
    in_bf16, outputs = dot is BF16 and is_constant(layer.weight), (1, *sizes)[-2:]
    sizes_of_layer = batch, outputs, depth, columns // layer.groups
    method = _cheapest(planner.machine.isa.lanes, dot, in_bf16, _two(windows), *sizes_of_layer)
    return None if method is None or _has_handmade_filters(planner, layer, taps) else method


def _unrounded(weight: Node) -> Node:
    """What a bf16 weight was rounded from, so that its points are rounded only once."""
    args = MapReduceArgs(weight)
    is_rounding = weight.target is compute.map_reduce and args.formula is operand(0, torch.float32).to(torch.bfloat16)
    return args.operands[0] if is_rounding and shape_of(args.operands[0]) == shape_of(weight) else weight


def _packed_points(
    planner: Planner, layer: Layer, method: Method, taps: Sequence[range], flips: Sequence[bool]
) -> View:
    outputs, depth, *_ = planner.shape(layer.weight)
    groups, columns = layer.groups, outputs // layer.groups
    isa = planner.machine.isa
    width = best_tile(isa, columns).width
    down, across = (matrices(scheme).taps for scheme in method[:2])
    counts = (1, *map(len, taps))[-2:]

    def pack(weight: torch.Tensor) -> View:
        chosen = filters.chosen_taps(weight, taps).reshape(outputs * depth, *counts).double()
        chosen = chosen.flip([axis for axis, flipped in enumerate(flips, 1) if flipped])
        pieces = F.pad(chosen, (0, method.pieces * method.across.taps - counts[1])).unflatten(2, (method.pieces, -1))
        both = torch.kron(*(torch.tensor(matrix, dtype=torch.float64, device="cpu") for matrix in (down, across)))
        points = (pieces.transpose(1, 2).flatten(2) @ both.T).float().view(groups, columns, depth, method.pieces, -1)
        points = points.permute(0, 1, 4, 3, 2).flatten(2, 3).to(method.dot.source)
        return View.of_constant(pack_weights(isa, filters.in_lanes(points, method.dot), width, PAGES))

    form = "points", groups, width, method, tuple(taps), tuple(flips)
    return planner.packed(_unrounded(layer.weight), form, pack)


def _points_now(planner: Planner, plain: View, method: Method, taps: Sequence[range], flips: Sequence[bool]) -> View:
    """From the direct kernel's panels. Each is an image of its taps, with all its weights for channels."""
    groups, panels, _, depth, width = plain.shape
    images, size, counts = groups * panels, depth * width, (1, *map(len, taps))[-2:]
    down, across = (matrices(scheme).taps for scheme in method[:2])
    axes = [
        Axis(patches, scheme.taps, -1 if flipped else 1, count - 1 if flipped else 0, count, stride)
        for patches, scheme, flipped, count, stride in zip(
            (1, method.pieces), method[:2], flips, counts, (counts[1] * size, size)
        )
    ]
    source = plain.restride((images, size), (math.prod(counts) * size, 1))
    shape = (images, method.pieces, method.points, size)
    target = View.new(torch.float32, shape, dense_strides(shape, (0, 2, 1, 3)))
    grid = bind_grid(source, images, axes, planner.filled(0, torch.float32, size))
    planner.steps.append(launch_points(planner.machine, grid, down, across, target))
    packed = (groups, panels, method.points * method.pieces, depth, width)
    return target.restride(packed, dense_strides(packed))


def _as_plane(view: View) -> View:
    if len(view.shape) == 5:
        return view
    return view.restride((*view.shape[:2], 1, *view.shape[2:]), (*view.strides[:2], 0, *view.strides[2:]))


def plan_winograd(
    planner: Planner,
    layer: Layer,
    method: Method,
    dot: Dot,
    taps: Sequence[range],
    windows: Sequence[Window],
    padding: View,
    formula: Formula,
    tensors: Sequence[View],
) -> None:
    """`tensors` are the source, the epilogue's operands and the result, in groups. `dot` is the direct kernel's."""
    flips = [window.dilation < 0 for window in _two(windows)]
    direct = filters.packed(planner, layer, dot, taps)
    if is_constant(layer.weight):
        points = _packed_points(planner, layer, method, taps, flips)
    else:
        plain = direct if dot is FP32 else filters.packed(planner, layer, FP32, taps)
        points = _points_now(planner, plain.panels, method, taps, flips)
    source, *operands, result = map(_as_plane, tensors)
    work = source, _two(windows), padding, direct, formula, operands, result
    # `choose_method` has looked at the values of constant weights.
    planner.steps.append(launch_winograd(planner.machine, *work, method, points, is_dense=is_constant(layer.weight)))
