"""Writes to a part of a tensor, and the steps that let them happen in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.fx import Node

from ..._ir import movement, writes
from ..._ir.writes import Region
from ..._kernels.copy import launch_copy
from ..._runtime.undo import current_log
from ..._runtime.views import View, dense_strides
from ..planner import Planner, is_dense
from ..views import strided_part


def _lies_as(view: View, layout: Sequence[int]) -> bool:
    return view.has_strides(layout) and is_dense(view.shape, layout)


def _overwrite(
    planner: Planner,
    node: Node,
    x: Node,
    layout: Sequence[int],
    value: Node,
    strides: Sequence[int],
    offset: int,
    in_place: bool = False,
) -> View:
    result, source = planner.view(x), planner.view(value)
    if in_place and _lies_as(result, layout):
        # The planner would take its copies of the old values for copies of the new.
        planner._copies = {key: copy for key, copy in planner._copies.items() if key[0].buffer is not result.buffer}
        planner.is_repeatable = False
    else:
        result = planner.copy(result, layout)
    planner.steps += launch_copy(planner.machine, source, strided_part(result, source.shape, strides, offset))
    return result


def _append(planner: Planner, node: Node, x: Node, new: Node) -> View:
    whole, source = planner.view(x), planner.view(new)
    count = source.shape[-2]
    planner.steps += launch_copy(planner.machine, source, whole.narrow(-2, whole.shape[-2] - count, count))
    return whole


def _borrow(planner: Planner, node: Node, x: Node, layout: Sequence[int], regions: Sequence[Region]) -> View:
    given = planner.view(x)
    if not _lies_as(given, layout):
        return planner.copy(given, layout)
    parts = [strided_part(given, *region) for region in regions]
    if len(parts) > 1 and 2 * sum(part.numel for part in parts) >= given.numel:
        parts = [given]  # one copy is quicker than many that add up to most of it
    result = planner.external(given.dtype, given.shape, layout)
    planner.call(_lend, [given.restride(given.shape, layout), *parts], [result.buffer])
    return result


def _lend(tensor: torch.Tensor, *parts: torch.Tensor) -> list[torch.Tensor]:
    log = current_log()
    if not log.covers(tensor):
        return [movement.writable(tensor, tensor.stride(), in_place=False)]
    # Writes through `data` leave the version counter alone, which counts only those of a call that succeeds.
    for part in parts:
        log.add(partial(part.data.copy_, part.clone()))
    return [tensor.data]


def _snapshot(planner: Planner, node: Node, x: Node) -> View:
    """A broadcast stays one."""
    view = planner.view(x)
    distinct = view.restride([size if stride else 1 for size, stride in zip(view.shape, view.strides)], view.strides)
    return planner.copy(distinct, dense_strides(distinct.shape, view.order)).expand(view.shape)


PLANS: dict[Callable[..., torch.Tensor], Callable[..., View]] = {
    movement.overwrite: _overwrite,
    writes.append: _append,
    writes.borrow: _borrow,
    writes.snapshot: _snapshot,
}
