"""A batched product repeats a shorter right side by itself, so a constant one is packed once for every batch size."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .._ir import compute, movement
from .._ir.arguments import ContractionArgs, PermuteArgs, ViewArgs
from .._ir.graph import arguments, erase_unused, is_constant, nodes_of, shape_of
from .lowering.builder import Builder


def _before_repeating(x: Node) -> Node | None:
    """The matrices that follow each other in `x` again and again."""
    if x.target is torch.ops.aten.repeat.default:
        source, counts = arguments(x)
        return source if list(counts[1:]) == [1, 1] and len(shape_of(source)) == 3 else None
    expanded = ViewArgs(x).x if x.target is movement.reshape else x
    if expanded.target is not movement.expand or shape_of(expanded)[-2:] != shape_of(x)[-2:]:
        return None
    source = ViewArgs(expanded).x
    sizes = list(shape_of(source))
    while len(sizes) > 2 and sizes[0] == 1:
        del sizes[0]
    return source if len(sizes) > 1 and tuple(sizes) == shape_of(expanded)[-len(sizes) :] else None


def share_repeated_factors(graph: Graph) -> None:
    for node in nodes_of(graph, compute.matmul):
        args = ContractionArgs(node)
        factor = args.weight
        is_transposed = factor.target is movement.permute and PermuteArgs(factor).order == (0, 2, 1)
        source = _before_repeating(ViewArgs(factor).x if is_transposed else factor)
        if source and is_constant(source) and not is_constant(factor):
            *leading, rows, columns = shape_of(source)
            with graph.inserting_before(node):
                b = Builder(graph, node)
                matrices = b.reshape(source, (torch.Size(leading).numel(), rows, columns))
                args.weight = b.permute(matrices, (0, 2, 1)) if is_transposed else matrices
            erase_unused(factor)
