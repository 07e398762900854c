"""The point between a step's forward and backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..._ir.graph import Sizes
from ..._runtime.program import TorchCall
from ..._runtime.views import View, dense_strides
from ..aten import conform, result_view
from ..planner import Planner


def plan_pause(
    planner: Planner, node: Node, handed: Sequence[Node], layouts: Sequence[Sizes], views: Any
) -> list[View]:
    """The caller gets copies, which it may change. What backward needs stays in the arena."""
    planner.fix_sizes()
    exports = []
    for source, layout in zip(handed, layouts):
        view, strides = planner.view(source), planner.sizes.shape(layout)
        overlaps = any(size > 1 and not stride for size, stride in zip(view.shape, strides))
        exports.append(planner.export(planner.copy(view, dense_strides(view.shape) if overlaps else strides)))
    gradients = [result_view(planner, spec) for spec in node.meta["spec"]]

    def exchange(*tensors: torch.Tensor) -> Any:
        wholes = [export(tensor) for export, tensor in zip(exports, tensors)]
        given = yield [wholes[index].as_strided(*view) if view else wholes[index] for index, view in views]
        return list(map(conform, given, gradients))

    reads, writes = [export.buffer for export in exports], [view.buffer for view in gradients]
    planner.steps.append(TorchCall(exchange, reads, writes, pauses=True))
    return gradients
