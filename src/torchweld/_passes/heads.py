"""Attention shares a key head among several query heads by itself, so copies that repeat the heads can go."""

from __future__ import annotations

from torch.fx import Graph, Node

from .._ir import compute, movement
from .._ir.arguments import AttentionArgs, ViewArgs
from .._ir.graph import erase_unused, nodes_of, shape_of
from .lowering.builder import Builder


def _before_repeating(x: Node) -> Node | None:
    """The (batch, head, 1, position, feature) that `x` was expanded from, with its second and third axes joined."""
    expanded = ViewArgs(x).x if x.target is movement.reshape else None
    if expanded is None or expanded.target is not movement.expand or len(shape_of(expanded)) != 5:
        return None
    (batch, heads, copies, *rest), source = shape_of(expanded), ViewArgs(expanded).x
    is_repeat = shape_of(source) == (batch, heads, 1, *rest) and shape_of(x) == (batch, heads * copies, *rest)
    return source if is_repeat else None


def share_key_heads(graph: Graph) -> None:
    for node in nodes_of(graph, compute.attention):
        args = AttentionArgs(node)
        repeated = args.key, args.value
        key, value = map(_before_repeating, repeated)
        if key and value and shape_of(key)[1] == shape_of(value)[1]:
            with graph.inserting_before(node):
                b = Builder(graph, node)
                args.key, args.value = (b.reshape(x, shape_of(x)[:2] + shape_of(x)[3:]) for x in (key, value))
            for each in repeated:
                erase_unused(each)
