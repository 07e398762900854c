"""The rule for the loop of a recurrent layer."""

from __future__ import annotations

import torch
from torch.fx import Node

from ..._ir import recurrent
from ..._ir.graph import dtype_of, is_constant, shape_of
from .builder import Builder, Declined, lowers


@lowers("torchweld.recur.default")
def recur(b: Builder, gates: Node, batch_sizes: Node | None, hidden: Node, *rest: Node | None) -> list[Node]:
    _, weights, biases, projections, _ = rest
    if not all(map(is_constant, (weights, biases, projections))):
        raise Declined("the weights are not constant")
    (directions, batch, width), (rows, _), units = shape_of(hidden), shape_of(gates), b.results[2].shape[2]
    if batch_sizes and dtype_of(batch_sizes) != torch.int64:
        raise Declined("the batch's sizes are not int64")
    shape = rows + 2 * batch, directions, units
    whole = b.add(recurrent.recur, gates, batch_sizes, hidden, *rest, shape=shape, dtype=torch.float32)
    outputs, states = (b.narrow(b.narrow(whole, 0, *place), 2, 0, width) for place in ((0, rows), (rows, batch)))
    lasts = (b.permute(each, (1, 0, 2)) for each in (states, b.narrow(whole, 0, rows + batch, batch)))
    return [b.reshape(outputs, b.result.shape), *lasts]
