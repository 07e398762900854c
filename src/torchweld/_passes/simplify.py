"""Removes work that is not needed, or is done twice."""

from __future__ import annotations

from collections.abc import Hashable

from torch.fx import Graph, Node

from .._capture.raising import may_raise
from .._ir.graph import frozen, is_constant, is_kept


def drop_unused(graph: Graph) -> None:
    for node in reversed(list(graph.nodes)):
        if not node.users and not is_kept(node) and not may_raise(node):
            graph.erase_node(node)


def hoist_constants(graph: Graph) -> None:
    """Puts the constants first, so that a rewrite may use any of them anywhere."""
    nodes = list(graph.nodes)
    constants = [node for node in nodes if node.op != "output" and is_constant(node)]
    first_other = next(node for node in nodes if node.op == "output" or not is_constant(node))
    for node in constants:
        first_other.prepend(node)


def share_repeats(graph: Graph) -> None:
    """Keeps one of each set of nodes that compute the same, such as the mask that every layer rebuilds."""
    seen: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if not is_kept(node):
            first = seen.setdefault((node.target, frozen(node.args), frozen(node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
