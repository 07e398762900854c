"""Tells the nodes that are returned which strides eager gives them, so that they can be written that way at once."""

from __future__ import annotations

from torch.fx import Graph

from .._ir.graph import results_of


def mark_results(graph: Graph) -> None:
    for node, strides in results_of(graph):
        node.meta["returned_strides"] = strides
