"""The loop of a recurrent layer on generated kernels."""

from __future__ import annotations

import torch
from torch.fx import Node

from ..._kernels.packing import pack_weights
from ..._kernels.recurrent import launch_recurrence
from ..._kernels.tile import best_tile
from ..._runtime.views import ShapeMismatch, View
from ..constants import PAGES
from ..planner import Planner


def _packed(planner: Planner, weights: Node) -> View:
    isa = planner.machine.isa
    width = best_tile(isa, planner.shape(weights)[1]).width

    def pack(values: torch.Tensor) -> View:
        return View.of_constant(pack_weights(isa, values[:, :, None], width, PAGES))

    return planner.packed(weights, ("panels by direction", width), pack)


def plan_recurrence(
    planner: Planner,
    node: Node,
    gates: Node,
    batch_sizes: Node | None,
    hidden: Node,
    cell: Node | None,
    weights: Node,
    biases: Node,
    projections: Node | None,
    kind: str,
) -> View:
    given = planner.dense(gates), planner.dense(batch_sizes) if batch_sizes else None
    states, result = (planner.dense(hidden), planner.dense(cell) if cell else None), planner.new(node)
    if cell and planner.shape(cell) != (*planner.shape(hidden)[:2], result.shape[2]):
        raise ShapeMismatch("the cell does not fit the layer")
    projecting = _packed(planner, projections) if projections else None
    own = _packed(planner, weights), planner.dense(biases)
    planner.steps.append(launch_recurrence(planner.machine, kind, *given, states, *own, projecting, result))
    return result
