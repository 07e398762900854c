"""Tells the nodes that are returned which strides eager gives them, so that they can be written that way at once."""

from __future__ import annotations

from torch.fx import Graph

from .._ir.graph import arguments


def mark_results(graph: Graph) -> None:
    for node, strides in arguments(graph.output_node())[0]:
        node.meta["returned_strides"] = strides
